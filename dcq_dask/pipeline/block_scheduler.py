"""Schedule the solves of a plan from the driver: first the blocks, then each component's refinement.

The top-level blocks' solutions form the block-diagonal precision matrix Θ̄, from which the refinements start.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import JobError, OutOfTimeError
from dcq_dask.core.events import Event, Status
from dcq_dask.execution.executor import Executor, Handle
from dcq_dask.linalg.sparse import assemble_blocks, extract_submatrix, make_identity
from dcq_dask.pipeline.block_tasks import BlockSolutions, SolveTasks, restore_definiteness
from dcq_dask.pipeline.checkpoints import SolveRecord, find_record
from dcq_dask.planning.plan import PACKED_BLOCK_SIZE, Block, Plan
from dcq_dask.problems.certificate import Certificate, Solution
from dcq_dask.problems.scaling import ProblemScaling
from dcq_dask.results.quality import Cut
from dcq_dask.solvers.distributed_descent.solver import DistributedDescentStrategy
from dcq_dask.solvers.loop import make_identity_solution, run_solver, select_best_solution
from dcq_dask.solvers.refinement_entry import RefinementEntry, RefinementRequest
from dcq_dask.store import Store

VARIABLES_PER_BATCH = 2048  # The target number of variables in a task that solves several small components.


def _make_batches(blocks: list[Block], slot_count: int) -> list[list[Block]]:
    """Group `blocks` into one list per task, largest first. Only small components share a task."""
    blocks = sorted(blocks, key=lambda block: (block.is_component, -block.size))
    small_blocks = [block for block in blocks if block.is_component and block.size <= PACKED_BLOCK_SIZE]
    other_blocks = blocks[: len(blocks) - len(small_blocks)]
    variable_count = sum(block.size for block in small_blocks)
    batch_count = min(len(small_blocks), max(slot_count, variable_count // VARIABLES_PER_BATCH))
    shared_batches = [small_blocks[index::batch_count] for index in range(batch_count)]
    return [[block] for block in other_blocks] + shared_batches


class AssembledSolution(NamedTuple):
    """The solution of a whole problem, in the input's units and order. Each field is one of `Result`."""

    precision: sparse.csr_array
    block_precision: sparse.csr_array  # Θ̄, before refinement.
    labels: Indices  # The block of each variable, or -1 if the variable is not modeled.
    cut: Cut
    known_objective: float  # The objective without the log-determinant term of the `unfactored` variables.
    unfactored: Indices  # The variables whose component was certified without computing log det Θ.
    gap: float
    status: Status
    loadings: Floats  # Of shape (n_variables, rank). It has no columns without latent factors.


