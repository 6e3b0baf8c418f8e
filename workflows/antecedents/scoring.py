"""The coreference metrics B³ and MUC, micro-averaged over documents."""

from collections.abc import Iterable

import numpy as np
from sklearn.metrics.cluster import contingency_matrix


def _count_recall_terms(overlaps: np.ndarray) -> list[list[float]]:
    """Return [numerator, denominator] of the B³ recall and of the MUC recall.

    `overlaps` is a contingency table with a row for each true cluster. Its transpose gives the precision.
    """
    sizes = overlaps.sum(axis=1)
    b_cubed = [((overlaps**2).sum(axis=1) / sizes).sum(), sizes.sum()]
    muc = [sizes.sum() - np.count_nonzero(overlaps), sizes.sum() - len(sizes)]
    return [b_cubed, muc]


def compute_f1_scores(
    true_labels: Iterable[np.ndarray], predicted_labels: Iterable[np.ndarray]
) -> tuple[float, float]:
    """Return the B³ F1 and the MUC F1. Each argument has one array of cluster labels for each document."""
    tables = map(contingency_matrix, true_labels, predicted_labels)
    counts = np.sum([[_count_recall_terms(table), _count_recall_terms(table.T)] for table in tables], axis=0)
    recall, precision = counts[..., 0] / counts[..., 1].clip(1)
    return tuple((2 * recall * precision / (recall + precision).clip(1e-300)).tolist())
