"""Giving the system back the memory of models that are no longer loaded."""

import ctypes
import gc
import sys

# Only glibc has it, and needs it: it keeps what each thread frees for that thread alone.
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_memory() -> None:
    # A model is a few objects that hold much, so the collector would be slow to come by itself.
    gc.collect()
    if _TRIM:
        _TRIM(0)
