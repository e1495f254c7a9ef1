"""`hipace verify`: compare a build with the published results, claim by claim."""

from collections.abc import Iterator
from pathlib import Path

from hipace_utils import sources
from hipace_utils.errors import HipaceError
from hipace_utils.report.executed import cell_sources
from hipace_utils.report.front_page import load_all
from hipace_utils.report.results import Results
from hipace_utils.report.seeds import read_seeds
from hipace_utils.report.verification import compare

_FREE = ("device", "batch_size")


def _stale_notebooks() -> Iterator[str]:
    for chapter in sources.CHAPTERS:
        published = sources.BOOK / "executed" / f"{chapter}.ipynb"
        if cell_sources(published) != cell_sources(sources.notebook_path(chapter)):
            yield f"{chapter}: the published notebook's code or prose is not today's"


def _other_settings(ours: Results, published: Results) -> Iterator[str]:
    for name, value in published.parameters.items():
        if name not in _FREE and ours.parameters.get(name) != value:
            yield f"{name} is {ours.parameters.get(name)!r}, and was published as {value!r}"
    if ours.provenance.get("lock_hash") != published.provenance.get("lock_hash"):
        yield "the lock is not the published one"


def main(folder: Path) -> None:
    built = load_all(folder / "results") or load_all(folder)
    if not built:
        raise HipaceError(f"{folder} holds no results. Make some with: hipace build --out {folder}")
    spreads = read_seeds(sources.BOOK / "results").claims
    faults = list(_stale_notebooks())
    compared = 0
    for chapter, published in load_all(sources.BOOK / "results").items():
        if chapter not in built:
            faults.append(f"{chapter}: the build has no results for it")
            continue
        faults += [f"{chapter}: {text}" for text in _other_settings(built[chapter], published)]
        for comparison in compare(built[chapter].claims, published.claims, spreads):
            print(comparison)
            compared += 1
            faults += [f"{comparison.id}: {comparison.fault}"] * bool(comparison.fault)
    if faults:
        raise HipaceError("The build and the published book disagree.\n  " + "\n  ".join(faults))
    print(f"All {compared} results agree with the published ones.")
