"""The fast path, which solves a small problem in one compiled call and without a plan."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

import dcq_dask as dcq
from dcq_dask.solvers.block_descent.dense import solve_if_small
from tests import oracle


@given(
    st.sampled_from(["chain", "factor_model", "many_components", "smooth_field"]),
    st.integers(4, 70),
    st.sampled_from([8, 40]),
    st.floats(0.15, 0.9),
    st.sampled_from([1e-3, 1e-6, 1e-11]),
    st.sampled_from([1e-60, 1, 1e60]),
    st.integers(0, 999),
)
@settings(max_examples=60, deadline=None)
def test_fast_path_gap_bounds_true_error(dataset, size, n_samples, alpha, tol, unit, seed):
    deviations = np.random.default_rng(seed).uniform(0.7, 1.4, size)
    matrix = oracle.compute_covariance(getattr(dcq.datasets, dataset)(n_samples, size, seed=seed))
    matrix = matrix * np.outer(deviations, deviations)
    weights = oracle.make_weights(alpha, size)
    solution = solve_if_small(matrix * unit, alpha * unit, tol, 1000)
    objective = oracle.compute_objective(solution.precision * unit, matrix, weights)
    assert solution.objective - size * np.log(unit) == pytest.approx(objective, abs=1e-9)
    assert objective - oracle.solve_admm(matrix, weights)[1] - 1e-10 <= solution.gap <= tol * size
    assert solution.covariance @ solution.precision == pytest.approx(
        np.eye(size), abs=30 * np.sqrt(tol * size)
    )
    assert np.array_equal(solution.labels, connected_components(np.abs(matrix) > alpha)[1])


def test_fast_path_returns_none_on_invalid_input_or_iteration_limit(samples):
    matrix = oracle.compute_covariance(samples)
    indefinite = np.array([[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]])
    with_nan = matrix.copy()
    with_nan[0, -1] = np.nan
    for invalid_matrix in (with_nan, with_nan.T, np.triu(matrix), -matrix, indefinite, 1e200 * matrix):
        assert solve_if_small(invalid_matrix, 0.1, 1e-6, 1000) is None
    assert solve_if_small(matrix, 0.05, 1e-6, 1) is None


def test_any_memory_layout_gives_same_result():
    matrix = oracle.compute_covariance(dcq.datasets.random_sparse(100, 700))
    covariance, precision = dcq.graphical_lasso(matrix, 0.25)
    weights = oracle.make_weights(0.25, 700)
    objective = oracle.compute_objective(precision, matrix, weights)
    assert objective - oracle.compute_lower_bound(precision, matrix, weights) < 1e-5
    matrix.flags.writeable = False
    for equal_matrix in (matrix, np.asfortranarray(matrix), np.repeat(matrix, 2, axis=1)[:, ::2]):
        np.testing.assert_allclose(
            dcq.graphical_lasso(equal_matrix, 0.25), (covariance, precision), atol=1e-6
        )


@pytest.mark.filterwarnings("ignore::dcq_dask.DataWarning")
@pytest.mark.parametrize("options", [{}, {"standardize": False}, {"penalize_diagonal": True}])
def test_fit_many_fast_path_matches_planned_fit(options):
    samples = dcq.datasets.many_components(80, 60) * np.linspace(1, 2, 60)
    samples[:, 7] = 3
    (result,) = dcq.fit_many([samples], 0.4, tol=1e-11, **options)
    expected = dcq.fit(samples, 0.4, tol=1e-11, **options)
    assert "plan" not in {event.stage for event in result.history}
    np.testing.assert_allclose(result.precision.toarray(), expected.precision.toarray(), atol=1e-4)
    assert result.objective == pytest.approx(expected.objective, abs=1e-9)
    np.testing.assert_allclose(np.array(result.quality, float), np.array(expected.quality, float), rtol=1e-3)
    assert result.selection.chance_edges == expected.selection.chance_edges
    assert np.array_equal(
        result.labels[:, None] == result.labels, expected.labels[:, None] == expected.labels
    )
    assert result.diagnostics()["block_distance"] == 0
