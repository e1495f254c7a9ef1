"""From measurements to pages: claims, results, charts and the site."""

from hipace_utils.report import charts
from hipace_utils.report.claims import CLAIMS
from hipace_utils.report.display import (
    ESTIMATOR_NAMES,
    listed,
    literal,
    say,
    show,
    show_table,
    signed,
)
from hipace_utils.report.results import Control

__all__ = ["CLAIMS", "ESTIMATOR_NAMES", "Control", "charts"]
__all__ += ["listed", "literal", "say", "show", "show_table", "signed"]
