"""Files that are only in memory, which processes can share."""

import ctypes
import os
import sys

AVAILABLE = sys.platform == "linux"
_LIBC, _CLOSE_ON_EXEC = ctypes.CDLL(None, use_errno=True), 1


def create(name: str) -> int:
    """`os.memfd_create`, which a Python that was built against an old C library lacks."""
    if (file := _LIBC.memfd_create(name.encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(file)
