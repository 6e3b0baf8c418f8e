"""Decorators that compile kernels with shared numba options and a disk cache."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

# Casts for indices. An unsigned index skips numba's check for negative values, which prevents vectorization.
uint: Any = np.uint64
signed: Any = np.int64

_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    # Sums may be reordered and fused, but inf (a forbidden edge) and NaN keep their meaning.
    "fastmath": {"reassoc", "contract"},
    # Most kernels allocate nothing. Without numba's runtime, hot loops avoid atomic reference counting.
    "_nrt": False,
    "no_cfunc_wrapper": True,
}


@cache
def _hash_kernel_sources() -> str:
    """Return a hash of all source files whose code a kernel can call."""
    this_file = Path(__file__)
    helpers = [this_file, this_file.with_name("simd.py"), this_file.with_name("panels.py")]
    files = [*helpers, *sorted(this_file.parents[1].rglob("*kernels.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


class _OptionalCache(FunctionCache):
    """numba's disk cache, except that an `OSError`, as on a full disk, only causes a recompilation."""

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(signature, target_context)
        return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        try:
            super().save_overload(signature, compile_result)
        except OSError:
            # numba writes the index first, so it may now name a data file left by another numba version.
            with suppress(OSError):
                self.flush()


def kernel(function: Function, allocates: bool = False) -> Function:
    """Decorate a function that Python calls: compile it lazily, release the GIL, and cache it on disk."""
    # numba invalidates a cache entry only if the function's own file changes. It names cache files after the
    # function, so this suffix invalidates them when a callee in another file changes.
    function.__qualname__ += "_" + _hash_kernel_sources()
    options = _OPTIONS | {"_nrt": allocates}
    dispatcher = numba.njit(**options)(function)
    with suppress(RuntimeError, OSError):  # No cache directory is writable.
        dispatcher._cache = _OptionalCache(function)  # `cache=True` does this with numba's own class.
    return cast(Function, dispatcher)


def subroutine(function: Function) -> Function:
    """Decorate a function that only kernels call. It is inlined, because passing its arguments is slow."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


def allocating_kernel(function: Function) -> Function:
    """Decorate a kernel that allocates arrays, which requires numba's runtime."""
    return kernel(function, allocates=True)


def jitable(function: Function) -> Function:
    """Decorate a plain Python function so that kernels can call it too."""
    return cast(Function, register_jitable(error_model="numpy")(function))
