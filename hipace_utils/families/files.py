"""Users' families and templates, from files or from Python. What is not used is listed."""

import csv
import io
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hipace_utils.errors import HipaceError
from hipace_utils.families.family import Family, Omission, nested
from hipace_utils.families.parsing import DEEPEST, Pairs, read_text, read_tree
from hipace_utils.outputs import expanded
from hipace_utils.progress import announce

MOST_FAMILIES, MOST_CHILDREN, MOST_ROWS, LONGEST_WORD = 5_000, 100_000, 300_000, 100
MOST_TEMPLATES, LONGEST_TEMPLATE = 32, 300
_HEADER_WITHIN = 50
_COLUMNS = ("parent", "child")
_TREES = (".json", ".yaml", ".yml")

Row = tuple[str, str, str] | Omission  # where it stands, parent, child


def _tidy(text: str) -> str:
    """Text with single plain spaces and composed accents. Letter case is kept."""
    visible = text.replace("\u200b", "").replace("\ufeff", "")
    return " ".join(unicodedata.normalize("NFC", visible).split())


def _checked(text: str, longest: int, where: str) -> str:
    if "\n" in text.strip():
        raise HipaceError(
            f"{where}: {text[:40]!r} runs over lines. Close its quotes, or join them."
        )
    if len(text := _tidy(text)) > longest:
        raise HipaceError(f"{where}: {text[:40]!r}... is over the limit of {longest} characters.")
    if any(unicodedata.category(c) in ("Cc", "Cs") for c in text):
        raise HipaceError(f"{where}: {text!r} has a control character or a lone surrogate.")
    return text


def _is_list(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping | Pairs)


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The header's line, its separator and its column names."""
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in ",\t;|":
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            names = [_tidy(cell).lower() for cell in cells]
            if all(column in names for column in _COLUMNS):
                if any(names.count(column) > 1 for column in _COLUMNS):
                    raise HipaceError(f"{path}, line {index + 1}: a column's name stands twice.")
                return index, separator, names
    raise HipaceError(
        f"{path} has no header row with the columns `parent` and `child`, separated by a comma, "
        "semicolon or tab. Add one, or use a .json or .yaml file."
    )


def _table_rows(path: Path) -> Iterator[Row]:
    lines = read_text(path, "families").split("\n")
    start, separator, names = _header(lines, path)
    titles = (_tidy(line).strip(separator + " ") for line in lines[:start])
    yield from (Omission(title, "above the header") for title in titles if title)
    body = io.StringIO("\n".join(lines[start + 1 :]))
    rows = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    unread: dict[str, dict[str, None]] = {}
    where = f"line {start + 2}"
    try:
        for row in rows:
            cells = dict(zip(names, row, strict=False))
            parent, child = (cells.get(column, "") for column in _COLUMNS)
            others = [] if (_tidy(parent).lower(), _tidy(child).lower()) == _COLUMNS else row
            for index, cell in enumerate(others):
                name = names[index] if index < len(names) else ""
                is_row_number = index == 0 and cell.isdigit()
                if name in _COLUMNS or is_row_number or not cell.strip():
                    continue
                if not name:
                    raise HipaceError(
                        f"{path}, {where}: more cells than the header names ({cell!r:.40}). Write "
                        f"one child a row, and put quotes around a word that holds {separator!r}."
                    )
                first, *more = cell.split("\n")
                unread.setdefault(name, {})[_tidy(first)] = None
                yield from (Omission(m, f"inside the quotes opened on {where}") for m in more if m)
            if any(others):
                yield where, parent, child
            where = f"line {start + 2 + rows.line_num}"
    except csv.Error as error:
        raise HipaceError(f"{path}, {where}: {error}. Close its quotes.") from None
    for name, words in unread.items():
        yield Omission(", ".join(words), f"in the column {name!r}, which is not read")


def _tree_rows(
    tree: Any, source: object, above: str | None = None, depth: int = 0
) -> Iterator[Row]:
    """From a mapping of parents to their children: a list, a further mapping, or a list of both."""
    if depth > DEEPEST:
        raise HipaceError(f"{source} is nested over {DEEPEST} levels deep.")
    for parent, children in tree.items():
        if not isinstance(parent, str) or parent == "<<":
            raise HipaceError(f"{source}: a parent must be a word, and not {parent!r:.60}.")
        if isinstance(children, Mapping | Pairs):
            children = [children]
        elif isinstance(children, str | None) and not children:
            children = []
        if not (_is_list(children) and all(isinstance(c, str | Mapping | Pairs) for c in children)):
            raise HipaceError(
                f"{source}: the children of {parent!r:.60} must be a list of words, as in "
                '["apple", "pear"]. In JSON, null and true need quotes.'
            )
        where = f"under {parent!r:.60}"
        if above is not None:
            yield f"under {above!r:.60}", above, parent
        elif not any(children):
            yield where, parent, ""
        for child in sorted(children) if isinstance(children, set | frozenset) else children:
            if isinstance(child, str):
                yield where, parent, str(child)
            else:
                yield from _tree_rows(child, source, parent, depth + 1)


