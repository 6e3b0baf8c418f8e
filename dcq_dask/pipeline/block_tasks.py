"""The worker tasks that solve blocks.

Each task takes its fixed arguments first, for use with `partial`, and then the values of other tasks.
"""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from scipy import sparse

from dcq_dask.core.events import ACTIVITY_INTERVAL_SECONDS, Event, Stage
from dcq_dask.core.options import Settings
from dcq_dask.core.resources import NEGLIGIBLE_BYTES, Capacity
from dcq_dask.core.threads import ThreadPool, acquire_solve_lock
from dcq_dask.core.validation import make_positive_check
from dcq_dask.execution.executor import TaskContext
from dcq_dask.linalg.cholesky import factorize_sparse
from dcq_dask.linalg.sparse import extract_submatrix, make_identity
from dcq_dask.pipeline.checkpoints import SolveRecord
from dcq_dask.planning.plan import Block, Plan
from dcq_dask.problems.base import Problem, SweepMode
from dcq_dask.problems.certificate import Certificate, Solution
from dcq_dask.solvers.dual_storage import PRECISION_ENTRY_BYTES, DualCache
from dcq_dask.solvers.entry import InitialIterate
from dcq_dask.solvers.fallback import FallbackSolver
from dcq_dask.solvers.loop import SolveControl, Solver, iter_shrunk_precisions
from dcq_dask.solvers.registry import select_solvers

# A stored fit records its objective if the Cholesky factor fills at most this fraction of the matrix. The
# factorization then costs no more than a few sweeps.
MAX_FILL_WITH_STORE = 0.04
CHECKPOINT_SECONDS = 1.0  # The default minimum interval between two checkpoints of a solve in one task.
CHECKPOINT_FRACTION = 0.03  # By default, checkpoints also take at most this fraction of a solve's time.

BlockSolutions = dict[str, Solution]  # By block name.


def _require_solution_memory(capacity: Capacity, resident_bytes: int, edge_count: int) -> None:
    """Raise `TooLargeError` if a solution with `edge_count` edges does not fit beside `resident_bytes`.

    A plan only estimates the edge count, so this check runs during the solve.
    """
    solution_bytes = 2 * edge_count * PRECISION_ENTRY_BYTES
    if solution_bytes > NEGLIGIBLE_BYTES:
        description = f"A solution with {edge_count:,} edges"
        capacity.require_memory(resident_bytes + solution_bytes, description, "raise alpha")


def restore_definiteness(checkpoint: sparse.csr_array) -> sparse.csr_array:
    """Return the least shrunk version of `checkpoint` that is positive definite, or else the identity."""
    for candidate in iter_shrunk_precisions(checkpoint):
        if factorize_sparse(candidate):
            return candidate
    return make_identity(checkpoint.shape[0])


class CheckpointSchedule(NamedTuple):
    """When a solve in one task writes a checkpoint."""

    min_interval: float  # In seconds.
    max_time_fraction: float

    @staticmethod
    def from_config() -> "CheckpointSchedule":
        """Return the default schedule, or the fixed interval in Dask's setting `dcq.checkpoint-interval`."""
        import dask.config

        interval = dask.config.get("dcq.checkpoint-interval", None)
        if interval is None:
            return CheckpointSchedule(CHECKPOINT_SECONDS, CHECKPOINT_FRACTION)
        return CheckpointSchedule(make_positive_check(0.0)("dcq.checkpoint-interval", interval), math.inf)

    def compute_next_time(self, start_time: float) -> float:
        """Return when the next checkpoint is due, given that one began at `start_time` and has just ended."""
        duration = time.monotonic() - start_time
        return start_time + max(self.min_interval, duration / self.max_time_fraction)


