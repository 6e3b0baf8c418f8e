"""Validate the arguments `alpha` and `init`, which may be p x p matrices, and align them to the variables."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, as_floats
from dcq_dask.core.errors import InputError
from dcq_dask.core.variables import Variables
from dcq_dask.covariance.symmetry import SYMMETRY_TOLERANCE, check_symmetric
from dcq_dask.io.aligned_data import align_square
from dcq_dask.io.alignment import match_variables
from dcq_dask.linalg.cholesky import factorize_sparse
from dcq_dask.linalg.sparse import assemble_blocks, extract_submatrix
from dcq_dask.results.result import Result


def read_alpha(alpha: Any, variables: Variables) -> float | Floats:
    """Return `alpha` as a nonnegative float, or as a symmetric (p, p) array in the order of `variables`."""
    if isinstance(alpha, bool):
        raise InputError(f"alpha must be a number such as 0.5, or a p x p array of weights, not {alpha!r}.")
    if np.isscalar(alpha) or getattr(alpha, "ndim", None) == 0:
        if not (np.isrealobj(alpha) and 0 <= float(alpha) <= math.inf):
            raise InputError(f"alpha must be zero or positive, not {alpha}.")
        return float(alpha)
    weights = as_floats(align_square(alpha, "alpha", variables)[0])
    if not weights.min() >= 0:  # Unlike `< 0`, this also detects NaN.
        invalid_columns = np.flatnonzero(~(weights.min(axis=0) >= 0))
        raise InputError(
            f"alpha has negative or NaN weights for variables {variables.format_labels(invalid_columns)}. "
            "Weights must be zero or positive; inf forbids an edge."
        )
    return check_symmetric(weights, "alpha", variables)


def _reindex_precision(result: Result, variables: Variables) -> sparse.csr_array:
    """Return the precision matrix of `result`, aligned to `variables` by name or coordinates.

    Variables that `result` lacks get empty rows and columns. If the labels cannot be matched, the matrix is
    returned unchanged, as any positive definite starting point leads to the same optimum.
    """
    source = replace(result.variables, scalars={})
    try:
        match = match_variables(source, variables, "init", optional=True, allow_extra=True)
    except InputError:
        return result.precision
    target_indices = np.flatnonzero(match.source_indices >= 0)
    source_indices = match.source_indices[target_indices]
    if not len(source_indices) or len(np.unique(source_indices)) < len(source_indices):
        return result.precision
    shared_block = extract_submatrix(result.precision, source_indices)
    return assemble_blocks([(target_indices, shared_block)], variables.count)


def _is_symmetric(matrix: sparse.csr_array) -> bool:
    """Return whether `matrix` is finite, nonzero, and symmetric up to rounding."""
    if not np.isfinite(matrix.data).all():
        return False
    tolerance = SYMMETRY_TOLERANCE * abs(matrix).max()
    return tolerance > 0 and abs(matrix - matrix.T).max() <= tolerance


def read_init(init: Any, variables: Variables) -> sparse.csr_array | None:
    """Convert `init`, a result or a matrix, to a sparse (p, p) warm start, or return None if it is None.

    The returned matrix is symmetric, and positive definite apart from any empty rows and columns.
    """
    if init is None:
        return None
    values = _reindex_precision(init, variables) if isinstance(init, Result) else init
    if not sparse.issparse(values):
        values = as_floats(align_square(values, "init", variables)[0])
    matrix = sparse.csr_array(values, dtype=np.float64)
    if matrix.shape != (variables.count, variables.count):
        raise InputError(f"init has the shape {matrix.shape}, but there are {variables.count} variables.")
    if isinstance(init, Result):
        return matrix
    if _is_symmetric(matrix):
        matrix = ((matrix + matrix.T) / 2).tocsr()
        nonempty_rows = np.flatnonzero(np.diff(matrix.indptr))
        if factorize_sparse(extract_submatrix(matrix, nonempty_rows)):
            return matrix
    raise InputError("init must be symmetric and positive definite. Pass an earlier result, or omit init.")
