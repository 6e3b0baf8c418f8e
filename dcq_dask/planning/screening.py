"""Screening: building the graph of the pairs with |S_ij| > Λ_ij, one tile of S at a time.

The graph's connected components account for every such pair, but only each variable's strongest edges are
stored. A panel is a block of `TILE_ROWS` consecutive rows, and a shard is one task's share of the pairs.
"""

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import check_cancelled, make_slices
from dcq_dask.linalg.radius_neighbors import iter_neighbor_pairs
from dcq_dask.planning.graph_kernels import (
    ThresholdedGraph,
    compress_paths,
    merge_graph_into,
    threshold_pairs,
    threshold_tile,
)
from dcq_dask.problems.base import Problem
from dcq_dask.problems.covariance import SampleCovariance

MAX_NEIGHBORS = 24  # Edges stored per variable, however many pairs exceed their penalty.
TILE_ROWS = 256
TILE_COLUMNS = 1024


def count_panels(size: int) -> int:
    return len(make_slices(size, TILE_ROWS))


def threshold_covariance(problem: Problem, shard: int = 0, n_shards: int = 1) -> ThresholdedGraph:
    """Return the thresholded graph of one of `n_shards` parts of the lower triangle, of about equal area."""
    size = problem.size
    graph = ThresholdedGraph(
        parents=np.arange(size),
        weighted_degrees=np.zeros(size),
        neighbors=np.zeros((size, MAX_NEIGHBORS), np.int32),
        affinities=np.zeros((size, MAX_NEIGHBORS), np.float32),
    )
    if isinstance(problem.covariance, SampleCovariance) and problem.min_penalty > 1 - 1e-14:
        return graph  # A sample correlation could exceed such a penalty only through rounding.
    if constraint := problem.distance_constraint:
        for pairs in iter_neighbor_pairs(constraint.points, constraint.radius, shard, n_shards):
            excesses = np.abs(problem.covariance.compute_entries(*pairs)) - constraint.compute_entries(*pairs)
            threshold_pairs(*pairs, excesses, graph)
        return graph
    covariance, error = problem.covariance.to_low_precision()
    for panel, rows in enumerate(make_slices(size, TILE_ROWS)[::-1]):
        # Assign panels in the order 0, 1, ..., n - 1, n - 1, ..., 0 to balance the shards' areas.
        if panel % (2 * n_shards) in (shard, 2 * n_shards - 1 - shard):
            for columns in make_slices(rows.stop, TILE_COLUMNS):
                check_cancelled()
                tile = covariance.compute_tile(rows, columns)
                weights = problem.penalty.compute_tile(rows, columns)
                threshold_tile(tile, error, *weights, rows.start, columns.start, graph)
    return graph


def _compute_ratios(covariances: Floats, weights: Floats) -> Floats:
    """Return |S_ij| / Λ_ij elementwise, or 0 where Λ_ij is 0."""
    return np.divide(np.abs(covariances), weights, out=np.zeros_like(weights), where=weights > 0)


def compute_max_penalty_ratio(shard: int, n_shards: int, problem: Problem) -> float:
    """Return the maximum of |S_ij| / Λ_ij over the penalized pairs in one of `n_shards` shards."""
    max_ratio = 0.0
    if constraint := problem.distance_constraint:
        for pairs in iter_neighbor_pairs(constraint.points, constraint.radius, shard, n_shards):
            ratios = _compute_ratios(
                problem.covariance.compute_entries(*pairs), constraint.compute_entries(*pairs)
            )
            max_ratio = float(ratios.max(initial=max_ratio))
        return max_ratio
    for rows in make_slices(problem.size, TILE_ROWS)[shard::n_shards]:
        for columns in make_slices(rows.stop, TILE_COLUMNS):
            check_cancelled()
            ratios = _compute_ratios(
                problem.covariance.compute_tile(rows, columns),
                problem.penalty.compute_tile(rows, columns).to_dense(),
            )
            if columns.stop > rows.start:  # The tile crosses the diagonal.
                ratios = np.tril(ratios, rows.start - columns.start - 1)
            max_ratio = max(max_ratio, float(ratios.max()))
        if isinstance(problem.covariance, SampleCovariance) and max_ratio * problem.min_penalty > 1 - 1e-12:
            break  # No correlation exceeds 1, so no ratio is larger.
    return max_ratio


def merge_graphs(shards: list[ThresholdedGraph]) -> ThresholdedGraph:
    """Return the union of the shards' graphs, in which `parents` labels the connected components."""
    graph = ThresholdedGraph(*(array.copy() for array in shards[0]))
    for shard in shards[1:]:
        writable_shard = ThresholdedGraph(*(np.require(array, requirements="W") for array in shard))
        merge_graph_into(graph, writable_shard)
    compress_paths(graph.parents)
    return graph


def build_affinity_matrix(graph: ThresholdedGraph, variables: Indices) -> sparse.csr_array:
    """Return the symmetric affinity matrix A on `variables`, which must be a union of components.

    It contains each edge that is stored for at least one of its endpoints.
    """
    local_indices = np.empty(len(graph.parents), np.int32)
    local_indices[variables] = np.arange(len(variables))
    affinities = graph.affinities[variables]
    is_edge = affinities > 0
    indptr = np.concatenate([[0], np.cumsum(is_edge.sum(axis=1))]).astype(np.int32)
    indices = local_indices[graph.neighbors[variables][is_edge]]
    directed = sparse.csr_array((affinities[is_edge], indices, indptr), (len(variables), len(variables)))
    return directed.maximum(directed.T).tocsr()


def compute_internal_volume(problem: Problem) -> float:
    """Return Σ A_ij over all ordered pairs of one block's `problem`.

    The sum of the block's weighted degrees, minus this value, is the weight of the block's cut.
    """
    volume = 0.0
    for rows in make_slices(problem.size, TILE_ROWS // 2):
        check_cancelled()
        columns = slice(0, rows.stop)
        excess = (
            np.abs(problem.covariance.compute_tile(rows, columns))
            - problem.penalty.compute_tile(rows, columns).to_dense()
        )
        excess[:, rows] = np.tril(excess[:, rows], -1)
        np.maximum(excess, 0, out=excess)
        volume += 2 * float(np.vdot(excess, excess))
    return volume
