"""`make pdf`: the theory and proof chapters as a PDF handout, printed by Chromium."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat

from hipace_utils import sources
from hipace_utils.cli.main import reported
from hipace_utils.errors import HipaceError
from hipace_utils.outputs import Outputs
from hipace_utils.report.site import run_jupyter_book

_CHAPTERS = ("theory", "proof")
_WITH_SOLUTIONS = {"handout.pdf": False, "handout-with-solutions.pdf": True}
_COVER = """# Feature absorption in sparse autoencoders

A lesson on when one shared parent direction is cheaper than separate child features, and the
proofs behind it. The figures are live in the HiPACE book.
"""
_QUIET = ["--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"]


def _for_paper(chapter: str, target: Path, solutions: bool) -> None:
    """Without folded code, checks that await an answer, or links to other chapters."""
    notebook = nbformat.read(sources.BOOK / "executed" / f"{chapter}.ipynb", as_version=4)
    cells = []
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        if "solution" in tags and not solutions:
            continue
        if "exercise" in tags:
            cell.outputs = []
        cell.metadata["tags"] = ["remove-input" if tag == "hide-input" else tag for tag in tags]
        cell.source = cell.source.replace("<details>", "<details open>")
        cells.append(cell)
    notebook.cells = cells
    text = re.sub(r"\[([^\[\]]+)\]\(\w+\.ipynb[^)]*\)", r"\1", nbformat.writes(notebook))
    target.write_text(text, encoding="utf-8")


def handout(solutions: bool) -> bytes:
    if not (browser := shutil.which(os.environ.get("HIPACE_CHROMIUM", "chromium"))):
        raise HipaceError("Chromium is not on the path. Install it, or set HIPACE_CHROMIUM.")
    with TemporaryDirectory() as scratch:
        source = Path(scratch) / "source"
        shutil.copytree(sources.BOOK / "_static", source / "_static")
        shutil.copy(sources.ROOT / "_config.yml", source)
        (source / "index.md").write_text(_COVER)
        files = "".join(f"- file: {chapter}\n" for chapter in _CHAPTERS)
        (source / "_toc.yml").write_text(f"format: jb-book\nroot: index\nchapters:\n{files}")
        for chapter in _CHAPTERS:
            _for_paper(chapter, source / f"{chapter}.ipynb", solutions)
        page = run_jupyter_book(source, "singlehtml") / "index.html"
        options = [
            *["--headless", *_QUIET, *["--no-sandbox"] * (os.geteuid() == 0)],
            f"--user-data-dir={scratch}/profile",
            "--no-pdf-header-footer",
            "--virtual-time-budget=30000",
            f"--print-to-pdf={scratch}/handout.pdf",
        ]
        done = subprocess.run([browser, *options, page.as_uri()], capture_output=True, text=True)
        if done.returncode:
            raise HipaceError(f"Chromium could not print the handout:\n{done.stderr[-1000:]}")
        return Path(scratch, "handout.pdf").read_bytes()


def print_handouts(folder: Path) -> None:
    out = Outputs(folder, _WITH_SOLUTIONS)
    for name, solutions in _WITH_SOLUTIONS.items():
        print(out.write(name, handout(solutions)))


if __name__ == "__main__":
    sys.exit(reported(lambda: print_handouts(Path(sys.argv[1]))))
