"""Fixed-radius neighbor searches with a k-d tree. `points` has the shape (n_points, n_dimensions)."""

from collections.abc import Iterator

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import check_cancelled, make_slices

SAMPLE_SIZE = 512  # The number of query points for an estimate.
PANEL = 4096  # The number of query points per batch of pairs.


def _sample_points(points: Floats) -> Floats:
    """Return a reproducible random subset of at most SAMPLE_SIZE points."""
    return points[np.random.default_rng(0).permutation(len(points))[:SAMPLE_SIZE]]


def estimate_mean_neighbor_count(points: Floats, radius: float) -> float:
    """Estimate the mean number of other points within `radius` of a point, from a sample."""
    from scipy.spatial import KDTree

    counts = KDTree(points).query_ball_point(_sample_points(points), radius, return_length=True)
    return float(counts.mean() - 1)


def estimate_neighbor_radius(points: Floats, neighbor_count: int) -> float:
    """Estimate the median radius within which a point has `neighbor_count` neighbors, from a sample."""
    from scipy.spatial import KDTree

    distances, _ = KDTree(points).query(_sample_points(points), [min(neighbor_count + 1, len(points))])
    return float(np.median(distances))


def iter_neighbor_pairs(
    points: Floats, radius: float, shard_index: int = 0, shard_count: int = 1
) -> Iterator[tuple[Indices, Indices]]:
    """Yield the pairs within `radius` as arrays (rows, columns) with rows > columns, one panel at a time.

    The panels of rows are assigned to `shard_count` shards in turn. Only those of `shard_index` are yielded.
    """
    from scipy.spatial import KDTree

    tree = KDTree(points)
    for panel in make_slices(len(points), PANEL)[shard_index::shard_count]:
        check_cancelled()
        pairs = KDTree(points[panel]).sparse_distance_matrix(tree, radius, output_type="ndarray")
        rows = (pairs["i"] + panel.start).astype(np.int32)
        columns = pairs["j"].astype(np.int32)
        is_lower = rows > columns
        yield rows[is_lower], columns[is_lower]


def find_neighbor_pairs(points: Floats, radius: float) -> Indices:
    """Return all pairs within `radius`, of shape (2, n_pairs), sorted by their higher index in row 0."""
    panels = [
        np.stack((rows, columns))[:, np.argsort(rows, kind="stable")]
        for rows, columns in iter_neighbor_pairs(points, radius)
    ]
    return np.ascontiguousarray(np.concatenate(panels, axis=1))
