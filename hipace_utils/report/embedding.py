"""HTML from templates, with live charts that need no network."""

import json
from html import escape
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from hipace_utils.report.claims import CLAIMS
from hipace_utils.report.results import number, span

STATIC = Path(__file__).with_name("static")
TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
TEMPLATES.filters.update(number=number, span=span)
TEMPLATES.globals.update(CLAIMS=CLAIMS)


def chart_html(spec: dict[str, Any]) -> str:
    """A placeholder that `chart_script` brings to life. Text in the spec stays text."""
    data = json.dumps(spec, separators=(",", ":")).replace("<", "\\u003c")
    return (
        f'<div class="hipace-chart" id="{escape(spec["usermeta"]["name"])}" role="figure" '
        f'aria-label="{escape(spec["description"])}">'
        f'<script type="application/json">{data}</script></div>'
    )


def static_text(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")


def chart_script() -> str:
    """Vega under its licence, and our few lines that start it."""
    parts = (static_text(f"vega/{name}.min.js") for name in ("vega", "vega-lite", "vega-embed"))
    return "\n".join([f"/*\n{static_text('vega/LICENSE')}*/", *parts, static_text("charts.js")])


def standalone_page(template: str, **content: Any) -> str:
    """One HTML file that needs no other. Whatever the template does not mark safe is escaped."""
    scripts = f"{chart_script()}\n{static_text('sort.js')}"
    styles = static_text("charts.css") + static_text("page.css")
    return TEMPLATES.get_template(template).render(scripts=scripts, styles=styles, **content)
