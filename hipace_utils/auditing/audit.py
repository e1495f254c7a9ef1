"""`hipace audit` and `hipace_utils.audit`: evaluate any SAE."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from hipace_utils import cache
from hipace_utils.auditing.page import Audit
from hipace_utils.builtin import noun_families, noun_templates
from hipace_utils.errors import HipaceError
from hipace_utils.evaluation import family_test, statistic
from hipace_utils.evaluation.family_test import FamilyTest
from hipace_utils.families.family import Family, Omission
from hipace_utils.families.files import read_families, read_templates
from hipace_utils.metrics.consensus import consensus, shared_shares, strongest_latents
from hipace_utils.metrics.gap import FEWEST_FAMILIES, gap_statistic, statistic_difference
from hipace_utils.metrics.latents import SMALLEST_FAMILY, word_means
from hipace_utils.metrics.nulls import SiblingNulls
from hipace_utils.model.corpus import Corpus
from hipace_utils.model.info import Site, model_info
from hipace_utils.progress import announce
from hipace_utils.report.display import ESTIMATOR_NAMES, listed, signed
from hipace_utils.saes.dictionary import Dictionary
from hipace_utils.saes.health import Health
from hipace_utils.saes.locating import (
    NAMED,
    checked,
    control_dictionaries,
    health,
    named_dictionaries,
    own_dictionary,
)
from hipace_utils.settings import Estimator, Settings, refuse_unknown, validated
from hipace_utils.stats import Estimate
from hipace_utils.steps.family_test import family_test
from hipace_utils.steps.gaps import chosen_estimator, gap_table
from hipace_utils.steps.latents import latent_table
from hipace_utils.steps.nulls import sibling_nulls
from hipace_utils.steps.words import WordVectors, word_codes, word_vectors

_NOT_OPTIONS = ("dictionary", "results_dir", "report_dir")


def audit_dictionary(dictionary: Dictionary, settings: Settings) -> Audit:
    inputs = audit_inputs(settings)
    checked(dictionary, settings)
    families = inputs.families or noun_families(dictionary.site.model, settings)
    (vectors,) = word_vectors([dictionary.site], families, inputs.templates, settings)
    announce(f"Scoring {len(families):,} families")
    return Audit(
        dictionary=dictionary,
        settings=settings,
        health=health(dictionary, settings),
        families=family_table(dictionary, vectors, families, settings),
        test=family_test(dictionary, vectors, families, settings),
        gap=gap_evidence(dictionary, vectors, families, settings),
        omitted=inputs.omitted,
    )


def audit(sae: Any, out: str | Path | None = None, **options: Any) -> Audit:
    """Test an SAE for family structure, and find where it absorbs.

    `sae` is a folder in SAELens or sparsify format, `RELEASE:ID`, `OWNER/REPO:FOLDER` or an SAELens
    object. `options` are those of `hipace audit`: `model`, `hook`, `estimator`, `families`,
    `templates`, `corpus`, `draws`, `seed`, `preset`, `device`, `dtype` and `batch_size`. With
    `out`, the report is written to that folder.
    """
    refuse_unknown(options, [name for name in Settings.model_fields if name not in _NOT_OPTIONS])
    settings = validated(
        Settings, {n: str(v) if isinstance(v, Path) else v for n, v in options.items()}
    )
    folder = None if out is None else Path(out)
    audit_inputs(settings, folder)
    if folder and folder.exists() and not folder.is_dir():
        raise HipaceError(f"{folder} is a file. Give a folder for the report.")
    result = audit_dictionary(single_dictionary(sae, settings), settings)
    if folder:
        result.save(folder)
    return result


def main(sae: str, out: Path, **options: str) -> None:
    result = audit(sae, out, **options)
    print(f"{result.verdict} {result.explanation}")
    if result.omitted:
        first = result.omitted[0]
        print(f"Left out: {len(result.omitted)}, such as {first.item!r}: {first.reason}.")
    print(f"Report: {out / 'report.html'}")


@dataclass(frozen=True)
class Inputs:
    """`families` is None where WordNet's are to be used."""

    families: list[Family] | None
    templates: list[str]
    omitted: list[Omission]


@dataclass(frozen=True)
class GapEvidence:
    """The paper's statistic for the SAE and each control, their paired differences, and nulls."""

    estimator: Estimator
    statistics: dict[str, Estimate]
    differences: dict[str, Estimate]
    nulls: SiblingNulls | None


