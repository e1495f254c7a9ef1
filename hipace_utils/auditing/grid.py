"""A sweep's YAML file: the cells that it stands for, checked before any work starts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from hipace_utils import lock
from hipace_utils.errors import HipaceError
from hipace_utils.families.parsing import read_text
from hipace_utils.keys import digest, file_digest
from hipace_utils.model.info import parse_hook
from hipace_utils.saes.recipe import Recipe
from hipace_utils.settings import Options, Settings, refuse_unknown, validated

MOST_CELLS = 1000
_PLACE = ("model", "hook", "corpus")
_AUDIT = ("estimator", "families", "templates", "corpus", "draws", "seed", "preset")
_FILES = ("sae", "families", "templates", "corpus")


class Grid(Options):
    title: str = "A sweep"
    notes: str = ""
    train: dict[str, Any] | list[dict[str, Any]] | None = None
    load: str | dict[str, Any] | list[str | dict[str, Any]] | None = None
    audit: dict[str, Any] | None = None


@dataclass(frozen=True)
class Cell:
    """One dictionary to audit: trained by `recipe`, or else the one that `settings` names."""

    name: str
    settings: Settings
    recipe: Recipe | None

    @property
    def id(self) -> str:
        """Changes with anything that the result depends on, the content of files included."""
        values = self.settings.model_dump(mode="json", exclude={"device", "batch_size"})
        paths = [Path(values[name]) for name in ("dictionary", *_FILES[1:]) if values[name]]
        files = [
            f for path in paths if path.is_absolute() for f in (path, *sorted(path.rglob("*")))
        ]
        contents = [file_digest(file) for file in files if file.is_file()]
        return digest([values, self.recipe, contents, lock.lock_hash()])


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _points(axes: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Every combination of the lists in `axes`."""
    lists = {name: value if isinstance(value, list) else [value] for name, value in axes.items()}
    if empty := [name for name, values in lists.items() if not values]:
        raise HipaceError(f"The grid's list for {empty[0]} is empty. Give it a value or remove it.")
    if math.prod(map(len, lists.values())) > MOST_CELLS:
        raise HipaceError(f"The grid is over the limit of {MOST_CELLS:,} cells. Split it.")
    return (dict(zip(lists, values, strict=True)) for values in product(*lists.values()))


def _named(grids: list[dict[str, Any]], valid: list[str]) -> Iterator[tuple[dict[str, Any], str]]:
    """The grids' points, each with a name made of the values that tell it from the others."""
    for axes in grids:
        refuse_unknown(axes, valid)
    points = [point for axes in grids for point in _points(axes)]
    varying = [key for key in valid if len({repr(point.get(key)) for point in points}) > 1]
    for point in points:
        keys = [key for key in point if key in varying or key == "sae" or not varying]
        words = (point[k] if isinstance(point[k], str) else f"{k} {point[k]}" for k in keys)
        yield dict(point), ", ".join(words) or "the default recipe"


def _beside(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Paths in a grid are relative to the grid's own folder."""
    paths = {
        n: folder / Path(v).expanduser()
        for n, v in values.items()
        if n in _FILES and isinstance(v, str)
    }
    return values | {n: str(path) for n, path in paths.items() if path.exists()}


def read_grid(path: Path, options: dict[str, Any]) -> tuple[Grid, list[Cell]]:
    try:
        content = yaml.safe_load(read_text(path, "grid"))
    except yaml.YAMLError as error:
        raise HipaceError(f"Cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise HipaceError(f"{path} must be a mapping with a `train` or a `load` entry.")
    grid = validated(Grid, content)
    refuse_unknown(grid.audit or {}, _AUDIT)
    folder = path.absolute().parent
    shared = {**_beside(grid.audit or {}, folder), **options}

    cells = []
    for point, name in _named(_as_list(grid.train), [*_PLACE, *Recipe.model_fields]):
        place = _beside({key: point.pop(key) for key in _PLACE if key in point}, folder)
        cells.append(Cell(name, validated(Settings, shared | place), validated(Recipe, point)))
    loads = [entry if isinstance(entry, dict) else {"sae": entry} for entry in _as_list(grid.load)]
    for point, name in _named(loads, ["sae", *_PLACE]):
        if "sae" not in point:
            raise HipaceError(f"{path}: an entry under `load` needs `sae`, the SAE to audit.")
        place = _beside(point, folder)
        place["dictionary"] = place.pop("sae")
        cells.append(Cell(name, validated(Settings, shared | place), None))
    if not 0 < len(cells) <= MOST_CELLS:
        raise HipaceError(f"{path} has {len(cells):,} cells; a sweep takes 1 to {MOST_CELLS:,}.")
    for cell in cells:
        if cell.recipe and cell.settings.hook:
            parse_hook(cell.settings.hook)
    return grid, cells
