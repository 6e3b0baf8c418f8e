"""`FitPipeline`: run the stages of one fit from the driver, from reading the input to the result."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from operator import methodcaller
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core.errors import OutOfTimeError
from dcq_dask.core.events import Event, PartitionPlanned, Stage
from dcq_dask.covariance.estimate import Estimate, Summary
from dcq_dask.covariance.mode import Mode
from dcq_dask.execution.executor import Clock, Executor, Handle
from dcq_dask.execution.network import measure_network
from dcq_dask.pipeline.block_scheduler import AssembledSolution, BlockScheduler
from dcq_dask.pipeline.block_tasks import CheckpointSchedule, SolveTasks
from dcq_dask.pipeline.covariance_tasks import read_input
from dcq_dask.pipeline.fast_path import can_use_fast_path, has_uniform_penalty, solve_fast_path
from dcq_dask.pipeline.job import Job
from dcq_dask.pipeline.problem_builder import build_problem, compute_problem_scaling
from dcq_dask.pipeline.quality_assessment import attach_quality
from dcq_dask.pipeline.weighting_settings import WeightingChoice
from dcq_dask.planning.plan import Plan
from dcq_dask.planning.planner import make_plan, screen_shard
from dcq_dask.planning.screening import count_panels
from dcq_dask.planning.strategy_selection import MIN_SPREAD_SIZE
from dcq_dask.problems.base import Problem, sample_penalty
from dcq_dask.problems.null_model import PenaltySample
from dcq_dask.problems.penalty import UniformPenalty
from dcq_dask.problems.scaling import ProblemScaling
from dcq_dask.results.result import Result
from dcq_dask.results.selection import Selection
from dcq_dask.store import Store

_RESULT_FIELDS = {result_field.name for result_field in fields(Result)}


@dataclass(frozen=True)
class FitPipeline:
    """A job whose input has been read. Its estimate and its problem stay on the workers, as handles."""

    job: Job
    executor: Executor
    estimate: Handle
    summary: Summary
    leading_mode: Mode | None = None  # If this is None, results get no `quality`.
    store: Store | None = None
    quiet: bool = True  # If true, events are recorded in `history` but not published.
    history: list[Event] = field(default_factory=list)

    @staticmethod
    def from_job(
        job: Job,
        executor: Executor,
        store: Store | None = None,
        assess: bool = True,
        fingerprint: bool = False,
    ) -> "FitPipeline":
        """Read the job's input, and return a pipeline that publishes its events.

        With `assess`, compute the leading mode, so that results get a `quality`. With `fingerprint` or a
        `store`, compute a digest of the input.
        """
        start_event = Event("prepare", seconds=executor.context.clock.get_elapsed_seconds())
        executor.publish(start_event)
        estimate, summary = read_input(job, executor, fingerprint or store is not None)
        mode = None
        if assess and summary.size:
            mode = executor.run_task("leading-mode", Estimate.compute_leading_mode, estimate)
        return FitPipeline(job, executor, estimate, summary, mode, store, quiet=False, history=[start_event])

    @property
    def clock(self) -> Clock:
        return self.executor.context.clock

    def with_job_changes(self, start: sparse.csr_array | None = None, **changes: Any) -> "FitPipeline":
        """Return a pipeline whose job has the field values `changes`, and the warm start `start` if any.

        It shares this pipeline's estimate, store and history.
        """
        return replace(self, job=replace(self.job, **changes).with_warm_start(start))

    def without_reporting(self, assess: bool = False) -> "FitPipeline":
        """Return a quiet pipeline without a store. Its results get a `quality` only with `assess`."""
        leading_mode = self.leading_mode if assess else None
        return FitPipeline(self.job, self.executor, self.estimate, self.summary, leading_mode)

    def record_event(self, stage: Stage, **event_fields: Any) -> None:
        """Append a timestamped event to `history`, and publish it unless the pipeline is quiet."""
        event = Event(stage, seconds=self.clock.get_elapsed_seconds(), **event_fields)
        self.history.append(event)
        if not self.quiet:
            self.executor.publish(event)

    @cached_property
    def scaling(self) -> ProblemScaling:
        return compute_problem_scaling(self.summary, self.job.alpha, self.job.variables, self.job.settings)

    @cached_property
    def problem(self) -> Handle:
        """A handle to the job's `Problem`, which the first access builds and persists on the workers."""
        job = self.job
        executor = self.executor
        function = partial(
            build_problem,
            self.scaling,
            job.edge_weights,
            job.variables,
            job.settings,
            self.summary.degrees_of_freedom,
        )
        task = executor.create_task("standardize", function, self.estimate, executor.broadcast(job.alpha))
        return executor.persist(task)[0]

    def sample_penalties(self) -> PenaltySample:
        """Return the penalty weights of a sample of the pairs, from which false edges are estimated."""
        return self.executor.run_task("sample-weights", Problem.sample_penalty_weights, self.problem)

    def evaluate_objective(self, result: Result) -> float:
        """Return the objective of the job's problem at the precision matrix and loadings of `result`."""
        scaling = self.scaling
        precision = scaling.to_problem_scale(result.precision)
        loadings = result.loadings[scaling.modeled_indices] / scaling.factors[:, None]
        compute_objective = methodcaller("compute_objective", precision, loadings)
        return self.executor.run_task("objective", compute_objective, self.problem) + scaling.objective_offset

    def build_graph_shards(self, problem: Handle, size: int) -> tuple[int, list[Handle]]:
        """Return the number of task slots to plan for, and the tasks that threshold the covariance.

        With a store, the slot count is the stored one, so that a resumed fit gets the same plan.
        """
        executor = self.executor
        capacity = executor.capacity
        self.record_event("plan")
        slot_count = self.store.slots if self.store else capacity.slot_count
        shard_count = max(min(slot_count, count_panels(size) // 3), 1)
        shards = [
            executor.create_task(
                "threshold-tiles", partial(screen_shard, capacity, index, shard_count), problem, spread=True
            )
            for index in range(shard_count)
        ]
        return slot_count, shards

    def build_plan(self) -> Plan:
        """Split the problem into the components of its thresholded graph, and those into blocks."""
        capacity = self.executor.capacity
        if self.job.settings.refine == "auto" and self.summary.size >= MIN_SPREAD_SIZE:
            capacity = replace(capacity, network=measure_network(self.executor))
        slot_count, shards = self.build_graph_shards(self.problem, self.summary.size)
        has_warm_start = self.job.init is not None
        function = partial(make_plan, self.job.settings, capacity, slot_count, has_warm_start)
        return self.executor.run_task("screen-and-cluster", function, self.problem, *shards)

    def build_plan_with_scaling(self) -> Plan:
        """Return the plan. If it needs more workers and the cluster provides them, plan again with those."""
        plan = self.build_plan()
        worker_count = plan.required_worker_count or 0
        if worker_count > plan.capacity.worker_count and self.executor.request_workers(worker_count):
            return self.build_plan()
        return plan

    def try_fast_path(self) -> Result | None:
        """Fit a small, quiet job without a plan, which would cost more than the solve.

        Return None if the job does not qualify, the time limit has passed, or the solve does not converge.
        """
        job = self.job
        if (
            not (self.quiet and can_use_fast_path(job, self.summary, bool(self.leading_mode)))
            or self.clock.is_expired()
        ):
            return None
        size = self.summary.size
        function = partial(solve_fast_path, job.alpha, job.settings, self.scaling)
        problem = None if has_uniform_penalty(job) else self.problem
        output = self.executor.run_task("solve-block", function, self.estimate, problem)
        if output is None:
            return None
        solution, iteration_count, volume = output
        result = self.build_result(**solution._asdict())
        self.record_event(
            "blocks",
            block="0",
            size=size,
            iteration=iteration_count,
            proven=True,
            gap=solution.gap,
            target=size * job.settings.tol,
            edges=result.n_edges,
        )
        factors = self.scaling.diagonal**-0.5
        return self._attach_quality(
            result, volume, lambda: sample_penalty(UniformPenalty(float(job.alpha), factors), size)
        )

    def fit(self) -> Result:
        """Plan and solve the job. The store is not written until the plan passes its memory check."""
        if result := self.try_fast_path():
            return result
        try:
            plan = self.build_plan_with_scaling()
            plan.require_memory()
        except OutOfTimeError:
            plan = Plan.make_unscreened(self.summary.size, self.executor.capacity)
        if self.store:
            self.store.begin(self.job.compute_problem_key())
            if self.job.search and self.job.selection:
                self.store.write_selection(self.job.selection)
        return self.solve(plan)

    def run_solves(
        self, plan: Plan, problem: Handle, scaling: ProblemScaling, dual_cache: Handle = None
    ) -> AssembledSolution:
        """Run the solves of `plan` that the store does not hold, and add their events to `history`."""
        executor = self.executor
        checkpoint_schedule = CheckpointSchedule.from_config() if self.store else None
        tasks = SolveTasks(executor.context, self.job.settings, checkpoint_schedule, self.quiet)
        scheduler = BlockScheduler(tasks, executor, problem, plan, scaling, self.store)
        if scheduler.solutions or scheduler.checkpoints:
            iterations = [int(record.arrays["iteration"]) for record in scheduler.checkpoints.values()]
            self.record_event("resume", size=len(scheduler.solutions), iteration=max(iterations, default=0))
        if executor.is_remote and not self.quiet:
            executor.publish(self._describe_partition(plan, scheduler))
        self.record_event("blocks")
        with ExitStack() as stack:
            if plan.distributed_refinements:
                stack.enter_context(executor.reserve_memory(plan.capacity.worker_count, plan.peak_bytes))
            solution = scheduler.run(self.job.init, dual_cache)
        self.history.extend(scheduler.events)
        return solution

    def solve(self, plan: Plan, dual_cache: Handle = None) -> Result:
        """Solve the job's problem by `plan`. `dual_cache` is a handle to a path's `DualCache`, if any."""
        solution = self.run_solves(plan, self.problem, self.scaling, dual_cache)
        result = self.build_result(**solution._asdict())
        return self._attach_quality(result, float(plan.weighted_degrees.sum()), self.sample_penalties)

    def build_result(self, **solution_fields: Any) -> Result:
        """Return a result, without quality or history, from the fields of an `AssembledSolution`."""
        job = self.job
        selection = job.selection
        if not selection and isinstance(job.alpha, float):
            selection = Selection.from_fixed_alpha(job.alpha)
        summary_fields = {name: value for name, value in vars(self.summary).items() if name in _RESULT_FIELDS}
        return Result(
            alpha=job.alpha,
            selection=selection and WeightingChoice.from_record(job.settings).record_in(selection),
            quality=None,
            variables=job.variables,
            edge_weights=job.edge_weights,
            reading=job.reading,
            as_read=job.as_read,
            sources=job.sources,
            from_covariance=job.is_covariance,
            settings=job.settings,
            history=(),
            **summary_fields,
            **solution_fields,
        )

    def _attach_quality(
        self, result: Result, volume: float, sample_penalties: Callable[[], PenaltySample]
    ) -> Result:
        if not self.leading_mode:
            return result
        return attach_quality(
            result, self.leading_mode, self.summary.degrees_of_freedom, self.scaling, volume, sample_penalties
        )

    def finalize_result(self, result: Result) -> Result:
        """Record the "done" event, and return `result` with the complete history."""
        self.record_event("done")
        return replace(result, history=tuple(self.history))

    def _describe_partition(self, plan: Plan, scheduler: BlockScheduler) -> PartitionPlanned:
        """Return the message from which the dashboard draws the blocks of `plan`."""
        variables = self.job.variables
        blocks = [
            block for component in plan.components for block in (component, *component.iter_descendants())
        ]
        coordinates = variables.get_map_coordinates()
        labels = scheduler.labels.reshape(variables.count, -1)  # A joint fit has a column for each group.
        group_count = labels.shape[1]
        selection = self.job.selection
        return PartitionPlanned(
            block_sizes={block.name: block.size // group_count for block in blocks},
            target_gap=self.job.settings.tol * len(plan.order),
            restored_blocks=list(scheduler.solutions),
            cells=coordinates and np.array([*coordinates, labels[:, 0]], "<f4").tobytes(),
            is_geographic=bool(variables.geographic),
            is_last_solve=not self.job.settings.adaptive or bool(selection and selection.second_alpha),
        )
