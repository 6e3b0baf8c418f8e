"""Multifrontal Cholesky factorization of a sparse matrix, with its determinant, solves and inverse.

SciPy has no sparse Cholesky, its sparse LU takes longer than a complete fit, and CHOLMOD is GPL.

The permuted matrix is factorized as A = UᵀU, one front at a time. A front eliminates a group of consecutive
rows g, which are coupled to the later columns b (the boundary). It consists of three dense blocks:

          g         b                       g         b
    g [ pivot  | coupling ]   ->      g [ U_gg  |   U_gb                ]
    b [        |  schur   ]           b [       | schur - U_gbᵀ U_gb    ]

The last block is the update that is added to the parent front. Only upper triangles are used.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import SERIAL, ThreadPool, check_cancelled, make_slices
from dcq_dask.linalg import lapack
from dcq_dask.linalg.graph_partition import compute_fill_reducing_order
from dcq_dask.linalg.matrix_kernels import (
    add_update_to_front,
    build_elimination_tree,
    copy_rows_to_front,
    gather_tile,
    group_columns,
)
from dcq_dask.linalg.sparse import extract_submatrix, get_csr_arrays

MAX_DENSE_SIZE = 256  # Up to this size, a dense factorization is faster than any symbolic analysis.
ORDERING_COST = 8000.0  # The time of nested dissection per nonzero entry, in floating-point operations.
MIN_FRONT_WIDTH = 48  # The minimum number of columns per front, where the elimination tree allows it.
PANEL = 256  # Rows or columns per work item of the thread pool.


class Front(NamedTuple):
    """Consecutive rows of the factor U, where UᵀU is the permuted matrix."""

    rows: slice
    boundary: Indices  # The later columns in which these rows have nonzero entries.
    pivot: Floats  # U[rows, rows], in the upper triangle.
    coupling: Floats  # U[rows, boundary]


class SymbolicAnalysis(NamedTuple):
    """The elimination order and the fronts, which depend only on the sparsity pattern."""

    order: Indices
    fronts: list[slice]  # The rows of each front, as ranges of `order`.
    entry_count: int  # The number of nonzero entries of the factor.


class Cholesky:
    """The factorization A[order][:, order] = UᵀU of a positive definite matrix A, and `log_det` of A."""

    def __init__(self, order: Indices, fronts: list[Front]) -> None:
        self.order = order
        self.fronts = fronts
        self.log_det = 2 * sum(float(np.log(front.pivot.diagonal()).sum()) for front in fronts)
        self._inverted_fronts: dict[np.dtype[Any], list[Front]] = {}

    def _get_inverted_fronts(self, dtype: DTypeLike) -> list[Front]:
        """Return the fronts with the blocks (U_ggᵀU_gg)⁻¹ and U_gg⁻¹U_gb, cached for each `dtype`.

        With these blocks, a solve needs only matrix products.
        """
        key = np.dtype(dtype)
        if key not in self._inverted_fronts:
            inverted_fronts = []
            for rows, boundary, pivot, coupling in self.fronts:
                inverse = np.triu(pivot)
                lapack.invert_from_cholesky(inverse)
                multipliers = coupling.copy()
                lapack.solve_triangular(pivot, multipliers, transposed=False)
                inverse = (inverse + inverse.T).astype(key)
                inverse.flat[:: len(inverse) + 1] /= 2
                inverted_fronts.append(Front(rows, boundary, inverse, multipliers.astype(key)))
            self._inverted_fronts[key] = inverted_fronts
        return self._inverted_fronts[key]

    def _solve_in_place(self, values: Floats, is_nonzero: Indices) -> None:
        """Overwrite `values`, whose rows are in elimination order, by forward and backward substitution.

        `is_nonzero` flags the rows that may be nonzero, and is updated. Fronts without any are skipped.
        """
        fronts = self._get_inverted_fronts(values.dtype)
        for rows, boundary, inverse, multipliers in fronts:
            if is_nonzero[rows].any():
                values[boundary] -= multipliers.T @ values[rows]
                values[rows] = inverse @ values[rows]
                is_nonzero[boundary] = True
                is_nonzero[rows] = True
        for rows, boundary, _, multipliers in reversed(fronts):
            if is_nonzero[boundary].any():
                values[rows] -= multipliers @ values[boundary]
                is_nonzero[rows] = True

    def solve(self, columns: Floats) -> Floats:
        """Return A⁻¹ @ `columns`, computed in the dtype of `columns`."""
        permuted = columns[self.order]
        self._solve_in_place(permuted, np.ones(len(permuted), bool))
        solution = np.empty_like(columns)
        solution[self.order] = permuted
        return solution

    def color_noise(self, noise: Floats) -> Floats:
        """Transform white `noise` of shape (p, k) by U⁻¹ into samples with covariance A⁻¹.

        `noise` is overwritten. The rows of the result are in the original order of A.
        """
        for rows, boundary, pivot, coupling in reversed(self.fronts):
            noise[rows] -= coupling @ noise[boundary]
            lapack.solve_triangular(pivot, noise[rows], transposed=False)
        return noise[np.argsort(self.order)]

    def compute_inverse_diagonal(self) -> Floats:
        """Return the diagonal of Z = A⁻¹, by selected inversion from the root of the front tree downward.

        With M = U_gg⁻¹U_gb, a front has Z_gb = -M Z_bb and Z_gg = (U_ggᵀU_gg)⁻¹ - Z_gb Mᵀ. Z_bb is part of
        its parent's block of Z, which is freed once all children have read it.
        """
        fronts = self._get_inverted_fronts(np.float64)
        diagonal = np.empty(len(self.order))
        front_by_row = np.repeat(np.arange(len(fronts)), [len(front.pivot) for front in fronts])
        parents = [front_by_row[front.boundary[0]] if len(front.boundary) else -1 for front in fronts]
        pending_children = Counter(parents)
        inverse_blocks: dict[int, tuple[Indices, Floats]] = {}  # The variables and Z, by front.
        for index in reversed(range(len(fronts))):
            check_cancelled()
            rows, boundary, inverse, multipliers = fronts[index]
            boundary_block = np.empty((len(boundary), len(boundary)))
            if len(boundary):
                parent = parents[index]
                variables, parent_block = inverse_blocks[parent]
                pending_children[parent] -= 1
                if not pending_children[parent]:
                    del inverse_blocks[parent]
                positions = np.searchsorted(variables, boundary)
                gather_tile(parent_block, positions, positions, boundary_block)
            cross_block = -multipliers @ boundary_block
            pivot_block = inverse - cross_block @ multipliers.T
            diagonal[self.order[rows]] = pivot_block.diagonal()
            if pending_children[index]:
                variables = np.concatenate([np.arange(rows.start, rows.stop), boundary])
                inverse_blocks[index] = (
                    variables,
                    np.block([[pivot_block, cross_block], [cross_block.T, boundary_block]]),
                )
        return diagonal

    def write_inverse(self, columns: Indices, target: Floats, pool: ThreadPool = SERIAL) -> None:
        """Set `target[:, k]` to column `columns[k]` of A⁻¹. `target` must be initialized to zero."""
        size = len(self.order)
        inverse_order = np.argsort(self.order)
        fronts = self._get_inverted_fronts(target.dtype)
        if len(fronts) == 1:
            target[self.order] = fronts[0].pivot.take(inverse_order[columns], axis=1)
            return

        def write_panel(panel: slice) -> None:
            unit_rows = inverse_order[columns[panel]]
            values = np.zeros((size, len(unit_rows)), target.dtype)
            values[unit_rows, np.arange(len(unit_rows))] = 1
            is_nonzero = np.zeros(size, bool)
            is_nonzero[unit_rows] = True
            self._solve_in_place(values, is_nonzero)
            rows = slice(None) if is_nonzero.all() else is_nonzero
            target[self.order[rows], panel] = values[rows]

        pool.map(write_panel, make_slices(len(columns), PANEL))


def analyze_sparsity(matrix: sparse.csr_array) -> SymbolicAnalysis:
    """Choose an elimination order with little fill-in for a symmetric matrix, and group it into fronts.

    The reverse of the given order is tried first, because it suits variables that were listed by growing a
    region outward. A fill-reducing order is computed only if the factorization would cost more than that.
    """
    size = matrix.shape[0]
    ordering_cost = ORDERING_COST * matrix.nnz
    if size <= MAX_DENSE_SIZE or size**3 / 3 <= ordering_cost:
        return SymbolicAnalysis(np.arange(size), [slice(0, size)], size * size // 2)
    tree = np.empty((3, size), np.int64)

    def try_order(order: Indices, max_cost: float) -> bool:
        indptr, columns, _ = get_csr_arrays(extract_submatrix(matrix, order))
        return build_elimination_tree(indptr, columns, max_cost, tree)

    order = np.arange(size)[::-1]
    if not try_order(order, ordering_cost):
        order = compute_fill_reducing_order(matrix)
        try_order(order, np.inf)
    parents, column_counts, _ = tree
    workspace = np.zeros((3, size + 1), np.int64)
    group_columns(parents, column_counts, MIN_FRONT_WIDTH, workspace)
    group_ids = workspace[0, :size]
    group_sizes = np.bincount(group_ids)
    stops = np.cumsum(group_sizes[group_sizes > 0]).tolist()
    fronts = list(map(slice, [0, *stops], stops))
    return SymbolicAnalysis(order[np.argsort(group_ids, kind="stable")], fronts, int(column_counts.sum()))


def eliminate_front(pivot: Floats, coupling: Floats, schur: Floats, pool: ThreadPool = SERIAL) -> bool:
    """Factorize a front in place, as the module docstring shows. Return False unless `pivot` is definite."""
    check_cancelled()
    if not lapack.factorize_cholesky(pivot) or not np.isfinite(pivot.trace()):
        return False
    lapack.solve_triangular(pivot, coupling, transposed=True)

    def update_panel(rows: slice) -> None:
        schur[rows, rows.start :] -= coupling[:, rows].T @ coupling[:, rows.start :]

    if pool.size > 1 and len(schur) > 4 * PANEL:
        pool.map(update_panel, make_slices(len(schur), PANEL))
    else:
        lapack.subtract_gram(coupling, schur)
    return True


def factorize_dense(matrix: Floats) -> Cholesky | None:
    """Factorize a C-ordered float64 array in place. Return None unless it is positive definite."""
    size = len(matrix)
    empty_block = np.empty((size, 0))
    if not eliminate_front(matrix, empty_block, empty_block):
        return None
    return Cholesky(np.arange(size), [Front(slice(0, size), np.empty(0, np.intp), matrix, empty_block)])


def factorize_sparse(
    matrix: sparse.csr_array, pool: ThreadPool = SERIAL, analysis: SymbolicAnalysis | None = None
) -> Cholesky | None:
    """Factorize a symmetric sparse matrix. Return None unless it is positive definite."""
    size = matrix.shape[0]
    order, front_rows, _ = analysis or analyze_sparsity(matrix)
    if len(front_rows) == 1 and (order[1:] > order[:-1]).all():
        return factorize_dense(matrix.toarray())
    permuted = get_csr_arrays(extract_submatrix(matrix, order))
    front_by_row = np.repeat(np.arange(len(front_rows)), [rows.stop - rows.start for rows in front_rows])
    # For each front, the boundary and the Schur complement of each child.
    pending_updates: list[list[tuple[Indices, Floats]]] = [[] for _ in front_rows]
    local_indices = np.empty(size, np.int64)  # The index of each variable within the current front.
    fronts = []
    for rows, child_updates in zip(front_rows, pending_updates, strict=True):
        matrix_columns = permuted.columns[permuted.indptr[rows.start] : permuted.indptr[rows.stop]]
        columns = np.concatenate([matrix_columns, *(boundary for boundary, _ in child_updates)])
        boundary = np.flatnonzero(np.bincount(columns[columns >= rows.stop] - rows.stop)) + rows.stop
        pivot_size = rows.stop - rows.start
        boundary_size = len(boundary)
        local_indices[rows] = np.arange(pivot_size)
        local_indices[boundary] = np.arange(pivot_size, pivot_size + boundary_size)
        pivot = np.zeros((pivot_size, pivot_size))
        coupling = np.zeros((pivot_size, boundary_size))
        schur = np.zeros((boundary_size, boundary_size))
        copy_rows_to_front(*permuted, rows.start, local_indices, pivot, coupling)
        while child_updates:
            child_boundary, update = child_updates.pop()
            add_update_to_front(update, local_indices[child_boundary], pivot, coupling, schur)
        if not eliminate_front(pivot, coupling, schur, pool):
            return None
        fronts.append(Front(rows, boundary, pivot, coupling))
        if boundary_size:
            pending_updates[front_by_row[boundary[0]]].append((boundary, schur))
    return Cholesky(order, fronts)
