"""Fits on a cluster of two worker processes."""

import time

import dask.array as da
import numpy as np
import pytest
from dask.utils import key_split
from distributed import get_task_stream

import dcq_dask as dcq
from dcq_dask import datasets
from tests import oracle


def find_tasks(stream, name):
    return [task for task in stream.data if key_split(task["key"]) == name]


def test_blocks_run_on_both_workers_before_the_refinement(client, tmp_path):
    samples = datasets.smooth_field(80, 4200)
    events = []
    with get_task_stream(client) as stream:
        result = dcq.fit(samples, 0.5, client=client, store=tmp_path / "s", progress=events.append)
    blocks = find_tasks(stream, "solve-block")
    (refinement,) = find_tasks(stream, "refine")
    assert len(blocks) == result.labels.max() + 1 >= 4
    assert len({task["worker"] for task in blocks}) == 2
    assert len({task["worker"] for task in find_tasks(stream, "threshold-tiles")}) == 2
    last_block_stop = max(task["startstops"][-1]["stop"] for task in blocks)
    assert refinement["startstops"][-1]["start"] > last_block_stop - 0.05  # Allow for clock skew.
    assert any(event.stage == "refine" and event.iteration for event in events)
    assert result.converged
    assert result.objective == pytest.approx(dcq.fit(samples, 0.5).objective, abs=4200e-6)
    assert dcq.open_result(tmp_path / "s").gap == result.gap


@pytest.mark.parametrize("n_samples", [12, 300])
def test_fit_accepts_dask_array_with_weights_and_warm_start(client, n_samples):
    samples = datasets.chain(n_samples, 30)
    weights = np.full((30, 30), 0.2)
    options = {"client": client, "levels": 2, "init": dcq.fit(samples, 0.5)}
    result = dcq.fit(da.from_array(samples, (7, 11)), weights, **options)
    oracle.assert_optimal(result, oracle.compute_covariance(samples), weights)


def test_current_client_is_used_unless_client_is_false(client, samples):
    with client.as_current():
        for client_option, expected_count in [(None, 1), (False, 0)]:
            with get_task_stream(client) as stream:
                dcq.fit(covariance=np.cov(samples.T), alpha=0.3, client=client_option)
            assert len(find_tasks(stream, "solve-block")) == expected_count


def test_tiny_components_are_batched(client):
    rng = np.random.default_rng(0)
    samples = np.repeat(rng.normal(size=(100, 3000)), 2, axis=1) + 0.3 * rng.normal(size=(100, 6000))
    with get_task_stream(client) as stream:
        result = dcq.fit(samples, 0.7, client=client)
    assert result.converged
    assert result.n_edges == result.labels.max() + 1 == 3000
    assert len(find_tasks(stream, "solve-block")) <= 4


def test_oversized_job_is_rejected_before_any_solve(client, tmp_path):
    samples = datasets.chain(30, 17_500)
    with (
        get_task_stream(client) as stream,
        pytest.raises(dcq.TooLargeError, match=r"needs 2\.\d GB.*2\.0 GB"),
    ):
        dcq.fit(samples, 0.4, refine="single", client=client, store=tmp_path / "s")
    assert not find_tasks(stream, "solve-block")
    assert not (tmp_path / "s").exists()


def test_errors_and_warnings_reach_the_caller_and_futures_are_released(client, samples):
    samples[:, 0] = 1
    with pytest.warns(dcq.DataWarning, match="Excluded 1 "):
        dcq.fit(samples, 0.3, client=client)
    samples[0, 5] = np.nan
    with pytest.raises(dcq.InputError, match="missing"):
        dcq.fit(samples, 0.3, client=client)
    for _ in range(100):
        remaining_keys = client.who_has()
        if not remaining_keys:
            break
        time.sleep(0.1)
    assert not remaining_keys
