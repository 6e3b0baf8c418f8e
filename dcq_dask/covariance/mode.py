"""The leading principal component of the data, against which a model is assessed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

from dcq_dask.core.arrays import Floats

LANCZOS_VECTORS = 8


class Mode(NamedTuple):
    """The leading principal component (EOF) of the samples, after any standardization."""

    pattern: Floats  # The eigenvector: of unit length, and 0 at the excluded variables.
    variance: float  # The eigenvalue.
    total_variance: float  # The sum of all the variables' variances.


def compute_leading_eigenpair(
    multiply: Callable[[Floats], Floats], is_used: Floats, tol: float
) -> tuple[float, Floats]:
    """Return the largest eigenvalue of a nonzero semidefinite matrix, and its unit eigenvector.

    `multiply` returns the matrix times a vector, `is_used` flags its nonzero rows, and `tol` bounds the
    residual relative to the eigenvalue.
    """
    size = len(is_used)
    if size == 1:
        return float(multiply(np.ones(1))[0]), np.ones(1)
    initial_vector = np.random.default_rng(0).standard_normal(size) * is_used
    operator = LinearOperator((size, size), multiply, dtype=float)
    values, vectors = eigsh(operator, 1, v0=initial_vector, ncv=min(LANCZOS_VECTORS, size), tol=tol)
    return float(values[0]), vectors[:, 0] * is_used


def compute_leading_mode(multiply: Callable[[Floats], Floats], variances: Floats) -> Mode:
    """Return the leading mode of the covariance whose products `multiply` gives.

    The tolerance is loose. If the top eigenvalues are nearly equal, any mix of their vectors will do.
    """
    total_variance = float(variances.sum())
    fraction, pattern = compute_leading_eigenpair(
        lambda vector: multiply(vector) / total_variance, variances > 0, 0.2
    )
    return Mode(pattern, fraction * total_variance, total_variance)
