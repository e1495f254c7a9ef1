"""Users' families: a table of parent and child, or a mapping from parent to children."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from hipace_utils.errors import HipaceError
from hipace_utils.families.family import Family, Omission
from hipace_utils.progress import announce

LARGEST_FILE = 50_000_000


def read_text(path: Path, kind: str) -> str:
    """A UTF-8 file's text, without its byte-order mark and with plain line ends."""
    if not path.is_file():
        raise HipaceError(f"The {kind} file {path} does not exist.")
    if path.stat().st_size > LARGEST_FILE:
        raise HipaceError(f"{path} is over the limit of {LARGEST_FILE // 10**6} MB. Split it.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise HipaceError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8)."
        ) from None


def tidy(text: str) -> str:
    """Text with single plain spaces and composed accents. Letter case is kept."""
    return " ".join(unicodedata.normalize("NFC", text).split())


MOST_TEMPLATES = 32
LONGEST_TEMPLATE = 300


def read_templates(path: Path) -> tuple[list[str], list[Omission]]:
    templates: dict[str, None] = {}
    omitted = []
    for number, line in enumerate(map(tidy, read_text(path, "templates").split("\n")), 1):
        where = f"{path}, line {number}"
        if "{}" not in line:
            omitted += [Omission(line, f"template line {number} has no {{}}")] if line else []
        elif line.count("{}") > 1:
            raise HipaceError(f"{where}: a template has exactly one {{}}, for the word.")
        elif line.startswith("{}"):
            raise HipaceError(
                f"{where}: the word cannot come first, where activations are unlike all others. "
                "Put some text before {}."
            )
        elif len(line) > LONGEST_TEMPLATE:
            raise HipaceError(f"{where}: over the limit of {LONGEST_TEMPLATE} characters.")
        else:
            templates[line] = None
    if not templates:
        raise HipaceError(f"{path} has no template. Write one a line, as in: I saw the {{}}")
    if len(templates) > MOST_TEMPLATES:
        raise HipaceError(f"{path} has {len(templates)} templates; the limit is {MOST_TEMPLATES}.")
    return list(templates), omitted


MOST_FAMILIES = 5_000
MOST_CHILDREN = 100_000
LARGEST_FAMILY = 1_000
LONGEST_WORD = 100
_HEADER_WITHIN = 50
_COLUMNS = ("parent", "child")

Pair = tuple[str, str, str]  # where it stands, parent, child


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The header's line, its separator and its column names."""
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in ",\t;|":
            cells = next(
                csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), []
            )
            names = [tidy(cell).lower() for cell in cells]
            if all(column in names for column in _COLUMNS):
                if any(names.count(column) > 1 for column in _COLUMNS):
                    raise HipaceError(
                        f"{path}, line {index + 1}: `parent` or `child` stands twice."
                    )
                return index, separator, names
    raise HipaceError(
        f"{path} has no header row with the columns `parent` and `child`, separated by a comma, "
        "semicolon or tab. Add one, or use a .json or .yaml file."
    )


def _table_pairs(text: str, path: Path) -> Iterator[Pair]:
    lines = text.split("\n")
    start, separator, names = _header(lines, path)
    body = io.StringIO("\n".join(lines[start + 1 :]))
    rows = csv.reader(body, delimiter=separator, skipinitialspace=True)
    try:
        for row in rows:
            where = f"line {start + 1 + rows.line_num}"
            cells = row + [""] * len(names)
            parent, child = (cells[names.index(column)] for column in _COLUMNS)
            if "\n" in parent.strip() or "\n" in child.strip():
                raise HipaceError(f"{path}, {where}: a word runs over lines. Close its quotes.")
            if any(map(tidy, row[len(names) :])):
                raise HipaceError(
                    f"{path}, {where}: more cells than the header has. Write one child a row, and "
                    f"put quotes around a word that holds {separator!r}."
                )
            if (tidy(parent).lower(), tidy(child).lower()) != _COLUMNS:
                yield where, parent, child
    except csv.Error as error:
        raise HipaceError(f"{path}, line {start + 1 + rows.line_num}: {error}.") from None