class BlockScheduler:
    """Run the solves of a plan that the store does not already hold, and store each one when it converges."""

    def __init__(
        self,
        tasks: SolveTasks,
        executor: Executor,
        problem: Handle,
        plan: Plan,
        scaling: ProblemScaling,
        store: Store | None,
    ) -> None:
        self._tasks = tasks
        self._executor = executor
        self._store = store
        self._plan = plan
        self._scaling = scaling
        self._problem_handle = problem
        self._plan_handle = executor.broadcast(plan)
        self._blocks_by_name = {block.name: block for block in (*plan.components, *plan.top_level_blocks)}
        self.labels = scaling.scatter_rows(plan.labels, -1)
        self.solutions: BlockSolutions = {}
        self.checkpoints: dict[str, SolveRecord] = {}
        self._timed_out = False
        self._stored_block_precision = store.read_blocks(self.labels) if store else None
        if store:
            self._restore_solutions(store)

    def _restore_solutions(self, store: Store) -> None:
        """Fill `solutions` and `checkpoints` from the store's records and from its Θ̄."""
        records = store.read_records(store.problem)
        block_precision = None
        if self._stored_block_precision is not None:
            block_precision = self._scaling.to_problem_scale(self._stored_block_precision)
        for name, block in self._blocks_by_name.items():
            variables = self._plan.get_variables(block)
            if record := find_record(records, f"block-{name}", variables):
                self.solutions[name] = record.solution
            elif record := find_record(records, f"checkpoint-{name}", variables):
                self.checkpoints[name] = record
            elif block_precision is not None and not block.is_component:
                self.solutions[name] = Solution(extract_submatrix(block_precision, variables))

    def _record_solutions(self, solutions: BlockSolutions) -> None:
        """Add `solutions` to `self.solutions`, and write the converged ones to the store."""
        self.solutions |= solutions
        for name, solution in solutions.items():
            if self._store and solution.status == "converged":
                variables = self._plan.get_variables(self._blocks_by_name[name])
                self._store.write_record(*SolveRecord.from_solution(name, solution, variables))

    @contextmanager
    def _suppress_timeout(self) -> Iterator[None]:
        """Catch `OutOfTimeError` and record it, so that the solutions so far can still be assembled."""
        try:
            yield
        except OutOfTimeError:
            self._timed_out = True

    def _get_best_solution(self, block: Block) -> Solution:
        """Return the solution of `block` or, if a timeout left none with a finite objective, a fallback.

        The fallback is the block-diagonal matrix of the children's solutions, or the identity for a leaf.
        """
        solution = self.solutions.get(block.name)
        if solution and (solution.certificate.objective < np.inf or not self._timed_out):
            return solution
        if not block.children:
            return make_identity_solution(block.size)
        child_solutions = [self._get_best_solution(child) for child in block.children]
        certificate = Certificate(sum(child.certificate.objective for child in child_solutions))
        precision = sparse.block_diag([child.precision for child in child_solutions], "csr")
        if block.name in self._plan.color_orders:
            precision = extract_submatrix(precision, self._plan.color_orders[block.name])
        return Solution(precision, certificate, status="time_limit")

    def _assemble_precision(self, blocks: Sequence[Block]) -> sparse.csr_array:
        """Return the precision matrix of `blocks` and the isolated variables, in input units and order."""
        plan = self._plan
        entries = [(plan.get_variables(block), self._get_best_solution(block).precision) for block in blocks]
        if len(plan.isolated_variables):
            entries.append((plan.isolated_variables, make_identity(len(plan.isolated_variables))))
        return self._scaling.to_input_scale(assemble_blocks(entries, len(plan.order)))

    def _load_checkpoint(self, component: Block) -> Handle:
        """Return a handle to the checkpointed Θ, made positive definite if the solver requires that."""
        precision = self._executor.broadcast(self.checkpoints[component.name].precision)
        strategy = self._plan.distributed_refinements.get(component.name)
        if strategy and not strategy.requires_definite_start:
            return precision
        return self._executor.create_task("read-checkpoint", restore_definiteness, precision)

    def _create_refinement_task(self, component: Block, start: Handle) -> Handle:
        is_global_start = component.name in self.checkpoints
        function = partial(self._tasks.refine_component, component, is_global_start)
        return self._executor.create_task("refine", function, self._problem_handle, self._plan_handle, start)

    def _solve_blocks(self, init: Handle, dual_cache: Handle) -> sparse.csr_array:
        """Solve the unsolved top-level blocks and return Θ̄. With a store, Θ̄ is written and read back."""
        plan = self._plan
        executor = self._executor
        store = self._store

        def create_solve_task(batch: list[Block]) -> Handle:
            child_tasks = [create_solve_task([child]) for child in batch[0].children]
            return executor.create_task(
                "solve-block",
                partial(self._tasks.solve_blocks, batch),
                self._problem_handle,
                self._plan_handle,
                init,
                dual_cache,
                *child_tasks,
                spread=len(plan.top_level_blocks) > 1,  # A single block runs on the worker with its input.
            )

        unsolved = [block for block in plan.top_level_blocks if block.name not in self.solutions]
        resumable_names = self.checkpoints.keys() - plan.distributed_refinements
        resumable = [block for block in unsolved if block.name in resumable_names]
        unstarted = [block for block in unsolved if block.name not in resumable_names]
        with self._suppress_timeout():
            batches = _make_batches(unstarted, executor.capacity.slot_count)
            resumed_tasks = (
                self._create_refinement_task(block, self._load_checkpoint(block)) for block in resumable
            )
            executor.fetch(*map(create_solve_task, batches), *resumed_tasks, on_result=self._record_solutions)
        if not store:
            return self._assemble_precision(plan.top_level_blocks)
        if self._stored_block_precision is None or unsolved:
            store.write_blocks(self._assemble_precision(plan.top_level_blocks), self.labels)
            names = [f"block-{block.name}" for block in plan.top_level_blocks if not block.is_component]
            store.remove_records(names)
        block_precision = store.read_blocks(self.labels)
        if block_precision is None:
            raise JobError(f"The blocks that were just written to {store.location} cannot be read back.")
        return block_precision

    def _refine_distributed(
        self, component: Block, strategy: RefinementEntry, start: sparse.csr_array
    ) -> None:
        """Refine `component` with a solver whose loop runs in the driver and whose steps are tasks.

        If it stalls, a single task continues from its iterate where memory allows, and otherwise the
        distributed descent solver does, if `strategy` permits that and it fits in memory.
        """
        plan = self._plan
        executor = self._executor
        clock = executor.context.clock
        control, history = self._tasks.build_control(component, plan, executor.publish)
        control.should_stop = clock.is_expired
        seed = self._tasks.settings.random_state
        request = RefinementRequest(
            executor, self._problem_handle, plan.get_variables(component), control.target_gap, seed
        )

        def run_strategy(entry: RefinementEntry, start: sparse.csr_array) -> Solution:
            solver = entry.build(request, start)
            if checkpoint := self.checkpoints.get(component.name):
                solver.must_link_pairs = checkpoint.arrays["watched"]
            with closing(solver):
                if clock.is_expired():
                    solution = make_identity_solution(component.size)
                else:
                    solution = run_solver(solver, control)
                # An objective that lacks log det Θ cannot be compared with another.
                if solution.status != "converged" and not solution.certificate.lacks_log_det:
                    initial_solution = solver.evaluate_objective(start)
                    alternatives = [] if initial_solution.certificate.lacks_log_det else [initial_solution]
                    solution = select_best_solution([solution, *alternatives], solution.status)
            self._record_solutions({component.name: solution._replace(history=tuple(history))})
            return solution

        solution = run_strategy(strategy, start)
        if solution.status != "stalled":
            return
        resident_bytes = plan.problem_bytes + plan.precision_bytes
        fallback = DistributedDescentStrategy(component.size, plan.dtype, resident_bytes, stores_weights=True)
        # A single task is preferred, because it can also fall back to float64 and to QUIC.
        if single_task_plan := plan.with_single_task_refinement(component):
            solution = executor.run_task(
                "refine",
                partial(self._tasks.refine_component, component, True),
                self._problem_handle,
                executor.broadcast(single_task_plan),
                executor.broadcast(solution.precision),
            )[component.name]
            self._record_solutions({component.name: solution._replace(history=(*history, *solution.history))})
        elif strategy.falls_back_to_spread and fallback.fits_in_memory(executor.capacity):
            run_strategy(fallback, solution.precision)

    def _refine_components(self, block_precision: sparse.csr_array) -> list[Solution]:
        """Refine each unconverged component from Θ̄ or its checkpoint. Return every component's solution."""
        plan = self._plan
        executor = self._executor
        converged_names = {
            name for name, solution in self.solutions.items() if solution.status == "converged"
        }
        components = [
            component
            for component in plan.components_to_refine
            if component.name not in converged_names and not self._timed_out
        ]
        scaled_block_precision = self._scaling.to_problem_scale(block_precision) if components else None

        def get_start_handle(component: Block) -> Handle:
            if component.name in self.checkpoints:
                return self._load_checkpoint(component)
            return executor.broadcast(
                extract_submatrix(scaled_block_precision, plan.get_variables(component))
            )

        with self._suppress_timeout():
            tasks = [
                self._create_refinement_task(component, get_start_handle(component))
                for component in components
                if component.name not in plan.distributed_refinements
            ]
            executor.fetch(*tasks, on_result=self._record_solutions)
            for component in components:
                if component.name in plan.distributed_refinements:
                    strategy = plan.distributed_refinements[component.name]
                    self._refine_distributed(
                        component, strategy, executor.fetch(get_start_handle(component))[0]
                    )
        return [self._get_best_solution(component) for component in plan.components]

    def _compute_status(self, solutions: list[Solution], gap: float) -> Status:
        """Return "converged" if the total `gap` meets the target, or else the first other status."""
        if gap <= self._tasks.settings.tol * len(self._plan.order):
            return "converged"
        for solution in solutions:
            if solution.status != "converged":
                return solution.status
        return "converged" if solutions else "time_limit"

    def run(self, init: sparse.csr_array | None, dual_cache: Handle) -> AssembledSolution:
        """Solve and refine all blocks. `init` is an optional starting Θ, in the input's units."""
        plan = self._plan
        scaling = self._scaling
        start = None if init is None else self._executor.broadcast(scaling.to_problem_scale(init))
        block_precision = self._solve_blocks(start, dual_cache)
        solutions = self._refine_components(block_precision)

        gap = float(sum(solution.certificate.gap for solution in solutions)) if plan.is_screened else np.inf
        loadings = np.empty((len(plan.order), 0))
        if solutions and solutions[0].loadings is not None:  # A latent problem has a single component.
            loadings = solutions[0].loadings[np.argsort(plan.get_variables(plan.components[0]))]
        is_unfactored = np.zeros(len(plan.order), bool)
        for component, solution in zip(plan.components, solutions, strict=True):
            is_unfactored[plan.get_variables(component)] = solution.certificate.lacks_log_det
        objective = sum(solution.certificate.objective for solution in solutions)
        objective += len(plan.isolated_variables)  # Each contributes 1 on the unit-variance scale.
        objective += scaling.objective_offset
        objective += 2 * float(np.log(scaling.factors[is_unfactored]).sum())
        if plan.components_to_refine:
            precision = self._assemble_precision(plan.components)
        else:
            precision = block_precision.copy()
        return AssembledSolution(
            precision=precision,
            block_precision=block_precision,
            labels=self.labels,
            cut=plan.cut,
            known_objective=objective,
            unfactored=scaling.modeled_indices[is_unfactored],
            gap=gap,
            status=self._compute_status(solutions, gap),
            loadings=scaling.scatter_rows(scaling.factors[:, None] * loadings, 0),
        )

    @property
    def events(self) -> list[Event]:
        """The iteration events of all solves, in chronological order."""
        events = (event for solution in self.solutions.values() for event in solution.history)
        return sorted(events, key=attrgetter("seconds"))
