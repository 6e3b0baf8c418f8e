"""Validation that a user's covariance or penalty matrix is symmetric."""

import numpy as np

from dcq_dask.core.arrays import Floats
from dcq_dask.core.errors import InputError
from dcq_dask.core.threads import make_slices
from dcq_dask.core.variables import Variables

SYMMETRY_TOLERANCE = 1e-5  # The relative asymmetry that float32 rounding can cause.
TILE = 256


def check_symmetric(matrix: Floats, name: str, variables: Variables) -> Floats:
    """Return `matrix` without a copy if it is symmetric, or its symmetric part if it is so up to rounding.

    Otherwise raise an `InputError` for the argument `name`. The tolerance is relative to the entry's
    magnitude, plus sqrt(|M_ii M_jj|) unless `name` is "alpha".
    """
    deviations = np.sqrt(np.abs(matrix.diagonal()))
    is_exact = True
    for rows in make_slices(len(matrix), TILE):
        for columns in make_slices(rows.stop, TILE):
            tile = matrix[rows, columns]
            transposed = matrix[columns, rows].T
            if (tile == transposed).all() or np.array_equal(tile, transposed, equal_nan=True):
                continue
            is_exact = False
            magnitudes = np.minimum(np.abs(tile), np.abs(transposed))
            if name != "alpha":
                magnitudes += deviations[rows, None] * deviations[columns]
            with np.errstate(invalid="ignore"):
                is_close = (np.abs(tile - transposed) <= SYMMETRY_TOLERANCE * magnitudes) | (
                    tile == transposed
                )
            mismatches = np.argwhere(~is_close & ~(np.isnan(tile) & np.isnan(transposed)))
            if len(mismatches):
                i, j = mismatches[0] + (rows.start, columns.start)
                raise InputError(
                    f"{name} must be symmetric, but its entries for variables {variables.format_label(i)} "
                    f"and {variables.format_label(j)} are {matrix[i, j]:g} and {matrix[j, i]:g}."
                )
    if is_exact:
        return matrix.T if matrix.flags.f_contiguous else matrix  # The kernels read C order fastest.
    return (matrix + matrix.T) / 2
