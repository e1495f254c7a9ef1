"""How each result moves with the dictionary seed, and when a rerun counts as the published one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from hipace_utils.report.results import Result, Verdict, number

SEEDS_FILE = "seeds.json"
SEED_RANGES = 2
SMALLEST_SHARE = 0.02
FLOOR = 0.01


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


@dataclass(frozen=True)
class Comparison:
    id: str
    detail: str
    fault: str | None = None

    def __str__(self) -> str:
        return f"{'DIFFERS' if self.fault else 'ok':<8}{self.id:<44}{self.detail}"


def allowed_range(published: Result, value: float, spread: Spread | None) -> tuple[float, float]:
    """Another processor rounds differently, which for training is like another seed.

    So a value may lie within twice its range over the seeds, or within its own interval.
    """
    slack = max(SEED_RANGES * spread.width if spread else 0, SMALLEST_SHARE * abs(value), FLOOR)
    low, high = published.interval or (value, value)
    return min(low, value - slack), max(high, value + slack)


def _compare_one(ours: Result, published: Result, spread: Spread | None) -> Comparison:
    detail = f"{number(ours.value)}, published {number(published.value)}"
    if ours.value is None or published.value is None:
        same = ours.value == published.value
        return Comparison(ours.id, detail, None if same else "tested in only one of the two")
    low, high = allowed_range(published, published.value, spread)
    detail += f", allowed {number(low)} to {number(high)}"
    if not low <= ours.value <= high:
        return Comparison(ours.id, detail, detail)
    if ours.verdict == published.verdict:
        return Comparison(ours.id, detail)
    # A verdict may flip when its value is near the criterion's edge, but not while it stays put.
    flip = f"the verdict is {ours.verdict!r}, and was published as {published.verdict!r}"
    unmoved = (ours.value, ours.interval) == (published.value, published.interval)
    return Comparison(ours.id, f"{detail}; {flip}", flip if unmoved else None)


def compare(
    built: Sequence[Result], published: Sequence[Result], spreads: Mapping[str, Spread]
) -> Iterator[Comparison]:
    ours, theirs = ({result.id: result for result in side} for side in (built, published))
    for id in theirs | ours:
        if id in ours and id in theirs:
            yield _compare_one(ours[id], theirs[id], spreads.get(id))
        else:
            missing = "not in the build" if id in theirs else "not published"
            yield Comparison(id, missing, missing)
