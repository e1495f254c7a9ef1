"""Progress of long work, on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.asyncio import tqdm_asyncio


class Bar(tqdm_asyncio):
    """A bar that appears after two seconds, so that quick work stays silent."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        every = 0.5 if sys.stderr.isatty() else 10.0
        super().__init__(*args, **{**kwargs, "delay": 2, "mininterval": every, "leave": False})

    def refresh(self, *args: Any, **kwargs: Any) -> None:
        """Keep the delay when a library redraws the bar by hand, as Hugging Face's does."""
        if self.format_dict["elapsed"] >= 2:
            super().refresh(*args, **kwargs)


def progress(items: Iterable[Any] | None, label: str, total: int | None = None) -> Bar:
    return Bar(items, desc=label, total=total)


def announce(message: str) -> None:
    """Say what is starting, when it has no steps to count."""
    print(message, file=sys.stderr, flush=True)
