"""How much memory this process may take, and how it gives memory back."""

import ctypes
import platform
import resource
from contextlib import suppress
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def free_memory() -> int:
    """The bytes left on this machine, or under `ulimit -v` or the container's limit if fewer."""
    room, held = [psutil.virtual_memory().available], psutil.Process().memory_info()
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        room.append(limit - held.vms)
    with suppress(OSError, ValueError):
        room.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) - held.rss)
    return int(min(room))


def reuse_freed_memory() -> None:
    """Keep up to 512 MB of freed tensors for the next ones, which spares faulting them in again.

    This cannot be undone, so it is for commands and chapters, which own their process.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**29)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**28)
