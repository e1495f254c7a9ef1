"""The audit's and the comparison's pages: one HTML file each, which draws with no script."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from hipace_utils.metrics.gap import FEWEST_FAMILIES
from hipace_utils.report.display import ESTIMATOR_NAMES, listed
from hipace_utils.saes.health import UNFIT

_MOST = {"families": 300, "words": 30, "main": 3, "absorbers": 12}


class Axis:
    """Round ticks that span some values, and a value's place among them as a percentage."""

    def __init__(self, values: Iterable[Any], log: bool = False) -> None:
        self._scale = (lambda x: np.log2(max(x, 0.5))) if log else float
        places = [self._scale(x) for x in values if pd.notna(x) and np.isfinite(x)] or [0.0]
        low, high = min(places), max(places)
        least = max((high - low) / 5, 1 if log else 0.001)
        steps = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(least))
        step = steps[steps >= least][0]
        first = np.floor(low / step)
        self._ticks = np.arange(first, max(np.ceil(high / step), first + 1) + 1) * step
        self.ticks = 2**self._ticks if log else self._ticks

    def at(self, value: float, ends: tuple[int, int] = (0, 100)) -> str:
        return f"{np.interp(self._scale(value), self._ticks[[0, -1]], ends):.2f}%"

    def down(self, value: float) -> str:
        return self.at(value, (100, 0))


@dataclass(frozen=True)
class Picture:
    """A family's worst words, its latents with their roles, and how often each fires on each.

    `rest` is, for each word, the largest share among the main latents that are not listed.
    """

    family: dict[str, Any]
    words: list[dict[str, Any]]
    latents: dict[int, str]
    shares: dict[tuple[str, int], float]
    rest: dict[str, float]


def pictures(ranked: pd.DataFrame, words: pd.DataFrame, firing: pd.DataFrame) -> Iterator[Picture]:
    worst_first = words.sort_values(["absorption", "missed"], ascending=False).groupby("family")
    for family in ranked.query("status == 'latent'").head(_MOST["families"]).to_dict("records"):
        shown = worst_first.get_group(family["family"]).head(_MOST["words"])
        rows = firing[firing["family"] == family["family"]]
        main = [int(latent) for latent in family["latents"].split(",")]
        latents = dict.fromkeys(main[: _MOST["main"]], "main")
        for latent in shown["absorber"].dropna().unique()[: _MOST["absorbers"]]:
            latents.setdefault(int(latent), "main" if latent in main else "absorber")
        shares = rows.set_index(["word", "latent"])["share"].to_dict()
        unlisted = rows[rows["latent"].isin(set(main) - set(latents))]
        rest = unlisted.groupby("word")["share"].max().to_dict()
        yield Picture(family, shown.to_dict("records"), latents, shares, rest)


def number(value: Any, digits: int = 3) -> str:
    """A dash for a missing value, a real minus, and text as it is."""
    if pd.isna(value):
        return "–"
    if isinstance(value, str):
        return value
    whole = isinstance(value, int | np.integer)
    return f"{value:,}" if whole else f"{value:z.{digits}f}".replace("-", "−")


def some(names: Iterable[object], most: int = 4) -> str:
    """The names in prose, the last of many as a count."""
    every = list(names)
    rest = f"{len(every) - most + 1:,} more"
    return listed([*every[: most - 1], rest] if len(every) > most else every)


_PAGES = Environment(
    loader=PackageLoader(__package__), autoescape=select_autoescape(), undefined=StrictUndefined
)
_PAGES.globals.update(Axis=Axis, unfit=UNFIT, fewest=FEWEST_FAMILIES, estimators=ESTIMATOR_NAMES)
_PAGES.tests["known"] = pd.notna
_PAGES.filters.update(number=number, some=some)
_PAGES.filters["tick"] = lambda value: f"{value:zg}".replace("-", "−")
_PAGES.filters["percent"] = lambda share, digits=1: f"{share:.{digits}%}"


def render(template: str, **content: Any) -> str:
    """A page in which users' text stays text."""
    return _PAGES.get_template(f"{template}.html").render(content)


class Worded:
    """A result whose verdict, explanation and notices are worded in `sentences.txt`."""

    kind: ClassVar[str]

    def _said(self, part: str) -> str:
        macros = _PAGES.get_template("sentences.txt").module
        return str(getattr(macros, f"{self.kind}_{part}")(self))

    @property
    def verdict(self) -> str:
        return " ".join(self._said("verdict").split())

    @property
    def explanation(self) -> str:
        return " ".join(self._said("explanation").split())

    @property
    def notices(self) -> list[str]:
        return [" ".join(n.split()) for n in self._said("notices").split("\n\n") if n.strip()]

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.verdict, self.explanation, *self.notices]))
