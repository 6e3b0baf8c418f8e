"""The antecedent model and a pairwise baseline: their losses, their training, and their predicted clusters.

Each pair of items (j, i) with i < j has a code, which is the index of its row in a shared feature matrix.
A model gives each code a score that is linear in those features.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import expit

L2_PENALTY = 1.0  # The coefficient of half the squared norm of the weights.
# A loss maps the score of each code to its value and its gradient.
Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Document(NamedTuple):
    """A sequence of items."""

    clusters: np.ndarray  # The true cluster label of each item.
    codes: np.ndarray  # The code of each pair, in the order of `np.tril_indices(n_items, -1)`.

    @property
    def is_coreferent(self) -> np.ndarray:
        """For each pair, whether both items are in the same true cluster."""
        later, earlier = np.tril_indices(len(self.clusters), -1)
        return self.clusters[later] == self.clusters[earlier]


def make_antecedent_loss(documents: Sequence[Document], reduction: str) -> Loss:
    """Return the negative log-likelihood of each item's choice of an antecedent.

    With `reduction="sum"`, any earlier item of the true cluster is correct. With "max", only the one with the
    highest score is. For the first item of a cluster, the correct choice is no antecedent, whose score is 0.
    """
    codes = np.concatenate([document.codes for document in documents])
    is_coreferent = np.concatenate([document.is_coreferent for document in documents])
    candidate_counts = np.concatenate([np.arange(1, len(document.clusters)) for document in documents])
    pair_items = np.arange(len(candidate_counts)).repeat(candidate_counts)  # The later item of each pair.
    correct_items = pair_items[is_coreferent]
    correct_codes = codes[is_coreferent]
    starts = np.flatnonzero(np.diff(correct_items, prepend=-1))
    lengths = np.diff(starts, append=len(correct_items))
    code_counts = sparse.csr_array((np.ones(len(codes)), (pair_items, codes)))  # By item and code.

    def compute_loss(scores: np.ndarray) -> tuple[float, np.ndarray]:
        odds = np.exp(scores[: code_counts.shape[1]])
        normalizers = 1 + code_counts @ odds
        correct_odds = odds[correct_codes]
        if reduction == "sum":
            numerators = np.add.reduceat(correct_odds, starts)
            responsibilities = correct_odds
        else:
            numerators = np.maximum.reduceat(correct_odds, starts)
            responsibilities = 1.0 * (correct_odds == numerators.repeat(lengths))  # Ties share the gradient.
        responsibilities = responsibilities / np.add.reduceat(responsibilities, starts).repeat(lengths)
        gradient = np.zeros(len(scores))
        gradient[: len(odds)] = odds * (1 / normalizers @ code_counts)
        gradient -= np.bincount(correct_codes, responsibilities, len(scores))
        return np.log(normalizers).sum() - np.log(numerators).sum(), gradient

    return compute_loss


def make_pairwise_loss(documents: Sequence[Document], n_codes: int) -> Loss:
    """Return the logistic loss of classifying each pair independently as coreferent or not."""
    counts = sum(np.bincount(document.codes, minlength=n_codes) for document in documents)
    positive_counts = sum(
        np.bincount(document.codes, document.is_coreferent, n_codes) for document in documents
    )

    def compute_loss(scores: np.ndarray) -> tuple[float, np.ndarray]:
        value = counts @ np.logaddexp(0, scores) - positive_counts @ scores
        return value, counts * expit(scores) - positive_counts

    return compute_loss


def compute_objective(weights: np.ndarray, loss: Loss, features: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the L2-regularized `loss` and its gradient with respect to `weights`."""
    value, gradient = loss(features @ weights)
    return value + L2_PENALTY / 2 * weights @ weights, gradient @ features + L2_PENALTY * weights


def fit_scores(loss: Loss, features: np.ndarray) -> np.ndarray:
    """Minimize the regularized `loss` by L-BFGS, and return the score of each code."""
    initial_weights = np.zeros(features.shape[1])
    solution = optimize.minimize(compute_objective, initial_weights, (loss, features), "L-BFGS-B", jac=True)
    return features @ solution.x


def _build_score_matrix(document: Document, scores: np.ndarray) -> np.ndarray:
    """Return the scores of the pairs below the diagonal, 0 on it (for no antecedent), and -inf above it."""
    matrix = np.full((len(document.clusters),) * 2, -np.inf)
    matrix[np.tril_indices(len(matrix), -1)] = scores[document.codes]
    np.fill_diagonal(matrix, 0)
    return matrix


def predict_antecedents(document: Document, scores: np.ndarray) -> np.ndarray:
    """Return the index of each item's most probable antecedent, or its own index. Ties go to the nearest."""
    matrix = _build_score_matrix(document, scores)
    return len(matrix) - 1 - matrix[:, ::-1].argmax(axis=1)


def label_components(antecedents: np.ndarray) -> np.ndarray:
    """Return the connected component of each item, in the graph that links it to its antecedent."""
    count = len(antecedents)
    adjacency = sparse.csr_array((np.ones(count), (np.arange(count), antecedents)), (count, count))
    return connected_components(adjacency, directed=False)[1]


def cluster_by_correlation(document: Document, scores: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Cluster the items `indices` by greedy correlation clustering, and leave the others as singletons.

    The two clusters with the highest sum of pairwise log-odds are merged, while that sum is positive. Return
    the index of the first item of each item's cluster.
    """
    lower = np.tril(_build_score_matrix(document, scores)[np.ix_(indices, indices)], -1)
    sums = lower + lower.T
    representatives = np.arange(len(document.clusters))
    while sums.max(initial=0) > 0:
        i, j = sorted(np.unravel_index(sums.argmax(), sums.shape))
        sums[i] = sums[:, i] = sums[i] + sums[j]
        sums[j] = sums[:, j] = sums[i, i] = 0
        representatives[representatives == indices[j]] = indices[i]
    return representatives


def predict_hybrid_clusters(
    document: Document, pairwise_scores: np.ndarray, antecedent_scores: np.ndarray, is_proper: np.ndarray
) -> np.ndarray:
    """Return cluster labels by correlation clustering for proper names, and by antecedents for the rest."""
    representatives = cluster_by_correlation(document, pairwise_scores, np.flatnonzero(is_proper))
    antecedents = predict_antecedents(document, antecedent_scores)
    return label_components(np.where(is_proper, representatives, antecedents))
