"""The `max_distance` option, which forbids long edges."""

import numpy as np
import pytest
import xarray as xr

import dcq_dask as dcq
from dcq_dask import datasets
from dcq_dask.problems import covariance
from tests import oracle


def load_wind_region(rows=16, columns=40):
    """Return a region of the wind anomalies that crosses the date line."""
    wind = datasets.wind_anomalies().roll(lon=20, roll_coords=True)
    return wind[:, 30 : 30 + rows, :columns]


def compute_distances_km(field):
    """Return the great-circle distances between all cells of `field`."""
    latitude, longitude = (
        np.radians(axis.values.ravel().astype(float)) for axis in xr.broadcast(field.lat, field.lon)
    )
    cosines = np.outer(np.sin(latitude), np.sin(latitude))
    cosines += np.outer(np.cos(latitude), np.cos(latitude)) * np.cos(longitude - longitude[:, None])
    return 6371.0088 * np.arccos(cosines.clip(-1, 1))


def assert_optimal_on_pairs(result, field, is_allowed, weights=0.3):
    """Check `result` against the oracle, with an infinite penalty wherever `is_allowed` is False."""
    weights = np.where(is_allowed, weights, np.inf) * np.ones(is_allowed.shape)
    np.fill_diagonal(weights, 0)
    oracle.assert_tightly_optimal(
        result, oracle.compute_covariance(field.values.reshape(len(field), -1).astype(float)), weights
    )


@pytest.mark.slow
@pytest.mark.parametrize("refine", ["single", "divided", "spread"])
@pytest.mark.parametrize("distance", [700, 6000])
def test_max_distance_on_a_sphere_matches_oracle(refine, distance):
    field = load_wind_region()
    result = dcq.fit(field, 0.3, max_distance=distance, refine=refine, tol=1e-10)
    assert_optimal_on_pairs(result, field, compute_distances_km(field) <= distance)
    assert result.n_edges != dcq.fit(field, 0.3).n_edges


def test_max_distance_combines_with_distance_scale_and_a_store(tmp_path):
    field = load_wind_region(8, 12)
    dcq.fit(field, 0.3, max_distance=600, distance_scale=900, tol=1e-10, store=tmp_path / "s")
    result = dcq.open_result(tmp_path / "s")
    distances = compute_distances_km(field)
    assert_optimal_on_pairs(result, field, distances <= 600, 0.3 * (1 + distances / 900))
    assert dcq.check(result, field).proven


def test_voxel_and_station_distances_use_coordinate_units():
    samples = datasets.smooth_field(50, 120)
    axes = {"x": 3.0 * np.arange(4), "y": 0.1 * 30 * np.arange(5), "z": 4 * np.arange(6)}
    voxels = xr.DataArray(samples.reshape(50, 4, 5, 6), axes, ("time", *axes))
    points = np.stack(np.meshgrid(*axes.values(), indexing="ij"), -1).reshape(-1, 3)
    stations = xr.DataArray(
        samples, {name: ("site", points[:, axis]) for axis, name in enumerate(axes)}, ("time", "site")
    )
    is_allowed = np.linalg.norm(points[:, None] - points, axis=2) <= 5.001
    for field in (voxels, stations):
        assert_optimal_on_pairs(dcq.fit(field, 0.3, max_distance=5, tol=1e-10), field, is_allowed)


def test_short_max_distance_computes_no_dense_covariance_tile(monkeypatch):
    monkeypatch.setattr(covariance.SampleCovariance, "compute_tile", None)
    line = xr.DataArray(datasets.smooth_field(60, 6000), dims=("time", "x"))
    assert dcq.fit(line, 0.5, max_distance=3, screen=False).converged


def test_edge_count_on_noise_matches_the_null_model():
    noise = xr.DataArray(np.random.default_rng(0).standard_normal((100, 50, 60)), dims=("time", "y", "x"))
    result = dcq.fit(noise, 0.25, max_distance=3)
    assert result.n_edges == pytest.approx(result.selection.chance_edges, rel=0.25)
    assert dcq.fit(noise, max_distance=3).n_edges == 0


def test_missing_coordinates_and_long_prior_edges_are_rejected(samples):
    with pytest.raises(dcq.InputError, match="coordinates of the variables"):
        dcq.fit(samples, 0.3, max_distance=5)
    with pytest.raises(dcq.InputError, match="1 of the prior's edges"):
        dcq.fit(load_wind_region(4, 8), 0.3, max_distance=400, prior=[(0, 1), (0, 31)])
