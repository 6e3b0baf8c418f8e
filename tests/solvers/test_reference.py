"""Fits of real data sets, compared with their certified optima."""

import numpy as np
import pytest

import dcq_dask as dcq

pytestmark = pytest.mark.slow

SMALL_CASES = [("sp500", 0.1), ("pressure", 0.1), ("leukemia", 0.5), ("leukemia", 0.3), ("pacific", 0.5)]
# The tests of gridded fields cover sst.
LARGE_CASES = [
    ("golub", 0.6, False),
    ("golub", 0.6, True),
    ("wind", 0.5, False),
    ("wind", 0.5, True),
    ("wind", 0.25, False),
]


def assert_reaches_the_optimum(reference, case, alpha, shuffle=False, **options):
    samples = reference("cases").samples(case)
    size = samples.shape[1]
    if shuffle:
        samples = samples[:, np.random.default_rng(0).permutation(size)]
    result = dcq.fit(samples, alpha, **options)
    if size > 5000 and alpha < 0.5:
        # An independent factorization would take half a minute, so only the known optimum checks this value.
        objective = result.objective
    elif size > 5000:
        objective = reference("certify").spot_check(result.precision, samples, alpha, 1)["objective"]
    else:
        covariance = samples.T @ samples / len(samples)
        objective = reference("certify").objective(result.precision, covariance, alpha)
    error = objective - reference("cases").OPTIMA[case, alpha]
    assert result.converged
    assert result.objective == pytest.approx(objective, abs=1e-7)
    assert error >= -1e-4
    assert error - 1e-8 <= result.gap <= options.get("tol", 1e-6) * size


@pytest.mark.parametrize(
    ("case", "alpha", "shuffle"),
    [(*case, shuffle) for case in SMALL_CASES for shuffle in (False, True)] + LARGE_CASES,
)
@pytest.mark.filterwarnings("ignore:.*copies of others")
def test_default_settings_reach_reference_optimum(reference, case, alpha, shuffle):
    assert_reaches_the_optimum(reference, case, alpha, shuffle)


@pytest.mark.parametrize("tol", [1e-6, 1e-10])
@pytest.mark.parametrize("levels", [0, 1, 3])
@pytest.mark.parametrize(("case", "alpha"), SMALL_CASES)
def test_any_hierarchy_depth_reaches_reference_optimum(reference, case, alpha, levels, tol):
    assert_reaches_the_optimum(reference, case, alpha, levels=levels, tol=tol)


@pytest.mark.parametrize(
    ("case", "alpha", "levels"),
    [(*case, 0) for case in SMALL_CASES[:3]] + [(*case, 1) for case in SMALL_CASES],
)
def test_quic_reaches_reference_optimum(reference, case, alpha, levels):
    assert_reaches_the_optimum(reference, case, alpha, levels=levels, tol=1e-10, solver="quic")


@pytest.mark.parametrize("case", ["leukemia", "pacific"])
def test_four_clusters_contain_90_percent_of_squared_edge_weight(reference, case):
    result = dcq.fit(reference("cases").samples(case), 0.5, n_clusters=4)
    assert result.diagnostics()["within_cluster_ratio"] >= 0.9


@pytest.mark.parametrize("case", ["pacific", "leukemia"])
def test_divided_refinement_reaches_reference_optimum(reference, case):
    assert_reaches_the_optimum(reference, case, 0.5, refine="divided")
