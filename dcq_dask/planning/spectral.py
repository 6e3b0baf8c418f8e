"""Normalized-cut spectral clustering with an upper bound on the cluster size."""

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import check_cancelled
from dcq_dask.linalg.sparse import scale_symmetric

MAX_IMBALANCE = 1.6  # No cluster exceeds the mean size by more than this factor.
EXTRA_EIGENVECTORS = 4  # Oversampling of the subspace iteration.
SUBSPACE_ITERATIONS = 2
CHEBYSHEV_DEGREE = 12
KMEANS_STEPS = 8
BOUNDARY_REFINEMENT_STEPS = 2


def _normalize_rows(matrix: Floats) -> Floats:
    return matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-30)


def _compute_embedding(affinity: sparse.csr_array, n_vectors: int, rng: np.random.Generator) -> Floats:
    """Approximate the `n_vectors` leading eigenvectors of D^-1/2 A D^-1/2, with rows scaled to unit length.

    Chebyshev-filtered subspace iteration has a fixed cost. Lanczos would spend many iterations on separating
    nearly equal eigenvalues, which k-means does not need.
    """
    size = affinity.shape[0]
    degrees = affinity.sum(axis=1)
    # Regularizing the degrees keeps small, weakly connected groups from dominating the leading vectors.
    matrix = scale_symmetric(affinity, (degrees + 0.01 * degrees.mean() + 1e-30) ** -0.5).astype(np.float32)
    vectors = rng.standard_normal((size, min(n_vectors + EXTRA_EIGENVECTORS, size)), np.float32)
    cutoff = 0.5
    for _ in range(SUBSPACE_ITERATIONS):
        # Map the eigenvalues to be damped, [-1, cutoff], onto [-1, 1].
        scale = 2 / (1 + cutoff)
        shift = (1 - cutoff) / (1 + cutoff)
        previous, vectors = vectors, scale * (matrix @ vectors) + shift * vectors
        for _ in range(CHEBYSHEV_DEGREE - 1):
            check_cancelled()
            previous, vectors = vectors, 2 * scale * (matrix @ vectors) + 2 * shift * vectors - previous
        vectors = np.linalg.qr(vectors)[0]
        ritz_values, rotation = np.linalg.eigh(vectors.T @ (matrix @ vectors))
        vectors = vectors @ rotation
        cutoff = max(float(ritz_values[0]), 0.5)
    return _normalize_rows(vectors[:, -n_vectors:])


def _initialize_centers(points: Floats, n_clusters: int, rng: np.random.Generator) -> Floats:
    """Choose `n_clusters` of `points`, which lie on the unit sphere, by k-means++ seeding."""
    centers = []
    distances = np.ones(len(points))
    for _ in range(n_clusters):
        centers.append(points[rng.choice(len(points), p=distances / distances.sum())])
        distances = np.minimum(distances, np.maximum(1 - points @ centers[-1], 1e-9))
    return np.array(centers)


def _assign_labels(similarity: Floats, max_cluster_size: int) -> Indices:
    """Assign each point to its most similar cluster, subject to `max_cluster_size`.

    An oversized cluster evicts the points that lose the least similarity by moving. `similarity` has shape
    (n_points, n_clusters) and is overwritten.
    """
    labels = similarity.argmax(axis=1)
    while (sizes := np.bincount(labels)).max() > max_cluster_size:
        oversized = sizes.argmax()
        members = np.flatnonzero(labels == oversized)
        current_similarity = similarity[members, oversized]
        similarity[:, oversized] = -np.inf
        losses = current_similarity - similarity[members].max(axis=1)
        evicted = members[np.argsort(losses)[:-max_cluster_size]]
        labels[evicted] = similarity[evicted].argmax(axis=1)
    return labels


def cluster_graph(affinity: sparse.csr_array, n_clusters: int, rng: np.random.Generator) -> Indices:
    """Return consecutive labels from 0 for at most `n_clusters` clusters with a small normalized cut."""
    size = affinity.shape[0]
    if size <= n_clusters:
        return np.arange(size)
    points = _compute_embedding(affinity, n_clusters, rng)
    centers = _initialize_centers(points, n_clusters, rng)
    max_cluster_size = max(int(MAX_IMBALANCE * size / n_clusters), -(-size // n_clusters))
    for _ in range(KMEANS_STEPS):
        check_cancelled()
        labels = _assign_labels(points @ centers.T, max_cluster_size)
        cluster_sums = (labels == np.arange(n_clusters)[:, None]).astype(np.float32) @ points
        centers = _normalize_rows(cluster_sums)
    for _ in range(BOUNDARY_REFINEMENT_STEPS):
        # Move each vertex to the cluster to which it has the largest total affinity. The centers break ties.
        cluster_affinity = affinity @ (labels[:, None] == np.arange(n_clusters)).astype(np.float32)
        labels = _assign_labels(cluster_affinity + 1e-9 * (points @ centers.T), max_cluster_size)
    return np.unique(labels, return_inverse=True)[1]
