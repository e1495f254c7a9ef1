"""Loops compiled on first use, with the machine code kept in our cache and not in the package."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numba

from hipace_utils import cache


def compiled(function: Callable[..., Any], parallel: bool = False) -> Any:
    with patch.object(numba.config, "CACHE_DIR", str(cache.root() / "compiled")):
        return numba.njit(
            function, cache=True, fastmath=True, nogil=True, error_model="numpy", parallel=parallel
        )
