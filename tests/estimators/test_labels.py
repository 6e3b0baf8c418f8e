"""The estimators align labeled arguments by their labels, or reject them."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn import covariance
from sklearn.model_selection import GroupKFold

import dcq_dask as dcq

SAMPLES = dcq.datasets.chain(90, 5) * np.arange(1, 6)
CLASSES = np.repeat(["a", "b", "c"], [20, 30, 40])
ORDER = [2, 0, 4, 1, 3]
CONTAINERS = {
    "strings": lambda values: pd.DataFrame(values, columns=list("vwxyz")),
    "integers": lambda values: pd.DataFrame(values, columns=[10, 20, 30, 40, 50]),
    "default index": pd.DataFrame,
    "tuples": lambda values: pd.DataFrame(values, columns=pd.MultiIndex.from_product([["a"], range(5)])),
    "index coordinate": lambda values: xr.DataArray(values, {"site": list("vwxyz")}, ("time", "site")),
    "other coordinate": lambda values: xr.DataArray(values, {"lat": ("site", range(5))}, ("time", "site")),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("estimator", "methods"),
    [
        (dcq.GraphicalLasso(0.1), ["score", "mahalanobis"]),
        (dcq.GraphicalLassoCV(alphas=[5.0, 0.2, 0.001], cv=2), ["score", "mahalanobis"]),
        (dcq.FactorAnalysis(1), ["transform", "score_samples", "score"]),
        (dcq.GaussianClassifier("diagonal", noise_prior=0.1, pooling=0), ["predict_proba"]),
        (dcq.PortfolioCovariance(0.1), ["score", "mahalanobis"]),
    ],
)
@pytest.mark.filterwarnings("ignore:Alpha .* is the best so far")
def test_reordered_columns_are_rejected(estimator, methods, container):
    labeled = CONTAINERS[container](SAMPLES)
    reordered = getattr(labeled, "iloc", labeled)[:, ORDER]
    for method in methods:
        expected = getattr(estimator.fit(SAMPLES, CLASSES), method)(SAMPLES)
        query = getattr(estimator.fit(labeled, CLASSES), method)
        np.testing.assert_allclose(query(labeled), expected, rtol=1e-6)
        with pytest.raises(ValueError, match="same order"):
            query(reordered)


def test_other_integer_columns_are_rejected():
    estimator = dcq.GraphicalLasso(0.1).fit(CONTAINERS["integers"](SAMPLES))
    with pytest.raises(dcq.InputError, match="do not match"):
        estimator.score(pd.DataFrame(SAMPLES, columns=[10, 20, 30, 40, 60]))


@pytest.mark.parametrize("convert", [pd.DataFrame, xr.DataArray])
@pytest.mark.parametrize("columns", [list("vwxyz"), range(5)])
def test_covariance_is_aligned_by_its_labels(convert, columns):
    matrix = pd.DataFrame(SAMPLES, columns=columns).cov()
    expected, precision = covariance.graphical_lasso(matrix.to_numpy(), 0.3, tol=1e-10, enet_tol=1e-12)
    reordered = convert(matrix.iloc[ORDER])
    estimator = dcq.GraphicalLasso(0.3, covariance="precomputed").fit(reordered)
    np.testing.assert_allclose(estimator.precision_, precision, atol=1e-3)
    np.testing.assert_allclose(dcq.graphical_lasso(reordered, 0.3)[1], precision, atol=1e-3)
    assert estimator.error_norm(convert(pd.DataFrame(expected, columns, columns).iloc[::-1, ORDER])) < 1e-4


@pytest.mark.parametrize("index", [pd.RangeIndex(90), pd.date_range("2020", periods=90)])
def test_reordered_rows_are_rejected(index):
    table = pd.DataFrame(SAMPLES, index)
    classes = pd.Series(CLASSES, index)
    classifier = dcq.GaussianClassifier("diagonal", noise_prior=0.1, pooling=0).fit(table, classes)
    assert classifier.score(table, classes) == np.mean(classifier.predict(SAMPLES) == CLASSES)
    with pytest.raises(dcq.InputError, match=r"labels of y .* same order"):
        classifier.score(table, classes[::-1])
    with pytest.raises(dcq.InputError, match="labels of sample_weight"):
        classifier.score(table, classes, pd.Series(1.0, index[::-1]))
    with pytest.raises(dcq.InputError, match="labels of y"):
        classifier.fit(table, classes[::-1])
    with pytest.raises(dcq.InputError, match="labels of groups"):
        dcq.GraphicalLassoCV(cv=GroupKFold(3)).fit(table, groups=classes[::-1])


@pytest.mark.parametrize("classes", [CLASSES, np.repeat([0, 1, 2], [20, 30, 40])])
def test_priors_are_aligned_by_class(classes):
    priors = pd.Series(classes).value_counts()
    classifier = dcq.GaussianClassifier("diagonal", priors=priors).fit(SAMPLES, classes)
    np.testing.assert_allclose(classifier.priors_, [2 / 9, 3 / 9, 4 / 9])
