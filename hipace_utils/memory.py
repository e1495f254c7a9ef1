"""The process that we run in: how much memory it may take, and leaving it as it was."""

import ctypes
import logging
import os
import platform
import resource
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from hipace_utils.errors import HipaceError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def free_memory() -> int:
    """The bytes left on this machine, or under `ulimit -v` or the container's limit if fewer."""
    room, held = [psutil.virtual_memory().available], psutil.Process().memory_info()
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        room.append(limit - held.vms)
    with suppress(OSError, ValueError):
        room.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) - held.rss)
    return int(min(room))


def require_memory(needed: float, work: str) -> None:
    """Refuse `work` on some prompts if the bytes that it needs are not free."""
    if needed > (free := free_memory()):
        raise HipaceError(
            f"{work} needs {needed / 1e9:.1f} GB of memory, where {free / 1e9:.1f} GB is free. "
            "Use fewer words or templates in one run."
        )


@contextmanager
def undisturbed() -> Iterator[None]:
    """Undo what libraries set when imported: warnings filters, variables and a log level."""
    logger, variables = logging.getLogger("transformers"), set(os.environ)
    level = logger.level
    try:
        with warnings.catch_warnings():
            yield
    finally:
        logger.setLevel(level)
        for name in set(os.environ) - variables:
            del os.environ[name]


def reuse_freed_memory() -> None:
    """Keep up to 512 MB of freed tensors for the next ones, which spares faulting them in again.

    This cannot be undone, so it is for commands and chapters, which own their process.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**29)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**28)
