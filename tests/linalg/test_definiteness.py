"""The factorization-free certificate of definiteness, compared with dense eigenvalues."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

import dcq_dask as dcq
from dcq_dask.core.threads import SERIAL, ThreadPool
from dcq_dask.linalg.definiteness import PROJECTION_THRESHOLD, certify_definite
from dcq_dask.linalg.matrix_kernels import LANES
from tests import oracle


def test_error_probability_is_below_1e_minus_15():
    assert stats.chi2.cdf(PROJECTION_THRESHOLD**2, LANES) < 1e-15


@pytest.mark.slow
@given(
    st.integers(2, 200), st.sampled_from([-1, -1e-3, -1e-7, -1e-12, 0, 1e-4, 1e-2, 10]), st.integers(0, 999)
)
@settings(max_examples=150)
def test_only_definite_matrices_are_certified(size, min_eigenvalue, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.standard_normal((size, size)) * (rng.random((size, size)) < 4 / size)
    matrix += matrix.T
    matrix += (min_eigenvalue - np.linalg.eigvalsh(matrix)[0]) * np.eye(size)
    units = 2.0 ** rng.integers(-40, 40, size)
    scaled = sparse.csr_array(matrix * np.outer(units, units))
    assert certify_definite(scaled, 20_000, SERIAL) == (min_eigenvalue > 0)


@pytest.mark.parametrize("correlation", [0.999, 1.001, np.nan])
def test_one_indefinite_pair_is_detected_among_many_variables(correlation):
    matrix = sparse.eye_array(10_000, format="lil")
    matrix[7, 9000] = matrix[9000, 7] = correlation
    with ThreadPool(2) as pool:
        assert certify_definite(matrix.tocsr(), 5000, pool) == (correlation < 1)


def test_objective_of_large_fit_is_computed_lazily(tmp_path):
    samples = np.c_[dcq.datasets.smooth_field(80, 2500), dcq.datasets.chain(80, 30)] * np.arange(1, 2531)
    result = dcq.fit(samples, 0.5, penalize_diagonal=True)
    assert 2048 <= len(result.unfactored) < 2530
    theta = result.precision.toarray() * np.outer(result.scales, result.scales)
    expected = oracle.compute_objective(theta, oracle.compute_covariance(samples), np.full(theta.shape, 0.5))
    assert result.objective == pytest.approx(expected, abs=1e-7)
    assert not len(dcq.fit(samples, 0.5, store=tmp_path / "run.zarr").unfactored)


def test_stored_fit_skips_expensive_factorization(tmp_path):
    samples = dcq.datasets.random_sparse(60, 2100)
    result = dcq.fit(samples, 0.33, store=tmp_path / "run.zarr")
    reopened = dcq.open_result(tmp_path / "run.zarr")
    assert len(reopened.unfactored) == 2100
    assert "Objective" not in repr(reopened) + reopened._repr_html_()
    theta = result.precision.toarray() * np.outer(result.scales, result.scales)
    expected = oracle.compute_objective(
        theta, oracle.compute_covariance(samples), oracle.make_weights(0.33, 2100)
    )
    assert reopened.objective == pytest.approx(expected, abs=1e-7)
    assert dcq.check(reopened, samples).proven
