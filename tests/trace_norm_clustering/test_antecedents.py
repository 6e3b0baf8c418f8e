"""The antecedent clustering workflow, checked against enumeration and finite differences."""

from itertools import product

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from workflows.antecedents import models
from workflows.antecedents.scoring import compute_f1_scores

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(15, 4))
WEIGHTS = RNG.normal(size=4)
DOCUMENT = models.Document(np.array([0, 1, 0, 0, 2, 1]), np.arange(15))
SECOND_DOCUMENT = models.Document(np.array([0, 0, 0, 1]), np.array([3, 7, 7, 1, 0, 14]))


@pytest.mark.parametrize("loss_type", ["sum", "max", "pairwise"])
def test_loss_gradients_match_finite_differences(loss_type):
    documents = [DOCUMENT, SECOND_DOCUMENT]
    loss = (
        models.make_pairwise_loss(documents, 15)
        if loss_type == "pairwise"
        else models.make_antecedent_loss(documents, loss_type)
    )
    differences = approx_fprime(
        WEIGHTS, lambda weights: models.compute_objective(weights, loss, FEATURES)[0], 1e-7
    )
    np.testing.assert_allclose(models.compute_objective(WEIGHTS, loss, FEATURES)[1], differences, atol=1e-5)


def test_probabilities_match_enumeration_of_antecedents():
    scores = FEATURES @ WEIGHTS
    weight_by_assignment = {}
    correct_weights = []
    for assignment in product(*(range(j + 1) for j in range(6))):
        weight_by_assignment[assignment] = np.exp(
            sum(scores[j * (j - 1) // 2 + i] for j, i in enumerate(assignment) if i < j)
        )
        if np.array_equal(models.label_components(np.array(assignment)), DOCUMENT.clusters):
            correct_weights.append(weight_by_assignment[assignment])
    for loss_type, correct_weight in (("sum", sum(correct_weights)), ("max", max(correct_weights))):
        loss = models.make_antecedent_loss([DOCUMENT], loss_type)(scores)[0]
        assert np.exp(-loss) == pytest.approx(correct_weight / sum(weight_by_assignment.values()))
    assert tuple(models.predict_antecedents(DOCUMENT, scores)) == max(
        weight_by_assignment, key=weight_by_assignment.get
    )


def test_correlation_clustering_overrides_a_single_positive_pair():
    scores = np.array([5, 1, -3, -1, -1, 0.5])  # Item 2 scores 1 with item 0, but -3 with item 1.
    document = models.Document(np.zeros(4, int), np.arange(6))
    assert models.cluster_by_correlation(document, scores, np.arange(4)).tolist() == [0, 0, 2, 2]


def test_f1_scores_match_known_values():
    b_cubed, muc = compute_f1_scores([np.array([0, 0, 0, 1, 1])], [np.array([0, 0, 1, 1, 1])])
    assert (b_cubed, muc) == pytest.approx((11 / 15, 2 / 3))
