"""Recovery from killed processes, interruptions, concurrent jobs and full disks."""

import json
import resource
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
import zarr
from distributed import Client

import dcq_dask as dcq
from dcq_dask import datasets
from tests import oracle
from tests.conftest import run_command
from workflows.faults.trial import list_stored_blocks, run_trial
from workflows.processes import DCQ, Processes, wait_until

KILL_VARIABLE_COUNT = 1600  # Large enough that the fit outlasts its first stored block and checkpoint.


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.zarr"


def interrupt_fit(samples, path, should_interrupt=lambda event: event.stage == "refine", **options):
    """Start a fit, and raise KeyboardInterrupt at the first event for which `should_interrupt` is true."""

    def interrupt(event):
        if should_interrupt(event):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dcq.fit(samples, **{"alpha": 0.3, "levels": 1} | options, store=path, progress=interrupt)


def get_solved_blocks(result):
    return {event.block for event in result.history if event.block}


def assert_optimal(result, samples):
    oracle.assert_optimal(
        result, oracle.compute_covariance(samples), oracle.make_weights(0.3, samples.shape[1])
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kill_target", "record_kind", "exits", "alpha", "refine"),
    [
        ("worker", "block", [0], 0.5, "single"),
        ("worker", "checkpoint", [0], 0.5, "divided"),
        ("client", "checkpoint", [-signal.SIGKILL, 0], 0.2, "single"),
        ("scheduler", "block", [1, 0], 0.5, "single"),
    ],
)
def test_fit_recovers_from_killed_process(
    tmp_path, monkeypatch, kill_target, record_kind, exits, alpha, refine
):
    monkeypatch.setenv("DASK_DCQ__CHECKPOINT_INTERVAL", "0")
    samples = datasets.smooth_field(80, KILL_VARIABLE_COUNT)
    input_file = tmp_path / "field.npy"
    np.save(input_file, samples)

    def wait_for_record(store):
        wait_until(
            lambda: (
                any(store.glob(f"job/{record_kind}-*.npz"))
                or (record_kind == "block" and list_stored_blocks(store))
            )
        )

    options = ["--alpha", alpha, "--refine", refine, "--levels", 1]
    outcome = run_trial(tmp_path, input_file, options, kill_target, wait_for_record)
    assert outcome.exits == exits
    assert outcome.result.converged
    expected = dcq.fit(samples, alpha)
    assert outcome.result.objective == pytest.approx(expected.objective, abs=KILL_VARIABLE_COUNT * 1e-6)
    assert not outcome.opened_early
    assert not outcome.solved_again
    assert bool(outcome.stored) == (kill_target != "worker")
    assert outcome.from_checkpoint == (kill_target == "client")


@pytest.mark.slow
def test_ctrl_c_stops_the_workers_kernels(tmp_path, path):
    samples = datasets.smooth_field(80, 6000)  # The refinement would take far longer than the timeouts below.
    field = tmp_path / "field.npy"
    np.save(field, samples)
    with Processes(tmp_path) as processes:
        processes.start_scheduler("--no-dashboard")
        processes.start_worker()
        slow_options = ["--alpha", 0.05, "--levels", 1, "--block-tol", 1, "--tol", 1e-12]
        command = processes.start(
            *DCQ, "fit", field, *slow_options, "--out", path, "--scheduler", processes.address
        )
        wait_until(lambda: "Refining" in processes.read_log(command))
        command.send_signal(signal.SIGINT)
        assert command.wait(30) == 130
        with Client(processes.address, set_as_default=False) as client:
            client.submit(int).result(timeout=15)  # The worker's only thread is free again.
        assert "Traceback" not in processes.read_log(command)
    assert dcq.job_status(path).state == "interrupted"
    with pytest.warns(dcq.ConvergenceWarning):
        result = dcq.fit(samples, 0.05, levels=1, block_tol=1, tol=1e-12, time_limit=0, store=path)
    assert any(event.stage == "resume" and event.size > 1 for event in result.history)


@pytest.mark.parametrize("overwrite", [False, True])
def test_same_fit_resumes_with_any_thread_count(samples, path, overwrite):
    interrupt_fit(samples, path, n_threads=1)
    assert run_command("show", path).exit_code == 1
    result = dcq.fit(samples, 0.3, levels=1, store=path, overwrite=overwrite, n_threads=8)
    assert get_solved_blocks(result) == {"0"}
    assert_optimal(result, samples)
    assert not (path / "job").exists()


@pytest.mark.parametrize("options", [{"levels": 0}, {}, {"solver": "quic"}, {"refine": "divided"}])
def test_fit_resumes_from_last_checkpoint(path, monkeypatch, options):
    monkeypatch.setitem(dask.config.config, "dcq", {"checkpoint-interval": 0})
    samples = datasets.smooth_field(60, 200)
    options = {"levels": 1, "tol": 1e-8} | options
    interrupt_fit(samples, path, lambda event: event.block == "0" and event.iteration == 4, **options)
    result = dcq.fit(samples, 0.3, store=path, **options)
    assert [event.iteration for event in result.history if event.stage == "resume"] == [3]
    assert result.converged
    assert oracle.compute_kkt_violation(result, oracle.compute_covariance(samples), 0.3) < 1e-3


@pytest.mark.parametrize(
    ("change", "name"), [({"alpha": 0.31}, "alpha"), ({"tol": 1e-7}, "tol"), ({"data": None}, "data")]
)
def test_different_fit_does_not_resume_unfinished_store(samples, path, change, name):
    interrupt_fit(samples, path)
    arguments = {"data": samples, "alpha": 0.3, "levels": 1} | change
    if name == "data":
        arguments["data"] = samples + np.eye(60, 40) * 1e-9
    with pytest.raises(dcq.InputError, match=f"differs from this one in: {name}\\."):
        dcq.fit(**arguments, store=path)
    result = dcq.fit(**arguments, store=path, overwrite=True)
    assert np.array_equal(result.precision.data, dcq.fit(**arguments).precision.data)


