"""Aggregates, noise and conditional draws against dense formulas, and the coverage of their intervals."""

import pickle
import tempfile

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import dcq_dask as dcq
from workflows import truths

pytestmark = pytest.mark.filterwarnings("ignore::dcq_dask.DataWarning", "ignore::dcq_dask.ModelWarning")
CHAIN = truths.make_ar1_precision(12, 0.7)


def make_polar_field(row_count, rng):
    """Return a 4 x 3 field whose first row is the pole, and which has a common factor and one land cell."""
    values = 10 + truths.draw_samples(CHAIN, row_count, rng) + rng.normal(size=(row_count, 1))
    values[:, 1:3] = values[:, :1]
    values[:, 7] = np.nan
    coordinates = {
        "time": pd.date_range("2000-01-01", periods=row_count, freq="MS"),
        "lat": [90.0, 60, 30, 0],
        "lon": [0.0, 120, 240],
    }
    return xr.DataArray(values.reshape(-1, 4, 3), coordinates)


def condition_densely(result, row, stds):
    """Return the posterior mean and covariance of one sample. The land cell has zeros."""
    covariance = np.asarray(result.covariance())
    means = np.nan_to_num(result.means)
    observed = np.flatnonzero(~np.isnan(row))
    inverse = np.linalg.pinv(covariance[np.ix_(observed, observed)] + np.diag(stds[observed] ** 2), 1e-12)
    gain = covariance[:, observed] @ inverse
    return means + gain @ (row - means)[observed], covariance - gain @ covariance[observed]


@settings(max_examples=12)
@given(st.integers(0, 2**31), st.sampled_from([None, 0.2]), st.booleans(), st.floats(0, 1))
def test_aggregates_and_draws_match_dense_formulas(seed, latent, has_noise, missing_rate):
    rng = np.random.default_rng(seed)
    field = make_polar_field(83, rng)
    with tempfile.TemporaryDirectory() as directory:
        dcq.fit(field[:80], 0.15, latent=latent, store=f"{directory}/s.zarr")
        result = dcq.open_result(f"{directory}/s.zarr")
    query = field[80:].where(rng.random((3, 4, 3)) >= missing_rate)
    noise = query.copy(data=rng.uniform(0.1, 1, query.shape) * has_noise).where(query.notnull())
    weights = field[0].drop_vars("time").copy(data=rng.normal(size=(4, 3))).where(field[0].notnull().values)
    filled = result.impute(query, noise[::-1], aggregates={"index": weights.T[::-1]})
    draws = result.sample(4000, seed, given=query, noise=noise).values.reshape(4000, 3, 12)

    is_ocean = np.arange(12) != 7
    flat_weights = np.nan_to_num(weights.values.ravel())
    for row in range(3):
        mean, covariance = condition_densely(result, query.values[row].ravel(), noise.values[row].ravel())
        variance = flat_weights @ covariance @ flat_weights
        np.testing.assert_allclose(filled.mean.values[row].ravel()[is_ocean], mean[is_ocean], atol=1e-7)
        np.testing.assert_allclose(
            filled.std.values[row].ravel()[is_ocean] ** 2, covariance.diagonal()[is_ocean], atol=1e-7
        )
        assert filled.aggregate_mean["index"][row] == pytest.approx(flat_weights @ mean, abs=1e-6)
        assert filled.aggregate_std["index"][row] ** 2 == pytest.approx(variance, abs=1e-6)
        ocean_draws = draws[:, row, is_ocean]
        np.testing.assert_allclose(ocean_draws.mean(axis=0), mean[is_ocean], atol=0.1)
        np.testing.assert_allclose(np.cov(ocean_draws.T), covariance[np.ix_(is_ocean, is_ocean)], atol=0.2)
    assert filled.aggregate_std["index"].time.equals(query.time)


