"""The driver's side of multicolor sweeps on many workers. Only the sparse Θ passes through the driver."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.errors import WorkerLostError
from dcq_dask.core.events import SweepsTimed
from dcq_dask.core.resources import Capacity
from dcq_dask.core.threads import ThreadPool
from dcq_dask.execution.executor import ActorGroup, Executor, Handle, TaskContext
from dcq_dask.linalg.panels import count_panels
from dcq_dask.linalg.simd import PANEL_WIDTH
from dcq_dask.linalg.sparse import make_identity
from dcq_dask.problems.certificate import Certificate, Solution
from dcq_dask.problems.graphical_lasso import GraphicalLassoProblem, certify_gap
from dcq_dask.problems.residual_kernels import MAX_CERTIFIABLE_GAP
from dcq_dask.solvers.block_descent.extrapolation import ExtrapolationSchedule
from dcq_dask.solvers.block_descent.regressions import symmetrize_rows
from dcq_dask.solvers.block_descent.relaxation_kernels import (
    DIVERGENCE_FACTOR,
    WARM_START_OMEGA,
    RelaxationState,
)
from dcq_dask.solvers.distributed_descent.shard import Shard, ShardSweep
from dcq_dask.solvers.dual_storage import CovarianceStorage, estimate_panel_bytes_per_entry
from dcq_dask.solvers.multicolor.solver import MulticolorDescent
from dcq_dask.solvers.multicolor.sweeper import SweepParameters, SweepReport
from dcq_dask.solvers.refinement_entry import RefinementRequest

REPLACEMENT_TIMEOUT_SECONDS = 60  # The wait for a replacement worker, if W does not fit without one.
MAX_WORKER_LOSSES = 3  # Consecutive losses, with no completed sweep between them.
FACTOR_BYTES_PER_ENTRY = 40  # For a sparse Cholesky factor, including its frontal matrices.
SCRATCH_BYTES = 50_000_000  # For messages and tiles, whose buffers workers retain for reuse.

# The cost of a sweep, as measured on real fields and gene sets.
SECONDS_PER_ENTRY = 1e-8  # Per entry of W, on one thread.
RECOMPUTATION_SLOWDOWN = 1.8  # If S is not stored.
SENT_BYTES_PER_ENTRY = 3.0  # Per entry of W whose row and column are in different shards.
EXCHANGES_PER_SWEEP = 40
DRIVER_SECONDS_PER_SWEEP = 0.1


class DistributedDescentStrategy(NamedTuple):
    """The `RefinementEntry` for distributed block descent."""

    size: int
    dtype: np.dtype[Any]
    resident_bytes: int  # Per worker, for the problem and Θ.
    stores_weights: bool  # Whether Λ needs an array.
    should_extrapolate: bool = False

    @property
    def requires_definite_start(self) -> bool:
        return True

    @property
    def falls_back_to_spread(self) -> bool:
        return False

    def estimate_memory(self, n_workers: int, storage: CovarianceStorage = "recomputed") -> int:
        """Return the bytes for the largest shard and its buffers, by default with the smallest `storage`."""
        column_count = PANEL_WIDTH * math.ceil(count_panels(self.size) / n_workers)
        bytes_per_entry = estimate_panel_bytes_per_entry(
            self.stores_weights, self.should_extrapolate, self.dtype, storage
        )
        return int(bytes_per_entry * self.size * column_count) + SCRATCH_BYTES

    def choose_storage(self, capacity: Capacity) -> CovarianceStorage:
        """Return the fastest way to hold S that fits in the workers' memory."""
        for storage in ("dense", "quantized"):
            if capacity.fits_in_memory(
                self.resident_bytes + self.estimate_memory(capacity.worker_count, storage)
            ):
                return storage
        return "recomputed"

    def estimate_speedup(self, capacity: Capacity) -> float:
        """Return a sweep's time on one worker over its time on all, or 0 if the network is unknown."""
        if not capacity.network:
            return 0.0
        worker_count = capacity.worker_count
        entry_count = self.size**2
        single_task_seconds = SECONDS_PER_ENTRY * entry_count / capacity.threads_per_worker
        compute_seconds = single_task_seconds / worker_count
        if self.choose_storage(capacity) == "recomputed":
            compute_seconds *= RECOMPUTATION_SLOWDOWN
        sent_bytes = SENT_BYTES_PER_ENTRY * entry_count * (worker_count - 1) / worker_count**2
        network_seconds = (
            sent_bytes / capacity.network.bandwidth + EXCHANGES_PER_SWEEP * capacity.network.latency
        )
        return single_task_seconds / (compute_seconds + network_seconds + DRIVER_SECONDS_PER_SWEEP)

    def build(self, request: RefinementRequest, start: sparse.csr_array) -> "DistributedDescentSolver":
        return DistributedDescentSolver(request.component_problem, self, start, request.executor)

    def fits_in_memory(self, capacity: Capacity) -> bool:
        return capacity.fits_in_memory(self.resident_bytes + self.estimate_memory(capacity.worker_count))

    def __str__(self) -> str:
        return "a refinement spread over the workers"


