"""From executed notebooks and the book's pages to a site, with Jupyter Book."""

import base64
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import nbformat
from nbstripout import strip_output

from hipace_utils import sources
from hipace_utils.errors import HipaceError
from hipace_utils.report.display import VEGA_LITE

SAMPLE = "audit-report/report.html"
_VOLATILE = [
    "metadata.papermill",
    "metadata.widgets",
    "metadata.language_info.version",
    "cell.metadata.papermill",
    "cell.metadata.execution",
]


def _injected(cell: Any) -> bool:
    return "injected-parameters" in cell.metadata.get("tags", [])


def cleaned(path: Path) -> Any:
    """An executed notebook, fit to show and to commit: no timestamps, paths or progress bars."""
    notebook = nbformat.read(path, as_version=4)
    given = notebook.metadata.get("papermill", {}).get("parameters", {})
    lines = [f"{name} = {value!r}" for name, value in given.items() if not name.endswith("_dir")]
    for cell in notebook.cells:
        if _injected(cell) and lines:
            cell.source, cell.id = "\n".join(["# Parameters", *lines]), "injected-parameters"
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    notebook.cells = [cell for cell in notebook.cells if lines or not _injected(cell)]
    return strip_output(
        notebook, keep_output=True, keep_count=False, keep_id=True, extra_keys=_VOLATILE
    )


def cell_sources(path: Path) -> list[str]:
    """The code and prose of a notebook, as its author wrote them."""
    return [cell.source for cell in nbformat.read(path, as_version=4).cells if not _injected(cell)]


def figure(path: Path, name: str) -> dict[str, Any]:
    """An executed notebook's named figure, by media type."""
    cells = nbformat.read(path, as_version=4).cells
    bundles = (output.get("data", {}) for cell in cells for output in cell.get("outputs", []))
    return {data[VEGA_LITE]["usermeta"]["name"]: data for data in bundles if VEGA_LITE in data}[
        name
    ]


def picture(path: Path, name: str) -> bytes:
    return base64.b64decode(figure(path, name)["image/png"])


def run_jupyter_book(source: Path, builder: str = "html") -> Path:
    """Build with warnings as errors, and return the folder that holds the pages."""
    launch = "from jupyter_book.cli.main import main; main()"
    options = ["--warningiserror", "--keep-going", "--quiet", "--builder", builder]
    done = subprocess.run(
        [sys.executable, "-c", launch, "build", str(source), *options],
        capture_output=True,
        text=True,
        env={**os.environ, "NO_COLOR": "1"},
    )
    if done.returncode:
        said = [line for line in done.stderr.splitlines() if "WARNING" in line or "ERROR" in line]
        raise HipaceError("Jupyter Book failed:\n" + ("\n".join(said) or done.stderr[-3000:]))
    return source / "_build" / builder


def build_site(build: Path) -> None:
    """Turn `build/executed` and `build/results` into `build/html`."""
    source = build / "source"
    built = shutil.ignore_patterns("executed", "results", ".hipace-*")
    shutil.copytree(sources.BOOK, source, ignore=built)
    shutil.copytree(build / "results", source / "results")
    shutil.copy(build / "executed" / "seconds.json", source / "seconds.json")
    for name in ("_config.yml", "_toc.yml"):
        shutil.copy(sources.ROOT / name, source)
    for chapter in sources.CHAPTERS:
        notebook = cleaned(build / "executed" / f"{chapter}.ipynb")
        nbformat.write(notebook, source / f"{chapter}.ipynb")
    run_jupyter_book(source).rename(build / "html")
    if (sample := build / "results" / SAMPLE).exists():
        shutil.copy(sample, build / "html" / "sample-report.html")
