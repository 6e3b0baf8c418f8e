"""Trace-norm clustering, checked against integrals, full SVDs and exhaustive search."""

from itertools import combinations

import mpmath
import numpy as np
import pytest
from scipy.cluster import hierarchy
from scipy.special import gammaln
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import check_estimator

import dcq_dask as dcq
from dcq_dask.trace_norm_clustering.partition_function import (
    compute_log_partition,
    compute_log_partition_table,
)
from dcq_dask.trace_norm_clustering.subspaces import compute_gram_factor, compute_norm_increments
from workflows.clustering import compute_min_cost, make_subspace_clusters


def compute_nuclear_norm(rows):
    return np.linalg.svd(rows, compute_uv=False).sum(axis=-1)


def compute_log_sphere_area(size):
    """Return the logarithm of the area of the unit sphere in `size` dimensions."""
    return np.log(2) + size / 2 * np.log(np.pi) - gammaln(size / 2)


@pytest.mark.parametrize("n", [1, 2, 7, 256, 20_000])
def test_log_partition_of_one_row_matches_closed_form(n):
    assert compute_log_partition(1, n) == pytest.approx(compute_log_sphere_area(n) + gammaln(n), rel=1e-11)


@pytest.mark.parametrize(("m", "n"), [(2, 2), (2, 5), (3, 3), (3, 4), (6, 4)])
def test_log_partition_matches_monte_carlo(m, n):
    """The radial integral is a gamma function, so only the directions are sampled."""
    draws = np.random.default_rng(0).normal(size=(40_000, m, n))
    values = (np.linalg.norm(draws, axis=(1, 2)) / compute_nuclear_norm(draws)) ** (m * n)
    estimate = compute_log_sphere_area(m * n) + gammaln(m * n) + np.log(values.mean())
    assert compute_log_partition(m, n) == pytest.approx(estimate, abs=4 * values.std() / values.mean() / 200)


@pytest.mark.parametrize(("m", "n"), [(5, 5), (24, 24), (25, 60), (12, 700)])
def test_log_partition_matches_pfaffian_in_extended_precision(m, n):
    def compute_log_multigamma(x):
        return m * (m - 1) / 4 * mpmath.log(mpmath.pi) + sum(
            mpmath.loggamma(x - index / 2) for index in range(m)
        )

    with mpmath.workdps(120):
        shapes = [n - m + 1 + 2 * index for index in range(m)]
        skew = mpmath.zeros(m + m % 2)
        for i, j in combinations(range(m + m % 2), 2):
            skew[i, j] = (
                1 if j == m else 2 * mpmath.betainc(shapes[i], shapes[j], 0, 0.5, regularized=True) - 1
            )
            skew[j, i] = -skew[i, j]
        value = (
            m * mpmath.log(2) + m * (m + n) / 2 * mpmath.log(mpmath.pi) + sum(map(mpmath.loggamma, shapes))
        )
        value += (
            mpmath.log(mpmath.det(skew)) / 2
            - compute_log_multigamma(mpmath.mpf(m) / 2)
            - compute_log_multigamma(mpmath.mpf(n) / 2)
        )
    assert compute_log_partition(m, n) == pytest.approx(float(value), abs=1e-7)


def test_interpolated_table_matches_exact_values():
    counts = range(3, 500, 23)
    np.testing.assert_allclose(
        compute_log_partition_table(500, 90)[counts],
        [compute_log_partition(n, 90) for n in counts],
        atol=1e-3,
    )