def _evaluate_primal(
    context: TaskContext, resident_bytes: int, problem: GraphicalLassoProblem, precision: sparse.csr_array
) -> Certificate:
    """Evaluate the objective in a task, with no Cholesky factor larger than the worker's free memory."""
    capacity = context.local_capacity
    max_factor_entries = capacity.compute_free_bytes(resident_bytes) / FACTOR_BYTES_PER_ENTRY
    with ThreadPool(capacity.threads_per_worker) as pool:
        return replace(problem, max_fill=0.0).evaluate_primal(precision, pool, max_factor_entries)


class DistributedDescentSolver(MulticolorDescent):
    """Runs multicolor sweeps from the driver, with one actor per worker holding a shard of W's columns.

    If a worker is lost, so is its shard. W is then reinitialized, and the lassos keep their supports.
    """

    def __init__(
        self,
        problem: Handle,
        strategy: DistributedDescentStrategy,
        start: sparse.csr_array,
        executor: Executor,
    ) -> None:
        super().__init__(strategy.size, WARM_START_OMEGA if start.nnz > strategy.size else 1.0)
        self._problem = problem
        self._strategy = strategy
        self._executor = executor
        self._precision_rows = start  # Each row of Θ from its lasso, not symmetrized.
        self._actors: ActorGroup | None = None
        self._can_restart = True
        self._shard_count = 0
        self._shard_bytes = 0
        self._durations = np.zeros((0, 3))  # The `WorkerTiming.durations` of each shard.
        if strategy.should_extrapolate:
            self._schedule = ExtrapolationSchedule()

    @property
    def edge_count(self) -> int:
        return (self._precision_rows.nnz - self._size) // 2

    def get_precision(self) -> sparse.csr_array:
        return symmetrize_rows(self._precision_rows)

    def close(self) -> None:
        if self._actors:
            self._actors.close()
        self._actors = None

    def _create_shards(self, should_stop: Callable[[], bool]) -> bool:
        """Create the shards on the current workers. Return False if too few are available in time."""
        executor = self._executor
        deadline = time.monotonic() + REPLACEMENT_TIMEOUT_SECONDS
        capacity = executor.capacity
        while not self._strategy.fits_in_memory(capacity):
            has_grown = executor.request_workers(capacity.worker_count + 1)
            if should_stop() or (time.monotonic() > deadline and not has_grown):
                return False
            time.sleep(0.2)
            capacity = executor.capacity
        strategy = self._strategy
        self._shard_count = min(capacity.worker_count, count_panels(self._size))
        storage = strategy.choose_storage(capacity)
        self._shard_bytes = strategy.estimate_memory(self._shard_count, storage)
        self._durations = np.zeros((self._shard_count, 3))
        factories = [
            partial(Shard, executor.context, rank, self._shard_count) for rank in range(self._shard_count)
        ]
        self._actors = executor.create_actors("create-shard", factories, self._problem)
        initialize = partial(Shard.initialize, dtype=strategy.dtype, storage=storage)
        self._run_on_all_shards("fill-shard", initialize, executor.broadcast(self._precision_rows))
        return True

    def advance(self, should_stop: Callable[[], bool]) -> float:
        """Run one sweep, recreating the shards if a worker is lost, and return the gap estimate."""
        for _ in range(MAX_WORKER_LOSSES):
            try:
                if self._actors or self._create_shards(should_stop):
                    gap_estimate = super().advance(should_stop)
                    self._recover_from_divergence()
                    return gap_estimate
                break
            except WorkerLostError:
                self._discard_shards()
        self.termination_status = "time_limit" if should_stop() else "memory_limit"
        return np.inf

    def _recover_from_divergence(self) -> None:
        """If the last sweep has diverged for the first time, start again with verified sweeps."""
        has_diverged = not self._residual < DIVERGENCE_FACTOR * self._relaxation.min_residual
        if has_diverged and self._can_restart:
            self._can_restart = False
            self._discard_shards()
            self._is_verifying = True
            self._precision_rows = make_identity(self._size)
            self._relaxation = RelaxationState(1.0)
            self.termination_status = None

    def _discard_shards(self) -> None:
        """Release W after a worker loss, and reset the convergence history that depended on it."""
        self.close()
        self.restart()
        self._residual = np.inf

    def _sweep_colors(self, parameters: SweepParameters, should_stop: Callable[[], bool]) -> SweepReport:
        start_time = time.perf_counter()
        results: tuple[ShardSweep, ...] = self._run_on_all_shards(
            "sweep-shard", partial(Shard.sweep, parameters=parameters)
        )
        self._precision_rows = sparse.vstack([result.precision_rows for result in results], "csr")
        self._publish_timings(results, time.perf_counter() - start_time)
        return results[0].report

    def _publish_timings(self, results: Sequence[ShardSweep], sweep_seconds: float) -> None:
        """Add one sweep to each shard's durations, and publish the totals."""
        assert self._actors
        timings = []
        for index, (_, rows, compute_seconds, send_seconds) in enumerate(results):
            self._durations[index] += (
                compute_seconds,
                send_seconds,
                sweep_seconds - compute_seconds - send_seconds,
            )
            timings.append(
                [self._actors.get_worker_name(index), rows.shape[0], *self._durations[index].tolist()]
            )
        self._executor.publish(SweepsTimed(timings))

    def _run_on_all_shards(self, name: str, function: Callable[..., Any], *inputs: Handle) -> tuple[Any, ...]:
        """Return `function(shard, peers, *inputs)` for every shard, run as concurrent tasks."""
        actors = self._actors
        assert actors
        tasks = (actors.create_task(name, index, function, *inputs) for index in range(self._shard_count))
        return self._executor.fetch(*tasks)

    def _compute_objective(self, theta: Handle) -> Certificate:
        """Evaluate the objective at `theta` in one task, allowing for the shard on that task's worker."""
        resident_bytes = self._strategy.resident_bytes
        if self._actors:
            resident_bytes += self._shard_bytes
        evaluate = partial(_evaluate_primal, self._executor.context, resident_bytes)
        certificate: Certificate = self._executor.run_task("objective", evaluate, self._problem, theta)
        return certificate

    def _certify_gap(self, precision: sparse.csr_array, theta: Handle, max_gap: float) -> Certificate:
        """Certify a gap of at most `max_gap`. `theta` is the handle of `precision` on the workers."""
        if not self._actors:
            return Certificate()

        def compute_nu_bound() -> float:
            return float(self._run_on_all_shards("certify-shard", Shard.compute_nu, theta)[0])

        def estimate_squared_residual(stride: int) -> float:
            estimate = partial(Shard.estimate_squared_residual, stride=stride)
            return float(self._run_on_all_shards("estimate-gap", estimate, theta)[0])

        evaluate = partial(self._compute_objective, theta)
        max_gap = min(max_gap, 1 / MAX_CERTIFIABLE_GAP)
        try:
            return certify_gap(self._size, max_gap, estimate_squared_residual, compute_nu_bound, evaluate)
        except WorkerLostError:
            self._discard_shards()
            return Certificate()

    def evaluate_objective(self, precision: sparse.csr_array) -> Solution:
        return Solution(precision, self._compute_objective(self._executor.broadcast(precision)))

    def certify_any_gap(self, precision: sparse.csr_array, target: float) -> Solution:
        theta = self._executor.broadcast(precision)
        certificate = self._certify_gap(precision, theta, max_gap=np.inf)
        if certificate.objective == np.inf:
            certificate = self._compute_objective(theta)
        return Solution(precision, certificate)

    def certify_target(self, precision: sparse.csr_array, target: float) -> Solution:
        theta = self._executor.broadcast(precision)
        return Solution(precision, self._certify_gap(precision, theta, max_gap=target))
