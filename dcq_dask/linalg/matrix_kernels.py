"""numba kernels for sparse matrices, Cholesky fronts and dense tiles.

The kernels allocate nothing: the caller passes the output arrays and any `workspace`. A sparse matrix is
passed as its CSR arrays `indptr`, `columns` and `values`, in which `e` indexes a stored entry. `r` and `c`
are the row and column within a tile or block.
"""

import math

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import kernel, subroutine, uint
from dcq_dask.linalg.simd import TILE, load_vector, make_zero_vector, store_vector, transpose_tile

LANES = 8  # The number of vectors in one sparse product. Eight float64 values fill a cache line.


@subroutine
def _count_keys(keys: Indices, indptr: Indices) -> None:
    """Set `indptr[k + 1]` to the number of keys below k, which is the first slot of k in a counting sort.

    The caller increments that entry for each item that it inserts, which leaves a valid CSR `indptr`.
    """
    for k in range(len(indptr)):
        indptr[k] = 0
    for key in keys:
        if key + 2 < len(indptr):
            indptr[key + 2] += 1
    for k in range(2, len(indptr)):
        indptr[k] += indptr[k - 1]


@kernel
def sort_entries(
    rows: Indices,
    columns: Indices,
    values: Floats,
    order: Indices,
    indptr: Indices,
    sorted_columns: Indices,
    sorted_values: Floats,
) -> None:
    """Convert coordinates to CSR, by a counting sort on columns and then on rows.

    `order` is a workspace with one element per entry. The last three arguments are the outputs.
    """
    _count_keys(columns, indptr)
    for e in range(len(columns)):
        order[indptr[columns[e] + 1]] = e
        indptr[columns[e] + 1] += 1
    _count_keys(rows, indptr)
    for e in order:
        slot = indptr[rows[e] + 1]
        sorted_columns[slot] = columns[e]
        sorted_values[slot] = values[e]
        indptr[rows[e] + 1] += 1


@kernel
def build_elimination_tree(indptr: Indices, columns: Indices, max_cost: float, workspace: Indices) -> bool:
    """Compute the elimination tree and the column counts of the Cholesky factor L of a symmetric pattern.

    `workspace` has the shape (3, p). Row 0 receives each column's parent, or -1 for a root, and row 1 its
    number of nonzeros in L. Return False as soon as the factorization would exceed `max_cost` operations.
    """
    parents = workspace[0]
    column_counts = workspace[1]
    last_visited_by = workspace[2]
    cost = 0
    for i in range(len(parents)):
        parents[i] = -1
        column_counts[i] = 1
        last_visited_by[i] = i
        for e in range(indptr[i], indptr[i + 1]):
            j = columns[e]
            # The nonzeros in row i of L are the tree paths from the entries of row i up to i.
            while j < i and last_visited_by[j] != i:
                last_visited_by[j] = i
                cost += 2 * column_counts[j]
                column_counts[j] += 1
                if parents[j] < 0:
                    parents[j] = i
                j = parents[j]
        if cost > max_cost:
            return False
    return True


