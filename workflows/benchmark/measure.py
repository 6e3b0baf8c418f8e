"""Time one solver on one problem in a subprocess, and verify its solution independently."""

import os
import re
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from dcq_dask.api.fit import fit_without_warnings
from workflows.benchmark.peers import FUNCTION_SOLVER, Solver
from workflows.cases import compute_correlation

TARGET_ERROR = 1e-6  # The objective error per variable at which solvers are compared.
MAX_DENSE_SIZE = 12_000  # With more variables, no peer fits in memory, and S is not formed.
MIN_TOLERANCE = 1e-10
BURST_SECONDS = 0.1  # A short run is repeated for this long in each round, so that its caches are warm.
LONG_RUN_SECONDS = 30  # If all first runs take longer, they are not repeated.
MIN_ROUNDS, MAX_ROUNDS = 2, 30


@dataclass
class Timing:
    """The measurements of one solver on one problem. The field names are keys in results.json.

    `outcome` is "ok", "capped" (it timed out after `seconds`), "inaccurate", "failed", "missing" or
    "too large".
    """

    outcome: str
    seconds: float = 0.0
    error: float | None = None
    peak_bytes: int | None = None
    threads: int | None = None
    trail: list[tuple[float, float, float]] = field(
        default_factory=list
    )  # (tol, seconds, error) of each run.
    first: float | None = (
        None  # The seconds of the first call in a process, which loads the compiled kernels.
    )


class Problem:
    """The input of a case, written to files in `directory` that any runner can read.

    If `verify` is true and the size allows, the correlation matrix is written too, and a reference optimum is
    computed.
    """

    def __init__(self, samples: np.ndarray, alpha: float, directory: Path, verify: bool = True) -> None:
        self.alpha = alpha
        self.directory = directory
        self.size = samples.shape[1]
        np.save(directory / "samples.npy", samples)
        self.has_reference = verify and self.size <= MAX_DENSE_SIZE
        if self.has_reference:
            reference = fit_without_warnings(samples, alpha, tol=TARGET_ERROR / 300, progress=False)
            self.optimum = reference.objective
            self._scales = reference.scales
            self._standardized = ((samples - reference.means) / reference.scales).T  # Of shape (p, n).
            compute_correlation(samples).tofile(directory / "covariance")

    def compute_error(self, in_data_units: bool) -> float | None:
        """Return the objective error per variable of the precision matrix that a runner wrote last.

        The log-determinant comes from a dense Cholesky factorization. The error is infinite if that fails,
        and None if there is no reference optimum.
        """
        if not self.has_reference:
            return None
        flat_indices, values = np.fromfile(self.directory / "precision").reshape(2, -1)
        rows, columns = np.divmod(flat_indices.astype(np.int64), self.size)
        if in_data_units:
            values = values * (self._scales[rows] * self._scales[columns])
        theta = sparse.csr_array((values, (rows, columns)), (self.size, self.size))
        theta = (theta + theta.T) / 2
        factor, error_code = lapack.dpotrf(theta.toarray("F"), overwrite_a=True, clean=False)
        if error_code:
            return np.inf
        trace_term = np.vdot(theta @ self._standardized, self._standardized) / self._standardized.shape[1]
        penalty = self.alpha * (abs(theta).sum() - theta.trace())
        log_determinant = 2 * np.log(factor.diagonal()).sum()
        return float(trace_term + penalty - log_determinant - self.optimum) / self.size


class Runner:
    """A client of a solver subprocess, which follows the protocol in runners/serve.py."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        self._read_reply("ready", 300)

    def _read_reply(self, prefix: str, timeout: float) -> list[str]:
        """Return the fields of the next line that starts with `prefix`. Kill the process on timeout."""
        timer = threading.Timer(min(timeout, 86400), self._process.kill)
        start = time.monotonic()
        timer.start()
        line = next((line for line in self._process.stdout if line.startswith(prefix)), None)
        timer.cancel()
        if line is None:
            raise TimeoutError if time.monotonic() - start >= timeout else ChildProcessError
        return line.split()

    def solve(self, tol: float, timeout: float) -> float:
        """Solve the problem once, and return the seconds that the subprocess measured."""
        print(tol, file=self._process.stdin, flush=True)
        return float(self._read_reply("done", timeout)[1])

    def measure_min_seconds(self, tol: float, first_seconds: float, budget_seconds: float) -> float:
        """Return the minimum of `first_seconds` and of up to 30 more runs that fit in `budget_seconds`."""
        repeat_count = min(int(budget_seconds / first_seconds), 30)
        return min([first_seconds] + [self.solve(tol, 10) for _ in range(repeat_count)])

    def read_peak_bytes(self) -> int:
        """Return the peak resident memory of the subprocess."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


@contextmanager
def start_runner(solver: Solver, problem: Problem, thread_count: int) -> Iterator[Runner]:
    """Start `solver` in a subprocess, which is killed when the context exits."""
    command = [
        *solver.command,
        str(problem.directory),
        str(problem.size),
        str(problem.alpha),
        *solver.options,
    ]
    thread_limits = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(thread_count))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | thread_limits, text=True, **pipes) as process:
        try:
            yield Runner(process)
        finally:
            process.kill()


