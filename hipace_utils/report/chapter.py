"""A notebook's run: its checked parameters at the start, and its results at the end."""

from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from textwrap import dedent
from typing import TYPE_CHECKING, Any

import pandas as pd
from IPython.display import HTML, Markdown, display

from hipace_utils import sources
from hipace_utils.report.claims import CLAIMS, Claim
from hipace_utils.report.criteria import Measurement
from hipace_utils.report.display import say
from hipace_utils.report.results import Control, Result, Results, as_csv, replace_file
from hipace_utils.report.tables import claims_table, findings_table
from hipace_utils.settings import PAPER_LAYERS, Settings, refuse_unknown, validated
from hipace_utils.stats import Estimate

if TYPE_CHECKING:
    from hipace_utils.experiment import Experiment

_PACKAGES = ("hipace", "numpy", "scipy", "torch", "transformers", "transformer-lens", "sae-lens")


def package_versions() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        try:
            versions[name] = version(name)
        except PackageNotFoundError:  # the teaching environment has no torch
            continue
    return versions


class Chapter:
    """Made as `Chapter("rq2", globals())` in the cell after the parameters."""

    def __init__(self, name: str, namespace: Mapping[str, Any]) -> None:
        self.name = name
        self._declared = list(sources.declared_parameters(sources.notebook_path(name)))
        for cell in namespace.get("In", [])[-2:]:
            if cell.startswith("# Parameters\n"):  # the cell that papermill injects
                refuse_unknown(sources.assignments(cell), self._declared)
        self.settings = validated(Settings, {key: namespace[key] for key in self._declared})
        self.provenance: dict[str, Any] = {"seed": self.settings.seed}
        self.exploratory = self.settings.quick
        self.tests_paper = True  # on another model or hook, values get no verdict
        self._results: dict[str, Result] = {}
        self._tables: dict[str, pd.DataFrame] = {}
        if self.settings.quick:
            say("**Quick run.** Long experiments are cut down for a first look; do not quote them.")

    def reserve_answer(self) -> None:
        """Keep a place here for `answer`, which can be computed only further down."""
        waiting = Markdown("*The answer appears here once the chapter has run.*")
        self._answer = display(waiting, display_id=True)

    def answer(self, text: str) -> None:
        self._answer.update(Markdown(dedent(text).strip()))

    def experiments(
        self, layers: Sequence[int] = PAPER_LAYERS, kind: str = "hook_resid_post"
    ) -> "dict[int, Experiment]":
        """By layer, for the chapter's `layers` unless the parameters name a layer or an SAE.

        The first call tells the reader which model and dictionaries are used.
        """
        from hipace_utils.experiment import Experiment
        from hipace_utils.report.provenance import declare, provenance
        from hipace_utils.saes.locating import checked_dictionaries

        found = checked_dictionaries(self.settings, layers, kind)
        dictionaries = list(found.values())
        if "dictionary_hash" not in self.provenance:
            declare(self, dictionaries)
        self.provenance["dictionary_hash"] |= provenance(dictionaries)["dictionary_hash"]
        return dict(zip(found, Experiment.of(dictionaries, self.settings), strict=True))

    def experiment(self, layer: int = 6) -> "Experiment":
        (run,) = self.experiments([layer]).values()
        return run

    def claim(
        self,
        id: str,
        measured: Estimate | float | Sequence[bool],
        *,
        figure: str | None = None,
        n: int | None = None,
        controls: Sequence[Control] = (),
        **evidence: Any,
    ) -> Result:
        """Record our value for one of the paper's claims, and compute its verdict.

        `measured` is an estimate, a number, or a list of checks, of which the passes are counted.
        `figure` names the figure that shows it. `evidence` is kept, and the criterion may read it.
        """
        claim = CLAIMS[id]
        measurement = _measurement(measured, n, evidence)
        untested = self._untested(claim)
        verdict = claim.verdict(measurement) if self.tests_paper else "not tested"
        judged = untested.model_copy(update={"verdict": verdict})
        return self._record(judged, measurement, figure, controls)

    def finding(
        self,
        id: str,
        text: str,
        measured: Estimate | float | Sequence[bool],
        *,
        figure: str | None = None,
        n: int | None = None,
        controls: Sequence[Control] = (),
        **evidence: Any,
    ) -> Result:
        """Record a result that the paper does not have, under `beyond.<id>`."""
        result = Result(id=f"beyond.{id}", text=text, dictionary=self.provenance.get("dictionary"))
        return self._record(result, _measurement(measured, n, evidence), figure, controls)

    def table(self, name: str, table: pd.DataFrame) -> None:
        """Keep a table, to be written as `<notebook>-<name>.csv`."""
        self._tables[name] = table

    def finish(self) -> None:
        """Show the verdicts and write the results. Claims never recorded read `not tested`."""
        own = [claim for claim in CLAIMS.values() if claim.notebook == self.name]
        claims = [self._results.get(claim.id) or self._untested(claim) for claim in own]
        claims += [result for result in self._results.values() if result.is_finding]
        if claims:
            display(HTML(claims_table(claims) + findings_table(claims)))
        folder = self.settings.results_dir
        if folder is None:
            return
        for name, table in self._tables.items():
            replace_file(folder / f"{self.name}-{name}.csv", as_csv(table))
        results = Results(
            parameters=self.settings.model_dump(
                mode="json", include=set(self._declared) - {"results_dir"}
            ),
            provenance={**self.provenance, "packages": package_versions()},
            claims=claims,
        )
        replace_file(folder / f"{self.name}.json", results.model_dump_json(indent=1) + "\n")

    def _untested(self, claim: Claim) -> Result:
        return Result(
            id=claim.id,
            text=claim.text,
            paper=claim.paper,
            basis=claim.basis,
            dictionary=self.provenance.get("dictionary"),
        )

    def _record(
        self, result: Result, ours: Measurement, figure: str | None, controls: Sequence[Control]
    ) -> Result:
        measured = {
            "figure": figure,
            "controls": list(controls),
            "exploratory": self.exploratory,
            **vars(ours),
        }
        self._results[result.id] = Result.model_validate({**dict(result), **measured})
        return self._results[result.id]


def _measurement(
    measured: Estimate | float | Sequence[bool], n: int | None, evidence: dict[str, Any]
) -> Measurement:
    if isinstance(measured, Estimate):
        return Measurement(measured.value, measured.interval, measured.n, evidence)
    if isinstance(measured, Sequence):
        passed = sum(map(bool, measured))
        return Measurement(passed, None, len(measured), {**evidence, "counts": True})
    return Measurement(float(measured), None, n, evidence)
