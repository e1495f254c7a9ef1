"""Results as HTML tables, for the end of a chapter and for the front page."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape

from hipace_utils.report.claims import CLAIMS
from hipace_utils.report.results import Control, Result

_UNSTABLE = "<em>changes with the dictionary seed</em>"


def number(value: float | None) -> str:
    """A value at the precision that a reader can use, with a real minus sign."""
    if value is None:
        return "–"
    size = abs(value)
    digits = 0 if float(value).is_integer() else 1 if size >= 10 else 2 if size >= 0.1 else 3
    return (f"{value:.1g}" if 0 < size < 0.001 else f"{value:.{digits}f}").replace("-", "−")


def _quoted(paper: float | None) -> str:
    """The paper's value, with the digits that it gives."""
    return "–" if paper is None else f"{paper:g}".replace("-", "−")


def _span(interval: tuple[float, float] | None) -> str:
    return f"[{number(interval[0])},&nbsp;{number(interval[1])}]" if interval else ""


def _small(*parts: object) -> str:
    return "".join(f"<br><small>{part}</small>" for part in parts if part)


def _value(result: Result) -> str:
    return number(result.value) + (f" of {result.n}" if result.evidence.get("counts") else "")


def _ours(result: Result) -> str:
    return _value(result) + _small(_span(result.interval))


def _control(control: Control) -> str:
    if control.p is not None:
        return f"{escape(control.name)}: p&nbsp;=&nbsp;{number(control.p)}"
    return f"{escape(control.name)}: Δ&nbsp;{number(control.difference)} {_span(control.interval)}"


def _badge(word: str) -> str:
    return f'<b class="hipace-{word.replace(" ", "-")}">{word}</b>'


def _controls(result: Result, unstable: Sequence[str] = ()) -> str:
    if result.survives is None:
        return "<small>no control</small>" if result.dictionary else "–"
    word = "survives" if result.survives else "does not survive"
    return _badge(word) + _small(
        "control" in unstable and _UNSTABLE, *map(_control, result.controls)
    )


def _verdict(result: Result, unstable: Sequence[str]) -> str:
    public = result.dictionary == "eleuther"
    return _badge(result.verdict) + _small(
        "verdict" in unstable and _UNSTABLE,
        result.exploratory and "exploratory",
        f"basis: {result.basis}",
        result.dictionary and f"dictionary: {escape(result.dictionary)}",
        result.dictionary and not public and "public SAEs: not run",
    )


def _subject(result: Result, page: str) -> str:
    text = escape(result.text)
    if result.figure and result.value is not None:
        text = f'<a href="{page}#{escape(result.figure)}">{text}</a>'
    if result.is_finding:
        return text
    claim = CLAIMS[result.id]
    return text + _small(escape(f"{claim.section}. Reproduced if: {claim.criterion.text}."))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head = "".join(f"<th>{name}</th>" for name in header)
    body = "\n".join(
        "<tr>"
        + "".join(f'<td data-label="{n}">{cell}</td>' for n, cell in zip(header, row, strict=True))
        + "</tr>"
        for row in rows
    )
    return (
        f'<table class="hipace-claims"><thead><tr>{head}</tr></thead><tbody>\n{body}\n'
        "</tbody></table>"
    )


def claims_table(
    results: Sequence[Result], page: str = "", unstable: Mapping[str, Sequence[str]] | None = None
) -> str:
    """The paper's claims. `unstable` says what, if anything, of a claim changes with the seed."""
    moves = defaultdict(tuple, unstable or {})
    header = ["Claim", "Paper", "Ours", "Verdict", "Control"]
    rows = [
        [
            _subject(r, page),
            _quoted(r.paper),
            _ours(r),
            _verdict(r, moves[r.id]),
            _controls(r, moves[r.id]),
        ]
        for r in results
        if not r.is_finding
    ]
    columns = 5 if any(r.controls or r.dictionary for r in results) else 4
    return _table(header[:columns], [row[:columns] for row in rows]) if rows else ""


def findings_table(
    results: Sequence[Result], page: str = "", unstable: Mapping[str, Sequence[str]] | None = None
) -> str:
    moves = defaultdict(tuple, unstable or {})
    rows = [
        [_subject(r, page), _ours(r), _controls(r, moves[r.id])] for r in results if r.is_finding
    ]
    columns = 3 if any(r.controls for r in results if r.is_finding) else 2
    header = ["Beyond the paper", "Ours", "Control"]
    return _table(header[:columns], [row[:columns] for row in rows]) if rows else ""


def plain_line(result: Result) -> str:
    """A result on one line, for a terminal."""
    ours = f"{_value(result)} {_span(result.interval)}".replace("&nbsp;", " ")
    notes: list[str] = [] if result.is_finding else [result.verdict]
    notes += [f"paper {_quoted(result.paper)}"] * (result.paper is not None)
    notes += ["exploratory"] * result.exploratory
    if result.survives is not None:
        notes.append("survives its control" if result.survives else "does not survive its control")
    return f"{result.id:<38} {ours:<24} {'; '.join(notes)}".rstrip()
