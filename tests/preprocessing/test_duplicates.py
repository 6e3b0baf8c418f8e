"""Identical and negated variables, and very few samples."""

import numpy as np
import pytest
import xarray as xr

import dcq_dask as dcq
from dcq_dask import datasets
from tests import oracle
from tests.store.test_store import assert_same


def assert_certified(result, samples, alpha, standardize=True):
    """Assert that the oracle certifies the result, and that the full problem took one iteration."""
    covariance = oracle.compute_covariance(samples, standardize)
    weights = oracle.make_weights(alpha, samples.shape[1])
    theta = result.precision.toarray() * np.outer(result.scales, result.scales)
    value = oracle.compute_objective(theta, covariance, weights)
    assert result.converged
    assert result.objective == pytest.approx(value, abs=1e-7)
    assert value - oracle.compute_lower_bound(theta, covariance, weights) < 1e-6 * len(theta)
    assert max(event.iteration for event in result.history if event.block == "0") == 1


@pytest.mark.parametrize("alpha", [0.05, 0.5])
@pytest.mark.parametrize("standardize", [True, False])
def test_duplicates_are_solved_by_reduced_problem(alpha, standardize):
    field = datasets.smooth_field(60, 50)
    columns = np.random.default_rng(0).permutation(np.r_[np.arange(50), [3] * 250, [4] * 30, 20])
    samples = field[:, columns] * np.resize([1, -1, 1], len(columns)) + 7
    with pytest.warns(dcq.DataWarning, match=r"281 variables are copies of others.*\d+ of \d+"):
        result = dcq.fit(samples, alpha, standardize=standardize)
    assert_certified(result, samples, alpha, standardize)
    assert (columns[result.copies[:, 0]] == columns[result.copies[:, 1]]).all()


def test_two_samples_make_every_variable_a_duplicate():
    samples = datasets.chain(2, 400)
    with pytest.warns(dcq.DataWarning, match="With two samples, every variable is a copy"):
        assert_certified(dcq.fit(samples, 0.5), samples, 0.5)
    with pytest.raises(dcq.TooLargeError, match="as all are with two samples"):
        dcq.fit(datasets.chain(2, 200_000), 0.9)


def test_three_samples_emit_model_warning():
    samples = datasets.chain(3, 300)
    with pytest.warns(dcq.ModelWarning, match="edges are false"):
        assert dcq.fit(samples, 0.5).converged
    with pytest.warns(dcq.ModelWarning, match="no edges"):
        dcq.fit(samples)


def test_default_alpha_ignores_edges_among_duplicates():
    field = datasets.smooth_field(100, 60)
    with pytest.warns(dcq.DataWarning, match="copies") as caught:
        result = dcq.fit(np.hstack([field, field[:, :1].repeat(300, axis=1)]))
    assert result.alpha < 0.3
    assert sum(warning.category is dcq.DataWarning for warning in caught) == 1


def test_cells_at_same_location_are_merged(tmp_path):
    values = datasets.smooth_field(60, 45).reshape(60, 5, 9)
    values[:, :, -1] = values[:, :, 0]  # Longitude 360 repeats longitude 0.
    values[:, -1] = values[:, -1, :1]  # All cells at the pole are equal.
    axes = {"time": range(60), "lat": [-60.0, -20, 20, 60, 90], "lon": np.arange(0, 361, 45.0)}
    with pytest.warns(
        dcq.DataWarning,
        match=r"^12 cells repeat another cell at the same location[^.]*: \(lat=-60.0, lon=360",
    ):
        result = dcq.fit(xr.DataArray(values, axes), 0.3, store=tmp_path)
    assert_same(result, dcq.open_result(tmp_path))
    distinct = values.reshape(60, 45)[:, result.labels >= 0]
    assert result.objective == pytest.approx(dcq.fit(distinct, 0.3).objective, abs=1e-4)
    assert result.edges().length_km.min() > 1000
    for output in (
        result.to_xarray().degree.values,
        result.sample(1, 0).values[0],
        result.covariance(44).values,
    ):
        assert np.array_equal(output[:, -1], output[:, 0])
        assert (output[-1] == output[-1, 0]).all()
        assert np.abs(output).min() > 0
    assert dcq.check(tmp_path, xr.DataArray(values, axes)).proven
