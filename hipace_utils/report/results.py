"""The notebooks' results files, and their spread over seeds: schemas, reading, values as text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from hipace_utils import sources
from hipace_utils.errors import HipaceError
from hipace_utils.stats import LEVEL, Estimate

Verdict = Literal["reproduced", "differs", "not tested"]
SEEDS_FILE = "seeds.json"


def number(value: float | None) -> str:
    """A value at the precision that a reader can use, with a real minus sign."""
    if value is None:
        return "–"
    size = abs(value)
    digits = 0 if float(value).is_integer() else 1 if size >= 10 else 2 if size >= 0.1 else 3
    return (f"{value:.1g}" if 0 < size < 0.001 else f"{value:.{digits}f}").replace("-", "−")


def span(interval: tuple[float, float] | None) -> str:
    return f"[{number(interval[0])}, {number(interval[1])}]" if interval else ""


class Control(BaseModel):
    """How a claim fared against one control."""

    name: str
    survives: bool
    difference: float | None = None
    interval: tuple[float, float] | None = None
    p: float | None = None

    @classmethod
    def paired(cls, name: str, difference: Estimate, claimed: Literal[-1, 1]) -> "Control":
        """From ours minus the control's: survives if the interval lies on the claimed side."""
        survives = difference.low > 0 if claimed > 0 else difference.high < 0
        return cls(
            name=name, survives=survives, difference=difference.value, interval=difference.interval
        )

    @classmethod
    def null(cls, name: str, p: float) -> "Control":
        return cls(name=name, survives=p <= LEVEL, p=p)


class Result(BaseModel):
    """One claim of the paper, or one finding of ours (`beyond.*`, which has no verdict to give)."""

    id: str
    text: str
    paper: float | None = None
    value: float | None = None
    interval: tuple[float, float] | None = None
    n: int | None = None
    verdict: Verdict = "not tested"
    basis: str | None = None
    dictionary: str | None = None
    exploratory: bool = False
    controls: list[Control] = []
    evidence: dict[str, Any] = {}
    figure: str | None = None

    @property
    def is_finding(self) -> bool:
        return self.id.startswith("beyond.")

    @property
    def survives(self) -> bool | None:
        return all(control.survives for control in self.controls) if self.controls else None

    @property
    def ours(self) -> str:
        return number(self.value) + (f" of {self.n}" if self.evidence.get("counts") else "")

    @property
    def quoted(self) -> str:
        """The paper's value, with the digits that it gives."""
        return "–" if self.paper is None else f"{self.paper:g}".replace("-", "−")


class Results(BaseModel):
    format: Literal[1] = 1
    parameters: dict[str, Any]
    provenance: dict[str, Any]
    claims: list[Result]


def read_results(path: Path) -> Results:
    try:
        return Results.model_validate_json(path.read_bytes())
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise HipaceError(f"{path} is not a results file of format 1: {reason}.") from None


def load_all(folder: Path) -> dict[str, Results]:
    paths = {chapter: folder / f"{chapter}.json" for chapter in sources.CHAPTERS}
    return {chapter: read_results(path) for chapter, path in paths.items() if path.exists()}


class Spread(BaseModel):
    """One result's value, verdict and control outcome under each seed."""

    values: list[float]
    verdicts: list[Verdict]
    survives: list[bool | None]

    @property
    def width(self) -> float:
        return max(self.values) - min(self.values)


class Seeds(BaseModel):
    seeds: list[int] = []
    claims: dict[str, Spread] = {}


def gather(runs: Mapping[int, Mapping[str, Result]]) -> Seeds:
    """The spread of the results that every seed's run measured."""
    spreads = {}
    for id in next(iter(runs.values())):
        found = [run[id] for run in runs.values() if id in run]
        values = [result.value for result in found if result.value is not None]
        if len(values) == len(runs):
            spreads[id] = Spread(
                values=values,
                verdicts=[result.verdict for result in found],
                survives=[result.survives for result in found],
            )
    return Seeds(seeds=list(runs), claims=spreads)


def read_seeds(results: Path) -> Seeds:
    path = results / SEEDS_FILE
    return Seeds.model_validate_json(path.read_bytes()) if path.exists() else Seeds()


def plain_line(result: Result) -> str:
    """A result on one line, for a terminal."""
    ours = f"{result.ours} {span(result.interval)}"
    notes: list[str] = [] if result.is_finding else [result.verdict]
    notes += [f"paper {result.quoted}"] * (result.paper is not None)
    notes += ["exploratory"] * result.exploratory
    if result.survives is not None:
        notes.append("survives its control" if result.survives else "does not survive its control")
    return f"{result.id:<38} {ours:<24} {'; '.join(notes)}".rstrip()
