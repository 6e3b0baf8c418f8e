"""Graph layout for variables without map coordinates: one disk per community, near its adjacent communities.

Positions are complex numbers, x + iy.
"""

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.results.graphs.communities import coarsen_graph

MAX_COMMUNITY_DISKS = 40  # All smaller communities share one more disk, and isolated variables another.
SMOOTHING_ITERATIONS = 40
GOLDEN_ANGLE = np.pi * (3 - 5**0.5)


def _compute_quantile_ranks(values: Floats) -> Floats:
    """Return the rank of each value, scaled to the open interval (0, 1)."""
    return (np.argsort(np.argsort(values, kind="stable")) + 0.5) / len(values)


def _compute_disk_layout(adjacency: sparse.csr_array, rng: np.random.Generator) -> Floats:
    """Return positions that fill the unit disk evenly, with adjacent vertices close together.

    A spectral embedding, approximated by subspace iteration, is snapped to concentric rings. Each ring has
    evenly spaced vertices, in the order of their angles in the embedding.
    """
    size = adjacency.shape[0]
    if size < 12:
        return 0.7 * np.exp(2j * np.pi * np.arange(size) / size)
    degrees = adjacency.sum(axis=1)[:, None].clip(1e-300)
    embedding = rng.standard_normal((size, 2))
    for _ in range(SMOOTHING_ITERATIONS):
        embedding += adjacency @ embedding / degrees
        embedding = np.linalg.qr(embedding - embedding.mean(axis=0))[0]
    ring_count = round(np.sqrt(size / np.pi))
    radii = np.sqrt(_compute_quantile_ranks(np.hypot(*embedding.T)))
    rings = (radii * ring_count).astype(int)
    angles = np.arctan2(*embedding.T)
    positions = np.empty(size, complex)
    for ring in np.unique(rings):
        directions = np.exp(2j * np.pi * _compute_quantile_ranks(angles[rings == ring]))
        positions[rings == ring] = (ring + 0.5) / ring_count * directions
    return positions


def _pack_disks(radii: Floats, weights: Floats) -> Floats:
    """Return centers at which disks of these `radii` do not overlap.

    Each disk is greedily put next to an earlier one, so as to be close to the origin and to the disks that it
    is connected to. `weights[i, j]` is the total edge weight between disks i and j.
    """
    centers = np.zeros(len(radii), complex)
    directions = np.exp(2j * np.pi * np.arange(36) / 36)
    for disk in range(1, len(radii)):
        earlier_centers = centers[:disk]
        clearances = radii[:disk] + radii[disk] + 0.12 * radii.max()
        candidates = (earlier_centers[:, None] + clearances[:, None] * directions).ravel()
        is_free = (np.abs(candidates[:, None] - earlier_centers) > 0.999 * clearances).all(axis=1)
        candidates = candidates[is_free]
        attractions = weights[disk, :disk] / (weights[disk, :disk].sum() or 1)
        origin_distances = np.hypot(0.6 * candidates.real, candidates.imag)  # The figure is wider than high.
        costs = np.abs(candidates[:, None] - earlier_centers) @ attractions + 2 * origin_distances
        centers[disk] = candidates[np.argmin(costs)]
    return centers


def compute_layout(adjacency: sparse.csr_array, community_labels: Indices) -> Floats:
    """Return a deterministic position for each variable, or NaN where its community label is negative."""
    rng = np.random.default_rng(0)
    has_edges = np.diff(adjacency.indptr) > 0
    isolated_labels = MAX_COMMUNITY_DISKS + 1 + (community_labels < 0)
    disk_labels = np.where(has_edges, community_labels.clip(0, MAX_COMMUNITY_DISKS), isolated_labels)
    disks = np.unique(disk_labels[community_labels >= 0])
    radii = np.sqrt(np.bincount(disk_labels)[disks])
    disk_weights = coarsen_graph(adjacency, disk_labels).toarray()[np.ix_(disks, disks)]
    centers = _pack_disks(radii, disk_weights)
    positions = np.full(len(community_labels), complex(np.nan, np.nan))
    for disk, radius, center in zip(disks, radii, centers, strict=True):
        indices = np.flatnonzero(disk_labels == disk)
        if disk < MAX_COMMUNITY_DISKS:
            positions[indices] = center + radius * _compute_disk_layout(adjacency[indices][:, indices], rng)
        else:  # A shared disk is filled with a Fermat spiral, in the order of the communities.
            ranks = np.argsort(np.argsort(community_labels[indices], kind="stable"))
            positions[indices] = center + np.sqrt(ranks) * np.exp(1j * GOLDEN_ANGLE * ranks)
    return positions
