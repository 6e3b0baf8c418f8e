"""`PortfolioCovariance` inside skfolio's priors and optimizers."""

import numpy as np
import pandas as pd
import pytest
from skfolio.exceptions import NonPositiveVarianceError
from skfolio.moments import EmpiricalCovariance, EWMu
from skfolio.optimization import MeanRisk
from skfolio.prior import EmpiricalPrior
from sklearn import config_context

import dcq_dask as dcq

DATES = pd.bdate_range("2020", periods=150)
RETURNS = pd.DataFrame(dcq.datasets.chain(150, 5) / 100, DATES, list("vwxyz"))
WEIGHTS = np.geomspace(0.02, 1, 150)


def make_optimizer(estimator, **prior_options):
    prior = EmpiricalPrior(covariance_estimator=estimator, **prior_options)
    return MeanRisk(prior_estimator=prior, min_weights=None, max_weights=None)


def compute_minimum_variance_weights(covariance):
    weights = np.linalg.solve(covariance, np.ones(len(covariance)))
    return weights / weights.sum()


@pytest.mark.parametrize("index", [DATES, pd.RangeIndex(150)])
def test_sample_weight_is_used_and_aligned(index):
    expected = EmpiricalCovariance(ddof=0).fit(RETURNS, sample_weight=WEIGHTS)
    series = pd.Series(WEIGHTS, index)
    for weights in (WEIGHTS, series, series[::-1], series.sample(frac=1, random_state=0)):
        actual = dcq.PortfolioCovariance(0.0).fit(RETURNS.set_axis(index), sample_weight=weights)
        np.testing.assert_allclose(actual.covariance_, expected.covariance_, atol=1e-8)
        np.testing.assert_allclose(actual.location_, expected.location_)


@pytest.mark.filterwarnings("ignore:Support for sample_weight")
def test_sample_weight_is_routed_through_an_optimizer():
    expected = compute_minimum_variance_weights(np.cov(RETURNS.T, aweights=WEIGHTS))
    with config_context(enable_metadata_routing=True):
        optimizer = make_optimizer(dcq.PortfolioCovariance(0.0))
        optimizer.fit(RETURNS, sample_weight=pd.Series(WEIGHTS, DATES)[::-1])
    np.testing.assert_allclose(optimizer.weights_, expected, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"missing": "pairwise"}, {"missing": "drop"}, {"latent": 0.5}])
def test_asset_without_returns_is_not_investable(options):
    returns = RETURNS.assign(x=np.nan)
    expected = dcq.PortfolioCovariance(0.1, **options).fit(RETURNS.drop(columns="x")).covariance_
    optimizer = make_optimizer(dcq.PortfolioCovariance(0.1, **options), mu_estimator=EWMu()).fit(returns)
    covariance = optimizer.prior_estimator_.covariance_estimator_.covariance_
    assert np.isnan([covariance[2], covariance[:, 2]]).all()
    np.testing.assert_allclose(
        optimizer.weights_, np.insert(compute_minimum_variance_weights(expected), 2, 0), atol=1e-3
    )


def test_constant_asset_raises_as_in_skfolio():
    for estimator in (EmpiricalCovariance(), dcq.PortfolioCovariance(0.1)):
        with pytest.raises(NonPositiveVarianceError, match="'x'"):
            estimator.fit(RETURNS.assign(x=0.0))
