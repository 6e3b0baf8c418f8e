"""Conversions between the lasso solutions β and the rows of Θ, with Θ_ja = -β_ja Θ_jj."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.sparse import build_csr, get_row_indices
from dcq_dask.solvers.block_descent.sweep_kernels import Regressions


def make_regressions(precision: sparse.csr_array | None, rows: range) -> Regressions:
    """Return the regressions of the variables `rows` in `precision`. Those that it lacks get β = 0."""
    diagonal = np.ones(len(rows))
    ill_conditioned = np.zeros(len(rows), np.int8)
    if precision is None:
        row_offsets = np.zeros(len(rows) + 1, np.int64)
        return Regressions(row_offsets, np.zeros(0, np.int32), np.zeros(0), diagonal, ill_conditioned)
    row_indices = get_row_indices(precision)
    known_diagonal = precision.diagonal()[rows.start : rows.stop]
    diagonal[: len(known_diagonal)] = known_diagonal
    is_selected = (rows.start <= row_indices) & (row_indices < rows.stop)
    edges = np.flatnonzero(is_selected & (row_indices != precision.indices) & (precision.data != 0))
    local_rows = row_indices[edges] - rows.start
    row_offsets = np.searchsorted(local_rows, np.arange(len(rows) + 1))
    beta = -precision.data[edges] / diagonal[local_rows]
    return Regressions(
        row_offsets, precision.indices[edges].astype(np.int32), beta, diagonal, ill_conditioned
    )


def make_offsets(lengths: Indices) -> Indices:
    """Return the CSR row offsets of rows with these `lengths`."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def concatenate_offsets(parts: Sequence[Indices]) -> Indices:
    """Return the CSR row offsets of stacked matrices that have the row offsets `parts`."""
    return make_offsets(np.concatenate([np.diff(row_offsets) for row_offsets in parts]))


def take_regressions(regressions: Regressions, rows: Indices) -> Regressions:
    """Return the given `rows` of `regressions`, in that order."""
    counts = np.diff(regressions.row_offsets)[rows]
    row_offsets = make_offsets(counts)
    entries = np.repeat(regressions.row_offsets[rows] - row_offsets[:-1], counts) + np.arange(row_offsets[-1])
    return Regressions(
        row_offsets,
        regressions.support[entries],
        regressions.beta[entries],
        regressions.diagonal[rows],
        regressions.ill_conditioned[rows],
    )


def concatenate_regressions(parts: Sequence[Regressions]) -> Regressions:
    """Return the rows of all `parts`, in order."""
    row_offsets, *fields = zip(*parts, strict=True)
    return Regressions(concatenate_offsets(row_offsets), *map(np.concatenate, fields))


def get_entry_rows(regressions: Regressions) -> Indices:
    """Return the row of each support entry."""
    support_sizes = np.diff(regressions.row_offsets)
    return np.repeat(np.arange(len(support_sizes), dtype=np.int32), support_sizes)


@np.errstate(over="ignore")  # After a divergence, the caller rejects the infinite entries.
def build_precision_rows(regressions: Regressions, first_row: int, size: int) -> sparse.csr_array:
    """Return the unsymmetrized rows of Θ, from `first_row` on, for a problem with `size` variables.

    Rows beyond `size` are padding, and are omitted.
    """
    diagonal = regressions.diagonal[: size - first_row]
    rows = np.arange(len(diagonal))
    starts = regressions.row_offsets[: len(rows)]
    values = np.insert(-regressions.beta * diagonal[get_entry_rows(regressions)], starts, diagonal)
    columns = np.insert(regressions.support, starts, first_row + rows)
    return sparse.csr_array((values, columns, np.append(starts + rows, len(values))), (len(rows), size))


@np.errstate(over="ignore", invalid="ignore")
def symmetrize_by_sign(rows: Indices, columns: Indices, values: Floats, diagonal: Floats) -> sparse.csr_array:
    """Return a symmetric Θ from its `diagonal` and the off-diagonal entries that the lassos give.

    An edge gets the mean of Θ_ja and Θ_aj if both are nonzero with the same sign, and is dropped otherwise.
    """
    size = len(diagonal)
    # In the upper triangle, the two entries of an edge become adjacent duplicates.
    upper = build_csr(np.minimum(rows, columns), np.maximum(rows, columns), values, size)
    rows = get_row_indices(upper)
    columns = upper.indices
    values = upper.data
    is_duplicate = (rows[1:] == rows[:-1]) & (columns[1:] == columns[:-1])
    edges = np.flatnonzero(is_duplicate & (values[1:] * values[:-1] > 0))
    rows = rows[edges]
    columns = columns[edges]
    values = (values[edges] + values[edges + 1]) / 2
    variables = np.arange(size)
    return build_csr(
        np.concatenate([rows, columns, variables]),
        np.concatenate([columns, rows, variables]),
        np.concatenate([values, values, diagonal]),
        size,
    )


def symmetrize_rows(rows: sparse.csr_array) -> sparse.csr_array:
    """Return a symmetric Θ from a matrix whose rows come from separate lassos. See `symmetrize_by_sign`."""
    return symmetrize_by_sign(get_row_indices(rows), rows.indices, rows.data, rows.diagonal())