def test_table_gives_series_and_one_sample_gives_scalars(rng):
    table = pd.DataFrame(truths.draw_samples(CHAIN, 100, rng), range(100, 200), list("abcdefghijkl"))
    result = dcq.fit(table, 0.1)
    aggregates = {"pair": pd.Series({"b": 1.0, "a": -1.0})}
    filled = pickle.loads(pickle.dumps(result.impute(table[["a", "k"]], aggregates=aggregates)))
    pd.testing.assert_series_equal(filled.aggregate_mean["pair"], (filled.mean.b - table.a).rename("pair"))
    np.testing.assert_allclose(filled.aggregate_std["pair"], filled.std.b)
    single = result.impute(table.iloc[0][["a", "k"]], aggregates=aggregates)
    assert float(single.aggregate_mean["pair"]) == pytest.approx(filled.aggregate_mean["pair"].iloc[0])


def test_invalid_arguments_are_refused(rng):
    field = make_polar_field(40, rng)
    result = dcq.fit(field, 0.2)
    with pytest.raises(dcq.InputError, match="every observed value"):
        result.impute(field, np.nan)
    with pytest.raises(dcq.InputError, match="noise lacks these samples"):
        result.impute(field, field[:30])
    with pytest.raises(dcq.InputError, match="dict of weights"):
        result.impute(field, aggregates=[1] * 12)
    with pytest.raises(dcq.InputError, match="only with given"):
        result.sample(2, noise=0.5)
    with pytest.raises(dcq.InputError, match="draws of sample"):
        dcq.fit(field, 0.2, log1p=True).impute(field, aggregates={"total": np.ones(12)})
    with pytest.warns(dcq.DataWarning, match="8% of the weight"):
        result.impute(field, aggregates={"total": np.ones(12)})


@pytest.mark.parametrize("autocorrelation", [0, 0.8])
def test_intervals_cover_a_period_far_from_the_fitted_trend(autocorrelation):
    dates = pd.date_range("1970-01-01", periods=400, freq="MS")
    squared_z_scores = []
    for seed in range(30):
        table = pd.DataFrame(
            truths.add_autocorrelation(truths.draw_samples(CHAIN, 400, seed), autocorrelation), dates
        )
        result = dcq.fit(table[260:], 0.05, anomalies="monthly", detrend=True)
        filled = result.impute(table[:120][[0, 6]], aggregates={"sum": np.ones(12)})
        errors = (filled.mean - table[:120]) / filled.std
        index_errors = (filled.aggregate_mean["sum"] - table[:120].sum(axis=1)) / filled.aggregate_std["sum"]
        squared_z_scores.append(
            [(errors.drop(columns=[0, 6]) ** 2).mean(axis=None), (index_errors**2).mean()]
        )
    np.testing.assert_allclose(np.mean(squared_z_scores, axis=0), 1, atol=0.3)
    draws = result.sample(3000, 0, given=table[:1][[0, 6]])
    np.testing.assert_allclose(draws.std(), filled.std.iloc[0], atol=1e-9, rtol=0.07)
    assert draws.sum(axis=1).std() == pytest.approx(filled.aggregate_std["sum"].iloc[0], rel=0.07)


def test_calibration_corrects_the_intervals_of_a_poor_model():
    training, calibration, test = np.split(truths.draw_samples(CHAIN, 3000), 3)
    result = dcq.fit(training, 0.5)
    observed = np.where(
        np.arange(12) % 2, np.nan, test + 0.2 * np.random.default_rng(5).normal(size=test.shape)
    )
    ratios = []
    for held_out in (None, calibration):
        filled = result.impute(observed, 0.2, aggregates={"sum": np.ones(12)}, calibration=held_out)
        index_errors = (filled.aggregate_mean["sum"] - test.sum(axis=1)) / filled.aggregate_std["sum"]
        ratios.append([np.std((filled.mean - test) / filled.std), index_errors.std()])
    assert np.abs(np.log(ratios[0])).max() > 0.15
    np.testing.assert_allclose(ratios[1], 1, atol=0.07)
