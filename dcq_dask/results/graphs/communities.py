"""Community detection on the graph of partial correlations, by the Louvain method."""

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Indices
from dcq_dask.results.graphs.louvain_kernels import move_vertices


def _remove_self_loops(graph: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array(graph - sparse.diags_array(graph.diagonal()))


def coarsen_graph(graph: sparse.csr_array, labels: Indices) -> sparse.csr_array:
    """Return the graph with one vertex for each label, whose edge weights are sums of those in `graph`."""
    membership = sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))
    return sparse.csr_array(membership @ graph @ membership.T)


def _run_louvain(graph: sparse.csr_array, rng: np.random.Generator) -> Indices:
    """Return each vertex's community, by moving vertices and coarsening the graph until none merge."""
    communities = np.arange(graph.shape[0])
    while graph.nnz:
        vertex_count = graph.shape[0]
        degrees = graph.sum(axis=1)
        labels = np.arange(vertex_count)
        indptr = graph.indptr.astype(np.int64)
        neighbors = graph.indices.astype(np.int64)
        order = rng.permutation(vertex_count)
        volumes = degrees.copy()
        move_vertices(indptr, neighbors, graph.data, order, degrees, labels, volumes, np.zeros(vertex_count))
        unique_labels, labels = np.unique(labels, return_inverse=True)
        if len(unique_labels) == vertex_count:
            break
        communities = labels[communities]
        graph = coarsen_graph(graph, labels)
    return communities


def find_communities(partial_correlations: sparse.csr_array, is_modeled: Indices, seed: int) -> Indices:
    """Return each variable's community, with the absolute partial correlations as edge weights.

    Communities are numbered from 0 in decreasing order of size, with ties in the order of their first
    variables. Variables outside the mask `is_modeled` get -1.
    """
    rng = np.random.default_rng(seed)
    communities = _run_louvain(_remove_self_loops(abs(partial_correlations)), rng)[is_modeled]
    _, first_indices, communities, sizes = np.unique(
        communities, return_index=True, return_inverse=True, return_counts=True
    )
    size_ranks = np.argsort(np.lexsort((first_indices, -sizes)))
    labels = np.full(len(is_modeled), -1)
    labels[is_modeled] = size_ranks[communities]
    return labels
