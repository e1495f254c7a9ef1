"""An audit as charts, tables and files."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hipace_utils.auditing.audit import Findings
from hipace_utils.report import charts as style
from hipace_utils.report.chapter import package_versions
from hipace_utils.report.charts import gap_scatter, interval_plot
from hipace_utils.report.display import table_html
from hipace_utils.report.embedding import chart_html, standalone_page
from hipace_utils.report.provenance import health_table, provenance
from hipace_utils.report.results import as_csv, replace_file
from hipace_utils.stats import Estimate

REPORT, SUMMARY, FAMILIES = "report.html", "summary.json", "families.csv"
_SHOWN = {
    "family": "family",
    "size": "size",
    "latent": "latent",
    "auc": "AUC",
    "holes": "holes",
    "hole_words": "words with holes",
    "absorbers": "absorbers",
    "lambda_c": "threshold",
    "gap": "gap",
    "children": "children",
}
_RECORDED = {"estimator", "draws", "seed", "preset", "dtype"}


def _bands(estimates: dict[str, Estimate], row: str) -> pd.DataFrame:
    return pd.DataFrame({"row": row, "source": name, **vars(e)} for name, e in estimates.items())


class Audit(Findings):
    """The result of `hipace_utils.audit`."""

    @property
    def captions(self) -> dict[str, str]:
        return {
            "auc": "Mean held-out AUC of the family latents, with 95% intervals over families.",
            "statistic": "The gap statistic for the SAE and its controls, with 95% intervals.",
            "nulls": "The median and middle 95% of the statistic on shuffled families. The dashed "
            "line is the real families' value.",
            "gap": "Each family's gap against its threshold. Hover over a point to see its words.",
        }

    @cached_property
    def charts(self) -> dict[str, Any]:
        """Altair charts by name: `auc`, `statistic`, `nulls` and `gap`, as far as they exist."""
        charts: dict[str, Any] = {}
        axis = "partial correlation of threshold and gap"
        if self.test:
            aucs = _bands({"SAE": self.test.auc, **self.test.controls}, "family latent")
            charts["auc"] = interval_plot(aucs, "held-out AUC", guide=0.5)
        if self.gap:
            charts["statistic"] = interval_plot(_bands(self.gap.statistics, "statistic"), axis)
        if self.gap and (nulls := self.gap.nulls):
            draws = {"fixed threshold": nulls.fixed, "recomputed": nulls.recomputed}
            spans = {
                name: Estimate(np.median(x), np.quantile(x, 0.025), np.quantile(x, 0.975), len(x))
                for name, x in draws.items()
            }
            palette = dict(zip(draws, [style.CONTROL, style.ACCENT], strict=True))
            charts["nulls"] = interval_plot(_bands(spans, "null"), axis, palette, nulls.observed)
        return charts | {"gap": gap_scatter(self.families)}

    @cached_property
    def summary(self) -> dict[str, Any]:
        """What `summary.json` holds."""
        dictionary = self.dictionary
        recipe = dictionary.recipe or {}
        return {
            "format": 1,
            "verdict": self.verdict,
            "explanation": self.explanation,
            "dictionary": {
                "model": dictionary.site.model.label,
                "hook": dictionary.site.hook,
                "architecture": dictionary.architecture,
                "width": dictionary.width,
                "budget": dictionary.budget,
                "seed": recipe.get("seed"),
            },
            "measures": self.measures,
            "omitted": [vars(omission) for omission in self.omitted],
            "parameters": self.settings.model_dump(mode="json", include=_RECORDED),
            "provenance": {**provenance([dictionary]), "packages": package_versions()},
        }

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The report's tables by name: `health`, `families`, `omitted` and `provenance`."""
        ranked = self.families.sort_values("auc", ascending=False, kind="stable")
        ranked["latent"] = ranked["latent"].astype(str).replace("-1", "–")
        facts = pd.json_normalize({**self.summary["parameters"], **self.summary["provenance"]})
        return {
            "health": health_table([self.dictionary], self.settings),
            "families": ranked[list(_SHOWN)].rename(columns=_SHOWN),
            "omitted": pd.DataFrame(self.summary["omitted"], columns=["item", "reason"]),
            "provenance": facts.dropna(axis=1).melt(var_name="item"),
        }

    def save(self, out: str | Path) -> Path:
        """Write the report, the families and the summary to a folder. Returns the report's path."""
        out = Path(out)
        page = standalone_page(
            "audit.html",
            title=f"Audit of {self.dictionary.name}",
            audit=self,
            tables={name: table_html(table) for name, table in self.tables.items()},
            charts={
                name: chart_html(style.specification(chart, name, self.captions[name]))
                for name, chart in self.charts.items()
            },
        )
        replace_file(out / REPORT, page)
        replace_file(out / FAMILIES, as_csv(self.families))
        replace_file(out / SUMMARY, json.dumps(self.summary, indent=1) + "\n")
        return out / REPORT