def _yaml_items(text: str) -> Any:
    """Like a JSON object's pairs. Scalars stay text, so `no` and `007` are words."""

    def value(node: yaml.Node) -> Any:
        return node.value if isinstance(node, yaml.ScalarNode) else node

    root = yaml.compose(text, yaml.CBaseLoader)
    if not isinstance(root, yaml.MappingNode):
        return None
    return (
        (value(key), list(map(value, node.value)) if node.id == "sequence" else value(node))
        for key, node in root.value
    )


def _mapping_pairs(text: str, path: Path) -> Iterator[Pair]:
    try:
        if path.suffix.lower() == ".json":
            items = json.loads(text, object_pairs_hook=iter, parse_int=str, parse_float=str)
        else:
            items = _yaml_items(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise HipaceError(f"Cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(items, Iterator):
        raise HipaceError(
            f"{path} must map each parent to a list of children: fruit: [apple, pear]"
        )
    for parent, children in items:
        words = children or [""]
        if not isinstance(words, list) or not all(isinstance(w, str) for w in [parent, *words]):
            raise HipaceError(
                f"{path}: the children of {parent!r} must be a list of words, as in "
                '["apple", "pear"]. In JSON, null and true need quotes.'
            )
        yield from ((f"under {parent}", parent, child) for child in words)


def _check_spellings(children: dict[str, dict[str, None]], path: Path) -> None:
    """`Fruit` beside `fruit` is a slip if it strands a child, and otherwise two families."""
    seen: dict[str, str] = {}
    for parent in children:
        other = seen.setdefault(unicodedata.normalize("NFKC", parent).casefold().strip("."), parent)
        if other == parent:
            continue
        twins = f"{path}: the parents {other!r} and {parent!r} are spelt nearly alike"
        if min(len(children[parent]), len(children[other])) < 2:
            raise HipaceError(f"{twins}, and one has a single child. Spell them the same.")
        announce(f"{twins}, and are taken as two families.")


def _collect(pairs: Iterable[Pair], path: Path) -> tuple[list[Family], list[Omission]]:
    children: dict[str, dict[str, None]] = {}
    omitted = []
    total = 0
    for where, *words in pairs:
        parent, child = map(tidy, words)
        if max(len(parent), len(child)) > LONGEST_WORD:
            raise HipaceError(f"{path}, {where}: a word is over {LONGEST_WORD} characters long.")
        if any(unicodedata.category(letter) == "Cc" for letter in parent + child):
            raise HipaceError(f"{path}, {where}: {parent + ' ' + child!r} has a control character.")
        if not (parent and child):
            missing = "child" if parent else "parent"
            omitted += [Omission(parent or child, f"no {missing} ({where})")] * bool(
                parent or child
            )
        elif parent == child:
            omitted.append(Omission(child, f"the child is its own parent ({where})"))
        elif child in children.setdefault(parent, {}):
            omitted.append(Omission(f"{parent}: {child}", f"repeated, so counted once ({where})"))
        else:
            children[parent][child] = None
            total += 1
            for count, limit, what in (
                (len(children), MOST_FAMILIES, "families"),
                (total, MOST_CHILDREN, "children in all"),
                (len(children[parent]), LARGEST_FAMILY, f"children in one family ({parent})"),
            ):
                if count > limit:
                    raise HipaceError(f"{path} is over the limit of {limit:,} {what}. Split it.")
    _check_spellings(children, path)
    families = [Family(p, tuple(words), "own") for p, words in children.items() if len(words) > 1]
    omitted += [
        Omission(f"{parent}: {next(iter(words))}", "a family needs at least 2 children")
        for parent, words in children.items()
        if len(words) == 1
    ]
    if not families:
        first = f" First left out: {omitted[0].item!r}, {omitted[0].reason}." if omitted else ""
        raise HipaceError(f"{path} has no family with at least 2 children.{first}")
    return families, omitted


def read_families(path: Path) -> tuple[list[Family], list[Omission]]:
    """The file's families in its own order, and whatever was left out."""
    is_mapping = path.suffix.lower() in (".json", ".yaml", ".yml")
    pairs = _mapping_pairs if is_mapping else _table_pairs
    return _collect(pairs(read_text(path, "families"), path), path)
