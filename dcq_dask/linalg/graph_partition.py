"""Fill-reducing orders and balanced graph partitions, with METIS if it is installed and otherwise with SciPy.

pymetis has no wheels for Windows or for Linux on ARM. The backend affects only the run time of a fit.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import eigsh, spilu

from dcq_dask.core.arrays import Indices
from dcq_dask.linalg.sparse import get_row_indices

try:
    import pymetis

    HAS_METIS = True
except ImportError:
    HAS_METIS = False

MAX_IMBALANCE = 0.15  # The fraction by which a part may exceed the mean size.
EIGENVECTOR_COUNT = 4
DIRECTION_COUNT = 16  # Random combinations of the eigenvectors along which cuts are searched.
MIN_SPECTRAL_SIZE = 32  # Lanczos iteration needs more vertices than it has basis vectors.


def compute_fill_reducing_order(matrix: sparse.csr_array) -> Indices:
    """Return an elimination order that keeps the Cholesky factor of a symmetric matrix sparse."""
    is_off_diagonal = get_row_indices(matrix) != matrix.indices
    indptr = np.concatenate([[0], np.cumsum(is_off_diagonal)])[matrix.indptr]
    neighbors = matrix.indices[is_off_diagonal].astype(np.int64)
    if not HAS_METIS:
        return _compute_minimum_degree_order(indptr, neighbors)
    graph = pymetis.CSRAdjacency(indptr, neighbors)
    return np.asarray(pymetis.nested_dissection(graph, options=pymetis.Options(niter=1))[0])


def _compute_minimum_degree_order(indptr: Indices, neighbors: Indices) -> Indices:
    """Return SuperLU's minimum degree order for a graph in CSR form.

    SciPy exposes that order only through a factorization. An incomplete one that drops all entries is cheap.
    """
    size = len(indptr) - 1
    arrays = (np.ones(len(neighbors)), neighbors.astype(np.int32), indptr.astype(np.int32))
    dominant = sparse.csc_array(arrays, (size, size)) + 2.0 * size * sparse.eye_array(size, format="csc")
    factor = spilu(dominant, drop_tol=1, permc_spec="MMD_AT_PLUS_A", options={"SymmetricMode": True})
    return np.argsort(factor.perm_c)


def partition_graph(graph: sparse.csr_array, weights: Indices, part_count: int, seed: int) -> Indices:
    """Return a label for each vertex, for up to `part_count` balanced parts with a small cut weight.

    `weights` has one integer per stored entry of `graph`.
    """
    if not HAS_METIS:
        weighted = sparse.csr_array((weights.astype(float), graph.indices, graph.indptr), graph.shape)
        return _bisect_recursively(weighted, part_count, np.random.default_rng(seed % 2**31))
    adjacency = pymetis.CSRAdjacency(graph.indptr.astype(np.int64), graph.indices.astype(np.int64))
    options = pymetis.Options(seed=seed % 2**31, ufactor=round(1000 * MAX_IMBALANCE))
    return np.asarray(pymetis.part_graph(part_count, adjacency, eweights=weights, options=options)[1])


def _iter_candidate_orders(graph: sparse.csr_array, rng: np.random.Generator) -> Iterator[Indices]:
    """Yield vertex orders that keep neighbors close: breadth-first, and along low Laplacian eigenvectors."""
    size = graph.shape[0]
    yield reverse_cuthill_mckee(graph, symmetric_mode=True)
    if size < MIN_SPECTRAL_SIZE or not graph.nnz:
        return
    scaling = sparse.diags_array(np.maximum(graph.sum(axis=1), 1) ** -0.5)
    shifted = scaling @ graph @ scaling + 2 * sparse.eye_array(size)
    _, vectors = eigsh(shifted, EIGENVECTOR_COUNT, which="LA", v0=rng.standard_normal(size), tol=1e-3)
    embedding = scaling @ vectors
    random_directions = rng.standard_normal((DIRECTION_COUNT, EIGENVECTOR_COUNT))
    for direction in [*np.eye(EIGENVECTOR_COUNT), *random_directions]:
        yield np.argsort(embedding @ direction)


def _find_sweep_cut(
    graph: sparse.csr_array, order: Indices, min_size: int, max_size: int
) -> tuple[float, Indices]:
    """Return the minimum cut weight over prefixes of `order` of `min_size` to `max_size`, and that prefix."""
    ranks = np.argsort(order)
    source_ranks = ranks[get_row_indices(graph)]
    target_ranks = ranks[graph.indices]
    # Extending the prefix by a vertex cuts its edges to later vertices, and uncuts those to earlier ones.
    increments = np.bincount(source_ranks, graph.data * np.sign(target_ranks - source_ranks), len(order))
    cut_weights = np.cumsum(increments)[min_size - 1 : max_size]
    return float(cut_weights.min()), order[: min_size + int(cut_weights.argmin())]


def _bisect_recursively(graph: sparse.csr_array, part_count: int, rng: np.random.Generator) -> Indices:
    """Return a label for each vertex, from recursive bisection at the best sweep cut."""
    size = graph.shape[0]
    if part_count == 1:
        return np.zeros(size, np.int64)
    if size <= part_count:
        return np.arange(size)
    first_count = part_count // 2
    target_size = size * first_count // part_count
    slack = int(target_size * MAX_IMBALANCE / 2)  # Halved, because imbalance compounds over the levels.
    cuts = (
        _find_sweep_cut(graph, order, target_size - slack, target_size + slack)
        for order in _iter_candidate_orders(graph, rng)
    )
    _, prefix = min(cuts, key=lambda cut: cut[0])
    first = np.sort(prefix)
    second = np.delete(np.arange(size), first)
    labels = np.empty(size, np.int64)
    labels[first] = _bisect_recursively(graph[first][:, first], first_count, rng)
    labels[second] = first_count + _bisect_recursively(
        graph[second][:, second], part_count - first_count, rng
    )
    return labels
