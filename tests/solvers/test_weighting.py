"""A given `weighting`, with each solver and option, against oracles that build the whole matrix Λ."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import dcq_dask as dcq
from dcq_dask import datasets
from dcq_dask.planning import planner
from dcq_dask.solvers.block_descent import extrapolation
from tests import oracle
from tests.conftest import parse_summary, run_command
from workflows.scaling.in_process import simulate_workers

pytestmark = pytest.mark.filterwarnings("ignore::dcq_dask.ModelWarning")

ALPHA = 0.3
OPTIONS = {"weighting": "distance", "min_weight": 0.2, "weighting_distance": 4.0}


def make_field(sample_count, side, seed=0):
    values = datasets.smooth_field(sample_count, side * side, seed=seed).reshape(sample_count, side, side)
    return xr.DataArray(values, {"y": np.arange(side) * 1.0, "x": np.arange(side) * 1.0}, ("time", "y", "x"))


def compute_distances(field):
    y, x = np.divmod(np.arange(field[0].size), field.shape[2])
    return np.hypot(y[:, None] - y, x[:, None] - x)


def compute_correlation(field):
    return oracle.compute_covariance(field.values.reshape(len(field), -1))


def make_weights(field, alpha=ALPHA):
    """Return Λ for `OPTIONS`."""
    ratios = compute_distances(field) / OPTIONS["weighting_distance"]
    return alpha * oracle.make_multipliers(compute_correlation(field) ** 2, alpha, 0.2, ratios)


@pytest.fixture(scope="module")
def field():
    return make_field(60, 6)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(3, 40), st.floats(0.1, 0.9), st.floats(0.05, 1))
def test_correlation_weighting_matches_oracle(seed, sample_count, alpha, min_weight):
    samples = datasets.smooth_field(sample_count, 12, seed=seed)
    covariance = oracle.compute_covariance(samples)
    result = dcq.fit(samples, alpha, weighting="correlation", min_weight=min_weight)
    weights = alpha * oracle.make_multipliers(covariance**2, alpha, min_weight)
    oracle.assert_optimal(result, covariance, weights)
    uniform_labels = dcq.fit(samples, alpha).labels
    assert np.array_equal(result.labels, uniform_labels)  # Screening is unchanged.


@pytest.mark.parametrize(
    "options",
    [{}, {"solver": "quic"}, {"levels": 2}, {"refine": "divided"}, {"refine": "spread"}, {"tol": 1e-10}],
    ids=str,
)
def test_distance_weighting_matches_oracle(field, options):
    result = dcq.fit(field, ALPHA, **OPTIONS, **options)
    oracle.assert_optimal(result, compute_correlation(field), make_weights(field))


@pytest.mark.parametrize("refine", ["single", "divided"])
def test_weighting_combines_with_max_distance(field, refine):
    result = dcq.fit(field, ALPHA, **OPTIONS, max_distance=2, refine=refine)
    weights = np.where(compute_distances(field) <= 2, make_weights(field), np.inf)
    oracle.assert_optimal(result, compute_correlation(field), weights)


def test_weighting_combines_with_prior_and_forbidden_edges(samples):
    covariance = oracle.compute_covariance(samples)
    result = dcq.fit(samples, ALPHA, weighting="correlation", prior=[(0, 30)], forbidden=[(0, 1)])
    weights = ALPHA * oracle.make_multipliers(covariance**2, ALPHA, 0.25)
    weights[[0, 30], [30, 0]] = 0
    weights[[0, 1], [1, 0]] = np.inf
    oracle.assert_optimal(result, covariance, weights)


@pytest.mark.parametrize("storage", ["dense", "quantized", "recomputed", "spread"])
def test_multicolor_sweep_computes_weights_in_each_storage_mode(storage, monkeypatch):
    field = make_field(60, 20)
    monkeypatch.setattr(planner, "MIN_MULTICOLOR_SIZES", (2, 2))
    monkeypatch.setattr("dcq_dask.planning.plan.LARGE_BLOCK_SIZE", 2)
    if storage in ("quantized", "recomputed"):
        monkeypatch.setattr(planner, "_choose_covariance_storage", lambda *_: (storage, 5.0))
    monkeypatch.delattr("dcq_dask.solvers.entry.SolverRequest.acquire_storage")  # It stores Λ.
    with simulate_workers(2):
        refine = "spread" if storage == "spread" else "single"
        result = dcq.fit(field, ALPHA, **OPTIONS, refine=refine, levels=0, solver="sweep")
    covariance = compute_correlation(field)
    monkeypatch.undo()
    optimum = dcq.fit(field, make_weights(field), tol=1e-10)
    oracle.assert_tightly_optimal(optimum, covariance, make_weights(field))
    assert result.converged
    assert -1e-7 <= result.objective - optimum.objective <= result.gap


def test_extrapolation_saves_sweeps(monkeypatch):
    samples = np.cumsum(np.cumsum(make_field(60, 20).values, axis=1), axis=2).reshape(60, -1)

    def count_sweeps():
        result = dcq.fit(samples, ALPHA, weighting="correlation", min_weight=0.05)
        assert result.converged
        return max(event.iteration or 0 for event in result.history)

    sweep_count = count_sweeps()
    monkeypatch.setattr(extrapolation, "MAX_INITIAL_RESIDUAL", 0)
    assert sweep_count < 0.9 * count_sweeps()


def test_path_weights_each_alpha(field):
    for result in dcq.path(field, [0.6, 0.45, 0.3], **OPTIONS):
        oracle.assert_optimal(result, compute_correlation(field), make_weights(field, result.alpha))


def test_latent_fit_matches_oracle(field):
    result = dcq.fit(field, ALPHA, **OPTIONS, latent=0.5)
    minimum = oracle.compute_latent_minimum(compute_correlation(field), make_weights(field), 0.5)
    assert result.converged
    assert result.rank
    assert result.objective == pytest.approx(minimum, abs=result.gap + 1e-7)


@pytest.mark.parametrize("penalty", ["group", "fused"])
def test_joint_fit_matches_oracle_after_reopening(penalty, tmp_path):
    fields = {"a": make_field(50, 4), "b": make_field(70, 4, seed=1)}
    dcq.fit_joint(fields, alpha=0.2, beta=0.1, penalty=penalty, **OPTIONS, store=tmp_path)
    joint = dcq.open_result(tmp_path)
    covariances = np.array([compute_correlation(field) for field in fields.values()])
    threshold = 0.2 + (penalty == "group") * 0.1 / np.sqrt(2)
    ratios = compute_distances(fields["a"]) / 4
    multipliers = oracle.make_multipliers((covariances**2).mean(axis=0), threshold, 0.2, ratios)
    minimum = oracle.compute_joint_minimum(covariances, 0.2, 0.1, penalty, [1, 1], pair_weights=multipliers)
    assert joint.converged
    assert joint.objective == pytest.approx(minimum, abs=joint.gap + 1e-7)
    assert joint["a"].selection.weighting == joint.selection.weighting == "distance"


def test_em_fit_is_checked_and_keeps_strong_correlations(field, rng):
    incomplete = field.where(rng.random(field.shape) > 0.2)
    weighted = dcq.fit(incomplete, ALPHA, missing="em", **OPTIONS)
    uniform = dcq.fit(incomplete, ALPHA, missing="em")
    assert weighted.converged
    assert dcq.check(weighted, incomplete).proven
    assert weighted.validate(field).gain > 1.1 * uniform.validate(field).gain


def test_stored_result_is_checked_and_refitted(field, tmp_path):
    field.to_dataset(name="t").to_netcdf(tmp_path / "t.nc")
    flags = "--alpha", ALPHA, "--weighting", "distance", "--min-weight", 0.2, "--weighting-distance", 4
    outcome = run_command("fit", tmp_path / "t.nc", *flags, "--out", tmp_path / "s")
    expected_row = "by correlation and distance (weighting_distance 4), with min_weight 0.2"
    assert parse_summary(outcome.stdout)["Weighting"] == expected_row
    result = dcq.open_result(tmp_path / "s")
    oracle.assert_optimal(result, compute_correlation(field), make_weights(field))
    assert dcq.check(result, tmp_path / "t.nc").proven
    assert dcq.refit(result, tmp_path / "t.nc").selection.weighting == "uniform"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 0.3, "min_weight": 0.5}, "min_weight has an effect only"),
        ({"weighting": "correlation", "min_weight": 1.5}, "at most 1, not 1.5"),
        ({"weighting": "correlation", "weighting_distance": 3}, "only with weighting='distance'"),
        ({"weighting": "distance"}, "needs the coordinates"),
        ({"alpha": np.ones((40, 40)), "weighting": "correlation"}, "need a scalar alpha"),
    ],
)
def test_invalid_weighting_options_are_rejected(samples, options, message):
    with pytest.raises(dcq.InputError, match=message):
        dcq.fit(samples, **options)