def audit_inputs(settings: Settings, out: Path | None = None) -> Inputs:
    """Read the user's files, so that a fault in one shows before any long work.

    The folder `out` will get a `families.csv`, which is also the natural name for a user's own.
    """
    if out and settings.families and settings.families.resolve() == out.resolve() / "families.csv":
        raise HipaceError(
            f"The results would overwrite your families file, {settings.families}. "
            "Choose another folder for the output."
        )
    Corpus(settings.corpus)
    families, dropped = read_families(settings.families) if settings.families else (None, [])
    templates, lines = (
        read_templates(settings.templates) if settings.templates else (noun_templates(), [])
    )
    return Inputs(families, templates, dropped + lines)


def default_site(settings: Settings) -> Site:
    """The hook or layer asked for, or else the residual stream after the middle layer."""
    model = model_info(settings.model)
    layer = model.n_layers // 2 if settings.layer is None else settings.layer
    return Site(model, settings.hook or model.hook(layer))


def single_dictionary(source: Any, settings: Settings) -> Dictionary:
    """The one dictionary that `source` stands for. It is not yet checked against its hook."""
    if isinstance(source, str) and source in NAMED:
        named = settings.model_copy(update={"dictionary": source})
        return named_dictionaries([default_site(settings)], named)[0]
    return own_dictionary(source, settings)


def _coding(
    dictionary: Dictionary, vectors: WordVectors, families: Sequence[Family], settings: Settings
) -> pd.DataFrame:
    def compute() -> pd.DataFrame:
        codes, layout = word_codes(dictionary, vectors, settings), vectors.layout(families)
        words = len(vectors.words)
        return pd.DataFrame(
            {
                "consensus": consensus(strongest_latents(codes, words), layout)[1],
                "shared_share": shared_shares(word_means(codes, words), layout),
            }
        )

    return cache.table("coding", 1, [dictionary.id, vectors.id, list(families)], compute)


def family_table(
    dictionary: Dictionary, vectors: WordVectors, families: Sequence[Family], settings: Settings
) -> pd.DataFrame:
    """One row a family: its gap, its latent with that latent's holes, and how it is coded."""
    gaps = gap_table(dictionary, vectors, families, chosen_estimator(dictionary.site, settings))
    latents = latent_table(dictionary, vectors, families, settings).drop(columns="family")
    coding = _coding(dictionary, vectors, families, settings)
    return pd.concat([gaps.drop(columns="children"), latents, coding, gaps["children"]], axis=1)


def gap_evidence(
    dictionary: Dictionary, vectors: WordVectors, families: Sequence[Family], settings: Settings
) -> GapEvidence | None:
    """None if there are too few families for a correlation."""
    if len(families) < FEWEST_FAMILIES:
        return None
    estimator = chosen_estimator(dictionary.site, settings)
    ours = gap_table(dictionary, vectors, families, estimator)
    controls = {
        name: gap_table(control, vectors, families, estimator)
        for name, control in control_dictionaries(dictionary, settings).items()
    }
    return GapEvidence(
        estimator,
        {name: gap_statistic(t, settings.seed) for name, t in {"SAE": ours, **controls}.items()},
        {name: statistic_difference(ours, t, settings.seed) for name, t in controls.items()},
        sibling_nulls(dictionary, vectors, families, estimator, settings),
    )


def measure_columns(name: str, source: str) -> list[str]:
    """`auc` and `token atoms` give `token_auc`, `token_auc_low` and `token_auc_high`."""
    key = name if source == "SAE" else f"{source.split()[0]}_{name}"
    return [key, f"{key}_low", f"{key}_high"]


def _columns(name: str, source: str, estimate: Estimate) -> dict[str, float]:
    return dict(
        zip(measure_columns(name, source), [estimate.value, *estimate.interval], strict=True)
    )