def time_dcq_solvers(solvers: list[Solver], problem: Problem, tol: float = TARGET_ERROR) -> list[Timing]:
    """Time variants of dcq-dask, each in a new process.

    Unless the first calls are long, they are repeated in interleaved rounds, so that a change in the
    machine's speed affects all variants equally.
    """
    with ExitStack() as stack:
        runners = []
        timings = []
        for solver in solvers:
            thread_count = solver.thread_counts[0]
            runner = stack.enter_context(start_runner(solver, problem, thread_count))
            seconds = runner.solve(tol, np.inf)
            error = problem.compute_error(in_data_units=solver.name != FUNCTION_SOLVER)
            runners.append(runner)
            timings.append(
                Timing("ok", seconds, error, runner.read_peak_bytes(), thread_count, first=seconds)
            )
        round_count = MAX_ROUNDS if min(timing.first for timing in timings) < LONG_RUN_SECONDS else 0
        deadline = time.monotonic() + 1
        for round_index in range(round_count):
            if round_index >= MIN_ROUNDS and time.monotonic() > deadline:
                break
            for runner, timing in zip(runners, timings, strict=True):
                seconds = runner.measure_min_seconds(tol, runner.solve(tol, np.inf), BURST_SECONDS)
                timing.seconds = min(timing.seconds, seconds)
    return [replace(timing, trail=[(tol, timing.seconds, timing.error)]) for timing in timings]


def _search_tolerance(
    runner: Runner, solver: Solver, problem: Problem, timeout: float, timing: Timing
) -> None:
    """Find the loosest tolerance that reaches `TARGET_ERROR`, in half decades and in as few runs as possible.

    `timing` is updated in place, so that it retains the completed runs if a later one times out.
    """
    initial_tol = solver.initial_tolerance or MIN_TOLERANCE
    max_tol = (20 if solver.initial_tolerance else 2) * initial_tol
    tol = initial_tol
    if problem.size > 5000:  # Every run is long, so the search starts nearer to its probable end.
        tol = max(initial_tol / 100, MIN_TOLERANCE)
    failing_tol = np.inf
    passing_tol = 0.0
    while failing_tol > 4 * passing_tol and MIN_TOLERANCE / 2 < tol < max_tol:
        seconds = runner.solve(tol, timeout)
        error = problem.compute_error(in_data_units=False)
        timing.trail.append((tol, seconds, error))
        if error <= TARGET_ERROR:
            passing_tol = tol
            timing.outcome = "ok"
            timing.seconds = seconds
            timing.error = error
            timing.peak_bytes = runner.read_peak_bytes()
            tol *= 10**0.5
            continue
        if np.isinf(error):
            half_decades = 2
        elif passing_tol:
            half_decades = 1
        else:  # The error is roughly proportional to the square of the tolerance.
            half_decades = np.ceil(np.log10(error / TARGET_ERROR))
        failing_tol = tol
        tol /= 10 ** (half_decades / 2)
    if passing_tol:
        timing.seconds = runner.measure_min_seconds(passing_tol, timing.seconds, 1.0)
    else:
        timing.error = min(error for _, _, error in timing.trail)
        timing.seconds = timing.trail[0][1]


def time_peer(solver: Solver, problem: Problem, timeout: float) -> Timing:
    """Return the timing of a peer at its best thread count. Counts are tried in order, until one fails."""
    timings = []
    for thread_count in solver.thread_counts:
        timing = Timing("inaccurate", threads=thread_count)
        timings.append(timing)
        try:
            with start_runner(solver, problem, thread_count) as runner:
                _search_tolerance(runner, solver, problem, timeout, timing)
        except TimeoutError:
            if timing.outcome != "ok":
                timing.outcome = "capped"
                timing.seconds = timeout
        except ChildProcessError:
            timing.outcome = "failed"
        if timing.outcome != "ok":
            break
    return min(timings, key=lambda timing: (timing.outcome != "ok", timing.seconds))


def measure_error_curve(solver: Solver, problem: Problem, budget_seconds: float) -> list[tuple[float, ...]]:
    """Return (tol, seconds, error) of runs at decreasing tolerances, until `TARGET_ERROR` or the budget."""
    runs = []
    tol = 10 * solver.initial_tolerance
    with (
        suppress(TimeoutError, ChildProcessError),
        start_runner(solver, problem, solver.thread_counts[0]) as runner,
    ):
        while tol > MIN_TOLERANCE:
            elapsed_seconds = sum(seconds for _, seconds, _ in runs)
            seconds = runner.solve(tol, budget_seconds - elapsed_seconds)
            error = problem.compute_error(in_data_units=False)
            runs.append((tol, seconds, error))
            if error <= TARGET_ERROR:
                break
            tol /= 10
    return runs
