"""How much memory this process may take, and how it gives memory back."""

import ctypes
import platform
import resource

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def free_memory() -> int:
    """The bytes left on this machine, or under this process's limit if those are fewer."""
    free, limit = psutil.virtual_memory().available, resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit != resource.RLIM_INFINITY:
        free = min(free, limit - psutil.Process().memory_info().vms)
    return int(free)


def reuse_freed_memory() -> None:
    """Keep up to 512 MB of freed tensors for the next ones, which spares faulting them in again.

    This cannot be undone, so it is for commands and chapters, which own their process.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**29)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**28)
