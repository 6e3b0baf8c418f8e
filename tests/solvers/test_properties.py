"""Property tests that compare fits of small random problems with the oracle."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import dcq_dask as dcq
from tests import oracle
from tests.conftest import SOLVERS


@st.composite
def draw_problem(draw):
    """Draw samples, a scalar alpha or a weight matrix, and options for `dcq.fit`."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_samples = draw(st.integers(3, 40))
    size = draw(st.integers(1, 22))
    density = draw(st.floats(0, 0.5))
    mixing = np.eye(size) + rng.normal(size=(size, size)) * (rng.random((size, size)) < density)
    samples = rng.normal(size=(n_samples, size)) @ mixing * rng.uniform(0.5, 2, size) + rng.normal(size=size)
    alpha = draw(st.floats(0.03, 0.9))
    if draw(st.booleans()):
        weights = alpha * rng.uniform(0.5, 1.5, (size, size))
        weights[rng.random((size, size)) < draw(st.sampled_from([0, 0.3]))] = np.inf
        if size > 1 and n_samples > 5 and draw(st.booleans()):
            weights[0, 1] = 0
        weights = np.triu(weights, 1)
        alpha = weights + weights.T + np.diag(rng.uniform(0, draw(st.sampled_from([0, 0.5])), size))
    options = {
        "standardize": draw(st.booleans()),
        "penalize_diagonal": draw(st.booleans()),
        "tol": draw(st.sampled_from([1e-3, 1e-6, 1e-9])),
        "levels": draw(st.sampled_from([None, 1, 2])),
        "screen": draw(st.booleans()),
        "solver": draw(st.sampled_from(SOLVERS)),
    }
    return samples, alpha, options


def assert_valid_fit(result, samples, alpha, options):
    """Assert that `result` is optimal, has no forbidden edge, and has a definite block precision."""
    covariance = oracle.compute_covariance(samples, options["standardize"])
    weights = oracle.make_weights(alpha, len(covariance), options["penalize_diagonal"])
    oracle.assert_optimal(result, covariance, weights, options["tol"])
    assert not result.precision.toarray()[np.isinf(weights)].any()
    assert np.linalg.eigvalsh(result.block_precision.toarray())[0] > 0


@pytest.mark.slow
@given(draw_problem())
@settings(max_examples=300)
def test_fit_matches_oracle_on_random_samples(problem):
    samples, alpha, options = problem
    assert_valid_fit(dcq.fit(samples, alpha, **options), *problem)


@pytest.mark.slow
@given(draw_problem(), st.integers(1, 40), st.integers(1, 22))
@settings(max_examples=50)
def test_fit_matches_oracle_for_any_dask_chunking(problem, chunk_rows, chunk_columns):
    samples, alpha, options = problem
    assert_valid_fit(dcq.fit(da.from_array(samples, (chunk_rows, chunk_columns)), alpha, **options), *problem)


@pytest.mark.slow
@given(draw_problem())
def test_divided_refinement_matches_oracle(problem):
    samples, alpha, options = problem
    assume(np.ndim(alpha) == 0 or len(alpha) < 2 or alpha[0, 1] > 0)
    assert_valid_fit(dcq.fit(samples, alpha, refine="divided", **options | {"solver": "auto"}), *problem)


@pytest.mark.slow
@given(draw_problem())
def test_fit_matches_oracle_on_random_covariance(problem):
    samples, alpha, options = problem
    covariance = oracle.compute_covariance(samples, False)
    assert_valid_fit(dcq.fit(covariance=covariance, alpha=alpha, **options), *problem)
    default_scaling_result = dcq.fit(covariance=covariance, alpha=alpha, **options | {"standardize": None})
    assert_valid_fit(default_scaling_result, samples, alpha, options | {"standardize": False})


@pytest.mark.slow
@given(draw_problem(), st.floats(0.01, 1))
def test_fit_matches_oracle_from_any_warm_start(problem, warm_start_alpha):
    samples, alpha, options = problem
    warm_start = dcq.fit(np.random.default_rng(0).permuted(samples, axis=0) * 3, warm_start_alpha)
    assert_valid_fit(dcq.fit(samples, alpha, init=warm_start, **options), *problem)