@kernel
def group_columns(parents: Indices, column_counts: Indices, min_width: int, workspace: Indices) -> None:
    """Partition the elimination tree into groups of columns, each of which becomes one front.

    `workspace` must be zeros of shape (3, p + 1). Row 0 receives each column's group ID, which is the last
    column of that group. Sibling subtrees are merged until they have `min_width` columns, or a third of the
    column count if that is more. So fronts with large boundaries are wider, and their updates spend their
    time in matrix products and not in copying.
    """
    group_ids = workspace[0]
    pending_counts = workspace[1]  # By parent, the number of descendants whose group is still open.
    last_children = workspace[2]  # By parent, the child that was visited last.
    size = len(parents)
    for j in range(size):
        group_ids[j] = j
        if pending_counts[j]:
            group_ids[last_children[j]] = j
        parent = parents[j] if parents[j] >= 0 else size
        if pending_counts[parent]:
            group_ids[last_children[parent]] = j
        pending_counts[parent] += pending_counts[j] + 1
        last_children[parent] = j
        if pending_counts[parent] >= max(min_width, column_counts[j] // 3):
            pending_counts[parent] = 0
    for j in range(size - 1, -1, -1):  # Path compression.
        group_ids[j] = group_ids[group_ids[j]]


@kernel
def copy_rows_to_front(
    indptr: Indices,
    columns: Indices,
    values: Floats,
    row_start: int,
    local_indices: Indices,
    pivot: Floats,
    coupling: Floats,
) -> None:
    """Copy the upper triangle of `len(pivot)` rows from `row_start` into the blocks of a front.

    `local_indices` maps a column of the matrix to its index in the front. See `cholesky` for the blocks.
    """
    width = len(pivot)
    for r in range(width):
        for e in range(indptr[row_start + r], indptr[row_start + r + 1]):
            if columns[e] >= row_start + width:
                coupling[r, local_indices[columns[e]] - width] = values[e]
            elif columns[e] >= row_start + r:
                pivot[r, columns[e] - row_start] = values[e]


@kernel
def add_update_to_front(
    update: Floats, indices: Indices, pivot: Floats, coupling: Floats, schur: Floats
) -> None:
    """Add the upper triangle of `update` to the rows and columns `indices` of a front (extend-add).

    The indices below `len(pivot)` must be ascending, and so must the others. The two kinds may interleave.
    """
    width = len(pivot)
    size = len(indices)
    for r in range(size):
        if indices[r] < width:
            for c in range(uint(r), uint(size)):
                if indices[c] < width:
                    pivot[uint(indices[r]), uint(indices[c])] += update[uint(r), c]
                else:
                    coupling[uint(indices[r]), uint(indices[c] - width)] += update[uint(r), c]
        else:
            for c in range(uint(r), uint(size)):
                if indices[c] < width:
                    coupling[uint(indices[c]), uint(indices[r] - width)] += update[uint(r), c]
                else:
                    schur[uint(indices[r] - width), uint(indices[c] - width)] += update[uint(r), c]


@kernel
def gather_scaled(
    matrix: Floats, rows: Indices, columns: Indices, row_factors: Floats, column_factors: Floats, tile: Floats
) -> None:
    """Set tile[r, c] = matrix[rows[r], columns[c]] * row_factors[r] * column_factors[c]."""
    for r in range(len(rows)):
        row = uint(rows[r])
        row_factor = row_factors[r]
        for c in range(len(columns)):
            tile[r, c] = matrix[row, uint(columns[c])] * (row_factor * column_factors[c])


@kernel
def compute_row_products(matrix: Floats, first_rows: Indices, second_rows: Indices, products: Floats) -> None:
    """Set products[k] = matrix[first_rows[k]] @ matrix[second_rows[k]]."""
    for k in range(len(products)):
        i = uint(first_rows[k])
        j = uint(second_rows[k])
        total = 0.0
        for c in range(matrix.shape[1]):
            total += matrix[i, c] * matrix[j, c]
        products[k] = total


@kernel
def gather_tile(matrix: Floats, rows: Indices, columns: Indices, tile: Floats) -> None:
    """Set tile[r, c] = matrix[rows[r], columns[c]]."""
    for r in range(len(rows)):
        row = uint(rows[r])
        for c in range(len(columns)):
            tile[r, c] = matrix[row, uint(columns[c])]


@kernel
def scatter_symmetric(tile: Floats, rows: Indices, columns: Indices, matrix: Floats) -> None:
    """Write tile[r, c] to matrix[rows[r], columns[c]] and to its transposed entry, 16 rows at a time.

    The matrix stays exactly symmetric.
    """
    for band_start in range(0, len(rows), 16):
        band = range(uint(band_start), uint(min(band_start + 16, len(rows))))
        for c in range(len(columns)):
            for r in band:
                value = tile[r, c]
                matrix[uint(rows[r]), uint(columns[c])] = value
                matrix[uint(columns[c]), uint(rows[r])] = value


@kernel
def compute_inverse_form_cg(
    indptr: Indices, columns: Indices, values: Floats, tol: float, workspace: Floats
) -> float:
    """Return vᵀA⁻¹v by conjugate gradients, for a positive definite A with a unit diagonal.

    `workspace` has three rows, each a copy of v, and is overwritten. The result is the sum of
    step * |residual|² over the iterations, which stop once |residual| <= `tol` |v|.
    """
    residual = workspace[0]
    direction = workspace[1]
    product = workspace[2]  # A @ direction
    size = len(residual)
    total = 0.0
    squared_norm = 0.0
    for i in range(size):
        squared_norm += residual[i] ** 2
    threshold = tol * tol * squared_norm
    for _ in range(10 * size):
        if not squared_norm > threshold:
            break
        curvature = 0.0
        for i in range(size):
            entry = 0.0
            for e in range(uint(indptr[i]), uint(indptr[i + 1])):
                entry += values[e] * direction[uint(columns[e])]
            product[i] = entry
            curvature += entry * direction[i]
        step = squared_norm / curvature
        previous_squared_norm = squared_norm
        squared_norm = 0.0
        total += step * previous_squared_norm
        for i in range(size):
            residual[i] -= step * product[i]
            squared_norm += residual[i] ** 2
        for i in range(size):
            direction[i] = residual[i] + squared_norm / previous_squared_norm * direction[i]
    return total


@kernel
def mirror_lower_triangle(matrix: Floats, row_start: int, row_stop: int) -> None:
    """Set matrix[j, i] = matrix[i, j] for j < i and `row_start` <= i < `row_stop`.

    `row_start` must be a multiple of TILE, and the matrix must be padded to complete tiles.
    """
    for column in range(0, row_stop, TILE):
        for row in range(max(row_start, column + TILE), row_stop, TILE):
            transpose_tile(matrix, (row, column), matrix, (column, row))
    for row in range(row_start, row_stop):  # The tiles on the diagonal.
        for column in range(row - row % TILE, row):
            matrix[uint(column), uint(row)] = matrix[uint(row), uint(column)]


@kernel
def mark_vertex_separator(indptr: Indices, neighbors: Indices, order: Indices, labels: Indices) -> None:
    """Set `labels` to -1 at one endpoint of every edge between two parts: a greedy vertex cover of the cut.

    Vertices that come earlier in `order` have priority to keep their label.
    """
    for vertex in order:
        if labels[vertex] >= 0:
            for e in range(indptr[vertex], indptr[vertex + 1]):
                if labels[neighbors[e]] != labels[vertex]:
                    labels[neighbors[e]] = -1


@kernel
def apply_chebyshev_step(
    indptr: Indices,
    columns: Indices,
    values: Floats,
    shift: float,
    scale: float,
    source: Floats,
    target: Floats,
    row_start: int,
    row_stop: int,
) -> None:
    """Set target = (shift I - scale A) source - target in a range of rows. Both have LANES columns."""
    for i in range(row_start, row_stop):
        product = make_zero_vector(source, LANES)
        for e in range(uint(indptr[i]), uint(indptr[i + 1])):
            product = product + load_vector(source, (columns[e], 0), LANES) * values[e]
        shifted = load_vector(source, (i, 0), LANES) * shift - product * scale
        store_vector(target, (i, 0), shifted - load_vector(target, (i, 0), LANES))


@kernel
def mask_distant_pairs(row_points: Floats, column_points: Floats, radius: float, table: Floats) -> None:
    """Set table[r, c] to infinity where row_points[r] and column_points[c] are more than `radius` apart."""
    for r in range(len(row_points)):
        for c in range(len(column_points)):
            squared_distance = 0.0
            for axis in range(row_points.shape[1]):
                squared_distance += (row_points[r, axis] - column_points[c, axis]) ** 2
            if squared_distance > radius * radius:
                table[r, c] = math.inf


@kernel
def add_block(block: Floats, indices: Indices, factor: float, matrix: Floats) -> None:
    """Add `factor * block` to the rows and columns `indices` of `matrix`."""
    for r in range(len(indices)):
        for c in range(len(indices)):
            matrix[uint(indices[r]), uint(indices[c])] += factor * block[r, c]
