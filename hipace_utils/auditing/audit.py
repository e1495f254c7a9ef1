"""An SAE's audit: does it absorb, and where? Assembled here for the command, sweeps and book."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hipace_utils import builtin
from hipace_utils.auditing.first_letter import first_letter
from hipace_utils.auditing.page import Worded, pictures, render
from hipace_utils.errors import HipaceError
from hipace_utils.experiment import Experiment, GapEvidence
from hipace_utils.keys import digest
from hipace_utils.memory import undisturbed
from hipace_utils.metrics.consensus import consensus, shared_shares, strongest_latents
from hipace_utils.metrics.gap import FEWEST_FAMILIES
from hipace_utils.metrics.nulls import SiblingNulls
from hipace_utils.model.corpus import Corpus, samples
from hipace_utils.model.info import holding_models
from hipace_utils.model.tokenizer import load_tokenizer
from hipace_utils.outputs import Outputs, as_csv
from hipace_utils.report import charts
from hipace_utils.report.chapter import package_versions
from hipace_utils.report.provenance import provenance
from hipace_utils.saes.health import checked
from hipace_utils.saes.loading import chosen_sites, load_dictionary
from hipace_utils.saes.locating import NAMED
from hipace_utils.settings import Settings, refuse_unknown, validated

REPORT, FAMILIES, WORDS, SUMMARY = "report.html", "families.csv", "words.csv", "summary.json"
SAEBENCH = "saebench.json"
FILES = (REPORT, FAMILIES, WORDS, SAEBENCH, SUMMARY)
_NOT_OPTIONS = ("dictionary", "results_dir", "report_dir")
_RECORDED = {"estimator", "draws", "seed", "preset", "dtype", "max_words"}
_Dict: Any = dict  # `json` takes only dicts, and mypy cannot put Mapping's methods before dict's


class _Measures(Mapping[str, Any], _Dict):
    """A dict that holds the score, and computes the rest only when more is asked of it."""

    def __init__(self, score: dict[str, Any], every: Callable[[], dict[str, Any]]) -> None:
        _Dict.update(self, score)
        self._score, self._every = score, every

    def __getitem__(self, name: str) -> Any:
        return (self._score if name in self._score else self._every())[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._every())

    def __len__(self) -> int:
        return len(self._every())

    def __ne__(self, other: object) -> bool:
        return self._every() != other

    def __repr__(self) -> str:
        return repr(self._every())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._every(),)


def _plain(measures: Mapping[str, Any]) -> dict[str, Any]:
    """Python's own numbers, with None for those that do not exist, since JSON has no NaN."""
    numbers = {name: np.asarray(value).item() for name, value in measures.items()}
    return {n: v if v is not None and np.isfinite(v) else None for n, v in numbers.items()}


def _families_label(run: Experiment) -> str:
    splits = {family.split for family in run.families}
    if splits & {"development", "confirmation"}:
        return builtin.CONCEPTS
    if splits & {"discovery", "holdout"}:
        return builtin.WORDNET
    return Path(run.settings.families or "given in Python").name