def test_corrupt_block_record_is_solved_again(samples, path):
    interrupt_fit(samples, path, lambda _: len(list_stored_blocks(path)) == 2, n_threads=1)
    stored = list_stored_blocks(path)
    damaged = min(stored)
    record = path / "job" / f"block-{damaged}.npz"
    record.write_bytes(record.read_bytes()[:300])
    result = dcq.fit(samples, 0.3, levels=1, store=path)
    assert get_solved_blocks(result) & stored == {damaged}
    assert_optimal(result, samples)


def test_corrupt_block_precision_is_solved_again(samples, path):
    interrupt_fit(samples, path)
    assert not list(path.glob("job/block-*"))
    (path / "block_precision" / "data" / "c" / "0").unlink()
    result = dcq.fit(samples, 0.3, levels=1, store=path)
    assert get_solved_blocks(result) == {"0", "0.0", "0.1", "0.2"}
    assert_optimal(result, samples)


def test_second_job_is_rejected_while_first_runs(samples, path):
    def start_second_job(event):
        if event.stage == "plan":
            with pytest.raises(dcq.InputError, match="Another job"):
                dcq.fit(samples, 0.5, store=path, overwrite=True)
            assert dcq.job_status(path).state == "running"

    dcq.fit(samples, 0.3, store=path, progress=start_second_job)
    assert_optimal(dcq.open_result(path), samples)


def test_exactly_one_concurrent_job_acquires_store(samples, tmp_path):
    def try_fit(store, alpha):
        try:
            return dcq.fit(samples, alpha, store=store)
        except dcq.InputError:
            return None

    with ThreadPoolExecutor(4) as pool:
        for store in (tmp_path / str(index) for index in range(5)):
            (winner,) = filter(None, pool.map(try_fit, [store] * 4, [0.2, 0.3, 0.4, 0.5]))
            assert np.array_equal(dcq.open_result(store).precision.data, winner.precision.data)


def test_remote_claim_expires_after_heartbeat_timeout(samples, path, monkeypatch):
    monkeypatch.setattr("dcq_dask.store.claims.HEARTBEAT_TIMEOUT", 1)
    interrupt_fit(samples, path)
    claim = path / "job" / "claim-1.json"
    remote_claim = {"state": "running", "process": ["elsewhere", 1, 0], "beat": time.time()}
    claim.write_text(json.dumps(json.loads(claim.read_text()) | remote_claim))
    assert dcq.job_status(path)[::2] == ("running", "elsewhere")
    assert get_solved_blocks(dcq.fit(samples, 0.3, levels=1, store=path)) == {"0"}


def test_cancelled_job_stops_writing(samples, path):
    def cancel_and_overwrite(event):
        if event.stage == "refine" and not event.iteration:
            assert run_command("cancel", path).stdout == "Cancelled.\n"
            dcq.fit(samples, 0.5, store=path, overwrite=True)

    with pytest.raises(dcq.JobError, match="lost its claim"):
        dcq.fit(samples, 0.3, levels=1, store=path, progress=cancel_and_overwrite)
    assert dcq.open_result(path).alpha == 0.5
    assert not dcq.cancel(path)


@pytest.mark.slow
def test_full_disk_preserves_solved_blocks(path, tmp_path):
    samples = datasets.smooth_field(60, 600)
    np.save(tmp_path / "x.npy", samples)
    # This fills the kernel cache, so that the limited process writes only to the store.
    run_command("fit", tmp_path / "x.npy", "--alpha", 0.3, "--levels", 1, "--out", tmp_path / "other")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    command = [*DCQ, "fit", "x.npy", "--alpha", "0.3", "--levels", "1", "--out", path]
    process = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, preexec_fn=limit_file_size
    )
    assert process.returncode == 1
    assert "no space left" in process.stderr
    assert "Traceback" not in process.stderr
    assert "no space left" in dcq.job_status(path).detail
    assert get_solved_blocks(dcq.fit(samples, 0.3, levels=1, store=path)) == {"0"}


def test_submit_runs_without_cluster(samples, path):
    job = dcq.submit(samples, 0.3, store=path, client=False)
    assert job.status().is_active
    assert_optimal(job.result(timeout=120), samples)


@pytest.mark.parametrize("options", [{}, {"standardize": False, "penalize_diagonal": True}, {"tol": 1e-3}])
def test_check_bounds_the_true_error(samples, path, options):
    result = dcq.fit(samples, 0.2, store=path, **options)
    covariance = oracle.compute_covariance(samples, options.get("standardize", True))
    optimum = oracle.solve_admm(covariance, oracle.make_weights(0.2, 40, "penalize_diagonal" in options))[1]
    certificate = dcq.check(path, samples)
    assert certificate.proven
    assert certificate.objective == pytest.approx(result.objective, abs=1e-9)
    assert certificate.gap >= certificate.objective - optimum - 1e-10


def test_check_trusts_neither_the_stored_gap_nor_the_input(samples, path, tmp_path):
    np.save(tmp_path / "x.npy", samples)
    np.save(tmp_path / "other.npy", samples[1:])
    with pytest.warns(dcq.ConvergenceWarning):
        dcq.fit(samples, 0.2, store=path, max_iter=2)
    zarr.open_group(path).update_attributes({"gap": 0.0, "status": "converged"})
    assert run_command("show", path).exit_code == 0
    assert run_command("check", path, tmp_path / "x.npy").exit_code == 3
    outcome = run_command("check", path, tmp_path / "other.npy")
    assert outcome.exit_code == 2
    assert "not the data" in outcome.stderr
