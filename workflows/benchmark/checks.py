"""Benchmarks of dcq-dask against its other configurations and against the hardware's limits.

Each check takes the data directory, and returns table rows of [description, measurement].
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from scipy.linalg import lapack

import dcq_dask as dcq
from workflows.benchmark.measure import Problem, time_dcq_solvers, time_peer
from workflows.benchmark.peers import CORE_COUNT, PEERS, install_solver, make_fit_solver
from workflows.cases import GENERATOR_ALPHAS, N_SAMPLES, list_large_cases, load_fine_wind, load_wind
from workflows.timing import measure_interleaved, measure_seconds

Rows = list[list[str]]
WIND_VARIABLE_COUNT = 10_512


def describe_hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gb = psutil.virtual_memory().total / 1e9
    return f"{CORE_COUNT} cores of {model[1] if model else 'a processor'}, {memory_gb:.0f} GB."


def time_dense_inverse() -> float:
    """Return the seconds of a float64 Cholesky inverse with the wind field's dimension, on all cores."""
    matrix = np.full((WIND_VARIABLE_COUNT, WIND_VARIABLE_COUNT), 1e-5, order="F")
    np.fill_diagonal(matrix, 2)

    def invert_matrix() -> None:
        factor = lapack.dpotrf(matrix, 1, 0, overwrite_a=1)[0]
        lapack.dpotri(factor, 1, overwrite_c=1)

    return measure_seconds(invert_matrix)


def check_wind_variants(_: Path | None) -> Rows:
    """Compare the default wind fit with a dense inverse and with four variants of the fit."""
    samples = load_wind()
    shuffled_samples = np.random.default_rng(0).permutation(samples, axis=1)
    initial_result = dcq.fit(samples, 0.52)
    default, shuffled, single_thread, blocked, warm = measure_interleaved(
        lambda: dcq.fit(samples, 0.5),
        lambda: dcq.fit(shuffled_samples, 0.5),
        lambda: dcq.fit(samples, 0.5, n_threads=1),
        lambda: dcq.fit(samples, 0.5, levels=1),
        lambda: dcq.fit(samples, 0.5, init=initial_result),
    )
    inverse = time_dense_inverse()
    return [
        ["Wind at 0.5, over one dense inverse of its order", f"{default / inverse:.2f} (of {inverse:.1f} s)"],
        ["Wind, shuffled columns over ordered", f"{shuffled / default:.2f}"],
        [f"Wind, one thread over {CORE_COUNT}", f"{single_thread / default:.2f}"],
        ["Wind, `levels=1` over the default", f"{blocked / default:.2f}"],
        ["Wind, started from the result at 0.52 over cold", f"{warm / default:.2f}"],
    ]


def check_hierarchy(_: Path | None) -> Rows:
    """Compare one level of blocks with the default on generated problems."""
    rows = []
    for name, alpha in [("smooth_field", 0.4), ("factor_model", 0.3), ("random_sparse", 0.3)]:
        fit = partial(dcq.fit, getattr(dcq.datasets, name)(200, 8000), alpha)
        default, blocked = measure_interleaved(fit, partial(fit, levels=1))
        rows.append([f"{name}/8000/{alpha}, `levels=1` over the default", f"{blocked / default:.2f}"])
    return rows


def check_fine_wind_hierarchy(_: Path | None) -> Rows:
    """Compare one level of blocks with the default on the interpolated wind field."""
    samples = load_fine_wind()
    sweep_counts = {}

    def run_fit(levels: int | None) -> None:
        history = dcq.fit(samples, 0.28, levels=levels).history
        sweep_counts[levels] = max(event.iteration for event in history)

    default, blocked = measure_interleaved(lambda: run_fit(None), lambda: run_fit(1), round_count=1)
    measurement = f"{blocked / default:.2f} ({sweep_counts[1]} sweeps and {sweep_counts[None]})"
    return [["fine_wind, `levels=1` over the default", measurement]]


def check_gene_thread_scaling(data_directory: Path | None) -> Rows:
    """Compare one thread with all cores on the single-cell data set, if it is available."""
    case = next((case for case in list_large_cases(data_directory) if case.name == "hsmm"), None)
    if not case:
        return []
    fit = partial(dcq.fit, case.load_samples(), case.alpha)
    default, single_thread = measure_interleaved(fit, partial(fit, n_threads=1), round_count=2)
    return [[f"hsmm, one thread over {CORE_COUNT}", f"{single_thread / default:.2f}"]]


