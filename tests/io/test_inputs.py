"""In-memory tables, fields and Dask arrays as input, and their labels in the result."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dcq_dask as dcq
from dcq_dask import datasets
from tests import oracle


@pytest.fixture
def table(samples):
    return pd.DataFrame(samples, columns=[f"g{i}" for i in range(40)])


@pytest.fixture
def field(samples):
    coordinates = {"lat": np.arange(4) * 10.0, "lon": np.arange(10) * 36.0}
    return xr.DataArray(samples.reshape(60, 4, 10), coordinates, ("time", "lat", "lon"))


def test_edges_have_column_names_and_partial_correlations(table):
    result = dcq.fit(table, 0.3)
    edges = result.edges()
    dense = result.precision.toarray()
    partial = -dense / np.sqrt(np.outer(dense.diagonal(), dense.diagonal())) + 2 * np.eye(40)
    np.testing.assert_allclose(result.partial_correlation().toarray(), partial)
    assert len(edges) == result.n_edges == np.count_nonzero(np.triu(dense, 1)) > 40
    assert edges.source_name.tolist() == [f"g{i}" for i in edges.source]
    np.testing.assert_allclose(edges.partial_correlation, partial[edges.source, edges.target])
    assert edges.partial_correlation.abs().is_monotonic_decreasing


def test_error_messages_name_the_column(table):
    with pytest.raises(ValueError, match="not numeric: 'id'"):
        dcq.fit(table.assign(id="x"), 0.3)
    table = table.astype("Float64")
    table.loc[3, "g7"] = pd.NA
    with pytest.raises(ValueError, match="'g7'"):
        dcq.fit(table, 0.3)


def test_labelled_matrices_are_matched_by_name(table):
    weights = table.corr().abs() * 0.3 + 0.1
    reversed_weights = weights.iloc[::-1, ::-1]
    assert dcq.fit(table, reversed_weights).objective == dcq.fit(table, weights.to_numpy()).objective
    with pytest.raises(ValueError, match="other"):
        dcq.fit(table, weights.rename(index={"g0": "other"}, columns={"g0": "other"}))
    assert dcq.fit(covariance=table.corr(), alpha=0.3).edges().source_name[0].startswith("g")


@pytest.mark.parametrize(
    "convert",
    [
        lambda field: field,
        lambda field: field.transpose("lat", "time", "lon"),
        lambda field: field.chunk(time=7, lon=3),
        lambda field: field.rename(time="day").assign_coords(day=pd.date_range("2000", periods=60)),
    ],
)
def test_fit_of_field_matches_fit_of_array(field, samples, convert):
    result = dcq.fit(convert(field), 0.3)
    assert result.objective == pytest.approx(dcq.fit(samples, 0.3).objective, abs=1e-8)
    edges = result.edges()
    assert np.array_equal(edges.source_lat, edges.source // 10 * 10)
    assert np.array_equal(edges.target_lon, edges.target % 10 * 36)


def test_invalid_containers_are_rejected(field, samples):
    for data, cause in [
        (field.rename(time="member"), "time dimension"),
        (field.to_dataset(name="wind").assign(calm=field), "wind, calm"),
        (samples[0], "two-dimensional"),
        (samples[:1], "at least 2 samples"),
        (samples * 1j, "real numbers"),
        ([["a", "b"], ["c", "d"]], "real numbers"),
        (np.ones((5, 3)), "nothing to model"),
    ]:
        with pytest.raises(ValueError, match=cause):
            dcq.fit(data, 0.3)


def test_long_samples_are_streamed(monkeypatch):
    monkeypatch.setattr("dcq_dask.covariance.moments.CHUNK_ENTRIES", 1)
    samples = datasets.chain(7000, 12) + np.linspace(1e6, 1e6 + 3, 7000)[:, None]
    covariance = oracle.compute_covariance(samples)
    weights = oracle.make_weights(0.1, 12)
    oracle.assert_optimal(dcq.fit(samples, 0.1), covariance, weights)
    with dask.config.set({"array.chunk-size": "100kB"}):
        oracle.assert_optimal(dcq.fit(da.from_array(samples, (900, 5)), 0.1), covariance, weights)


@pytest.mark.slow
def test_large_weighted_fit_satisfies_kkt_conditions():
    samples = datasets.smooth_field(60, 2200)
    rng = np.random.default_rng(0)
    weights = np.triu(np.where(rng.random((2200, 2200)) < 0.2, np.inf, rng.uniform(0.4, 0.6, 2200)), 1)
    result = dcq.fit(samples, weights + weights.T, tol=1e-8, levels=1)
    assert result.n_edges > 5000
    assert (
        oracle.compute_kkt_violation(result, oracle.compute_covariance(samples), weights + weights.T) < 2e-3
    )


@pytest.mark.parametrize("p", [30, 1500])
def test_covariance_is_the_inverse(p):
    samples = datasets.chain(200, p)
    samples[:, 4] = 1
    with pytest.warns(dcq.DataWarning):
        result = dcq.fit(samples, 0.3)
    inverse = result.covariance()
    np.testing.assert_allclose(result.precision @ inverse, np.diag(np.arange(p) != 4), atol=1e-10)
    np.testing.assert_allclose(result.covariance([7, 4, 2]), inverse[:, [7, 4, 2]], atol=1e-12)
    with pytest.raises(ValueError, match="out of range"):
        result.covariance([p])
