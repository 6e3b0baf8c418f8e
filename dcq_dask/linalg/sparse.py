"""Operations on square CSR matrices, with less overhead per call than SciPy's general indexing."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.matrix_kernels import compute_inverse_form_cg, sort_entries


class CsrArrays(NamedTuple):
    """The arrays of a CSR matrix with fixed dtypes, so that each kernel is compiled only once."""

    indptr: Indices  # int64
    columns: Indices  # int32
    values: Floats  # float64


def get_csr_arrays(matrix: sparse.csr_array) -> CsrArrays:
    """Return the arrays of `matrix` for a kernel. Only those with a different dtype are copied."""
    return CsrArrays(
        np.asarray(matrix.indptr, np.int64),
        np.asarray(matrix.indices, np.int32),
        np.asarray(matrix.data, np.float64),
    )


def get_row_indices(matrix: sparse.csr_array) -> Indices:
    """Return the row index of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def build_csr(rows: Indices, columns: Indices, values: Floats, size: int) -> sparse.csr_array:
    """Build a square CSR matrix with sorted indices from coordinates, which must not repeat."""
    entry_count = len(rows)
    arrays = CsrArrays(np.zeros(size + 1, np.int64), np.empty(entry_count, np.int32), np.empty(entry_count))
    rows = np.asarray(rows, np.int32)
    columns = np.asarray(columns, np.int32)
    sort_entries(rows, columns, values, np.empty(entry_count, np.int64), *arrays)
    indptr = arrays.indptr.astype(np.int32) if entry_count < 2**31 else arrays.indptr
    return sparse.csr_array((arrays.values, arrays.columns, indptr), (size, size))


def make_identity(size: int) -> sparse.csr_array:
    """Return the identity matrix in CSR form."""
    return build_csr(np.arange(size), np.arange(size), np.ones(size), size)


def is_symmetric(matrix: sparse.csr_array) -> bool:
    """Return whether `matrix` equals its transpose exactly, including its explicitly stored zeros."""
    if not matrix.has_sorted_indices:
        matrix = matrix.sorted_indices()
    transposed = build_csr(matrix.indices, get_row_indices(matrix), matrix.data, matrix.shape[0])
    return all(
        np.array_equal(getattr(matrix, name), getattr(transposed, name))
        for name in ("indptr", "indices", "data")
    )


def scale_symmetric(matrix: sparse.csr_array, factors: Floats) -> sparse.csr_array:
    """Return D @ matrix @ D for D = diag(factors).

    The two factors of each entry are multiplied first, so a symmetric matrix stays exactly symmetric.
    """
    values = matrix.data * (factors[get_row_indices(matrix)] * factors[matrix.indices])
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def compute_inverse_quadratic_form(matrix: sparse.csr_array, vector: Floats, tol: float) -> float:
    """Return vᵀA⁻¹v by conjugate gradients, to a relative residual of `tol`.

    A must be positive definite apart from any empty rows, which contribute 0.
    """
    diagonal = matrix.diagonal()
    factors = np.where(diagonal > 0, diagonal, np.inf) ** -0.5
    indptr, columns, values = get_csr_arrays(matrix)
    values = values * factors[get_row_indices(matrix)] * factors[columns]
    return compute_inverse_form_cg(indptr, columns, values, tol, np.tile(vector * factors, (3, 1)))


def extract_submatrix(matrix: sparse.csr_array, variables: Indices) -> sparse.csr_array:
    """Return `matrix[variables][:, variables]` for distinct `variables`, with sorted indices."""
    new_indices = np.full(matrix.shape[0], -1, np.int32)
    new_indices[variables] = np.arange(len(variables))
    rows = new_indices[get_row_indices(matrix)]
    columns = new_indices[matrix.indices]
    is_selected = (rows >= 0) & (columns >= 0)
    return build_csr(rows[is_selected], columns[is_selected], matrix.data[is_selected], len(variables))


def assemble_blocks(blocks: Iterable[tuple[Indices, sparse.csr_array]], size: int) -> sparse.csr_array:
    """Return the matrix that has each (variables, block) at the rows and columns `variables`.

    The blocks must not overlap.
    """
    entries = [
        (variables[get_row_indices(block)], variables[block.indices], block.data)
        for variables, block in blocks
    ]
    rows, columns, values = (np.concatenate(arrays) for arrays in zip(*entries, strict=True))
    return build_csr(rows, columns, values, size)


def compute_support_union(matrices: Sequence[sparse.csr_array]) -> tuple[Indices, Indices, Floats]:
    """Return the rows, columns and values of the off-diagonal entries that any of the `matrices` stores.

    The values have the shape (n_entries, n_matrices), with 0 where a matrix lacks the entry.
    """
    size = np.int64(matrices[0].shape[0])
    flat_indices = [size * get_row_indices(matrix) + matrix.indices for matrix in matrices]
    union = np.sort(np.concatenate(flat_indices), kind="stable")  # The stable sort merges sorted runs.
    union = union[np.diff(union, prepend=-1) > 0]
    values = np.zeros((len(union), len(matrices)))
    for column, matrix_indices, matrix in zip(values.T, flat_indices, matrices, strict=True):
        column[np.searchsorted(union, matrix_indices)] = matrix.data
    rows, columns = np.divmod(union, size)
    is_off_diagonal = rows != columns
    return rows[is_off_diagonal], columns[is_off_diagonal], values[is_off_diagonal]
