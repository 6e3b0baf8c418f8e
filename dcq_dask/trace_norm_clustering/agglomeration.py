"""Build the merge tree. As λ rises from 0, two clusters merge once that lowers the partition's cost.

The merge strength of the clusters A and B is the λ at which the cost is unchanged:

    (log Z(n_A + n_B) - log Z(n_A) - log Z(n_B)) / (‖A‖_* + ‖B‖_* - ‖A stacked on B‖_*)
"""

from collections.abc import Sequence

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.execution.executor import Executor
from dcq_dask.trace_norm_clustering.subspaces import (
    compute_gram_factor,
    compute_norm_increments,
    compute_trace_norm,
)

# A new cluster gets exact merge strengths with this many of the larger clusters, and as many of the others.
EXACT_CANDIDATE_COUNT = 3
MAX_CLUSTERS_FOR_ALL_EXACT = 24  # With at most this many clusters, it gets them with all the others.
CLUSTERS_PER_EXTRA_MERGE = 50  # A round has one merge, plus at most one more for each this many clusters.


def _compute_merged_norms(factor: Floats, other_factors: Sequence[Floats]) -> list[float]:
    return [compute_trace_norm(factor, other_factor) for other_factor in other_factors]


class ClusterForest:
    """The current clusters and their pairwise merge strengths.

    A cluster's ID is the index of one of its samples. `factors` maps the ID of each current cluster to its
    Gram factor, and `norms`, `sizes` and `strengths` are indexed by ID.
    """

    def __init__(self, samples: Floats, log_z: Floats) -> None:
        sample_count = len(samples)
        self._log_z = log_z
        self.norms = np.linalg.norm(samples, axis=1)
        self.sizes = np.ones(sample_count, int)
        # The factor of a zero sample has no rows.
        self.factors = {index: samples[index : index + (norm > 0)] for index, norm in enumerate(self.norms)}
        # The rows of all factors in one array, and each row's cluster, or -1 for an unused row.
        self._factor_rows = samples.copy()
        self._row_clusters = np.arange(sample_count)
        # Each pair's merge strength or, until that is computed exactly, an upper bound on it.
        self.strengths = np.empty((sample_count, sample_count))
        for index, norm in enumerate(self.norms):
            # Two rows x and y have the trace norm sqrt(‖x‖² + ‖y‖² + 2a), where a is the area they span.
            areas = np.sqrt(((norm * self.norms) ** 2 - (samples @ samples[index]) ** 2).clip(0))
            merged_norms = np.sqrt(norm**2 + self.norms**2 + 2 * areas)
            self.strengths[index] = self.compute_merge_strengths(index, np.arange(sample_count), merged_norms)
        self.strengths = np.minimum(self.strengths, self.strengths.T)
        np.fill_diagonal(self.strengths, np.inf)
        self._nearest = self.strengths.argmin(axis=1)  # The partner with the lowest merge strength.

    def compute_merge_strengths(self, cluster: int, partners: Indices, merged_norms: Floats) -> Floats:
        """Return the merge strength of `cluster` with each of `partners`, given the unions' trace norms."""
        size = self.sizes[cluster]
        partner_sizes = self.sizes[partners]
        merged_sizes = (size + partner_sizes).clip(max=len(self.sizes))
        log_z_increases = self._log_z[merged_sizes] - self._log_z[size] - self._log_z[partner_sizes]
        norm_savings = self.norms[cluster] + self.norms[partners] - merged_norms
        # Orthogonal clusters save nothing. The lower limit makes them merge last, at a finite strength.
        return log_z_increases.clip(0) / np.maximum(norm_savings, 1e-12 * (self.norms.max() or 1))

    def select_merge_pairs(self) -> list[tuple[int, int]]:
        """Return one round's merges in ascending order of strength, up to the first that reuses a cluster."""
        clusters = np.array(list(self.factors))
        min_strengths = self.strengths[clusters, self._nearest[clusters]]
        pairs: list[tuple[int, int]] = []
        paired_clusters: set[int] = set()
        for cluster in clusters[np.argsort(min_strengths, kind="stable")].tolist():
            partner = int(self._nearest[cluster])
            if (partner, cluster) in pairs:
                continue
            if {cluster, partner} & paired_clusters or len(pairs) > len(clusters) // CLUSTERS_PER_EXTRA_MERGE:
                break
            pairs.append((cluster, partner))
            paired_clusters |= {cluster, partner}
        return pairs

    def merge(self, cluster: int, partner: int) -> float:
        """Merge `partner` into `cluster`, and return their exact merge strength."""
        factor = compute_gram_factor(np.concatenate([self.factors[cluster], self.factors.pop(partner)]))
        self.factors[cluster] = factor
        norm = np.linalg.norm(factor, axis=1).sum()  # The lengths of orthogonal rows are the singular values.
        strength = float(self.compute_merge_strengths(cluster, np.array([partner]), np.array([norm]))[0])
        self.norms[cluster] = norm
        self.sizes[cluster] += self.sizes[partner]
        freed_rows = np.flatnonzero((self._row_clusters == cluster) | (self._row_clusters == partner))
        reused_rows = freed_rows[: len(factor)]
        self._row_clusters[freed_rows] = -1
        self._row_clusters[reused_rows] = cluster
        self._factor_rows[reused_rows] = factor
        self.strengths[partner] = np.inf
        self.strengths[:, partner] = np.inf
        return strength

    def screen_partners(self, cluster: int) -> Indices:
        """Store upper bounds on a new cluster's merge strengths. Return the partners to compute exactly.

        By Hadamard's inequality, a factor's rows together add at most the sum of what each adds alone.
        """
        partners = np.array([other for other in self.factors if other != cluster], int)
        rows = np.flatnonzero((self._row_clusters >= 0) & (self._row_clusters != cluster))
        row_increments = np.empty(0)
        if len(rows):
            row_increments = compute_norm_increments(self.factors[cluster], self._factor_rows[rows])
        cluster_increments = np.bincount(self._row_clusters[rows], row_increments, len(self.sizes))
        self.update_strengths(cluster, partners, self.norms[cluster] + cluster_increments[partners])
        if len(partners) < MAX_CLUSTERS_FOR_ALL_EXACT:
            return partners
        partners = partners[np.argsort(self.strengths[cluster, partners], kind="stable")]
        is_larger = self.sizes[partners] > self.sizes[cluster]
        candidates = np.concatenate(
            [partners[is_larger][:EXACT_CANDIDATE_COUNT], partners[~is_larger][:EXACT_CANDIDATE_COUNT]]
        )
        return candidates[self.sizes[candidates] > 1]  # For a single sample, the bound is exact.

    def update_strengths(self, cluster: int, partners: Indices, merged_norms: Floats) -> None:
        """Store the merge strengths of `cluster` with `partners`, given the unions' trace norms."""
        strengths = self.compute_merge_strengths(cluster, partners, merged_norms)
        self.strengths[cluster, partners] = strengths
        self.strengths[partners, cluster] = strengths

    def update_nearest(self, merged_pairs: list[tuple[int, int]]) -> None:
        """Recompute the nearest partner of each cluster that the merges of `merged_pairs` may affect."""
        clusters = np.array(list(self.factors))
        new_clusters = [cluster for cluster, _ in merged_pairs]
        nearest = self._nearest[clusters]
        has_nearer_partner = (
            self.strengths[new_clusters].min(axis=0)[clusters] < self.strengths[clusters, nearest]
        )
        is_stale = np.isin(nearest, merged_pairs) | np.isin(clusters, new_clusters) | has_nearer_partner
        stale_clusters = clusters[is_stale]
        self._nearest[stale_clusters] = self.strengths[stale_clusters].argmin(axis=1)


