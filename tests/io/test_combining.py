"""Alignment of several fields by date, and lags."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dcq_dask as dcq
from tests.conftest import run_command

MONTHS = pd.date_range("2000", periods=100, freq="MS")
VALUES = dcq.datasets.chain(100, 12)
SST = xr.DataArray(
    VALUES[:, :6].reshape(100, 2, 3), {"time": MONTHS, "lat": [0.0, 5], "lon": [0.0, 5, 10]}, name="t"
)
WIND = xr.DataArray(
    VALUES[4:, 6:].reshape(96, 3, 2),
    {"valid_time": MONTHS[4:] + pd.Timedelta(days=14), "latitude": [1.0, 2, 3], "longitude": [7.0, 8]},
    name="u",
)


def test_fields_are_aligned_by_date_and_returned_separately(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SST.to_netcdf("t.nc")
    WIND.to_netcdf("u.nc")
    outcome = run_command("fit", "sst=t.nc", "u=u.nc", "--lags", "0,1", "--alpha", 0.3, "--out", "s")
    assert "4 dates of sst that another field lacks" in outcome.output
    result = dcq.open_result("s")
    expected_samples = np.hstack([VALUES[5:, :6], VALUES[4:-1, :6], VALUES[5:, 6:], VALUES[4:-1, 6:]])
    assert result.objective == pytest.approx(dcq.fit(expected_samples, 0.3).objective, abs=1e-4)
    cross_edge = result.edges().query("source_field != target_field").iloc[0]
    assert (cross_edge.source_lat, cross_edge.source_lon, cross_edge.target_lat, cross_edge.target_lon) == (
        5,
        10,
        1,
        7,
    )
    assert cross_edge.source_lag == cross_edge.target_lag
    assert result.to_xarray()["u"].degree.sizes == {"lag": 2, "lat": 3, "lon": 2}
    assert result.correlation({"field": "u", "lag": 1, "lat": 2, "lon": 8})["u"][1, 1, 1] == pytest.approx(1)
    scores = result.transform({"sst": SST, "u": WIND})
    np.testing.assert_allclose(result.inverse_transform(scores)["sst"].sel(lag=1), SST[4:-1])
    assert run_command("check", "s", "sst=t.nc", "u=u.nc").exit_code == 0
    assert run_command("export", "s", "m.nc").exit_code == 0
    assert xr.load_dataset("m.nc", group="sst").degree.shape == (2, 2, 3)
    assert run_command("fit", "t.nc", "--alpha", 0.3, "--out", "s", "--overwrite").exit_code == 0


def test_table_is_aligned_with_a_field():
    index = pd.DataFrame({"nino": VALUES[:, 6]}, MONTHS)
    result = dcq.fit({"sst": SST, "index": index}, 0.4, anomalies="monthly")
    assert result.neighbors({"field": "index", "name": "nino"}).target_lon[0] == 10
    with pytest.raises(dcq.InputError, match="sst is monthly, index is daily"):
        dcq.fit({"sst": SST, "index": index.resample("D").ffill()}, 0.4)


def test_lagged_dependence_gives_an_edge_at_its_lag():
    noise = np.random.default_rng(0).normal(size=(402, 3))
    table = pd.DataFrame({"a": noise[2:, 0], "b": noise[:-2, 0] + noise[2:, 1] / 2, "c": noise[2:, 2]})
    result = dcq.fit(table, 0.3, lags=[0, 1, 2])
    assert result.edges()[["source_name", "source_lag", "target_name", "target_lag"]].values.tolist() == [
        ["b", 0, "a", 2]
    ]
    assert result.validate(table).n_samples == 398


def test_lags_do_not_cross_excluded_months():
    assert dcq.fit(SST, 0.3, months=[6, 7, 8], lags=[0, 1]).n_samples == 8 * 2
