"""Tunes glibc's allocator for training on a CPU."""

import ctypes
import platform

# The parameter numbers of mallopt, from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_THRESHOLD_BYTES = 2_000_000_000


def disable_malloc_trimming() -> None:
    """Stops glibc from returning freed memory to the system, for the rest of this process.

    Every training step reallocates its tensors, and the page faults would take a third of its time.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, _THRESHOLD_BYTES)
