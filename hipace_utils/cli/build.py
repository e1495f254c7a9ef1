"""`hipace build` and `hipace verify`: the whole book.

A build is made in a draft folder and moved into place at the end, so a failed one leaves the
earlier site and results whole.
"""

import json
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hipace_utils import sources
from hipace_utils.cli.run import checked_parameters, execute
from hipace_utils.errors import HipaceError
from hipace_utils.model.info import MLP
from hipace_utils.outputs import BUILD_MARK, BUILD_PARTS, Outputs, files_in
from hipace_utils.progress import announce
from hipace_utils.report.results import Results, load_all
from hipace_utils.report.site import build_site, cell_sources
from hipace_utils.report.verification import compare, read_seeds
from hipace_utils.saes.loading import chosen_sites, named_dictionaries
from hipace_utils.settings import PAPER_LAYERS, Settings

_FREE = ("device", "batch_size")


def was_executed(out: Path) -> bool:
    """Whether `out` holds results of its own, and not a copy of the published ones."""
    return (out / BUILD_MARK).is_file() and (out / BUILD_MARK).read_bytes().strip() == b"executed"


def _train_together(settings: Settings) -> None:
    """The chapters' five local dictionaries, from one pass of the model in place of two."""
    if settings.dictionary == "local" and settings.layer is None and settings.hook is None:
        sites = chosen_sites(settings, PAPER_LAYERS) + chosen_sites(settings, [6], MLP)
        named_dictionaries(sites, settings)


def _execute_all(draft: Path, parameters: Mapping[str, Any]) -> None:
    executed, seconds = Outputs(draft / "executed", ["**"]), {}
    for number, chapter in enumerate(sources.CHAPTERS, 1):
        announce(f"[{number}/{len(sources.CHAPTERS)}] Executing {chapter}")
        started = time.perf_counter()
        if chapter == "rq2":
            _train_together(Settings(**parameters))
        values = {**parameters, "results_dir": str(draft / "results")}
        execute(sources.notebook_path(chapter), executed, values)
        seconds[chapter] = round(time.perf_counter() - started)
    executed.write("seconds.json", json.dumps(seconds, indent=1) + "\n")


def build(out: Path, no_execute: bool, parameters: Sequence[Sequence[str]], **options: str) -> None:
    notebooks = map(sources.notebook_path, sources.CHAPTERS)
    values = checked_parameters(parameters, options, notebooks)
    if "results_dir" in values:
        raise HipaceError("A build writes its results to DIR/results. Use --out, not results_dir.")
    if no_execute and values:
        raise HipaceError("--no-execute shows the published results, so it takes no parameters.")
    site_only = no_execute and was_executed(out)
    mark = Outputs(out, [BUILD_MARK])
    parts = {
        name: Outputs(out / name, ["**"], values.values())
        for name in (["html"] if site_only else BUILD_PARTS)
    }
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".hipace-lock").acquire(timeout=0)
    except Timeout:
        raise HipaceError(f"Another build is writing to {out}. Wait, or use --out.") from None
    with lock:
        draft = out.absolute() / ".hipace-draft"
        shutil.rmtree(draft, ignore_errors=True)
        if no_execute:
            for name in ("executed", "results"):
                shutil.copytree(sources.BOOK / name, draft / name)
        else:
            _execute_all(draft, values)
        announce("Building the site")
        build_site(draft)
        for name, part in parts.items():
            part.replace({file: draft / name / file for file in files_in(draft / name)})
        if site_only:
            announce(f"The site shows the published results. Your own stay in {out / 'results'}.")
        else:
            mark.write(BUILD_MARK, "published\n" if no_execute else "executed\n")
        shutil.rmtree(draft)
    print(f"The book is at {out / 'html' / 'index.html'}")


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


def verify(folder: Path) -> None:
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
