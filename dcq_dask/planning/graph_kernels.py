"""Kernels that build, merge and order the thresholded covariance graph."""

from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg.jit import kernel, signed, subroutine, uint

CHUNK_WIDTH = 32  # Number of entries that one vectorized comparison can rule out.


class ThresholdedGraph(NamedTuple):
    """An O(p) summary of the graph with affinities A_ij = max(|S_ij| - Λ_ij, 0)².

    The connected components and the weighted degrees account for every edge. Only each vertex's k strongest
    edges are stored.
    """

    parents: Indices  # (p,) Union-find forest of the components, with parents[v] <= v.
    weighted_degrees: Floats  # (p,) Σ_j A_ij
    neighbors: Indices  # (p, k) The other endpoint of each stored edge.
    affinities: Floats  # (p, k) A_ij of each stored edge, in descending order. Unused slots are zero.


@kernel
def compute_locality_order(
    indptr: Indices,
    neighbors: Indices,
    weights: Floats,
    patch_size: int,
    scratch: Floats,
    frontier: Indices,
    order: Indices,
) -> None:
    """Write to `order` a permutation of the vertices in which each run of `patch_size` is a compact patch.

    The graph is in CSR form, and `weights[e]` is edge e's fraction of the weighted degree of `neighbors[e]`.
    Each patch grows greedily from the boundary of the previous one. The next vertex maximizes

        (weight to the current patch) + 0.5 * (weight to earlier patches)

    where the second term avoids leaving holes. `scratch` is a zeroed (3, p) array, and `frontier` is a
    buffer of length p.
    """
    current_weights = scratch[0]
    earlier_weights = scratch[1]
    is_ordered = scratch[2]
    frontier_size = 0
    next_unordered = 0
    for position in range(len(order)):
        best_score = -1.0
        best_index = -1
        for f in range(frontier_size):
            score = current_weights[frontier[f]] + 0.5 * earlier_weights[frontier[f]]
            if score > best_score:
                best_score = score
                best_index = f
        if best_index < 0:
            while is_ordered[next_unordered]:
                next_unordered += 1
            vertex = next_unordered
        else:
            vertex = frontier[best_index]
            frontier_size = frontier_size - 1
            frontier[best_index] = frontier[frontier_size]
        if position % patch_size == 0:
            for f in range(frontier_size):
                earlier_weights[frontier[f]] += current_weights[frontier[f]]
                current_weights[frontier[f]] = 0
            frontier_size = 0
        order[position] = vertex
        is_ordered[vertex] = 1
        for e in range(indptr[vertex], indptr[vertex + 1]):
            neighbor = neighbors[e]
            if not is_ordered[neighbor] and weights[e] > 0:
                if current_weights[neighbor] == 0:
                    frontier[frontier_size] = neighbor
                    frontier_size += 1
                current_weights[neighbor] += weights[e]


@subroutine
def _find_root(parents: Indices, vertex: int) -> int:
    """Return the root of `vertex` in the union-find forest, with path halving."""
    while parents[vertex] != vertex:
        parents[vertex] = parents[parents[vertex]]
        vertex = parents[vertex]
    return vertex


@subroutine
def _merge_components(parents: Indices, i: int, j: int) -> None:
    """Merge the components of vertices `i` and `j`. The smaller root becomes the parent."""
    root_i = _find_root(parents, i)
    root_j = _find_root(parents, j)
    parents[max(root_i, root_j)] = min(root_i, root_j)


@subroutine
def _insert_neighbor(graph: ThresholdedGraph, vertex: int, neighbor: int, affinity: float) -> None:
    """Insert an edge into the sorted top-k list of `vertex`, unless it is weaker than the last entry."""
    affinities = graph.affinities
    neighbors = graph.neighbors
    slot = affinities.shape[1] - 1
    if affinity > affinities[vertex, slot]:
        while slot > 0 and affinities[vertex, slot - 1] < affinity:
            affinities[vertex, slot] = affinities[vertex, slot - 1]
            neighbors[vertex, slot] = neighbors[vertex, slot - 1]
            slot -= 1
        affinities[vertex, slot] = affinity
        neighbors[vertex, slot] = neighbor


@subroutine
def _add_edge(graph: ThresholdedGraph, i: int, j: int, excess: float) -> None:
    """Add the edge (i, j), whose affinity is `excess` squared."""
    if graph.parents[i] != graph.parents[j]:
        _merge_components(graph.parents, i, j)
    graph.weighted_degrees[i] += excess * excess
    graph.weighted_degrees[j] += excess * excess
    _insert_neighbor(graph, i, j, excess * excess)
    _insert_neighbor(graph, j, i, excess * excess)


@kernel
def threshold_tile(
    tile: Floats,
    error: float,
    scales: Floats,
    table: Floats,
    row_offset: int,
    column_offset: int,
    graph: ThresholdedGraph,
) -> None:
    """Add to `graph` each pair of the strict lower triangle with |S_ij| + `error` > Λ_ij.

    `tile` holds S from (`row_offset`, `column_offset`) on, with an absolute error of at most `error`. Its
    penalty is Λ[r, c] = `scales[r] * table[r, c]`, and a `table` with one row applies to all rows.
    """
    for r in range(len(tile)):
        i = row_offset + r
        table_row = min(r, len(table) - 1)
        scale = scales[r]
        width = min(tile.shape[1], i - column_offset)
        for start in range(0, width, CHUNK_WIDTH):
            chunk = range(uint(start), uint(min(start + CHUNK_WIDTH, width)))
            has_edge = False
            for c in chunk:
                has_edge |= abs(tile[r, c]) + error > scale * table[table_row, c]
            if not has_edge:
                continue
            for c in chunk:
                excess = abs(tile[r, c]) - scale * table[table_row, c]
                if excess + error > 0:
                    _add_edge(graph, i, column_offset + signed(c), max(excess, error))


@kernel
def threshold_pairs(rows: Indices, columns: Indices, excesses: Floats, graph: ThresholdedGraph) -> None:
    """Add to `graph` each listed pair whose excess |S_ij| - Λ_ij is positive."""
    for e in range(len(rows)):
        if excesses[e] > 0:
            _add_edge(graph, signed(rows[e]), signed(columns[e]), excesses[e])


@kernel
def merge_graph_into(target: ThresholdedGraph, source: ThresholdedGraph) -> None:
    """Add the edges of `source` to `target`. The two graphs must cover disjoint sets of pairs."""
    for vertex in range(len(target.parents)):
        _merge_components(target.parents, vertex, signed(source.parents[vertex]))
        target.weighted_degrees[vertex] += source.weighted_degrees[vertex]
        for k in range(source.affinities.shape[1]):
            neighbor = source.neighbors[vertex, k]
            affinity = source.affinities[vertex, k]
            _insert_neighbor(target, vertex, signed(neighbor), np.float64(affinity))


@kernel
def compress_paths(parents: Indices) -> None:
    """Point every vertex at the smallest vertex of its component. One pass suffices, as parents[v] <= v."""
    for vertex in range(len(parents)):
        parents[vertex] = parents[parents[vertex]]
