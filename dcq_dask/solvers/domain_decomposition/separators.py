"""Choosing each round's vertex separator so that it avoids the separators of recent rounds."""

from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg import graph_partition
from dcq_dask.linalg.matrix_kernels import mark_vertex_separator
from dcq_dask.linalg.sparse import get_csr_arrays, get_row_indices
from dcq_dask.solvers.domain_decomposition.completion import SEPARATOR, Partition

AVOIDANCE_RADIUS = 4  # The graph distance from a recent separator within which cuts are penalized.
CUT_PENALTY = 30  # The extra cost of cutting an edge at a recent separator. Any edge costs 1.


def build_undirected_graph(size: int, *edge_lists: tuple[Indices, Indices]) -> sparse.csr_array:
    """Return the symmetric Boolean adjacency matrix of the (rows, columns) lists, without self-loops."""
    rows, columns = (np.concatenate(arrays, dtype=np.int32) for arrays in zip(*edge_lists, strict=True))
    directed = sparse.csr_array((rows != columns, (rows, columns)), (size, size))
    return directed + directed.T


def label_domains(graph: sparse.csr_array, separator_usage: Floats, n_domains: int, seed: int) -> Indices:
    """Return labels for `n_domains` balanced parts of `graph` with a small cut.

    `separator_usage` scores how recently each variable was in a separator. The cut avoids high scores.
    """
    degrees = np.maximum(np.diff(graph.indptr), 1)
    proximity = separator_usage
    for _ in range(AVOIDANCE_RADIUS):
        proximity = np.maximum(proximity, graph @ proximity / degrees * 1.3)
    penalties = CUT_PENALTY / 2 * (proximity[get_row_indices(graph)] + proximity[graph.indices])
    return graph_partition.partition_graph(graph, 1 + penalties.astype(np.int64), n_domains, seed)


def build_partition(graph: sparse.csr_array, labels: Indices, rounds_in_separator: Indices) -> Partition:
    """Turn the edge cut of `labels` into a partition, by moving one endpoint of each cut edge to Γ.

    Variables with the most consecutive `rounds_in_separator` have priority to stay in an interior, and then
    those with the fewest cut edges.
    """
    size = len(labels)
    rows = get_row_indices(graph)
    is_cut = labels[rows] != labels[graph.indices]
    cut_degrees = np.bincount(rows[is_cut], minlength=size)
    priority_order = np.lexsort((cut_degrees, -rounds_in_separator))
    domain_labels = labels.astype(np.int64)
    mark_vertex_separator(*get_csr_arrays(graph)[:2], priority_order, domain_labels)
    is_interior = domain_labels != SEPARATOR
    # Renumber the domains, as some may have become empty.
    domain_labels[is_interior] = np.unique(domain_labels[is_interior], return_inverse=True)[1]

    order = np.argsort(domain_labels, kind="stable")
    region_starts = np.cumsum(np.bincount(domain_labels + 1))[:-1]
    separator, *interiors = np.split(order, region_starts)
    local_indices = np.empty(size, np.int64)
    for members in (separator, *interiors):
        local_indices[members] = np.arange(len(members))

    is_halo_edge = ~is_interior[rows] & is_interior[graph.indices]
    halo_masks = np.zeros((len(interiors), len(separator)), bool)
    halo_masks[domain_labels[graph.indices[is_halo_edge]], local_indices[rows[is_halo_edge]]] = True
    halos = [separator[mask] for mask in halo_masks]
    return Partition(domain_labels, local_indices, interiors, halos, separator)


def estimate_round_bytes(partition: Partition, dtype: np.dtype[Any], n_threads: int, n_workers: int) -> int:
    """Return the peak bytes per worker in a round. The peak occurs during certification."""
    itemsize = dtype.itemsize
    separator_size = len(partition.separator)
    interior_sizes = np.array([len(interior) for interior in partition.interiors])
    halo_sizes = np.array([len(halo) for halo in partition.halos])
    domain_entries = (interior_sizes + halo_sizes) ** 2
    # Every worker holds W on Γ x Γ, and the extension operators and overlap blocks of all domains.
    separator_bytes = (itemsize + 18) * separator_size**2
    extension_bytes = (itemsize + 8) * (interior_sizes * halo_sizes).sum()
    summary_bytes = extension_bytes + itemsize * domain_entries.sum() // 3
    local_domain_bytes = 1.5 * itemsize * domain_entries.sum() / n_workers
    # Each thread either certifies a domain or scans its W[I, Γ].
    scratch_bytes = n_threads * max(28 * domain_entries.max(), 16 * interior_sizes.max() * separator_size)
    return int(separator_bytes + summary_bytes + local_domain_bytes + scratch_bytes)
