"""`hipace sweep`: train or load a grid of dictionaries and audit each, here or on a Dask cluster.

A cell is finished when its `summary.json` exists, which is written last. A rerun skips those.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from hipace_utils.auditing.audit import (
    audit_dictionary,
    audit_inputs,
    default_site,
    single_dictionary,
)
from hipace_utils.auditing.comparison import write_comparison
from hipace_utils.auditing.grid import Cell, read_grid
from hipace_utils.auditing.page import SUMMARY
from hipace_utils.errors import HipaceError
from hipace_utils.progress import announce
from hipace_utils.saes.local import trained_dictionaries

# Cells in one process would share the model and its hooks, whatever threads a worker has.
_ONE_AT_A_TIME = threading.Lock()

Outcome = tuple[Path, str | None]


def _message(error: BaseException) -> str:
    return str(error) if isinstance(error, HipaceError) else f"{type(error).__name__}: {error}"


def run_cell(cell: Cell, folder: Path) -> str | None:
    """Train or load, audit and write one cell. Returns why it failed, if it did."""
    settings = cell.settings
    try:
        with _ONE_AT_A_TIME:
            if cell.recipe:
                (dictionary,) = trained_dictionaries(
                    [(default_site(settings), cell.recipe)], settings
                )
                dictionary.save(folder / "dictionary")
            else:
                dictionary = single_dictionary(settings.dictionary, settings)
            audit_dictionary(dictionary, settings).save(folder)
    except Exception as error:
        return _message(error)
    return None


def _locally(cells: Mapping[Path, Cell]) -> Iterator[Outcome]:
    together = defaultdict(list)
    for cell in cells.values():
        if cell.recipe:
            together[cell.settings.model, cell.settings.corpus, cell.recipe.tokens].append(cell)
    for group in together.values():
        # One pass of the model serves the group. A cell that fails here says why in its own turn.
        with suppress(Exception):
            jobs = [(default_site(cell.settings), cell.recipe) for cell in group if cell.recipe]
            trained_dictionaries(jobs, group[0].settings)
    for folder, cell in cells.items():
        yield folder, run_cell(cell, folder)


def _on_cluster(cells: Mapping[Path, Cell], address: str) -> Iterator[Outcome]:
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise HipaceError('--scheduler needs Dask. Install it: pip install ".[cluster]"') from None
    try:
        client = Client(address, timeout=10)
    except (OSError, ValueError):
        raise HipaceError(
            f"No Dask scheduler answers at {address}. Start one with `dask scheduler`, and give "
            "the address that it prints."
        ) from None
    with client:
        if not client.nthreads():
            announce(f"Waiting for a worker. Start one with: dask worker {address} --nthreads 1")
        futures = {
            client.submit(run_cell, c, folder, pure=False): folder for folder, c in cells.items()
        }
        for future in as_completed(futures):
            try:
                failure = future.result()
            except Exception as error:
                failure = _message(error)
            if not (failure or (futures[future] / SUMMARY).exists()):
                failure = "The worker's report is not here: workers must share the --out folder."
            yield futures[future], failure


def main(grid: Path, out: Path, scheduler: str | None, **options: str) -> None:
    description, listed = read_grid(grid, options)
    audit_inputs(listed[0].settings, out)  # a faulty families file would fail every cell
    out.mkdir(parents=True, exist_ok=True)
    cells = {out.absolute() / "cells" / cell.id: cell for cell in listed}
    waiting = {folder: cell for folder, cell in cells.items() if not (folder / SUMMARY).exists()}
    announce(f"{len(cells)} cells, of which {len(cells) - len(waiting)} are finished already")
    failures = {}
    outcomes = _on_cluster(waiting, scheduler) if scheduler else _locally(waiting)
    for done, (folder, failure) in enumerate(outcomes, 1):
        announce(f"[{done}/{len(waiting)}] {cells[folder].name}: {failure or 'done'}")
        if failure:
            failures[folder] = failure
    names = {folder: cell.name for folder, cell in cells.items()}
    page = write_comparison(out, description.title, description.notes, names, failures)
    print(f"Table: {out / 'table.csv'}\nComparison: {page}")
    if failures:
        raise HipaceError(
            f"{len(failures)} of {len(cells)} cells failed; the table gives each reason. Running "
            "the sweep again retries only those."
        )
