"""The parts of the book's pages that are generated from the results."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from html import escape
from pathlib import Path

import pandas as pd

from hipace_utils import sources
from hipace_utils.report.display import table_html
from hipace_utils.report.headlines import sentences
from hipace_utils.report.results import Result, Results, read_results
from hipace_utils.report.seeds import unstable_claims
from hipace_utils.report.tables import claims_table, findings_table

TITLES = {
    "theory": "The lesson",
    "proof": "The theory",
    "rq1": "RQ1: synthetic data",
    "rq2": "RQ2: the decoder gap",
    "rq3": "RQ3: nulls and controls",
    "rq4": "RQ4: composition and steering",
    "preregistration": "The preregistered endpoint",
    "audit": "An audit",
    "studies": "Further studies",
}


def load_all(folder: Path) -> dict[str, Results]:
    paths = {chapter: folder / f"{chapter}.json" for chapter in sources.CHAPTERS}
    return {chapter: read_results(path) for chapter, path in paths.items() if path.exists()}


def _papers(results: Results) -> list[Result]:
    return [result for result in results.claims if not result.is_finding]


def _tally(claims: Sequence[Result]) -> tuple[str, str]:
    tested = [claim for claim in claims if claim.verdict != "not tested"]
    held = sum(claim.verdict == "reproduced" for claim in tested)
    controlled = [claim for claim in tested if claim.controls]
    survivors = sum(bool(claim.survives) for claim in controlled)
    return (
        f"{held} of {len(tested)}" if tested else "not tested",
        f"{survivors} of {len(controlled)}" if controlled else "–",
    )


def scoreboard(source: Path) -> str:
    """How many claims held, chapter by chapter, and how many of them survive a control."""
    results = {name: r for name, r in load_all(source / "results").items() if _papers(r)}
    rows = "".join(
        f'<tr><td><a href="{name}.html">{TITLES[name]}</a></td>'
        + "".join(f"<td>{cell}</td>" for cell in _tally(_papers(found)))
        + "</tr>"
        for name, found in results.items()
    )
    held, survive = _tally([claim for found in results.values() for claim in _papers(found)])
    used = results["rq2"].provenance
    caution = "<b>This is a quick run: do not quote it.</b> " * (
        results["rq2"].parameters["preset"] == "quick"
    )
    return (
        f"<p>{caution}We recomputed the paper's claims, and <b>{held}</b> meet the criterion that "
        f"we set for them. Among those claims that have a control, <b>{survive}</b> survive it. "
        f"Real-model results use {escape(used['model'])} with the "
        f"<code>{escape(used['dictionary'])}</code> dictionaries.</p>"
        '<table class="hipace-table hipace-scoreboard"><thead><tr><th></th><th>reproduced</th>'
        f"<th>survive a control</th></tr></thead><tbody>{rows}</tbody></table>"
    )


def headlines(source: Path) -> str:
    """What held and what did not, in a few sentences that follow the results."""
    results = load_all(source / "results")
    found = {claim.id: claim for chapter in results.values() for claim in chapter.claims}
    items = "".join(f"<li>{sentence}</li>" for sentence in sentences(found))
    used = escape("{model}, {dictionary} dictionaries".format(**results["rq2"].provenance))
    return f'<ul class="hipace-headlines">{items}</ul><small>Measured on {used}.</small>'


def _by_chapter(tabulate: Callable[..., str], to_root: str, source: Path) -> str:
    unstable = unstable_claims(source / "results")
    return "".join(
        f"<h3>{TITLES[name]}</h3>{table}"
        for name, found in load_all(source / "results").items()
        if (table := tabulate(found.claims, f"{to_root}{name}.html", unstable))
    )


claims = partial(_by_chapter, claims_table, "")
findings = partial(_by_chapter, findings_table, "../")


def provenance(source: Path) -> str:
    """What each chapter ran on, and how long it took."""
    results = load_all(source / "results")
    seconds = json.loads((source / "seconds.json").read_bytes())
    chapters = pd.DataFrame(
        {
            "chapter": TITLES[name],
            "model": found.provenance.get("model", "none"),
            "dictionary": found.provenance.get("dictionary", "none"),
            "seconds": seconds[name],
        }
        for name, found in results.items()
    )
    used = results["rq2"].provenance
    facts = {
        "model revision": used["model_revision"],
        "lock": used["lock_hash"],
        "seed": used["seed"],
        **{f"dictionary at {hook}": value for hook, value in used["dictionary_hash"].items()},
        **used["packages"],
    }
    return table_html(chapters) + table_html(pd.DataFrame(facts.items(), columns=["item", "value"]))
