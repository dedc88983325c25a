"""Kernels that numba compiles once and keeps on disk: beside the package, or else in the user's cache folder."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from loaderbench.system.importing import import_quickly

F = TypeVar("F", bound=Callable[..., Any])


@functools.cache
def kernels(module: str) -> Any:
    """A module of them, or None if numba is switched off. Forked workers inherit what has been loaded."""
    return None if import_quickly("numba").config.DISABLE_JIT else import_quickly(module)


def _cached(compiler: Any, signature: Any, function: Any, **options: Any) -> Any:
    try:
        return compiler(signature, cache=True, error_model="numpy", **options)(function)
    except (RuntimeError, OSError):  # there is no folder that numba may write to
        return compiler(signature, error_model="numpy", **options)(function)


def entry(signature: Any) -> Callable[[F], F]:
    """For a kernel that Python calls. It is compiled on import, or read from the disk."""
    import numba

    return functools.partial(_cached, numba.njit, signature, nogil=True)


def callback(signature: Any) -> Callable[[Any], Any]:
    """The same for one that a C library calls, at its ``address``."""
    import numba

    return functools.partial(_cached, numba.cfunc, signature)
