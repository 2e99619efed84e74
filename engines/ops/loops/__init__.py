"""Loops that Numba compiles for the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import njit


def compiled(function: Callable[..., Any]) -> Any:
    compiler = partial(njit, function, nogil=True, error_model="numpy", fastmath=True)
    try:
        return compiler(cache=True)
    except RuntimeError:  # No folder can be written to, so each start compiles.
        return compiler()
