"""Degenerate, extreme and invalid inputs, on which other graphical lasso implementations fail."""

from functools import partial

import numpy as np
import pytest

import dcq_dask as dcq
from dcq_dask import datasets
from tests import oracle
from tests.conftest import SOLVERS


@pytest.fixture(params=SOLVERS)
def fit(request):
    """`dcq.fit` with each value of the option `solver`."""
    return partial(dcq.fit, solver=request.param)


def assert_solves(fit, samples, alpha, **options):
    """Fit `samples`, check the result against the oracle, and return it."""
    result = fit(samples, alpha, **options)
    weights = oracle.make_weights(alpha, samples.shape[1])
    oracle.assert_optimal(result, oracle.compute_covariance(samples), weights, options.get("tol", 1e-6))
    return result


def test_single_variable_matches_closed_form(fit):
    assert fit(covariance=[[4.0]], alpha=0.1).precision.toarray() == [[0.25]]
    penalized = fit(covariance=[[4.0]], alpha=1, penalize_diagonal=True)
    assert penalized.precision.toarray() == pytest.approx(0.2)
    assert penalized.objective == pytest.approx(np.log(5) + 1)


def test_two_variables_match_closed_form(fit):
    result = fit(covariance=[[2, 0.9], [0.9, 1]], alpha=0.3, tol=1e-14)
    np.testing.assert_allclose(result.precision.toarray(), np.linalg.inv([[2, 0.6], [0.6, 1]]), 1e-6)


@pytest.mark.parametrize("screen", [True, False])
@pytest.mark.parametrize(("off_diagonal", "alpha"), [(0, 0.1), (0, 0), (0.5, 0.5), (0.5, 7), (0.5, np.inf)])
def test_precision_is_diagonal_when_no_covariance_exceeds_alpha(fit, off_diagonal, alpha, screen):
    covariance = np.diag([1.0, 4, 16]) + off_diagonal * (1 - np.eye(3))
    result = fit(covariance=covariance, alpha=alpha, screen=screen)
    np.testing.assert_allclose(result.precision.toarray(), np.diag([1, 1 / 4, 1 / 16]))
    assert result.converged


@pytest.mark.parametrize("n_samples", [2, 3, 5])
@pytest.mark.filterwarnings("ignore:.*With two samples, every variable is a copy")
def test_fit_is_optimal_with_very_few_samples(fit, n_samples):
    assert_solves(fit, datasets.factor_model(n_samples, 40), 0.2)


@pytest.mark.parametrize("alpha", [9e-3, 1e-3])
@pytest.mark.parametrize("n_samples", [4, 10])
def test_fit_is_optimal_on_low_rank_covariance_with_small_alpha(fit, n_samples, alpha):
    assert_solves(fit, datasets.factor_model(n_samples, 30), alpha)


@pytest.mark.parametrize("alpha", [0, np.zeros((8, 8))])
def test_zero_alpha_returns_inverse_covariance(fit, alpha):
    samples = datasets.chain(50, 8)
    result = fit(samples, alpha)
    np.testing.assert_allclose(result.precision.toarray(), np.linalg.inv(np.cov(samples.T, ddof=0)))
    assert result.converged


@pytest.mark.parametrize("n_samples", [5, 8])
def test_zero_alpha_rejects_singular_covariance(fit, n_samples):
    with pytest.raises(dcq.NoSolutionError, match=r"alpha=0.*singular"):
        fit(datasets.chain(n_samples, 8), 0)