class Audit(Worded):
    """The absorption score and health, measured at once; the paper's statistic waits until read.

    `score` has the former's measures, and `measures` all of those in `summary.json`.
    """

    kind = "audit"

    def __init__(self, run: Experiment, name: str | None = None) -> None:
        self.experiment, self.dictionary, self.omitted = run, run.dictionary, run.omitted
        dictionary, settings = run.dictionary, run.settings
        self.name = name or f"{dictionary.name} at {run.site.hook}"
        self.letters = settings.families == builtin.FIRST_LETTER
        self.health = health = run.health()
        self.result: Any = first_letter(dictionary, settings) if self.letters else run.absorption()
        fit = {"fvu": health.fvu, "l0": health.l0, "dead": health.dead}
        self.score = _plain({**self.result.measures, **fit})
        self._correlated = not self.letters and len(run.families) >= FEWEST_FAMILIES
        if run.site.model.loaded:  # it may be changed or freed before the rest is read
            _ = self.words
            if self._correlated and dictionary.width > health.tokens:
                samples([run.site], settings, at_least=dictionary.width)  # for the controls

    @cached_property
    def words(self) -> pd.DataFrame:
        """What `words.csv` holds. `token` is the one that was read, if the word has several."""
        table: pd.DataFrame = self.result.words
        last_piece = load_tokenizer(self.experiment.site.model).last_piece
        return table.assign(token="" if self.letters else table["word"].map(last_piece))

    @cached_property
    def ranked(self) -> pd.DataFrame:
        """The families' scores, the worst first."""
        return self.result.families.sort_values(["absorption", "miss_rate"], ascending=False)

    @cached_property
    def families(self) -> pd.DataFrame:
        """What `families.csv` holds."""
        run, table = self.experiment, self.result.families
        if self.letters:
            return table
        gaps = run.gaps()
        return table.join(gaps[gaps.columns.difference(table.columns, sort=False)]).assign(
            consensus=consensus(strongest_latents(run.codes(), len(run.words)), run.layout)[1],
            shared_share=shared_shares(run.word_codes, run.layout),
        )

    @cached_property
    def evidence(self) -> GapEvidence | None:
        return self.experiment.gap_evidence() if self._correlated else None

    @cached_property
    def nulls(self) -> SiblingNulls | None:
        return self.experiment.nulls() if self._correlated else None

    @property
    def measures(self) -> Mapping[str, Any]:
        return _Measures(self.score, lambda: self._every_measure)

    @cached_property
    def _every_measure(self) -> dict[str, Any]:
        found: dict[str, float] = {}
        gap = self.evidence
        parts = {"statistic": gap.statistics, "difference": gap.differences} if gap else {}
        for measure, estimates in parts.items():
            for source, e in estimates.items():
                name = measure if source == "SAE" else f"{source.split()[0]}_{measure}"
                found |= {name: e.value, f"{name}_low": e.low, f"{name}_high": e.high}
        if self.nulls:
            found |= {"fixed_p": self.nulls.fixed_p, "recomputed_p": self.nulls.recomputed_p}
        return self.score | _plain(found)

    @property
    def bands(self) -> pd.DataFrame:
        """The paper's statistic for the SAE, its controls and its nulls, with 95% ranges."""
        statistics = self.evidence.statistics if self.evidence else {}
        rows: list[Any] = [(name, e.value, *e.interval) for name, e in statistics.items()]
        if self.nulls:
            nulls = {"fixed-boundary": self.nulls.fixed, "recomputed": self.nulls.recomputed}
            rows += [(f"{n} null", *np.quantile(x, [0.5, 0.025, 0.975])) for n, x in nulls.items()]
        return pd.DataFrame(rows, columns=["source", "value", "low", "high"])

    @cached_property
    def charts(self) -> dict[str, Any]:
        """Altair charts: `absorption`, `gap`, `statistic` and `nulls`, as far as they exist."""
        worst = self.ranked.dropna(subset="absorption").head(15)
        rows = worst.rename(columns={"family": "row", "absorption": "value"})[["row", "value"]]
        rows = rows.assign(source="SAE", low=np.nan, high=np.nan)
        found: dict[str, Any] = {"absorption": charts.interval_plot(rows, "absorption")}
        if not self.letters:
            found["gap"] = charts.gap_scatter(self.families)
        bands, axis = self.bands, "partial correlation of boundary and gap"
        if self.evidence:
            found["statistic"] = charts.interval_plot(bands[:3].assign(row="statistic"), axis)
        if self.nulls:
            nulls = bands[3:].assign(row="null")
            palette = dict(zip(nulls["source"], [charts.CONTROL, charts.ACCENT], strict=True))
            found["nulls"] = charts.interval_plot(nulls, axis, palette, self.nulls.observed)
        return found

    @cached_property
    def summary(self) -> dict[str, Any]:
        """What `summary.json` holds."""
        run, dictionary, settings = self.experiment, self.dictionary, self.experiment.settings
        templates = list(self.result.templates if self.letters else run.templates)
        members = sorted(self.words[["family", "word"]].to_numpy().tolist())
        return {
            "format": 2,
            "name": self.name,
            "verdict": self.verdict,
            "explanation": self.explanation,
            "dictionary": {
                "model": run.site.model.label,
                "hook": run.site.hook,
                **{key: getattr(dictionary, key) for key in ("architecture", "width", "budget")},
                "seed": (dictionary.recipe or {}).get("seed"),
            },
            "measures": self._every_measure,
            "omitted": [vars(omission) for omission in self.omitted],
            "parameters": settings.model_dump(mode="json", include=_RECORDED),
            "provenance": {
                "task": "first letters" if self.letters else "concepts",
                "families": _families_label(run),
                "families_hash": digest(members),
                "templates": templates,
                "templates_hash": digest(sorted(templates)),
                "corpus": Corpus(settings.corpus).label,
                "corpus_hash": digest(Corpus(settings.corpus)),
                "bos": run.site.bos,
                "recipe": dictionary.recipe,
                **provenance([dictionary]),
                "packages": package_versions(),
            },
        }

    @undisturbed()
    def save(self, out: str | Path | Outputs) -> Path:
        """Write the report, its tables and its summary to a folder. Returns the report's path."""
        out = out if isinstance(out, Outputs) else Outputs(out, FILES)
        files = {FAMILIES: as_csv(self.families), WORDS: as_csv(self.words)}
        if self.letters and self.result.saebench:
            files[SAEBENCH] = json.dumps(self.result.saebench, indent=1) + "\n"
        summary = json.dumps(self.summary, indent=1) + "\n"
        drawn = list(pictures(self.ranked, self.words, self.result.firing))
        page = render("audit", title=f"Audit of {self.name}", of=self, pictures=drawn)
        out.replace({REPORT: page, **files, SUMMARY: summary})
        return out.folder / REPORT