@dataclass(frozen=True)
class SolveTasks:
    """The solve tasks of one fit, with the settings that they share."""

    context: TaskContext
    settings: Settings
    checkpoint_schedule: CheckpointSchedule | None  # None without a store.
    quiet: bool  # If true, events are recorded in the history, and only a periodic notice is published.

    def build_control(
        self, block: Block, plan: Plan, publish: Callable[..., Any]
    ) -> tuple[SolveControl, list[Event]]:
        """Return the control for one solve of `block`, and the list to which it appends its events.

        The control passes events and checkpoints to `publish`. The list starts with iteration 0.
        """
        is_distributed = block.name in plan.distributed_refinements
        stage: Stage = "refine" if block.is_component and (block.children or is_distributed) else "blocks"
        target_gap = block.size * (self.settings.tol if block.is_component else self.settings.block_tol)
        history: list[Event] = []
        last_report_seconds = self.context.clock.get_elapsed_seconds()
        schedule = self.checkpoint_schedule
        next_checkpoint_time = schedule.compute_next_time(time.monotonic()) if schedule else math.inf

        def report_iteration(certificate: Certificate, edge_count: int) -> None:
            nonlocal last_report_seconds
            is_certified = bool(certificate.gap <= target_gap)
            event = Event(
                stage,
                block=block.name,
                size=block.size,
                iteration=len(history),
                seconds=self.context.clock.get_elapsed_seconds(),
                gap=float(certificate.gap if is_certified else certificate.estimate),
                proven=is_certified,
                target=target_gap,
                edges=int(edge_count),  # Dask cannot publish a NumPy integer.
                objective=math.inf if certificate.lacks_log_det else float(certificate.objective),
            )
            history.append(event)
            if not self.quiet:
                publish(event)
            elif event.seconds > last_report_seconds + ACTIVITY_INTERVAL_SECONDS:
                last_report_seconds = event.seconds
                detail = f"{block.size:,} variables, iteration {event.iteration}, gap {event.gap:.1e}"
                publish(Event("activity", seconds=event.seconds, detail=f"Solving {detail}"))

        def publish_checkpoint(solver: Solver) -> None:
            nonlocal next_checkpoint_time
            if not (schedule and block.is_component):
                return
            start_time = time.monotonic()
            if start_time < next_checkpoint_time and not is_distributed:
                return
            record = SolveRecord.from_precision(
                f"checkpoint-{block.name}",
                solver.get_precision(),
                variables=plan.get_variables(block),
                iteration=len(history) - 1,
                watched=solver.must_link_pairs,
            )
            publish(record, is_large=True)
            next_checkpoint_time = schedule.compute_next_time(start_time)

        report_iteration(Certificate(), 0)
        control = SolveControl(
            target_gap, self.settings.max_iter, self.context.should_stop, report_iteration, publish_checkpoint
        )
        return control, history

    def _choose_max_fill(self, problem: Problem, block: Block) -> float:
        """Return the largest fill of the Cholesky factor at which a certificate still computes log det Θ."""
        # A primal solver reports the objective, and a parent block sums its children's objectives.
        if select_solvers(problem, self.settings.solver)[0].is_primal or not block.is_component:
            return 1.0
        return MAX_FILL_WITH_STORE if self.checkpoint_schedule else 0.0

    def _solve_block(
        self,
        problem: Problem,
        plan: Plan,
        block: Block,
        start: InitialIterate | None,
        dual_cache: DualCache | None,
    ) -> Solution:
        """Solve the restriction of `problem` to `block`. An exclusive block uses all the worker's threads."""
        capacity = self.context.local_capacity
        with (
            acquire_solve_lock() if block.is_exclusive else nullcontext(),
            ThreadPool(capacity.threads_per_worker if block.is_exclusive else 1) as pool,
        ):
            control, history = self.build_control(block, plan, self.context.publish)
            resident_bytes = plan.problem_bytes + plan.estimate_solve_bytes(block)
            control.check_memory = partial(_require_solution_memory, capacity, resident_bytes)
            subproblem = problem.take(plan.get_variables(block))
            sweep_mode: SweepMode = "multicolor" if block.name in plan.color_orders else "sequential"
            max_fill = self._choose_max_fill(subproblem, block)
            subproblem = replace(subproblem, max_fill=max_fill, sweep_mode=sweep_mode)
            storage = plan.covariance_storage if plan.is_compact(block) else "dense"
            solver = FallbackSolver(
                subproblem, self.settings.solver, control, pool, capacity, dual_cache, storage
            )
            return solver.run(start)._replace(history=tuple(history))

    def solve_blocks(
        self,
        blocks: list[Block],
        problem: Problem,
        plan: Plan,
        init: sparse.csr_array | None,
        dual_cache: DualCache | None,
        *children: BlockSolutions,
    ) -> BlockSolutions:
        """Solve leaf `blocks` from `init`, or a single parent block from the solutions of its `children`."""
        child_solutions = [solution for child in children for solution in child.values()]
        solutions = {}
        for block in blocks:
            start = None
            if child_solutions:
                precision = sparse.block_diag([child.precision for child in child_solutions], "csr")
                start = InitialIterate(precision, is_global=False)
            elif init is not None:
                start = InitialIterate(extract_submatrix(init, plan.get_variables(block)), is_global=True)
            if block.name in plan.distributed_refinements:
                # The block has no clusters and is solved by its refinement, so its part of Θ̄ is its start.
                precision = start.precision if start else make_identity(block.size)
                solutions[block.name] = Solution(precision, status="max_iter")
            else:
                solution = self._solve_block(problem, plan, block, start, dual_cache)
                child_events = tuple(event for child in child_solutions for event in child.history)
                solutions[block.name] = solution._replace(history=solution.history + child_events)
        return solutions

    def refine_component(
        self, component: Block, is_global_start: bool, problem: Problem, plan: Plan, start: sparse.csr_array
    ) -> BlockSolutions:
        """Solve `component` in one task. `is_global_start` is false if `start` is block-diagonal."""
        initial_iterate = InitialIterate(start, is_global_start)
        return {component.name: self._solve_block(problem, plan, component, initial_iterate, None)}
