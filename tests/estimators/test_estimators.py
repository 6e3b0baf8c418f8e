"""`GraphicalLasso` and `GraphicalLassoCV` are drop-in replacements for scikit-learn's estimators."""

import inspect

import numpy as np
import pytest
from scipy import sparse
from sklearn import config_context, covariance, exceptions
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import dcq_dask as dcq
from dcq_dask import datasets

SAMPLES = datasets.random_sparse(120, 15) * np.linspace(0.5, 2, 15) + 1
TIGHT_TOLERANCES = {"tol": 1e-12, "enet_tol": 1e-14, "max_iter": 5000}


def list_parameters(estimator_class):
    parameters = inspect.signature(estimator_class).parameters.values()
    return [(parameter.name, parameter.default, parameter.kind) for parameter in parameters]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GraphicalLasso", "GraphicalLassoCV"])
@pytest.mark.filterwarnings("ignore")
def test_estimator_follows_scikit_learn_conventions(name):
    dcq_class = getattr(dcq, name)
    sklearn_class = getattr(covariance, name)
    check_estimator(dcq_class())
    assert list_parameters(dcq_class)[:-1] == list_parameters(sklearn_class)  # The last one is `client`.
    fitted = dcq_class().fit(SAMPLES)
    assert all(hasattr(fitted, key) for key in vars(sklearn_class().fit(SAMPLES)) if key.endswith("_"))


@pytest.mark.parametrize(
    "options", [{}, {"alpha": 0.2}, {"alpha": 0.1, "assume_centered": True}, {"alpha": 0}]
)
def test_fit_and_queries_match_scikit_learn(options):
    expected = covariance.GraphicalLasso(**options, **TIGHT_TOLERANCES).fit(SAMPLES)
    np.testing.assert_allclose(
        dcq.GraphicalLasso(**options).fit(SAMPLES).precision_, expected.precision_, atol=1e-3
    )
    actual = dcq.GraphicalLasso(**options, tol=1e-10).fit(SAMPLES)
    assert actual.result_.gap <= 1e-10
    for name in ("precision_", "covariance_", "location_"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-5)
    assert actual.score(SAMPLES[:9]) == pytest.approx(expected.score(SAMPLES[:9]))
    np.testing.assert_allclose(actual.mahalanobis(SAMPLES), expected.mahalanobis(SAMPLES), rtol=1e-5)
    assert actual.error_norm(expected.covariance_) < 1e-9


def test_precomputed_covariance_fits_on_cluster_with_lazy_dense_attributes(client):
    estimator = dcq.GraphicalLasso(0.2, covariance="precomputed", client=client).fit(np.cov(SAMPLES.T))
    assert not {"precision_", "covariance_"} & vars(estimator).keys()
    expected = covariance.graphical_lasso(np.cov(SAMPLES.T), 0.2, **TIGHT_TOLERANCES)[1]
    np.testing.assert_allclose(estimator.precision_, expected, atol=1e-3)
    assert np.array_equal(estimator.fit(np.eye(3)).precision_, np.eye(3))
    search = GridSearchCV(dcq.GraphicalLasso(client=client), {"alpha": [0.1, 5]}, cv=2).fit(SAMPLES)
    assert search.best_index_ == 0


def test_max_iter_emits_scikit_learn_convergence_warning():
    with pytest.warns(exceptions.ConvergenceWarning):
        dcq.GraphicalLasso(max_iter=1).fit(SAMPLES)


@pytest.mark.parametrize("assume_centered", [False, True])
def test_cross_validation_selects_same_alpha_as_scikit_learn(assume_centered):
    options = {"alphas": [0.5, 0.2, 0.05, 0.003], "assume_centered": assume_centered}
    actual, expected = (module.GraphicalLassoCV(**options).fit(SAMPLES) for module in (dcq, covariance))
    assert actual.alpha_ == expected.alpha_
    assert actual.cv_results_.keys() == expected.cv_results_.keys()
    grouped = dcq.GraphicalLassoCV(cv=GroupKFold(2)).fit(SAMPLES, groups=np.arange(120) % 4)
    assert grouped.alpha_ == grouped.cv_results_["alphas"][grouped.cv_results_["mean_test_score"].argmax()]


def test_estimator_works_in_pipeline_grid_search_and_nilearn():
    from nilearn.connectome import ConnectivityMeasure

    pipeline = make_pipeline(StandardScaler(), dcq.GraphicalLasso())
    search = GridSearchCV(pipeline, {"graphicallasso__alpha": [0.0001, 0.04, 0.9]}).fit(SAMPLES)
    assert search.best_index_ == 1
    estimators = dcq.GraphicalLasso(0.1), covariance.GraphicalLasso(0.1, **TIGHT_TOLERANCES)
    actual, expected = (
        ConnectivityMeasure(estimator, kind="partial correlation").fit_transform([SAMPLES[:60], SAMPLES[60:]])
        for estimator in estimators
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_groups_are_routed_through_a_pipeline():
    groups = np.arange(120) % 4
    expected = dcq.GraphicalLassoCV(cv=GroupKFold(2)).fit(SAMPLES, groups=groups)
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(dcq.GraphicalLassoCV(cv=GroupKFold(2))).fit(SAMPLES, groups=groups)
        with pytest.raises(TypeError, match="not routed"):
            dcq.GraphicalLassoCV().fit(SAMPLES, groups=groups)
    assert pipeline[-1].alpha_ == expected.alpha_


@pytest.mark.parametrize("assume_centered", [False, True])
@pytest.mark.filterwarnings("ignore:Alpha 0.1 is the best so far")
def test_cv_splits_accept_boolean_masks(assume_centered):
    mask = np.arange(120) % 3 > 0
    actual, expected = (
        dcq.GraphicalLassoCV(alphas=[0.3, 0.1], cv=[split], assume_centered=assume_centered)
        .fit(SAMPLES)
        .cv_results_
        for split in [(mask, ~mask), (np.flatnonzero(mask), np.flatnonzero(~mask))]
    )
    assert np.array_equal(actual["mean_test_score"], expected["mean_test_score"])


@pytest.mark.parametrize("name", ["GraphicalLasso", "GraphicalLassoCV", "FactorAnalysis"])
def test_sparse_samples_score_like_dense_samples(name):
    estimator = getattr(dcq, name)
    matrix = sparse.csr_array(SAMPLES)
    assert estimator().fit(matrix).score(matrix) == pytest.approx(estimator().fit(SAMPLES).score(SAMPLES))
