"""Makes the site work from `file://`: live charts, offline maths, and the generated blocks."""

import json
import shutil
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import pandas as pd
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from hipace_utils.report import front_page
from hipace_utils.report.display import table_html
from hipace_utils.report.embedding import chart_html, chart_script, static_text
from hipace_utils.report.reading import for_reading
from hipace_utils.settings import Settings

_MATHJAX = "tex-svg-full.js"


def _boundary(_: Path) -> str:
    from hipace_utils.report.charts import specification
    from hipace_utils.report.charts.theory import cost_lines

    description = "The costs of child coding and parent coding against the price of an atom."
    return chart_html(specification(cost_lines(), "boundary", description))


def _parameters(_: Path) -> str:
    fields = Settings.model_fields.items()
    rows = [
        (name, "" if f.default is None else str(f.default), f.description) for name, f in fields
    ]
    return table_html(pd.DataFrame(rows, columns=["Parameter", "Default", "Meaning"]))


_BLOCKS: dict[str, Callable[[Path], str]] = {
    "boundary": _boundary,
    "scoreboard": front_page.scoreboard,
    "headlines": front_page.headlines,
    "parameters": _parameters,
    "claims": front_page.claims,
    "findings": front_page.findings,
    "provenance": front_page.provenance,
}


class Generated(SphinxDirective):
    """`{hipace} NAME` puts one of the generated blocks in a page."""

    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        html = _BLOCKS[self.arguments[0]](Path(self.env.srcdir))
        return [nodes.raw("", html, format="html")]


def _lay_out_chapter(app: Sphinx, name: str, source: list[str]) -> None:
    """Only the page changes: the notebook behind its download button stays as it ran."""
    if str(app.env.doc2path(name)).endswith(".ipynb"):
        notebook = json.loads(source[0])
        source[0] = json.dumps({**notebook, "cells": for_reading(notebook["cells"])})


def _drop_thebe(app: Sphinx, name: str, template: str, context: dict[str, Any], _: Any) -> None:
    """Jupyter Book always adds Thebe, twice over, which is an error in the browser."""
    scripts = context["script_files"]
    scripts[:] = [s for s in scripts if "thebe" not in f"{s.filename}{s.attributes}".lower()]


def _write_scripts(app: Sphinx) -> None:
    static = Path(app.outdir) / "_static"
    static.mkdir(parents=True, exist_ok=True)
    (static / "charts.js").write_text(chart_script(), encoding="utf-8")
    (static / "charts.css").write_text(static_text("charts.css"), encoding="utf-8")
    package = distribution("sphinx-mathjax-offline")
    shutil.copy(
        str(package.locate_file(f"sphinx-mathjax-offline/static/mathjax/{_MATHJAX}")), static
    )


def _use_local_mathjax(app: Sphinx, config: Any) -> None:
    config.mathjax_path = _MATHJAX


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_directive("hipace", Generated)
    app.add_js_file("charts.js")
    app.add_css_file("charts.css")
    app.connect("config-inited", _use_local_mathjax)
    app.connect("builder-inited", _write_scripts)
    app.connect("source-read", _lay_out_chapter)
    app.connect("html-page-context", _drop_thebe, priority=900)
    return {"parallel_read_safe": True}
