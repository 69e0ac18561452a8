"""Allocator tuning: a worker retains some heap, because new pages from the system are slow.

Without it, a chart of 5,000 resources takes 11-18% longer, measured in alternation with a tuned worker.
"""

import ctypes
import platform

# Enough for a chart of about 6,000 resources.
RETAINED_BYTES = 6 * 2**20

# Parameter numbers from mallopt(3).
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_ARENA_MAX = -8
_PINNED_OBJECTS: list[bytes] = []


def retain_heap_memory() -> None:
    # Python releases each 1 MB arena of small objects when it is empty, and one live object prevents that.
    _PINNED_OBJECTS.extend([bytes(400) for _ in range(RETAINED_BYTES // 450)][::1000])
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # Use one malloc arena for all threads, or each thread would retain this much.
        libc.mallopt(_ARENA_MAX, 1)
        libc.mallopt(_MMAP_THRESHOLD, RETAINED_BYTES)
        libc.mallopt(_TRIM_THRESHOLD, 2 * RETAINED_BYTES)
