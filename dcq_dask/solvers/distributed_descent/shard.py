"""The actor that holds one worker's shard of W.

Its methods other than `deliver_message` run as tasks, on all shards at the same time.
"""

import time
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.threads import ThreadPool
from dcq_dask.execution.communicator import ActorCommunicator
from dcq_dask.execution.executor import Peer, TaskContext
from dcq_dask.problems.base import Problem
from dcq_dask.problems.graphical_lasso import compute_nu, compute_squared_residual
from dcq_dask.solvers.dual_storage import CovarianceStorage
from dcq_dask.solvers.multicolor.constraints import PanelConstraints
from dcq_dask.solvers.multicolor.sweeper import MulticolorSweeper, SweepParameters, SweepReport


class ShardSweep(NamedTuple):
    """The result of one shard's part of a sweep."""

    report: SweepReport
    precision_rows: sparse.csr_array  # The shard's rows of Θ from its lassos, not symmetrized.
    compute_seconds: float
    send_seconds: float


class Shard:
    """Shard `rank` of `shard_count`: a range of the panels of W, and the lassos of their variables."""

    def __init__(self, context: TaskContext, rank: int, shard_count: int, problem: Problem) -> None:
        self._context = context
        self._problem = problem
        self._communicator = ActorCommunicator(rank, shard_count)
        self._pool = ThreadPool(context.local_capacity.threads_per_worker)

    def deliver_message(self, *arguments: Any) -> None:
        """Receive a message from another shard."""
        self._communicator.deliver_message(*arguments)

    def initialize(
        self, peers: list[Peer], start: sparse.csr_array, dtype: np.dtype[Any], storage: CovarianceStorage
    ) -> None:
        """Allocate and fill the shard. The lassos start from the rows of the precision `start`."""
        self._communicator.peers = peers
        constraints = PanelConstraints(self._problem, dtype, storage, self._communicator, self._pool)
        self.sweeper = MulticolorSweeper(constraints.dual, constraints, start, self._pool)

    def sweep(self, _: list[Peer], parameters: SweepParameters) -> ShardSweep:
        communicator = self._communicator
        communicator.send_seconds = communicator.wait_seconds = 0.0
        start_time = time.perf_counter()
        report = self.sweeper.sweep(parameters, self._context.should_stop)
        rows = self.sweeper.get_precision_rows()
        exchange_seconds = communicator.send_seconds + communicator.wait_seconds
        compute_seconds = time.perf_counter() - start_time - exchange_seconds
        return ShardSweep(report, rows, compute_seconds, communicator.send_seconds)

    def estimate_squared_residual(self, _: list[Peer], precision: sparse.csr_array, stride: int) -> float:
        """Return an estimate of ν² from one panel in every `stride`."""
        return compute_squared_residual(self.sweeper.dual, precision, self._pool, stride)

    def compute_nu(self, _: list[Peer], precision: sparse.csr_array) -> float:
        """Return a bound on ν for the feasible projection of W."""
        return compute_nu(self._problem, self.sweeper.dual, precision, self._pool)