@dataclass(frozen=True, eq=False)
class Findings:
    """`test` and `gap` are None where there are too few families for them."""

    dictionary: Dictionary
    settings: Settings
    health: Health
    families: pd.DataFrame
    test: FamilyTest | None
    gap: GapEvidence | None
    omitted: list[Omission]

    @property
    def verdict(self) -> str:
        if self.test is None:
            return "Too few families to test."
        return "Family structure found." if self.test.fires else "No family structure shown."

    @property
    def explanation(self) -> str:
        if self.test is None:
            usable = int(self.families["auc"].notna().sum())
            return (
                f"The test needs {family_test.FEWEST_FAMILIES} families of at least "
                f"{SMALLEST_FAMILY} children, and there {'is' if usable == 1 else 'are'} {usable}. "
                "The table of families still holds."
            )
        test = self.test
        measured = (
            f"Over {test.auc.n} families, a latent chosen on half of a family finds the other half "
            f"with AUC {test.auc.value:.2f}, where 0.5 is chance. The hardest control, "
            f"{test.hardest}, reaches {test.controls[test.hardest].value:.2f}: a difference of "
            f"{test.effect} (one-sided p = {test.p:.2g})."
        )
        if test.fires:
            return f"{measured} So this SAE's latents group these words better than any control's."
        return (
            f"{measured} So on these families the SAE does not beat dictionaries that have no "
            "family atoms. The test is cautious: it can miss atoms that only some families have."
        )

    @property
    def setting(self) -> str:
        site, own = self.dictionary.site, self.settings.families
        return (
            f"{'A quick run: do not quote it. ' * self.settings.quick}"
            f"Dictionary: {self.dictionary.name} ({self.dictionary.architecture}). Model: "
            f"{site.model.label}, at {site.hook}, {'with' if site.bos else 'without'} BOS. "
            f"Families: {len(self.families):,} from {own.name if own else 'WordNet'}. Text for "
            f"health and controls: {Corpus(self.settings.corpus).label}."
        )

    @property
    def gap_reading(self) -> str:
        if self.gap is None:
            return (
                f"The gap statistic needs {statistic.FEWEST_FAMILIES} families, and there "
                f"{'is' if len(self.families) == 1 else 'are'} {len(self.families)}."
            )
        gap = self.gap
        controls = [f"{signed(gap.statistics[name].value)} for {name}" for name in gap.differences]
        beats = all(difference.high < 0 for difference in gap.differences.values())
        nulls = (
            f"Against shuffled families, p is {gap.nulls.recomputed_p:.2g}, or "
            f"{gap.nulls.fixed_p:.2g} if each keeps the real family's threshold."
            if gap.nulls
            else "These families overlap too much, or are too unequal, to be shuffled."
        )
        return (
            "The paper predicts that the gap falls as a family's threshold rises. With the "
            f"{ESTIMATOR_NAMES[gap.estimator]} as the parent direction, their correlation given "
            f"size is {gap.statistics['SAE']}. Dictionaries that learned nothing give "
            f"{listed(controls)}; the SAE is {'' if beats else 'not '}reliably more negative than "
            f"both. {nulls} The verdict does not rest on this statistic, which can be strongly "
            "negative with no family atoms at all."
        )

    @property
    def holes_reading(self) -> str:
        holes, prompts = self.families["holes"], self.families["prompts"].sum()
        return (
            "A hole is a prompt on which the family's latent is silent while other latents, its "
            f"absorbers, carry the family's direction. There are {holes.sum():,} in {prompts:,} "
            f"prompts, in {(holes > 0).sum():,} of the families. Holes mean little where the AUC "
            "is near 0.5, since that latent does not track the family in the first place."
        )

    @cached_property
    def measures(self) -> dict[str, Any]:
        """Every headline number, flat, as in `summary.json` and a sweep's table."""
        found: dict[str, Any] = {
            "fvu": self.health.fvu,
            "l0": self.health.l0,
            "dead": self.health.dead,
            "families": len(self.families),
            "hole_rate": float(self.families["holes"].sum() / self.families["prompts"].sum()),
        }
        if self.test:
            found |= {"family_p": self.test.p, **_columns("effect", "SAE", self.test.effect)}
            for source, estimate in {"SAE": self.test.auc, **self.test.controls}.items():
                found |= _columns("auc", source, estimate)
        if self.gap:
            for source, estimate in self.gap.statistics.items():
                found |= _columns("statistic", source, estimate)
            for source, estimate in self.gap.differences.items():
                found |= _columns("difference", source, estimate)
            if nulls := self.gap.nulls:
                found |= {"fixed_p": nulls.fixed_p, "recomputed_p": nulls.recomputed_p}
        return found
