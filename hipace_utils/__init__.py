"""HiPACE: feature absorption in sparse autoencoders, recomputed and put to controls.

`audit` evaluates any SAE, `theory` holds the closed forms, and notebooks start from `Chapter`.
Each loads on first use.
"""

import warnings
from importlib import import_module
from typing import Any

from hipace_utils.errors import HipaceError

_HOMES = {
    "audit": "auditing.audit",
    "cached": "cache",
    "compare": "auditing.comparison",
    "Chapter": "report.chapter",
    "Experiment": "experiment",
}
__all__ = ["Chapter", "Experiment", "HipaceError", "audit", "cached", "compare", "theory"]


def __getattr__(name: str) -> Any:
    if name == "theory":
        return import_module("hipace_utils.theory")
    if name in _HOMES:
        with warnings.catch_warnings():  # libraries add filters as they are imported
            return getattr(import_module(f"hipace_utils.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
