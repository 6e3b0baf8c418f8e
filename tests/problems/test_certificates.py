"""Certificates reject suboptimal solutions, and are valid at any scale of the data."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import dcq_dask as dcq
from dcq_dask import datasets
from dcq_dask.core.threads import SERIAL
from dcq_dask.execution.local import SerialExecutor
from dcq_dask.problems.base import make_tile_reader
from dcq_dask.problems.covariance import ScaledMatrix
from dcq_dask.problems.graphical_lasso import GraphicalLassoProblem
from dcq_dask.problems.latent import LatentDual, LatentProblem
from dcq_dask.problems.penalty import UniformPenalty
from dcq_dask.solvers.domain_decomposition.task_graph import RoundRunner
from dcq_dask.solvers.dual_storage import build_storage
from tests import oracle
from tests.solvers.test_properties import assert_valid_fit, draw_problem

SIZE = 30
ALPHA = 0.2
TARGET_GAP = 3e-5


def build_problem(covariance, alpha=ALPHA, mu=None):
    ones = np.ones(SIZE)
    matrix = ScaledMatrix(covariance, np.arange(SIZE), ones)
    problem = GraphicalLassoProblem(
        size=SIZE, covariance=matrix, penalty=UniformPenalty(alpha, ones), min_penalty=alpha
    )
    return LatentProblem.from_problem(problem, mu, ones) if mu else problem


def compute_optimum(covariance, alpha=ALPHA):
    theta, _ = oracle.solve_admm(covariance, oracle.make_weights(alpha, SIZE), 1e-14)
    return (theta + theta.T) / 2


def add_to_entry(matrix, index, delta, symmetric=True):
    """Return a copy of `matrix` with `delta` added at `index` and, if `symmetric`, at its transpose."""
    matrix = matrix.copy()
    matrix[index] += delta
    matrix[index[::-1]] += delta * symmetric
    return matrix


@pytest.fixture(scope="module")
def covariance():
    return oracle.compute_covariance(datasets.smooth_field(60, SIZE))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_certificate_rejects_wrong_precision_or_dual(covariance, dtype):
    problem = build_problem(covariance)

    def is_certified(theta, dual, solver_problem=problem):
        storage = build_storage(solver_problem, np.dtype(dtype), SERIAL)
        storage.dual[:SIZE, :SIZE] = dual
        solution = problem.certify_target(sparse.csr_array(theta), storage.dual, TARGET_GAP, SERIAL)
        return solution.certificate.gap < np.inf

    theta = compute_optimum(covariance)
    dual = np.linalg.inv(theta)
    i, j = np.argwhere(np.tril(theta == 0))[0]
    assert is_certified(theta, dual)
    assert not is_certified(1.01 * theta, dual)
    assert not is_certified(add_to_entry(theta, (1, 0), -theta[1, 0]), dual)
    assert not is_certified(add_to_entry(theta, (1, 0), 1e-9, symmetric=False), dual)
    assert not is_certified(-theta, -dual)
    for delta in (0.05, np.nan):
        assert not is_certified(theta, add_to_entry(dual, (i, j), delta))
        assert not is_certified(theta, add_to_entry(dual, (i, j), delta, symmetric=False))
    # Each of these is the exact solution of the solver's problem, which differs from the certified one.
    for other_covariance, alpha in (
        (covariance, 1.1 * ALPHA),
        (add_to_entry(covariance, (1, 0), -0.02), ALPHA),
        (covariance, 1.0),
    ):
        other_theta = compute_optimum(other_covariance, alpha)
        assert not is_certified(
            other_theta, np.linalg.inv(other_theta), build_problem(other_covariance, alpha)
        )


def test_latent_certificate_rejects_wrong_precision_or_dual(covariance):
    def compute_gap(result, theta=None, dual=None):
        iterate = LatentDual(
            make_tile_reader(result.covariance() if dual is None else dual),
            np.c_[result.loadings, np.eye(SIZE, 4)],
        )
        precision = result.precision if theta is None else sparse.csr_array(theta)
        solution = build_problem(covariance, mu=2).certify_target(precision, iterate, TARGET_GAP, SERIAL)
        return solution.certificate.gap

    optimal, other_mu, other_alpha = (
        dcq.fit(covariance=covariance, alpha=alpha, latent=mu, tol=1e-11)
        for alpha, mu in ((ALPHA, 2), (ALPHA, 6), (0.25, 2))
    )
    theta = optimal.precision.toarray()
    assert optimal.rank
    assert compute_gap(optimal) <= TARGET_GAP
    assert min(compute_gap(other_mu), compute_gap(other_alpha)) == np.inf
    for wrong_theta in (1.02 * theta, -theta, add_to_entry(theta, (1, 0), 1e-9, symmetric=False)):
        assert compute_gap(optimal, wrong_theta) == np.inf
    for wrong_dual in (np.eye(SIZE), covariance, other_mu.covariance()):
        assert compute_gap(optimal, dual=wrong_dual) == np.inf


@pytest.mark.parametrize("fault", ["precision", "dual"])
def test_divided_certificate_rejects_wrong_precision_or_dual(monkeypatch, fault):
    compute_terms = RoundRunner.compute_certificate_terms
    on_faces_arguments = []

    def compute_corrupted_terms(runner, precision, on_faces):
        on_faces_arguments.append(on_faces)
        if fault == "dual":
            runner._separator_dual = np.eye(len(runner._separator_dual), dtype=np.float32)
        return compute_terms(runner, precision * 1.02 if fault == "precision" else precision, on_faces)

    monkeypatch.setattr(RoundRunner, "compute_certificate_terms", compute_corrupted_terms)
    monkeypatch.setattr("dcq_dask.execution.factory.ThreadedExecutor", SerialExecutor)
    monkeypatch.setattr("dcq_dask.planning.plan.Plan.with_single_task_refinement", lambda *_: None)
    with pytest.warns(dcq.ConvergenceWarning):
        result = dcq.fit(datasets.smooth_field(60, 400), 0.4, refine="divided", max_iter=20)
    assert any(on_faces_arguments)
    assert result.gap > 400e-6


@pytest.mark.parametrize("scale", [1e-300, 1e-80, 1e80, 1e300])
def test_fit_accepts_covariance_of_extreme_magnitude(scale):
    result = dcq.fit(covariance=scale * np.array([[1, 0.9], [0.9, 1]]), alpha=0.3 * scale)
    np.testing.assert_allclose(result.precision.toarray() * scale, np.linalg.inv([[1, 0.6], [0.6, 1]]), 1e-3)


@pytest.mark.slow
@given(
    draw_problem(),
    st.integers(-498, 498),
    st.sampled_from([0, 30, 400]),
    st.sampled_from(["auto", "divided"]),
)
@settings(max_examples=150)
def test_fit_is_optimal_at_scales_from_1e_minus_150_to_1e150(problem, exponent, max_offset, refine):
    """Scaling by powers of two is exact, so the oracle can solve the unscaled problem."""
    samples, alpha, options = problem
    size = samples.shape[1]
    if np.ndim(alpha) or options["standardize"]:
        offsets = np.random.default_rng(size).integers(-max_offset, max_offset + 1, size)
        exponent = (exponent + offsets).clip(-498, 498)
    units = np.full(size, 2.0) ** exponent
    if options["standardize"]:
        scaled_alpha = alpha
    elif np.ndim(alpha):
        scaled_alpha = alpha * np.outer(units, units)
    else:
        scaled_alpha = alpha * units[0] ** 2
    refine_options = {"refine": refine, "solver": "auto"} if np.ndim(alpha) == 0 else {}
    result = dcq.fit(samples * units, scaled_alpha, **options | refine_options)
    objective_offset = 0 if options["standardize"] else 2 * np.log(units).sum()
    fields = {name: getattr(result, name) for name in result.__dataclass_fields__}
    unscaled_fields = {
        "precision": sparse.csr_array(result.precision.toarray() * np.outer(units, units)),
        "block_precision": sparse.csr_array(result.block_precision.toarray() * np.outer(units, units)),
        "scales": result.scales / units if options["standardize"] else result.scales,
        "known_objective": result.objective - objective_offset,
    }
    assert_valid_fit(dcq.Result(**fields | unscaled_fields), *problem)


def test_scalar_alpha_handles_variables_of_very_different_scales():
    covariance = oracle.compute_covariance(datasets.chain(80, 12))
    units = 2.0 ** np.repeat([0, -300], 6)
    result = dcq.fit(covariance=covariance * np.outer(units, units), alpha=0.2)
    expected, _ = oracle.solve_admm(covariance[:6, :6], oracle.make_weights(0.2, 6))
    np.testing.assert_allclose(result.precision.toarray()[:6, :6], expected, atol=1e-2)
    assert result.n_edges == np.count_nonzero(np.triu(expected, 1))


@pytest.mark.parametrize("options", [{}, {"missing": "mean"}, {"missing": "pairwise"}, {"detrend": True}])
@pytest.mark.parametrize("sample_count", [15, 5000])
def test_large_mean_causes_no_loss_of_precision(monkeypatch, sample_count, options):
    for module in ("covariance.moments", "pipeline.covariance_tasks"):
        monkeypatch.setattr(f"dcq_dask.{module}.CHUNK_ENTRIES", 1)
    samples = datasets.chain(sample_count, 20) + 1e14
    residuals = samples - 1e14
    if "detrend" in options:
        design = np.vander(np.arange(sample_count), 2)
        residuals = residuals - design @ np.linalg.lstsq(design, residuals)[0]
    result = dcq.fit(samples, 0.2, **options)
    oracle.assert_optimal(result, oracle.compute_covariance(residuals), oracle.make_weights(0.2, 20))
    np.testing.assert_allclose(result.means - 1e14, (samples - 1e14).mean(axis=0), atol=0.02)


@pytest.mark.slow
@given(
    st.sampled_from(["chain", "random_sparse", "scale_free", "factor_model", "smooth_field"]),
    st.integers(1025, 1500),
    st.floats(0.3, 0.6),
    st.sampled_from([2.0**-498, 1, 2.0**498]),
    st.sampled_from([{}, {"tol": 1e-9}, {"levels": 1}, {"n_threads": 3}, {"screen": False}]),
)
@settings(max_examples=12)
def test_gap_is_valid_at_sizes_that_use_banded_and_threaded_kernels(dataset, size, alpha, unit, options):
    samples = getattr(datasets, dataset)(100, size, seed=size)
    covariance = oracle.compute_covariance(samples)
    weights = oracle.make_weights(alpha, size)
    result = dcq.fit(covariance=covariance * unit, alpha=alpha * unit, **options)
    reference = dcq.fit(covariance=covariance * unit, alpha=alpha * unit, tol=1e-13)
    objective = oracle.compute_objective(result.precision.toarray() * unit, covariance, weights)
    lower_bound = oracle.compute_lower_bound(reference.precision.toarray() * unit, covariance, weights)
    assert result.objective - size * np.log(unit) == pytest.approx(objective, abs=1e-7)
    assert objective - lower_bound - 1e-8 <= result.gap <= result.settings.tol * size
