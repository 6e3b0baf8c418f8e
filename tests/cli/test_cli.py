"""Tests of the `dcq` command line."""

import re
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
import xarray as xr

import dcq_dask as dcq
from tests.conftest import run_command
from workflows.processes import DCQ, Processes


@pytest.fixture
def samples_file(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("samples.npy", samples)
    return "samples.npy"


@pytest.mark.slow
def test_demo_fits_default_model_without_warnings_and_writes_report(tmp_path):
    command = [sys.executable, "-m", "dcq_dask", "demo", "--out", "wind.zarr"]
    completed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Dashboard: http://127.0.0.1:" in completed.stderr
    assert re.search(r"iteration \d+, gap", completed.stderr)
    assert "Traceback" not in completed.stderr
    assert "Warning" not in completed.stderr
    result = dcq.open_result(tmp_path / "wind.zarr")
    assert result.selection.rule == "default"
    assert result.gap <= 10_512e-6
    assert result.quality.leading_variance > 0.8
    assert f"{result.n_edges:,}" in completed.stdout
    assert 5e5 < (tmp_path / "dcq-demo-report.html").stat().st_size < 10e6


def test_show_prints_same_summary_as_fit(samples_file, samples):
    fit_output = run_command(
        "fit", samples_file, "--alpha", 0.3, "--out", "s.zarr", "--tol", 1e-9, "--levels", 1
    )
    show_output = run_command("show", "s.zarr")
    assert (fit_output.exit_code, show_output.exit_code) == (0, 0)
    assert fit_output.stdout == show_output.stdout
    assert f"{dcq.fit(samples, 0.3, tol=1e-9).objective:.6f}" in show_output.stdout


def test_fit_reads_netcdf_on_running_cluster(samples_file, samples, client):
    months = ("month", np.arange(60), {"units": "months since 1990-1-1"})
    samples[:, 9] = np.nan
    xr.DataArray(samples.reshape(60, 4, 10), {"month": months}, ("month", "y", "x")).to_netcdf("f.nc")
    completed = run_command(
        "fit", "f.nc", "--alpha", 0.3, "--out", "s.zarr", "--scheduler", client.scheduler.address
    )
    assert completed.exit_code == 0
    assert "Warning: Excluded 1 wholly missing variables: (y=0, x=9)" in completed.stderr
    expected = dcq.fit(np.delete(samples, 9, 1), 0.3).objective
    assert dcq.open_result("s.zarr").objective == pytest.approx(expected, abs=40e-6)


def test_unconverged_fit_is_stored_and_usable_as_init(samples_file):
    completed = run_command("fit", samples_file, "--alpha", 0.1, "--out", "s.zarr", "--max-iter", 1)
    assert (completed.exit_code, completed.stderr.count("Warning")) == (3, 1)
    assert (
        run_command("fit", samples_file, "--alpha", 0.1, "--out", "t.zarr", "--init", "s.zarr").exit_code == 0
    )


@pytest.mark.parametrize(
    ("source", "alpha", "cause"),
    [
        ("samples.npy", -1, "alpha"),
        ("absent.npy", 0.3, "does not exist"),
        ("junk.npy", 0.3, "Cannot read"),
        ("junk.nc", 0.3, "Cannot read"),
        ("junk.doc", 0.3, "no table of numbers"),
        ("two.nc", 0.3, "u, v"),
        ("nans.npy", 0.3, "missing"),
    ],
)
def test_invalid_input_prints_one_error(samples_file, samples, tmp_path, source, alpha, cause):
    for suffix in ("npy", "nc", "doc"):
        (tmp_path / f"junk.{suffix}").write_text("junk")
    xr.Dataset(dict.fromkeys("uv", (("time", "x"), samples))).to_netcdf("two.nc")
    np.save("nans.npy", np.where(samples > 2, np.nan, samples))
    completed = run_command("fit", source, "--alpha", alpha, "--out", "s.zarr")
    assert (completed.exit_code, completed.stderr.count("Error")) == (2, 1)
    assert cause in completed.stderr
    assert not (tmp_path / "s.zarr").exists()


@pytest.mark.slow
def test_local_cluster_listens_on_loopback_only(samples_file, tmp_path):
    listen_addresses = set()
    with Processes(tmp_path) as processes, suppress(psutil.NoSuchProcess):
        command = processes.start(*DCQ, "fit", samples_file, "--alpha", 0.3, "--out", "s.zarr")
        while command.poll() is None:
            process_tree = [
                psutil.Process(command.pid),
                *psutil.Process(command.pid).children(recursive=True),
            ]
            connections = [connection for member in process_tree for connection in member.net_connections()]
            listen_addresses |= {
                connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN
            }
            time.sleep(0.01)
    assert dcq.open_result("s.zarr").converged
    assert len(listen_addresses) >= 4  # The scheduler, the worker, and a dashboard for each.
    assert {address.ip for address in listen_addresses} == {"127.0.0.1"}


def test_cli_import_skips_numpy_dask_and_numba():
    code = "import sys, dcq_dask.cli.commands; assert not {'numpy', 'dask', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_dry_run_prints_plan_and_writes_nothing(samples_file, tmp_path):
    completed = run_command(
        "fit", samples_file, "--alpha", 0.3, "--dry-run", "--out", "s.zarr", "--refine", "divided"
    )
    assert completed.exit_code == 0
    assert "a divided refinement" in completed.stdout
    assert "Projected memory: 0.3 GB" in completed.stdout
    assert not (tmp_path / "s.zarr").exists()