@pytest.mark.parametrize("cluster_size", [1, 4, 30])
def test_norm_increments_match_svd_for_added_and_removed_rows(cluster_size):
    rows = np.random.default_rng(0).normal(size=(cluster_size + 5, 9)) * np.geomspace(1, 100, 9)
    cluster_rows = rows[:cluster_size]
    factor = compute_gram_factor(rows[:cluster_size])
    np.testing.assert_allclose(
        compute_norm_increments(factor, rows),
        [
            compute_nuclear_norm(np.vstack([cluster_rows, row])) - compute_nuclear_norm(cluster_rows)
            for row in rows
        ],
        rtol=1e-5,
    )
    removal_increments = [
        compute_nuclear_norm(np.delete(cluster_rows, index, 0)) - compute_nuclear_norm(cluster_rows)
        for index in range(cluster_size)
    ]
    np.testing.assert_allclose(
        compute_norm_increments(factor, cluster_rows, -np.ones(cluster_size)), removal_increments, rtol=1e-4
    )


def test_linkage_matches_naive_greedy_merging():
    samples = make_subspace_clusters(14, 6, 3, 2, 0.2, seed=0)[0]
    clusters = [[index] for index in range(14)]
    heights = [0]

    def compute_merge_strength(pair):
        parts = [samples[pair[0] + pair[1]], samples[pair[0]], samples[pair[1]]]
        log_z_increase = np.dot([1, -1, -1], [compute_log_partition(*rows.shape) for rows in parts])
        norm_saving = np.dot([-1, 1, 1], list(map(compute_nuclear_norm, parts)))
        return log_z_increase / norm_saving

    while len(clusters) > 1:
        pair = min(combinations(clusters, 2), key=compute_merge_strength)
        clusters = [cluster for cluster in clusters if cluster not in pair] + [pair[0] + pair[1]]
        heights.append(max(heights[-1], compute_merge_strength(pair)))
    linkage = dcq.TraceNormClustering().fit(samples).linkage_
    assert hierarchy.is_valid_linkage(linkage)
    np.testing.assert_allclose(linkage[:, 2], heights[1:], rtol=1e-6)


def test_fit_usually_reaches_exhaustive_optimum():
    excesses = []
    for seed in range(20):
        samples = make_subspace_clusters(7, 4, 2, 1, 0.3, seed)[0]
        model = dcq.TraceNormClustering(strength=3 + seed / 4).fit(samples)
        excesses.append(model.cost_ - compute_min_cost(samples, model.strength))
    assert min(excesses) > -1e-6
    assert np.count_nonzero(np.array(excesses) < 1e-6) >= 16


def test_planted_subspaces_are_found_where_k_means_fails():
    samples, truth = make_subspace_clusters(240, 30, 4, 3, 0.1, seed=1)
    assert adjusted_rand_score(truth, KMeans(4, random_state=0).fit_predict(samples)) < 0.2
    for model in (dcq.TraceNormClustering(), dcq.TraceNormClustering(4)):
        assert adjusted_rand_score(truth, model.fit_predict(samples)) > 0.95
    assert len(dcq.fit_joint(samples, model.labels_, 0.3, 0.1)) == 4


def test_noise_is_one_cluster():
    assert dcq.TraceNormClustering().fit(np.random.default_rng(0).normal(size=(150, 20))).n_clusters_ == 1


def test_dask_cluster_gives_same_linkage_as_local_fit(client):
    samples = make_subspace_clusters(40, 50, 2, 2, 0.1, seed=0)[0]
    local, distributed = (
        dcq.TraceNormClustering(2, client=client_option).fit(samples) for client_option in (False, client)
    )
    np.testing.assert_allclose(local.linkage_, distributed.linkage_)


def test_duplicate_rows_cluster_together_despite_zero_rows():
    samples = np.vstack([np.zeros((2, 3)), np.eye(3).repeat(3, axis=0)])
    assert (
        adjusted_rand_score(np.arange(3).repeat(3), dcq.TraceNormClustering(3).fit_predict(samples)[2:]) == 1
    )


@pytest.mark.slow
def test_estimator_passes_scikit_learn_checks():
    reason = "Its blobs differ in their means, and not in their subspaces."
    check_estimator(dcq.TraceNormClustering(2), expected_failed_checks={"check_clustering": reason})
