"""LAPACK and BLAS routines that release the GIL.

SciPy's wrappers hold the GIL, for long enough that a Dask worker misses its heartbeats. Every routine here
works in place on C-ordered float64 arrays, whose upper triangle is the lower triangle in Fortran order.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from dcq_dask.core.arrays import Floats


@cache
def _load_routine(library: str, name: str, argument_count: int) -> Callable[..., None]:
    """Return a ctypes function for a routine of SciPy's "blas" or "lapack". All arguments are pointers."""
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(address)


def _to_pointer(value: Any) -> Any:
    """Convert an array, a character flag, a float or an int to a Fortran argument."""
    if isinstance(value, np.ndarray):
        assert value.flags.c_contiguous
        return value.ctypes.data
    if isinstance(value, bytes):
        return value
    return ctypes.byref(ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int(value))


def _call_routine(library: str, name: str, *arguments: Any) -> None:
    routine = _load_routine(library, name, len(arguments))
    routine(*map(_to_pointer, arguments))


def _call_triangle_routine(name: str, matrix: Floats) -> bool:
    """Call a LAPACK routine of (uplo, n, a, lda, info) on the upper triangle. Return whether it succeeded."""
    info = np.zeros(1, np.intc)
    _call_routine("lapack", name, b"L", len(matrix), matrix, max(len(matrix), 1), info)
    return not info[0]


def factorize_cholesky(matrix: Floats) -> bool:
    """Overwrite the upper triangle of A with U, where UᵀU = A. Return False unless A is positive definite."""
    return _call_triangle_routine("dpotrf", matrix)


def invert_from_cholesky(upper: Floats) -> None:
    """Overwrite the Cholesky factor U with the upper triangle of (UᵀU)⁻¹."""
    _call_triangle_routine("dpotri", upper)


def solve_triangular(upper: Floats, rhs: Floats, transposed: bool) -> None:
    """Overwrite `rhs` with U⁻¹ `rhs`, or with U⁻ᵀ `rhs` if `transposed`."""
    height, width = rhs.shape
    if rhs.size:
        flags = (b"R", b"L", b"T" if transposed else b"N", b"N")
        _call_routine("blas", "dtrsm", *flags, width, height, 1.0, upper, height, rhs, width)


def subtract_gram(block: Floats, target: Floats) -> None:
    """Subtract `block.T @ block` from the upper triangle of `target`."""
    height, width = block.shape
    if block.size:
        _call_routine("blas", "dsyrk", b"L", b"N", width, height, -1.0, block, width, 1.0, target, width)
