"""Measure and plot how much of the optimal precision matrix Θ* lies within the clusters of a partition."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import sparse

import dcq_dask as dcq
from dcq_dask.planning.spectral import cluster_graph

CLUSTER_COUNT = 4


def compute_within_cluster_ratios(samples: np.ndarray, alpha: float) -> list[float]:
    """Return the within-cluster fraction of the squared off-diagonal entries of Θ*, for three partitions.

    They are a random partition, the fit's partition, and a spectral clustering of those squared entries.
    """
    result = dcq.fit(samples, alpha, n_clusters=CLUSTER_COUNT, screen=False)
    scaling = sparse.diags_array(result.scales)
    squares = sparse.triu(scaling @ result.precision @ scaling, 1).power(2)
    rng = np.random.default_rng(0)
    partitions = [
        rng.integers(CLUSTER_COUNT, size=len(result.labels)),
        result.labels,
        cluster_graph(sparse.csr_array(squares + squares.T), CLUSTER_COUNT, rng),
    ]
    return [
        squares.data[labels[squares.row] == labels[squares.col]].sum() / squares.sum()
        for labels in partitions
    ]


def plot_sparsity_patterns(samples: np.ndarray, alpha: float, file: Path) -> None:
    """Save the sparsity patterns of Θ* and of its block-diagonal approximations at one and at two levels."""
    options = {"n_clusters": CLUSTER_COUNT, "screen": False, "block_tol": 1e-6}
    result = dcq.fit(samples, alpha, **options)
    order = []
    second_level_blocks = []
    for label in range(result.labels.max() + 1):
        indices = np.flatnonzero(result.labels == label)
        cluster_result = dcq.fit(samples[:, indices], alpha, **options)
        cluster_order = np.argsort(cluster_result.labels, kind="stable")
        order.extend(indices[cluster_order])
        second_level_blocks.append(cluster_result.block_precision[cluster_order][:, cluster_order])
    panels = {
        "The optimum": result.precision[order][:, order],
        "Blocks at one level": result.block_precision[order][:, order],
        "Blocks at two levels": sparse.block_diag(second_level_blocks),
    }
    figure = Figure((12, 4.4), layout="constrained")
    for axes, (title, matrix) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.plot(*matrix.nonzero(), ",", color="navy")
        size = matrix.shape[0]
        edge_count = (matrix.nnz - size) // 2
        axes.set(title=f"{title}: {edge_count:,} edges", xlim=(0, size), ylim=(size, 0), aspect=1)
    figure.savefig(file, dpi=90)
