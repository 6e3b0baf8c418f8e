"""Tests of `fit_many` and of the scikit-learn-compatible function `graphical_lasso`."""

import numpy as np
import pandas as pd
import pytest
from sklearn import covariance as sklearn_covariance
from sklearn.exceptions import ConvergenceWarning

import dcq_dask as dcq
from tests import oracle


@pytest.mark.parametrize("on_cluster", [False, True])
def test_failed_fit_does_not_affect_other_results(request, on_cluster):
    datasets = {f"subject {index}": dcq.datasets.chain(50, 5 + index, seed=index) for index in range(20)}
    datasets["subject 7"][0, 0] = np.inf
    with pytest.warns(dcq.DataWarning, match="failed: subject 7. .*infinite"):
        results = dcq.fit_many(datasets, 0.2, client=on_cluster and request.getfixturevalue("client"))
    assert list(results) == list(datasets)
    assert isinstance(results.pop("subject 7"), dcq.InputError)
    for name, result in results.items():
        weights = oracle.make_weights(0.2, datasets[name].shape[1])
        oracle.assert_optimal(result, oracle.compute_covariance(datasets[name]), weights)


def test_fit_many_selects_alpha_per_data_set():
    datasets = [dcq.datasets.chain(sample_count, 12) for sample_count in (40, 400)]
    expected_alphas = [dcq.fit(samples).alpha for samples in datasets]
    assert [result.alpha for result in dcq.fit_many(iter(datasets))] == expected_alphas
    assert dcq.fit_many([], 0.1) == []


def test_fit_many_raises_on_invalid_arguments_and_warns_on_timeout(samples):
    with pytest.raises(dcq.InputError, match="tol"):
        dcq.fit_many([samples], 0.2, tol=-1)
    with pytest.raises(dcq.InputError, match="use fit"):
        dcq.fit_many(pd.DataFrame(samples), 0.2)
    with pytest.warns(dcq.ConvergenceWarning, match="converge: 0, 1. .*time_limit"):
        dcq.fit_many([samples, samples], 0.1, time_limit=0)


@pytest.mark.slow
@pytest.mark.parametrize("variable_count", [2, 30, 200])
def test_graphical_lasso_matches_scikit_learn(variable_count):
    matrix = np.cov(
        dcq.datasets.chain(1000, variable_count) * np.linspace(1, 2, variable_count), rowvar=False
    )
    output_options = {"return_costs": True, "return_n_iter": True}
    covariance, precision, costs, n_iter = dcq.graphical_lasso(matrix, 0.5, **output_options)
    expected = sklearn_covariance.graphical_lasso(matrix, 0.5, tol=1e-8, enet_tol=1e-10, **output_options)
    np.testing.assert_allclose(covariance, expected[0], atol=1e-3)
    np.testing.assert_allclose(precision, expected[1], atol=1e-3)
    assert costs[-1][0] == pytest.approx(expected[2][-1][0], abs=1e-6)
    assert n_iter >= 1


def test_graphical_lasso_reports_nonconvergence_and_invalid_input(samples):
    matrix = oracle.compute_covariance(samples)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert np.linalg.eigvalsh(dcq.graphical_lasso(matrix, 0.05, max_iter=1)[1])[0] > 0
    for invalid_matrix, cause in (
        (np.triu(matrix), "symmetric"),
        (0 * matrix, "diagonal"),
        (matrix[1:], "square"),
    ):
        with pytest.raises(dcq.InputError, match=cause):
            dcq.graphical_lasso(invalid_matrix, 0.2)
