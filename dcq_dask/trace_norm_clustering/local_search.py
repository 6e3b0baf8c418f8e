"""Cut the merge tree into a partition, and improve that by moving samples between clusters."""

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.trace_norm_clustering.subspaces import (
    compute_gram_factor,
    compute_norm_increments,
    compute_trace_norm,
)

MIN_RELATIVE_DECREASE = 1e-9  # A smaller decrease of the cost is treated as rounding error.


def _normalize_labels(labels: Indices) -> Indices:
    """Renumber the clusters from 0, in the order of their first samples."""
    _, first_indices, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[inverse]


def cut_linkage(linkage: Floats, n_merges: int) -> Indices:
    """Return each sample's cluster label after the first `n_merges` merges of `linkage`."""
    sample_count = len(linkage) + 1
    roots = np.arange(sample_count + n_merges)
    for merge_index in reversed(range(n_merges)):
        children = linkage[merge_index, :2].astype(int)
        roots[children] = roots[sample_count + merge_index]
    return _normalize_labels(roots[:sample_count])


def select_merge_count(linkage: Floats, total_norms: Floats, log_z: Floats, dimension: int) -> int:
    """Return the number of merges that maximizes the likelihood of the samples and their labels.

    `total_norms` has the sum of the clusters' trace norms after each number of merges. With λ at its optimum,
    the cost of n samples is Σ_c [log Z(n_c) + n_c log(n / n_c)] + n dimension log(total norm) + a constant.
    """
    sample_count = len(linkage) + 1
    sizes = np.arange(1, sample_count + 1)
    cost_by_size = np.append(0, log_z[1:] + sizes * np.log(sample_count / sizes))
    node_sizes = np.append(np.ones(sample_count, int), linkage[:, 3].astype(int))
    node_costs = cost_by_size[node_sizes]
    children = linkage[:, :2].astype(int)
    merge_costs = node_costs[sample_count:] - node_costs[children].sum(axis=1)
    size_costs = np.append(0, np.cumsum(merge_costs))
    norm_costs = sample_count * dimension * np.log(total_norms.clip(1e-300))
    return int(np.argmin(size_costs + norm_costs))


def compute_partition_cost(samples: Floats, labels: Indices, strength: float, log_z: Floats) -> float:
    """Return Σ_c [strength ‖X_c‖_* + log Z(n_c)] over the clusters c in `labels`."""
    norms = (compute_trace_norm(samples[labels == label]) for label in np.unique(labels))
    return float(strength * sum(norms) + log_z[np.bincount(labels)].sum())


def _compute_move_costs(
    samples: Floats, labels: Indices, strength: float, log_z: Floats, fix_cluster_count: bool
) -> Floats:
    """Return the change in cost if one sample alone moves, of shape (n_samples, n_clusters + 1).

    The last column is for a new cluster. With `fix_cluster_count`, that column is infinite, and so is the row
    of a sample that is alone in its cluster.
    """
    sizes = np.append(np.bincount(labels), 0)
    costs = np.empty((len(samples), len(sizes)))
    for label, size in enumerate(sizes):
        signs = np.where(labels == label, -1, 1)  # Members leave the cluster, and other samples join it.
        increments = compute_norm_increments(compute_gram_factor(samples[labels == label]), samples, signs)
        new_sizes = (size + signs).clip(0, len(samples))
        costs[:, label] = strength * increments + log_z[new_sizes] - log_z[size]
    current_entries = (np.arange(len(samples)), labels)
    costs += costs[current_entries][:, None]  # Add the cost of leaving to the cost of joining.
    costs[current_entries] = 0
    if fix_cluster_count:
        costs[:, -1] = np.inf
        costs[sizes[labels] == 1] = np.inf
    return costs


def refine_partition(
    samples: Floats, labels: Indices, strength: float, log_z: Floats, fix_cluster_count: bool
) -> Indices:
    """Move samples between clusters until the cost no longer falls, and return the new labels.

    Each step moves every sample whose move alone would lower the cost. If together they do not lower it, the
    step is retried with the better half of them, and so on.
    """
    cost = compute_partition_cost(samples, labels, strength, log_z)
    while True:
        move_costs = _compute_move_costs(samples, labels, strength, log_z, fix_cluster_count)
        min_move_costs = move_costs.min(axis=1)
        moving_indices = np.argsort(min_move_costs, kind="stable")[: np.count_nonzero(min_move_costs < 0)]
        while len(moving_indices):
            new_labels = labels.copy()
            new_labels[moving_indices] = move_costs[moving_indices].argmin(axis=1)
            new_labels = _normalize_labels(new_labels)
            new_cost = compute_partition_cost(samples, new_labels, strength, log_z)
            is_feasible = not fix_cluster_count or new_labels.max() >= labels.max()
            if is_feasible and new_cost < cost - MIN_RELATIVE_DECREASE * abs(cost):
                break
            moving_indices = moving_indices[: len(moving_indices) // 2]
        else:
            return labels
        labels = new_labels
        cost = new_cost
