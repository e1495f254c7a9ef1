"""The frozen protocol: what was fixed before any holdout family was scored.

`lock.json` holds named sections, a hash of each, and dated amendments. The code reads its
definitions from there, so the lock cannot drift from what runs.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

from hipace_utils.errors import HipaceError
from hipace_utils.keys import digest
from hipace_utils.settings import Estimator

PATH = Path(__file__).with_name("lock.json")


def read_lock(path: Path) -> dict[str, Any]:
    """The lock at `path`, provided that every section still has its recorded hash."""
    lock: dict[str, Any] = json.loads(path.read_bytes())
    for name, content in lock["sections"].items():
        if digest(content) != lock["hashes"].get(name):
            raise HipaceError(
                f"The lock's section {name!r} was edited. Restore it, or add a dated amendment "
                f"with the reason and record the new hash, {digest(content)}."
            )
    return lock


@cache
def current() -> dict[str, Any]:
    return read_lock(PATH)


def section(name: str) -> Any:
    return current()["sections"][name]


def lock_hash() -> str:
    return digest(current()["hashes"])


def locked_estimator(layer: int, n_layers: int) -> Estimator:
    estimator: Estimator = section("estimators")["last layer" if layer == n_layers - 1 else "other"]
    return estimator