@pytest.mark.slow
def test_fit_warns_and_is_optimal_with_identical_and_negated_columns(fit, samples):
    duplicates = np.repeat(samples[:, :1], 144, axis=1) * np.resize([1, -1], 144)
    with pytest.warns(dcq.DataWarning, match="144 variables are copies.*40 of 0"):
        assert_solves(fit, np.hstack([samples, duplicates]), 0.5)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_constant_and_missing_columns_are_excluded(fit, samples, unit):
    with_degenerate_columns = np.insert(samples, [2, 2, 5], [0.1, np.nan, 0], axis=1) * unit
    with pytest.warns(
        dcq.DataWarning, match="2 constant variables: 2, 7.*1 wholly missing variables: 3"
    ) as caught:
        result = fit(with_degenerate_columns, 0.3)
    assert len(caught) == 1
    assert result.excluded.tolist() == [2, 3, 7]
    assert result.labels[result.excluded].tolist() == [-1, -1, -1]
    dense = result.precision.toarray() * unit**2
    assert not dense[result.excluded].any()
    modeled_block = np.delete(np.delete(dense, result.excluded, 0), result.excluded, 1)
    np.testing.assert_allclose(modeled_block, fit(samples, 0.3).precision.toarray(), atol=1e-3)


@pytest.mark.parametrize("fill_value", [0, np.nan])
def test_constant_variable_in_covariance_is_excluded(fit, samples, fill_value):
    covariance = oracle.compute_covariance(samples)
    covariance[3] = covariance[:, 3] = fill_value
    with pytest.warns(dcq.DataWarning, match="Excluded 1 "):
        result = fit(covariance=covariance, alpha=0.3)
    assert result.objective == pytest.approx(fit(np.delete(samples, 3, 1), 0.3).objective, abs=1e-4)


@pytest.mark.parametrize(("unit", "mean"), [(1e-12, 0), (1e12, 0), (np.logspace(-12, 12, 40), 0), (1, 1e8)])
def test_fit_is_invariant_to_scale_and_mean_of_samples(fit, samples, unit, mean):
    expected = fit(samples, 0.3, tol=1e-10)
    result = fit(samples * unit + mean, 0.3, tol=1e-10)
    assert np.array_equal(result.precision.indices, expected.precision.indices)
    rescaled = result.precision.toarray() * np.outer(unit, unit)
    np.testing.assert_allclose(rescaled, expected.precision.toarray(), atol=1e-5)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_precision_scales_with_extreme_covariance_units(fit, samples, unit):
    covariance = oracle.compute_covariance(samples)
    expected = fit(covariance=covariance, alpha=0.3)
    result = fit(covariance=covariance * unit**2, alpha=0.3 * unit**2)
    np.testing.assert_allclose(result.precision.toarray() * unit**2, expected.precision.toarray(), atol=1e-3)


def make_read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    "convert",
    [
        np.float32,
        np.int16,
        np.asfortranarray,
        make_read_only,
        np.ma.masked_invalid,
        np.ndarray.tolist,
        np.copy,
    ],
)
def test_array_types_give_same_objective_and_are_not_modified(fit, samples, convert):
    integers = np.round(samples * 100)
    converted = convert(integers)
    result = fit(converted, 0.3)
    assert result.objective == pytest.approx(fit(integers, 0.3).objective, abs=1e-9)
    assert np.array_equal(converted, integers)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -np.inf, np.ma.masked])
def test_non_finite_values_are_rejected_with_their_columns(samples, invalid_value):
    samples = np.ma.array(samples)
    samples[4, [3, 17]] = invalid_value
    with pytest.raises(ValueError, match=r"3, 17.*missing="):
        dcq.fit(samples, 0.3)


INDEFINITE = np.array([[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]])


def test_indefinite_covariance_with_minimum_is_solved(fit):
    oracle.assert_optimal(fit(covariance=INDEFINITE, alpha=0.5), INDEFINITE, oracle.make_weights(0.5, 3))


def test_indefinite_covariance_without_minimum_is_rejected(fit):
    with pytest.raises(dcq.NoSolutionError, match="indefinite"):
        fit(covariance=INDEFINITE, alpha=0.1)


def test_unpenalized_edges_on_singular_group_are_rejected(fit):
    weights = oracle.make_weights(0.3, 10)
    weights[:6, :6] = 0
    with pytest.raises(dcq.NoSolutionError, match="zero"):
        fit(datasets.chain(4, 10), weights)


