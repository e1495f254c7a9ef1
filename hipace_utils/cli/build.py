"""`hipace build`: execute the chapters, then build the site.

Everything is made in a draft folder and moved into place at the end, so a failed build leaves the
earlier site and results whole.
"""

import json
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hipace_utils import sources
from hipace_utils.cli.execution import checked_parameters, execute
from hipace_utils.errors import HipaceError
from hipace_utils.model.info import MLP
from hipace_utils.progress import announce
from hipace_utils.report.site import build_site
from hipace_utils.saes.locating import chosen_sites, named_dictionaries
from hipace_utils.settings import PAPER_LAYERS, Settings

PARTS = ("executed", "results", "html")
_MARK = ".hipace-build"


def _train_together(settings: Settings) -> None:
    """The chapters' five local dictionaries, from one pass of the model in place of two."""
    if settings.dictionary == "local" and settings.layer is None and settings.hook is None:
        sites = chosen_sites(settings, PAPER_LAYERS) + chosen_sites(settings, [6], MLP)
        named_dictionaries(sites, settings)


def _execute_all(draft: Path, parameters: Mapping[str, Any]) -> None:
    seconds = {}
    for number, chapter in enumerate(sources.CHAPTERS, 1):
        announce(f"[{number}/{len(sources.CHAPTERS)}] Executing {chapter}")
        started = time.perf_counter()
        if chapter == "rq2":
            _train_together(Settings(**parameters))
        values = {**parameters, "results_dir": str(draft / "results")}
        execute(chapter, draft / "executed" / f"{chapter}.ipynb", values)
        seconds[chapter] = round(time.perf_counter() - started)
    (draft / "executed" / "seconds.json").write_text(json.dumps(seconds, indent=1) + "\n")


def _build(out: Path, no_execute: bool, parameters: Mapping[str, Any]) -> None:
    draft = out / ".draft"
    shutil.rmtree(draft, ignore_errors=True)
    if no_execute:
        for part in ("executed", "results"):
            shutil.copytree(sources.BOOK / part, draft / part)
    else:
        _execute_all(draft, parameters)
    announce("Building the site")
    build_site(draft)
    for part in PARTS:
        if (out / part).exists():
            (out / part).rename(draft / f"earlier-{part}")
        (draft / part).rename(out / part)
    (out / _MARK).write_text("published" if no_execute else "executed")
    shutil.rmtree(draft)


def was_executed(out: Path) -> bool:
    """Whether `out` holds results of its own, and not a copy of the published ones."""
    return (out / _MARK).exists() and (out / _MARK).read_text() == "executed"


def main(out: Path, no_execute: bool, parameters: Sequence[Sequence[str]], **options: str) -> None:
    values = checked_parameters(parameters, options, sources.CHAPTERS)
    if "results_dir" in values:
        raise HipaceError("A build writes its results to DIR/results. Use --out, not results_dir.")
    if no_execute and values:
        raise HipaceError("--no-execute shows the published results, so it takes no parameters.")
    occupied = [part for part in PARTS if any((out / part).glob("*"))]
    if occupied and not (out / _MARK).exists():
        raise HipaceError(
            f"{out / occupied[0]} holds files that no build wrote, and a build would replace them. "
            "Choose another --out."
        )
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", timeout=0):
            _build(out.absolute(), no_execute, values)
    except Timeout:
        raise HipaceError(f"Another build is writing to {out}. Wait, or use --out.") from None
    print(f"The book is at {out / 'html' / 'index.html'}")
