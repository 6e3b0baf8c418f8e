"""Harmonic anomalies, against least squares on sines and cosines."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dcq_dask as dcq

DATES = pd.date_range("2001-01-01", "2010-12-31")
PHASES = 2 * np.pi * (DATES - DATES[0]).days.to_numpy() / 365.25
CYCLE = np.outer(5 * np.cos(PHASES) + np.sin(2 * PHASES), [1, -1, 2, 0])
TABLE = pd.DataFrame(CYCLE + dcq.datasets.chain(len(DATES), 4), DATES)


@pytest.mark.parametrize("options", [{}, {"detrend": True}, {"missing": "pairwise"}], ids=str)
def test_harmonic_anomalies_are_least_squares_residuals(options, tmp_path, rng):
    table = TABLE.mask(rng.random(TABLE.shape) < 0.3 * ("missing" in options))
    dcq.fit(table, 0.1, anomalies="harmonic", store=tmp_path / "s.zarr", **options)
    result = dcq.open_result(tmp_path / "s.zarr")
    angles = np.outer(PHASES, [1, 2, 3, 4])
    design = np.column_stack(
        [np.ones(len(DATES)), np.cos(angles), np.sin(angles), PHASES * ("detrend" in options)]
    )
    anomalies = result.transform(table) * result.scales
    for name, column in table.items():
        is_observed = column.notna()
        coefficients = np.linalg.lstsq(design[is_observed], column.dropna())[0]
        # The calendar day differs from the true phase by up to half a day in a cycle of leap years.
        np.testing.assert_allclose(anomalies[name], column - design @ coefficients, atol=0.12)


def test_daily_anomalies_of_a_short_record_do_not_inflate_held_out_variance():
    variances = {
        anomalies: dcq.fit(TABLE[:"2005"], 0.1, anomalies=anomalies).transform(TABLE["2006":]).var().mean()
        for anomalies in ("daily", "daily-means")
    }
    assert variances["daily"] == pytest.approx(1, abs=0.07)
    assert variances["daily-means"] > 1.4


def test_daily_anomalies_of_a_long_record_are_the_means_of_the_days(rng):
    table = pd.DataFrame(rng.normal(size=(11_000, 2)), pd.date_range("1970-01-01", periods=11_000))
    result = dcq.fit(table, 0.1, anomalies="daily")
    expected = table - table.groupby([table.index.month, table.index.day]).transform("mean")
    np.testing.assert_allclose(result.transform(table) * result.scales, expected, atol=1e-9)


def test_one_season_is_fitted_and_other_months_are_refused():
    result = dcq.fit(TABLE, 0.1, anomalies="harmonic", months=[12, 1, 2])
    np.testing.assert_allclose(result.scales, (TABLE - CYCLE).std(), rtol=0.07)
    with pytest.raises(dcq.InputError, match="no seasonal mean"):
        result.transform(TABLE, months=[7])
    with pytest.raises(dcq.InputError, match="span a year"):
        dcq.fit(TABLE[:100], 0.1, anomalies="harmonic")


def test_streamed_field_matches_the_table():
    field = xr.DataArray(da.from_array(TABLE.to_numpy(), (500, -1)), {"time": DATES}, ("time", "x"))
    streamed, expected = (dcq.fit(data, anomalies="harmonic", weighting="uniform") for data in (field, TABLE))
    np.testing.assert_allclose(streamed.precision.toarray(), expected.precision.toarray(), atol=1e-6)
