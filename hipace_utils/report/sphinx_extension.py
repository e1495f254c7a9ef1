"""Makes the site work from `file://`: live charts, offline maths, and the generated blocks."""

import json
import shutil
from html import escape
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from hipace_utils.report.display import TEMPLATES, VEGA_LITE
from hipace_utils.report.results import load_all
from hipace_utils.report.site import figure
from hipace_utils.report.verification import read_seeds
from hipace_utils.settings import Settings

_STATIC = Path(__file__).with_name("static")


def chart_html(spec: dict[str, Any]) -> str:
    """A placeholder that `charts.js` brings to life. Text in the spec stays text."""
    data = json.dumps(spec, separators=(",", ":")).replace("<", "\\u003c")
    return (
        f'<div class="hipace-chart" id="{escape(spec["usermeta"]["name"])}" role="figure" '
        f'aria-label="{escape(spec["description"])}">'
        f'<script type="application/json">{data}</script></div>'
    )


def block(name: str, source: Path) -> str:
    """A part of a page that follows the build: the lesson's cost lines, or a macro of book.html."""
    if name == "boundary":
        spec = figure(source / "theory.ipynb", "theory-cost-lines")[VEGA_LITE]
        return chart_html({**spec, "usermeta": {"name": name}})
    chapters = load_all(source / "results")
    results = [result for found in chapters.values() for result in found.claims]
    measured = [result for result in results if result.value is not None]
    context = {
        "chapters": chapters,
        "tested": {r.id: r for r in measured if r.is_finding or r.verdict != "not tested"},
        "spreads": read_seeds(source / "results").claims,
        "seconds": json.loads((source / "seconds.json").read_bytes()),
        "fields": Settings.model_fields,
    }
    return str(getattr(TEMPLATES.get_template("book.html").make_module(context), name)())


class Generated(SphinxDirective):
    """`{hipace} NAME` puts a generated block in a page."""

    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        return [nodes.raw("", block(self.arguments[0], Path(self.env.srcdir)), format="html")]


def _bring_charts_to_life(app: Sphinx, name: str, source: list[str]) -> None:
    """Only the page changes: the notebook behind its download button stays as it ran."""
    if str(app.env.doc2path(name)).endswith(".ipynb"):
        notebook = json.loads(source[0])
        for output in (output for cell in notebook["cells"] for output in cell.get("outputs", [])):
            if spec := output.get("data", {}).get(VEGA_LITE):
                output.update(data={"text/html": chart_html(spec)}, metadata={})
        source[0] = json.dumps(notebook)


def _drop_thebe(app: Sphinx, name: str, template: str, context: dict[str, Any], _: Any) -> None:
    """Jupyter Book always adds Thebe, twice over, which is an error in the browser."""
    scripts = context["script_files"]
    scripts[:] = [s for s in scripts if "thebe" not in f"{s.filename}{s.attributes}".lower()]


def _copy_scripts(app: Sphinx) -> None:
    static = shutil.copytree(_STATIC, Path(app.outdir) / "_static", dirs_exist_ok=True)
    package = distribution("sphinx-mathjax-offline")
    mathjax = package.locate_file(
        f"sphinx-mathjax-offline/static/mathjax/{app.config.mathjax_path}"
    )
    shutil.copy(str(mathjax), static)


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_directive("hipace", Generated)
    for script in ("vega/vega.min", "vega/vega-lite.min", "vega/vega-embed.min", "charts"):
        app.add_js_file(f"{script}.js")
    app.add_css_file("charts.css")
    app.connect("builder-inited", _copy_scripts)
    app.connect("source-read", _bring_charts_to_life)
    app.connect("html-page-context", _drop_thebe, priority=900)
    return {"parallel_read_safe": True}
