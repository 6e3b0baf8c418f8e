"""The fast path for a small, dense covariance, which is solved in one compiled call."""

from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.solvers.block_descent.dense_kernels import MAX_SMALL_SIZE, solve_small
from dcq_dask.solvers.dual_storage import choose_storage_dtype


class DenseSolution(NamedTuple):
    """A certified solution as dense p x p arrays, on the scale of the input."""

    covariance: Floats  # W, the regularized covariance.
    precision: Floats
    labels: Indices  # Each variable's connected component, counted from 0.
    objective: float
    gap: float
    n_iter: int


def solve_if_small(matrix: Floats, alpha: float | Floats, tol: float, max_iter: int) -> DenseSolution | None:
    """Solve the graphical lasso on the covariance `matrix`, to a certified gap of `tol` per variable.

    `alpha` is a scalar, or a matrix Λ whose diagonal is ignored but must be positive.

    Return None if it has over `MAX_SMALL_SIZE` variables, the input is invalid, or the sweeps stall or reach
    a limit. The caller must then run the general pipeline.
    """
    is_matrix = isinstance(alpha, np.ndarray)
    min_alpha = float(np.min(alpha) if is_matrix else alpha)
    if not (0 < len(matrix) <= MAX_SMALL_SIZE and 0 < min_alpha < np.inf):
        return None
    if matrix.flags.f_contiguous:
        matrix = matrix.T  # This avoids a copy, and a valid matrix is symmetric.
    matrix = np.require(matrix, np.float64, ["C", "W"])
    penalties = np.array(alpha, float, order="C") if is_matrix else np.full((1, len(matrix)), alpha, float)
    min_penalty = min_alpha / max(matrix.diagonal().max(), 1e-300)
    dtype_template = np.empty(0, choose_storage_dtype(min_penalty, tol))
    dual = np.zeros(matrix.shape)
    precision = np.zeros(matrix.shape)
    labels = np.zeros(len(matrix), np.int64)
    objective, gap, n_iter = solve_small(
        matrix, penalties, tol, max_iter, dtype_template, dual, precision, labels
    )
    return DenseSolution(dual, precision, labels - 1, objective, gap, n_iter) if objective < np.inf else None