def _check_spellings(tree: Mapping[str, Collection[str]], source: object) -> None:
    """`Fruit` beside `fruit` is a slip if it strands a child, and otherwise two families."""
    seen: dict[str, str] = {}
    for parent in tree:
        other = seen.setdefault(unicodedata.normalize("NFKC", parent).casefold().strip("."), parent)
        if other == parent:
            continue
        twins = f"{source}: the parents {other!r} and {parent!r} are spelt nearly alike"
        if min(len(tree[parent]), len(tree[other])) < 2:
            raise HipaceError(f"{twins}, and one has a single child. Spell them the same.")
        announce(f"{twins}, and are taken as two families.")


def _limit(source: object, count: int, most: int, what: str) -> None:
    if count > most:
        raise HipaceError(f"{source} is over the limit of {most:,} {what}. Split it.")


def _collect(rows: Iterable[Row], source: object) -> tuple[list[Family], list[Omission]]:
    tree: dict[str, dict[str, None]] = {}
    omitted = []
    for count, row in enumerate(rows, 1):
        _limit(source, count, MOST_ROWS, "rows")
        if isinstance(row, Omission):
            omitted.append(row)
            continue
        where, *words = row
        parent, child = (_checked(word, LONGEST_WORD, f"{source}, {where}") for word in words)
        if not (parent and child):
            reason = f"no {'child' if parent else 'parent'} ({where})"
            omitted += [Omission(word, reason) for word in (parent, child) if word]
        elif parent == child:
            omitted.append(Omission(child, f"the child is its own parent ({where})"))
        elif child in tree.setdefault(parent, {}):
            omitted.append(Omission(f"{parent}: {child}", f"repeated, so counted once ({where})"))
        else:
            tree[parent][child] = None
            _limit(source, len(tree), MOST_FAMILIES, "families")
    _check_spellings(tree, source)
    found = nested({parent: list(children) for parent, children in tree.items()})
    _limit(source, sum(len(family.children) for family in found), MOST_CHILDREN, "children in all")
    omitted += [
        Omission(f"{family.parent}: {family.children[0]}", "a family needs at least 2 children")
        for family in found
        if len(family.children) == 1
    ]
    if families := [family for family in found if len(family.children) > 1]:
        return families, omitted
    first = f" First left out: {omitted[0].item!r:.60}, {omitted[0].reason}." if omitted else ""
    raise HipaceError(f"{source} has no family with at least 2 children.{first}")


def read_families(given: str | Path | Mapping[str, Any]) -> tuple[list[Family], list[Omission]]:
    """The families of a file or a mapping, in its own order, and whatever was left out."""
    tree: Any = given
    source = "`families`"
    if isinstance(given, str | Path):
        path, source = expanded(given), str(given)
        if path.suffix.lower() not in _TREES:
            return _collect(_table_rows(path), source)
        tree = read_tree(path, "families")
    if not isinstance(tree, Mapping | Pairs):
        raise HipaceError(
            f"{source} must map each parent to a list of children: fruit: [fig, pear]"
        )
    return _collect(_tree_rows(tree, source), source)


def read_templates(given: str | Path | Collection[str]) -> tuple[list[str], list[Omission]]:
    """The templates of a list, or of a file with one a line, and whatever was left out."""
    lines: Any = given
    source = "`templates`"
    if isinstance(given, str | Path):
        path, source = expanded(given), str(given)
        is_tree = path.suffix.lower() in _TREES
        lines = (
            read_tree(path, "templates") if is_tree else read_text(path, "templates").split("\n")
        )
    if not (_is_list(lines) and all(isinstance(line, str) for line in lines)):
        raise HipaceError(f"{source} must be a list of templates, such as: I saw the {{}}")
    templates: list[str] = []
    omitted = []
    for number, line in enumerate(lines, 1):
        where = f"{source}, line {number}"
        _limit(source, number, MOST_ROWS, "rows")
        line = _checked(line, LONGEST_TEMPLATE, where)
        if "{}" not in line:
            omitted += [Omission(line, f"template line {number} has no {{}}")] if line else []
        elif line.count("{}") > 1:
            raise HipaceError(f"{where}: a template has exactly one {{}}, for the word.")
        elif line.startswith("{}"):
            raise HipaceError(
                f"{where}: the word cannot come first, where activations are unlike all others. "
                "Put some text before {}."
            )
        elif line in templates:
            omitted.append(Omission(line, f"repeated, so counted once (template line {number})"))
        else:
            templates.append(line)
            _limit(source, len(templates), MOST_TEMPLATES, "templates")
    if not templates:
        raise HipaceError(f"{source} has no template. Write one a line, as in: I saw the {{}}")
    return templates, omitted
