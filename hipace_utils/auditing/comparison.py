"""A sweep's tables and its comparison page."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from hipace_utils.auditing.page import FAMILIES, SUMMARY
from hipace_utils.report.charts import by_source, interval_plot, specification
from hipace_utils.report.display import table_html
from hipace_utils.report.embedding import chart_html, standalone_page
from hipace_utils.report.results import as_csv, replace_file

_PER_FAMILY = ["family", "split", "size", "alpha", "lambda_c", "gap", "auc", "holes"]
_PER_FAMILY += ["consensus", "shared_share"]
_COUNTS = ("width", "budget", "seed", "families")
_CHARTS = {
    "auc": ("held-out AUC of the family latent", 0.5, "Further right is better; 0.5 is chance."),
    "statistic": ("partial correlation of threshold and gap", 0, "The paper predicts below 0."),
}


def _row(folder: Path, name: str, failure: str | None) -> dict[str, Any]:
    if failure:
        return {"cell": name, "error": failure}
    summary = json.loads((folder / SUMMARY).read_bytes())
    described = {**summary["dictionary"], "verdict": summary["verdict"], **summary["measures"]}
    return {"cell": name, **described, "error": None}


def write_comparison(
    out: Path, title: str, notes: str, cells: Mapping[Path, str], failures: Mapping[Path, str]
) -> Path:
    """Gather the audits in the `cells` folders into `table.csv`, `families.csv` and a page."""
    table = pd.DataFrame([_row(f, name, failures.get(f)) for f, name in cells.items()])
    table = table.astype({name: "Int64" for name in _COUNTS if name in table})
    table["error"] = table.pop("error")
    replace_file(out / "table.csv", as_csv(table))
    done = {folder: name for folder, name in cells.items() if folder not in failures}
    parts = [
        pd.read_csv(folder / FAMILIES, dtype=str, na_filter=False)[_PER_FAMILY].assign(cell=name)
        for folder, name in done.items()
    ]
    families = pd.concat(parts) if parts else pd.DataFrame(columns=["cell", *_PER_FAMILY])
    families = families[["cell", *_PER_FAMILY]].assign(gap=lambda t: pd.to_numeric(t["gap"]))
    replace_file(out / FAMILIES, as_csv(families))

    charts = []
    for measure, (axis, guide, reading) in _CHARTS.items():
        if measure in table and table[measure].notna().any():
            caption = f"The {axis} for each cell and its control dictionaries. {reading}"
            chart = interval_plot(by_source(table, measure, "cell"), axis, guide=guide)
            charts.append((caption, chart_html(specification(chart, measure, caption))))
    page = standalone_page(
        "comparison.html",
        title=title,
        notes=notes,
        charts=charts,
        table=table_html(table.astype(object).where(table.notna(), float("nan")), 3),
        reports=[(name, f"cells/{folder.name}/report.html") for folder, name in done.items()],
    )
    replace_file(out / "comparison.html", page)
    return out / "comparison.html"