def _update_new_clusters(
    forest: ClusterForest, merged_pairs: list[tuple[int, int]], executor: Executor
) -> None:
    """Update the merge strengths of the clusters that `merged_pairs` formed, with one task for each."""
    requests = []
    for cluster, _ in merged_pairs:
        partners = forest.screen_partners(cluster)
        if len(partners):
            requests.append((cluster, partners))
    tasks = (
        executor.create_task(
            "try-merges",
            _compute_merged_norms,
            executor.broadcast(forest.factors[cluster]),
            executor.broadcast([forest.factors[partner] for partner in partners]),
        )
        for cluster, partners in requests
    )
    for (cluster, partners), merged_norms in zip(requests, executor.fetch(*tasks), strict=True):
        forest.update_strengths(cluster, partners, np.array(merged_norms))
    forest.update_nearest(merged_pairs)


def build_linkage(samples: Floats, log_z: Floats, executor: Executor) -> tuple[Floats, Floats]:
    """Merge the n rows of `samples` greedily into one cluster.

    Return a SciPy linkage matrix of shape (n - 1, 4), whose heights are merge strengths. Also return the sum
    of the clusters' trace norms after each of 0 to n - 1 merges.
    """
    forest = ClusterForest(samples, log_z)
    node_ids = list(range(len(samples)))  # Each cluster's number in the linkage matrix.
    linkage: list[list[float]] = []
    total_norms = [forest.norms.sum()]
    height = 0.0
    while len(forest.factors) > 1:
        pairs = forest.select_merge_pairs()
        for cluster, partner in pairs:
            separate_norms = forest.norms[[cluster, partner]].sum()
            # A merge can enable another at a lower strength, but the heights must not decrease.
            height = max(height, forest.merge(cluster, partner))
            linkage.append([*sorted((node_ids[cluster], node_ids[partner])), height, forest.sizes[cluster]])
            total_norms.append(total_norms[-1] + forest.norms[cluster] - separate_norms)
            node_ids[cluster] = len(samples) + len(linkage) - 1
        _update_new_clusters(forest, pairs, executor)
    return np.reshape(linkage, (-1, 4)), np.array(total_norms)