@undisturbed()
def audit(
    sae: Any, out: str | Path | None = None, *, name: str | None = None, **options: Any
) -> Audit:
    """Measure whether an SAE absorbs, and where. With `out`, write the report to that folder.

    `sae` is a folder, `RELEASE:ID`, `OWNER/REPO:FOLDER`, or an object with `encode`, `decode` and
    `W_dec`; `name` is what the report calls it. `options` are those of `hipace audit`. Here `model`
    may also be a loaded model, `families` a dict of lists, and `templates` a list.
    """
    refuse_unknown(options, [key for key in Settings.model_fields if key not in _NOT_OPTIONS])
    loaded = {
        key: options.pop(key)
        for key in ("model", "families", "templates")
        if not isinstance(options.get(key), str | Path | None)
    }
    options = {key: str(v) if isinstance(v, Path) else v for key, v in options.items()}
    settings, model = validated(Settings, options), loaded.pop("model", None)
    inputs = builtin.inputs(settings, **loaded, default=builtin.CONCEPTS)
    letters = inputs.families == builtin.FIRST_LETTER
    if letters and (settings.templates or "templates" in loaded):
        raise HipaceError("first-letter uses SAEBench's own prompts. Give no templates with it.")
    if settings.max_words and not letters:
        raise HipaceError("max_words is for first-letter alone. Unset it.")
    Corpus(settings.corpus)  # refuses a missing file
    outputs = None if out is None else Outputs(out, FILES, options.values())
    with holding_models():
        if isinstance(sae, str) and sae in NAMED:  # before it is trained or downloaded
            inputs.require_room(chosen_sites(settings, [6], model=model))
        dictionary = load_dictionary(sae, settings, model)
        inputs.require_room([dictionary.site])
        checked(dictionary, settings)
        if letters:
            report = Audit(Experiment(dictionary, [], [], settings), name)
        else:
            report = Audit(Experiment.of([dictionary], settings, inputs)[0], name)
        if outputs:
            report.save(outputs)
    return report
