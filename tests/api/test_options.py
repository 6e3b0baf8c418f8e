"""Each option of `fit` has its documented effect, and invalid values are rejected."""

import threading
import time

import numpy as np
import pytest
from scipy import sparse
from threadpoolctl import threadpool_info

import dcq_dask as dcq
from dcq_dask import datasets
from tests import oracle

FIELD = datasets.smooth_field(80, 1800)


def get_solved_blocks(result):
    return {event.block for event in result.history if event.block}


def count_iterations(result):
    return sum(event.iteration > 0 for event in result.history)


def test_standardize_and_penalize_diagonal_match_oracle(samples):
    for standardize in (True, False):
        for penalize_diagonal in (True, False):
            result = dcq.fit(3 * samples, 0.4, standardize=standardize, penalize_diagonal=penalize_diagonal)
            covariance = oracle.compute_covariance(3 * samples, standardize)
            oracle.assert_optimal(result, covariance, oracle.make_weights(0.4, 40, penalize_diagonal))


def test_tol_bounds_duality_gap(samples):
    loose = dcq.fit(samples, 0.2, tol=1e-3)
    tight = dcq.fit(samples, 0.2, tol=1e-10)
    assert tight.gap <= 40e-10 < loose.gap


def test_levels_and_n_clusters_set_block_hierarchy():
    flat = dcq.fit(FIELD, 0.5)
    hierarchical = dcq.fit(FIELD, 0.5, levels=2, n_clusters=3)
    assert get_solved_blocks(flat) == {"0"}
    assert (flat.block_precision != flat.precision).nnz == 0
    assert len(get_solved_blocks(hierarchical)) == 1 + 3 + 9
    assert hierarchical.objective == pytest.approx(flat.objective, abs=1800e-6)
    sizes = np.bincount(hierarchical.labels)
    assert len(sizes) == 3
    assert sizes.max() <= 1.6 * 600
    rows, columns = hierarchical.block_precision.nonzero()
    assert np.array_equal(hierarchical.labels[rows], hierarchical.labels[columns])
    rows, columns = sparse.triu(hierarchical.precision, 1).nonzero()
    assert np.mean(hierarchical.labels[rows] == hierarchical.labels[columns]) > 0.85


@pytest.mark.slow
def test_large_fit_on_several_workers_is_partitioned_by_default(client):
    result = dcq.fit(datasets.smooth_field(80, 4100), 0.7, client=client)
    assert result.converged
    assert result.labels.max() >= 3
    assert "refine" in {event.stage for event in result.history}


def test_screen_splits_connected_components():
    samples = datasets.many_components(300, 60)
    screened = dcq.fit(samples, 0.3)
    unscreened = dcq.fit(samples, 0.3, screen=False)
    adjacency = np.abs(oracle.compute_covariance(samples)) > 0.3
    component_count, components = sparse.csgraph.connected_components(adjacency)
    assert component_count > 3
    assert np.array_equal(components[:, None] == components, screened.labels[:, None] == screened.labels)
    assert not unscreened.labels.any()
    assert screened.objective == pytest.approx(unscreened.objective, abs=60e-6)


def test_init_reduces_iteration_count():
    cold_start = dcq.fit(FIELD, 0.3)
    assert count_iterations(dcq.fit(FIELD, 0.3, init=dcq.fit(FIELD, 0.31))) < count_iterations(cold_start)
    assert count_iterations(dcq.fit(FIELD, 0.3, init=cold_start.precision)) <= 3


def test_random_state_makes_fit_reproducible():
    first, repeated, other_seed = (dcq.fit(FIELD, 0.5, n_clusters=5, random_state=seed) for seed in (1, 1, 2))
    assert np.array_equal(first.precision.data, repeated.precision.data)
    assert not np.array_equal(first.labels, other_seed.labels)
    assert first.objective == pytest.approx(other_seed.objective, abs=1800e-6)


@pytest.mark.parametrize("n_threads", [1, 3])
def test_n_threads_sets_thread_count(n_threads):
    thread_counts = []
    initial_blas_info = threadpool_info()

    def record_thread_count(_):
        thread_counts.append(sum(thread.name.startswith("dcq") for thread in threading.enumerate()))

    result = dcq.fit(FIELD, 0.5, n_threads=n_threads, progress=record_thread_count, tol=1e-9)
    assert threadpool_info() == initial_blas_info
    assert max(thread_counts) == n_threads - 1
    assert oracle.compute_kkt_violation(result, oracle.compute_covariance(FIELD), 0.5) < 1e-3


@pytest.mark.slow
def test_time_limit_in_refinement_returns_positive_definite_iterate():
    def sleep_past_time_limit(event):
        if event.stage == "refine" and event.iteration == 2:
            time.sleep(max(3 - event.seconds, 0))

    dcq.fit(FIELD, 0.3, levels=1)
    with pytest.warns(dcq.ConvergenceWarning, match="time_limit"):
        result = dcq.fit(FIELD, 0.3, levels=1, time_limit=3, progress=sleep_past_time_limit)
    assert result.status == "time_limit"
    assert np.linalg.eigvalsh(result.precision.toarray())[0] > 0


def test_progress_is_printed_only_on_request(samples, capsys):
    dcq.fit(samples, 0.3)
    assert capsys.readouterr() == ("", "")
    dcq.fit(samples, 0.3, progress=True)
    assert "gap ≤" in capsys.readouterr().err


def test_n_samples_is_recorded_for_covariance_input(samples):
    assert dcq.fit(covariance=np.cov(samples.T), alpha=0.3, n_samples=60).n_samples == 60


@pytest.mark.parametrize(
    "option",
    [{"tol": 0}, {"tol": np.nan}, {"block_tol": -1}, {"levels": -1}, {"levels": 1.5}, {"n_clusters": 1},
     {"solver": "best"}, {"missing": "ignore"}, {"max_iter": 0}, {"time_limit": -1}, {"n_threads": 0},
     {"random_state": "a"}, {"standardize": "no"}, {"client": "tcp://somewhere"}, {"store": 3},
     {"n_samples": 7}, {"init": np.eye(3)}, {"init": -np.eye(40)}, {"init": np.tri(40)},
     {"init": np.zeros((40, 40))}, {"covariance": np.eye(40)}],
)  # fmt: skip
def test_error_names_invalid_option(samples, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        dcq.fit(samples, 0.3, **option)
