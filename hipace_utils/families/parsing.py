"""Reading the small files that users write: text, JSON and YAML."""

import json
import math
from pathlib import Path
from typing import Any, Self

import yaml

from hipace_utils.errors import HipaceError

LARGEST_FILE = 50_000_000
DEEPEST = 100


class Pairs(list[tuple[Any, Any]]):
    """A mapping as it was written, so that a repeated key is not lost."""

    def items(self) -> Self:
        return self


class _TextLoader(yaml.CBaseLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return Pairs(self.construct_pairs(node, deep))


def read_text(path: Path, kind: str) -> str:
    """A UTF-8 file's text, without its byte-order mark and with plain line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(LARGEST_FILE + 1)
    except FileNotFoundError:
        raise HipaceError(f"The {kind} file {path} does not exist.") from None
    except OSError as error:
        raise HipaceError(f"Cannot read the {kind} file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise HipaceError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8)."
        ) from None
    if len(text) > LARGEST_FILE:
        raise HipaceError(f"{path} is over the limit of {LARGEST_FILE // 10**6} MB. Split it.")
    return text


def _check_size(text: str, most: int) -> None:
    """Count the values that YAML stands for, without expanding its aliases."""
    sizes: dict[str | None, float] = {}
    opened: list[tuple[str | None, float]] = []
    total = 0.0
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 100
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor] = math.inf  # an alias inside its own anchor never ends
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        if len(opened) > DEEPEST:
            raise RecursionError
        if total > most:
            raise ValueError(f"counting its aliases, it is over the limit of {most:,} values")


def read_tree(path: Path, kind: str, most: int = 500_000) -> Any:
    """A JSON or YAML file as lists, `Pairs` and text: `no`, `007` and dates stay as written."""
    text = read_text(path, kind)
    try:
        if path.suffix.lower() == ".json":
            return json.loads(text, object_pairs_hook=Pairs, parse_int=str, parse_float=str)
        _check_size(text, most)
        return yaml.load(text, _TextLoader)
    except RecursionError:
        raise HipaceError(f"{path} is nested over {DEEPEST} levels deep.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise HipaceError(f"Cannot read {path}: {' '.join(str(error).split())}") from None
