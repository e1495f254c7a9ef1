"""For maintainers: the Makefile's `publish`, `seeds`, `studies` and `pdf`."""

import shutil
import sys
from pathlib import Path

import nbformat
from hipace_utils.commands import sweep

from hipace_utils import sources
from hipace_utils.cli.build import was_executed
from hipace_utils.cli.execution import execute
from hipace_utils.errors import HipaceError
from hipace_utils.report import seeds as spread
from hipace_utils.report.executed import cell_sources, cleaned, picture
from hipace_utils.report.front_page import load_all
from hipace_utils.report.handout import print_handout
from hipace_utils.report.results import replace_file

SEEDS = (0, 1, 2)


def publish(build: Path) -> None:
    """Copy a default build's notebooks and results into the book, with the README's figure."""
    if not was_executed(build):
        raise HipaceError(f"{build} is not an executed build. Run `make book` first.")
    for chapter, results in load_all(build / "results").items():
        source = sources.notebook_path(chapter)
        defaults = sources.declared_parameters(source)
        if changed := [
            name for name, value in results.parameters.items() if value != defaults[name]
        ]:
            raise HipaceError(f"Only a default build is published, and this one set {changed[0]}.")
        if cell_sources(build / "executed" / source.name) != cell_sources(source):
            raise HipaceError(f"{source.name} changed after this build. Run `make book` again.")
    results_folder, executed = sources.BOOK / "results", sources.BOOK / "executed"
    for file in results_folder.glob("*"):
        if file.name != spread.FILE:
            file.unlink()
    shutil.copytree(build / "results", results_folder, dirs_exist_ok=True)
    for chapter in sources.CHAPTERS:
        notebook = cleaned(build / "executed" / f"{chapter}.ipynb")
        replace_file(executed / f"{chapter}.ipynb", nbformat.writes(notebook) + "\n")
    shutil.copy(build / "executed" / "seconds.json", executed)
    (results_folder / "headline.png").write_bytes(picture(executed / "rq2.ipynb", "rq2-headline"))


def seeds(build: Path) -> None:
    """Run the chapters that train under three seeds, and record each result's spread."""
    runs = {}
    for seed in SEEDS:
        folder = build.absolute() / "seeds" / str(seed)
        for chapter in sources.CHAPTERS:
            if "dictionary_seed" in sources.declared_parameters(sources.notebook_path(chapter)):
                values = {"dictionary_seed": seed, "results_dir": str(folder)}
                execute(chapter, folder / f"{chapter}.ipynb", values)
        runs[seed] = {c.id: c for results in load_all(folder).values() for c in results.claims}
    text = spread.gather(runs).model_dump_json(indent=1) + "\n"
    replace_file(sources.BOOK / "results" / spread.FILE, text)


def studies(build: Path) -> None:
    """Run each study's grid, and copy its tables beside the grid."""
    for grid in sorted((sources.BOOK / "studies").glob("*.yaml")):
        out = build / "studies" / grid.stem
        sweep.main(grid, out, scheduler=None)
        for name in ("table", "families"):
            shutil.copy(out / f"{name}.csv", grid.with_name(f"{grid.stem}-{name}.csv"))


def handouts(build: Path) -> None:
    for name, solutions in (("handout.pdf", False), ("handout-with-solutions.pdf", True)):
        print_handout(build / name, solutions)
        print(build / name)


if __name__ == "__main__":
    try:
        tasks = {task.__name__: task for task in (publish, seeds, studies, handouts)}
        tasks[sys.argv[1]](Path(sys.argv[2]))
    except HipaceError as error:
        sys.exit(str(error))