@pytest.mark.parametrize(
    ("covariance", "message"),
    [
        (np.ones((2, 3)), "square"),
        (np.ones(3), "square"),
        ([[1, 0.5], [0.4, 1]], "symmetric"),
        ([[1, 0], [0, -1]], "negative diagonal"),
        ([[1, np.nan], [np.nan, 1]], "NaN"),
        ([[np.inf, 0], [0, 1]], "infinity"),
        ([[0, 0.5], [0.5, 1]], "without a variance"),
    ],
)
def test_invalid_covariance_is_rejected_with_its_cause(covariance, message):
    with pytest.raises(ValueError, match=f"covariance.*{message}"):
        dcq.fit(covariance=covariance, alpha=0.1)


def test_rounding_asymmetry_in_covariance_is_averaged(fit, samples):
    covariance = oracle.compute_covariance(samples)
    rounded = covariance + np.triu(np.full_like(covariance, 1e-8), 1)
    result = fit(covariance=rounded, alpha=0.3)
    oracle.assert_optimal(result, (rounded + rounded.T) / 2, oracle.make_weights(0.3, 40))


def test_covariance_passed_as_samples_warns(samples):
    with pytest.warns(dcq.DataWarning, match="covariance="):
        dcq.fit(oracle.compute_covariance(samples), 0.5)


@pytest.mark.parametrize(
    "alpha",
    [-0.1, np.nan, "big", 1j, np.ones((3, 3)), np.ones(40), np.tri(40), -np.ones((40, 40)),
     np.full((40, 40), np.nan), np.full((40, 40), np.inf)],
)  # fmt: skip
def test_invalid_alpha_is_rejected(samples, alpha):
    with pytest.raises(ValueError, match="alpha"):
        dcq.fit(samples, alpha)


def test_fit_reaches_very_tight_tolerance(fit, samples):
    assert_solves(fit, samples, 0.1, tol=1e-12)


def test_tolerance_below_float64_precision_warns_of_stall(fit, samples):
    with pytest.warns(dcq.ConvergenceWarning, match="stopped making progress"):
        result = fit(samples, 0.1, tol=1e-40)
    assert 0 <= result.gap < 1e-12


@pytest.mark.parametrize("levels", [0, 2])
@pytest.mark.parametrize("limit", [{"max_iter": 1}, {"max_iter": 3}, {"time_limit": 1e-9}])
def test_iteration_and_time_limits_return_definite_precision_with_valid_gap(fit, limit, levels):
    samples = datasets.smooth_field(40, 200)
    with pytest.warns(dcq.ConvergenceWarning, match=f"{next(iter(limit))}.*gap reached") as caught:
        result = fit(samples, 0.1, levels=levels, **limit)
    assert len(caught) == 1
    assert not result.converged
    precision = result.precision.toarray() * np.outer(result.scales, result.scales)
    objective = oracle.compute_objective(
        precision, oracle.compute_covariance(samples), oracle.make_weights(0.1, 200)
    )
    assert result.objective == pytest.approx(objective)
    assert 0 < objective - dcq.fit(samples, 0.1).objective <= result.gap


@pytest.mark.parametrize("initial_alpha", [0.002, 0.95])
def test_fit_is_optimal_from_distant_warm_start(fit, samples, initial_alpha):
    assert_solves(fit, samples, 0.3, init=fit(samples, initial_alpha))


def test_fit_is_optimal_from_dense_warm_start(fit, samples):
    assert_solves(fit, samples, 0.3, init=np.linalg.inv(np.cov(samples.T)))


@pytest.mark.slow
def test_fit_is_optimal_with_high_degree_hub(fit):
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(3000, 1)) + rng.normal(size=(3000, 1300)) * (np.arange(1300) > 0)
    result = fit(samples, 0.55, tol=1e-10)
    assert np.diff(result.precision.indptr)[0] > 1250
    assert oracle.compute_kkt_violation(result, oracle.compute_covariance(samples), 0.55) < 1e-3


@pytest.mark.slow
def test_fit_is_optimal_when_precision_is_dense(fit):
    samples = datasets.factor_model(300, 200)
    result = fit(samples, 0.005, tol=1e-10)
    assert result.precision.nnz > 0.7 * 200**2
    assert oracle.compute_kkt_violation(result, oracle.compute_covariance(samples), 0.005) < 1e-4
