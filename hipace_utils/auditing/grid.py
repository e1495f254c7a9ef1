"""A sweep's YAML file: the cells that it stands for, checked before any work starts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

from pydantic import Field

from hipace_utils.builtin import BUILT_IN
from hipace_utils.errors import HipaceError
from hipace_utils.families.parsing import Pairs, read_tree
from hipace_utils.keys import digest
from hipace_utils.model.info import parse_hook
from hipace_utils.outputs import expanded
from hipace_utils.progress import announce
from hipace_utils.saes.locating import NAMED
from hipace_utils.saes.recipe import Recipe
from hipace_utils.settings import Options, Settings, refuse_unknown, validated

MOST_CELLS = 1000
_PLACE = ("model", "hook", "corpus")
_AUDIT = ("families", "templates", "corpus", "estimator", "draws", "seed", "preset", "max_words")
_SWITCHES = ("prepend_bos", "allow_unfit")
_PATHS = ("sae", "model", "families", "templates", "corpus")
_SELF_EVIDENT = ("sae", "model", "hook", "architecture", "setting")

Point = dict[str, Any]


class Grid(Options):
    title: str = "A sweep"
    notes: str = ""
    train: Point | list[Point] = Field([])
    load: str | Point | list[str | Point] = Field([])
    audit: Point = Field({})


@dataclass(frozen=True)
class Cell:
    """One dictionary to audit: trained by `recipe`, or else the one that `settings` names.

    Cells of one `setting` differ only in their seed.
    """

    name: str
    setting: str
    settings: Settings
    recipe: Recipe | None

    @property
    def id(self) -> str:
        return digest([self.settings, self.recipe])


def _plain(value: Any, depth: int = 0) -> Any:
    """Parsed YAML as dicts and lists, with `<<` merged in."""
    if depth > 10:
        raise HipaceError("The grid is nested too deeply: a value is one item or a list of them.")
    if not isinstance(value, list):
        return None if value in ("", "~", "null") else value
    if not isinstance(value, Pairs):
        return [_plain(item, depth + 1) for item in value]
    own: Point = {}
    for key, item in value:
        if (key := str(key)) in own:
            raise HipaceError(f"The grid gives {key} twice. Put its values in one list: [a, b].")
        own[key] = _plain(item, depth + 1)
    for base in _as_list(own.pop("<<", [])):
        if not isinstance(base, dict):
            raise HipaceError("In the grid, `<<` must name a mapping.")
        own = base | own
    return own


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _points(grids: list[Point], valid: list[str]) -> Iterator[Point]:
    """Every combination of the lists in each grid."""
    for axes in grids:
        refuse_unknown(axes, valid)
        if empty := [name for name, values in axes.items() if values == []]:
            raise HipaceError(f"The grid's list for {empty[0]} is empty. Fill it or remove it.")
        for values in product(*map(_as_list, axes.values())):
            yield dict(zip(axes, values, strict=True))


def _named(grids: list[Point], valid: list[str]) -> Iterator[tuple[Point, str, str]]:
    """Each point with two names, with and without its seed, made of what tells it from the rest."""
    points = list(islice(_points(grids, valid), MOST_CELLS + 1))
    telling = {"sae"} | {key for key in valid if len({repr(p.get(key)) for p in points}) > 1}

    def name(point: Point, without: str) -> str:
        keys = [key for key in point if key != without and point[key] is not None]
        keys = [key for key in keys if key in telling] or keys
        words = (f"{point[key]}" if key in _SELF_EVIDENT else f"{key} {point[key]}" for key in keys)
        return ", ".join(words) or "the default recipe"

    for point in points:
        yield point, name(point, "setting"), name(point, "sae" if point.get("setting") else "seed")


def _located(values: Point, folder: Path) -> Point:
    """With absolute paths. A file is looked for beside the grid, and then in the working folder."""
    found = dict(values)
    for key, value in values.items():
        if key in _PATHS and isinstance(value, str) and value not in (*NAMED, *BUILT_IN):
            places = (base / expanded(value) for base in (folder, Path.cwd()))
            sign = "config.json" if key == "model" else ""
            found[key] = next((str(place) for place in places if (place / sign).exists()), value)
    return found


def read_grid(path: Path, options: Mapping[str, Any]) -> tuple[Grid, list[Cell]]:
    content = _plain(read_tree(path, "grid", most=50_000))
    if not isinstance(content, dict):
        raise HipaceError(f"{path} must be a mapping with a `train` or a `load` entry.")
    refuse_unknown(content, Grid.model_fields)
    grid = validated(Grid, {key: value for key, value in content.items() if value is not None})
    folder = path.absolute().parent
    refuse_unknown(grid.audit, [*_AUDIT, *_SWITCHES])
    shared = {**_located(grid.audit, folder), **options}

    cells = []
    for point, name, setting in _named(_as_list(grid.train), [*_PLACE, *Recipe.model_fields]):
        place = _located({key: point.pop(key) for key in _PLACE if key in point}, folder)
        place["train_corpus"] = place.pop("corpus", None)
        cell = Cell(name, setting, validated(Settings, shared | place), validated(Recipe, point))
        if cell.settings.hook:
            parse_hook(cell.settings.hook)
        cells.append(cell)
    loads = [entry if isinstance(entry, dict) else {"sae": entry} for entry in _as_list(grid.load)]
    for point, name, setting in _named(loads, ["sae", "setting", *_PLACE, *_SWITCHES]):
        if "sae" not in point:
            raise HipaceError(f"{path}: an entry under `load` needs `sae`, the SAE to audit.")
        place = _located({key: point[key] for key in point if key != "setting"}, folder)
        place["dictionary"] = place.pop("sae")
        cells.append(Cell(name, setting, validated(Settings, shared | place), None))
    if not cells:
        raise HipaceError(f"{path} has 0 cells. Give it a `train` or a `load` entry.")
    if len(cells) > MOST_CELLS:
        raise HipaceError(f"{path} is over the limit of {MOST_CELLS:,} cells. Split it.")
    distinct: dict[str, Cell] = {}
    for cell in cells:
        if distinct.setdefault(cell.id, cell) is not cell:
            announce(f"The grid has the cell '{cell.name}' twice. It is run once.")
    return grid, list(distinct.values())