def check_fit_many(_: Path | None) -> Rows:
    """Compare `fit_many` with a loop over glassoFast.

    The loop's time is extrapolated from three problems, each at its loosest sufficient tolerance.
    """
    if not install_solver("glassoFast"):
        return []
    rows = []
    count = 2000
    for name in ("chain", "random_sparse", "smooth_field"):
        alpha = GENERATOR_ALPHAS[name][1]
        datasets = [getattr(dcq.datasets, name)(N_SAMPLES, 100, seed=seed) for seed in range(count)]
        peer_seconds = []
        for samples in datasets[:3]:
            with tempfile.TemporaryDirectory() as directory:
                problem = Problem(samples, alpha, Path(directory))
                peer_seconds.append(time_peer(PEERS["glassoFast"], problem, 60).seconds)
        (seconds,) = measure_interleaved(partial(dcq.fit_many, datasets, alpha), round_count=2)
        measurement = f"{count * np.mean(peer_seconds) / seconds:.2f} (of {seconds:.1f} s)"
        rows.append(
            [f"{count:,} of {name}/100/{alpha}: a loop over glassoFast, over `fit_many`", measurement]
        )
    return rows


def check_command_line(_: Path | None) -> Rows:
    """Measure the overhead of the command line, and the compilation time with an empty numba cache."""
    with tempfile.TemporaryDirectory() as directory:
        dcq.datasets.wind_anomalies().drop_encoding().to_netcdf(f"{directory}/wind.nc")
        environment = os.environ | {"NUMBA_CACHE_DIR": f"{directory}/cache"}

        def run_command(*arguments: str) -> None:
            command = [sys.executable, "-m", "dcq_dask", *arguments]
            subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True)

        fit_command = partial(run_command, "fit", "wind.nc", "--alpha", "0.5", "--out", "s", "--overwrite")
        samples = load_wind()
        cold_seconds = measure_seconds(fit_command)
        warm_seconds, library_seconds, help_seconds = measure_interleaved(
            fit_command, lambda: dcq.fit(samples, 0.5), partial(run_command, "--help")
        )
    return [
        [
            "`dcq fit` on wind, whole process, less the library call",
            f"{warm_seconds - library_seconds:.1f} s",
        ],
        ["Compiling, on the first run only", f"{cold_seconds - warm_seconds:.0f} s"],
        ["`dcq --help`", f"{help_seconds:.2f} s"],
    ]


def check_growth_rates(_: Path | None) -> Rows:
    """Fit a power law to the time and to the peak memory, as functions of the number of variables."""
    sizes = [2000, 5000, 10_000, 20_000]
    timings = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as directory:
            problem = Problem(dcq.datasets.smooth_field(200, size), 0.4, Path(directory), verify=False)
            timings += time_dcq_solvers([make_fit_solver()], problem)
    measurements = {
        "time": [timing.seconds for timing in timings],
        "memory": [timing.peak_bytes for timing in timings],
    }
    rows = []
    for name, values in measurements.items():
        exponent = np.polyfit(np.log(sizes), np.log(values), 1)[0]
        rows.append([f"The smooth field from p = 2,000 to 20,000: {name} grows as", f"p^{exponent:.2f}"])
    return rows


def check_memory_bandwidth(_: Path | None) -> Rows:
    """Compare the minimum memory traffic of a sweep with the machine's streaming bandwidth.

    A sweep must read S and W, and write W and its transpose: 16 bytes for each entry.
    """
    arrays = [np.ones(100_000_000, np.float32) for _ in range(CORE_COUNT)]
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        (stream_seconds,) = measure_interleaved(
            lambda: list(pool.map(np.negative, arrays, arrays))
        )  # In place.
    machine_bandwidth = 2 * sum(array.nbytes for array in arrays) / stream_seconds / 1e9
    arrays.clear()
    timestamps = [event.seconds for event in dcq.fit(load_wind(), 0.5).history if event.stage == "refine"]
    sweep_seconds = float(np.median(np.diff(timestamps)))
    sweep_bandwidth = 16 * WIND_VARIABLE_COUNT**2 / sweep_seconds / 1e9
    measurement = f"{sweep_seconds * 1000:.0f} ms, {sweep_bandwidth:.0f} GB/s of {machine_bandwidth:.0f}"
    return [["A sweep on wind: its least traffic, against negating an array in place", measurement]]


CHECKS: dict[str, Callable[[Path | None], Rows]] = {
    "wind": check_wind_variants,
    "genes": check_gene_thread_scaling,
    "hierarchy": check_hierarchy,
    "fine_hierarchy": check_fine_wind_hierarchy,
    "many": check_fit_many,
    "command_line": check_command_line,
    "growth": check_growth_rates,
    "bandwidth": check_memory_bandwidth,
}
