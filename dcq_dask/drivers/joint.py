"""A joint fit: solve all groups as one stacked problem, and split the solution into one result per group."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.errors import OutOfTimeError
from dcq_dask.core.events import Event, JobFinished
from dcq_dask.drivers.run import Driver
from dcq_dask.linalg.sparse import assemble_blocks, extract_submatrix
from dcq_dask.model_selection.joint_search import JointNullModel, select_joint_penalties
from dcq_dask.model_selection.search import SearchResult
from dcq_dask.pipeline.block_scheduler import AssembledSolution
from dcq_dask.pipeline.joint_stacking import GroupStack, make_joint_plan
from dcq_dask.pipeline.quality_assessment import attach_quality
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.pipeline.weighting_settings import WeightingChoice, get_given_choice
from dcq_dask.planning.plan import Plan
from dcq_dask.problems.graphical_lasso import MIN_FACTOR_FREE_SIZE
from dcq_dask.problems.joint.problem import JointProblem
from dcq_dask.results import final_status
from dcq_dask.results.joint import Joint, Terms
from dcq_dask.results.result import Result
from dcq_dask.results.selection import Selection
from dcq_dask.store import Store


class _StackedSolution(NamedTuple):
    """The solution of all groups, and the terms of its objective that depend on the data."""

    solution: AssembledSolution
    linear_terms: list[float]  # By group, its objective without the log-determinant.
    coupling_term: float  # The term that beta multiplies.


def _solve_stacked(pipelines: Sequence[FitPipeline], terms: Terms, selection: Selection) -> _StackedSolution:
    """Build, plan and solve the groups' stacked problem, with the first pipeline's store and history."""
    primary = pipelines[0]
    executor = primary.executor
    stack = GroupStack([pipeline.summary for pipeline in pipelines])
    estimates = [pipeline.estimate for pipeline in pipelines]
    weighting = stack.build_weighting(terms, primary.job.settings, primary.job.variables)
    (problem,) = executor.persist(
        executor.create_task("standardize", partial(stack.build_problem, terms, weighting), *estimates)
    )
    try:
        slot_count, shards = primary.build_graph_shards(
            executor.create_task("pool-groups", JointProblem.make_pooled_problem, problem),
            len(stack.modeled_indices),
        )
        planner = partial(make_joint_plan, primary.job.settings, executor.capacity, slot_count)
        plan = executor.run_task("screen-and-cluster", planner, problem, *shards)
        plan.require_memory()
    except OutOfTimeError:
        plan = Plan.make_unscreened(len(stack.scaling.modeled_indices), executor.capacity)
    if primary.store:
        primary.store.begin(repr(terms), "joint")
        primary.store.write_selection(selection)
    solution = primary.run_solves(plan, problem, stack.scaling)
    precision = executor.broadcast(stack.scaling.to_problem_scale(solution.precision))
    linear_terms, coupling_term = executor.run_task(
        "objective", JointProblem.split_linear_terms, problem, precision
    )
    return _StackedSolution(solution, linear_terms, coupling_term / stack.median_std**2)


def _extract_result(
    pipeline: FitPipeline, group_index: int, terms: Terms, stacked: _StackedSolution, false_edge_rate: float
) -> Result:
    """Return one group's result, with the objective of a single fit at its alpha and the joint gap."""
    solution = stacked.solution
    summary = pipeline.summary
    modeled_indices = summary.modeled_indices
    group_count = len(terms.weights)
    alpha = terms.alpha / terms.weights[group_index]

    def extract_group_matrix(stacked_matrix: sparse.csr_array) -> sparse.csr_array:
        matrix = extract_submatrix(stacked_matrix, group_count * modeled_indices + group_index)
        return assemble_blocks([(modeled_indices, matrix)], len(summary.means))

    precision = extract_group_matrix(solution.precision)
    labels = solution.labels[group_index::group_count].copy()
    labels[summary.excluded] = -1
    linear_terms = stacked.linear_terms[group_index]
    group_solution = solution._replace(
        precision=precision,
        block_precision=extract_group_matrix(solution.block_precision),
        labels=labels,
        known_objective=linear_terms - 2 * float(np.log(summary.scales[modeled_indices]).sum()),
        unfactored=modeled_indices,
        loadings=np.empty((len(labels), 0)),
    )

    reason = (
        f"in a joint fit of {group_count} groups, with the {terms.penalty} penalty at beta {terms.beta:g}"
    )
    null_edge_count = None
    if summary.effective_sample_size:
        null_edge_count = false_edge_rate * summary.size * (summary.size - 1) / 2
    selection = Selection(
        "joint", alpha, reason, False, "", {}, chance_edges=null_edge_count, beta=terms.beta
    )
    group_pipeline = pipeline.with_job_changes(alpha=alpha, selection=selection)
    result = group_pipeline.build_result(**group_solution._asdict())
    if summary.size < MIN_FACTOR_FREE_SIZE:  # The log-determinant is cheap, so compute it now.
        result = replace(result, known_objective=result.objective, unfactored=modeled_indices[:0])
    if not pipeline.leading_mode:
        return result
    return attach_quality(result, pipeline.leading_mode, summary.degrees_of_freedom, pipeline.scaling)


@dataclass
class JointFitDriver(Driver[Joint]):
    """Select any penalty that is None, and fit all groups jointly."""

    groups: Mapping[Any, FitPipeline]  # By group label. The first pipeline holds the store and the history.
    terms: Terms  # Supplies the penalty type and the group weights.
    alpha: float | None  # None to select it.
    beta: float | None  # None to select it.
    log_returns: bool  # Whether prices were converted to log returns before the split into groups.

    def __post_init__(self) -> None:
        self._pipelines = list(self.groups.values())
        self.pipeline = self._pipelines[0]

    def build_identity(self) -> dict[str, Any]:
        identities = [pipeline.job.build_identity(pipeline.summary) for pipeline in self._pipelines]
        fingerprints = [(identity["data"], identity["dates"]) for identity in identities]
        return identities[0] | {
            "alpha": self.alpha,
            "beta": self.beta,
            "penalty": self.terms.penalty,
            "weights": list(self.terms.weights),
            "data": hashlib.sha256(repr(fingerprints).encode()).hexdigest(),
            "groups": list(self.groups),
        }

    def get_search(self) -> Callable[[], SearchResult] | None:
        if self.alpha is not None and self.beta is not None:
            return None
        return lambda: SearchResult(
            select_joint_penalties(self._pipelines, self.terms, self.alpha, self.beta), None
        )

    def solve(self, search_result: SearchResult | None) -> Joint:
        job = self.pipeline.job
        if search_result:
            selection = search_result.selection
        else:
            assert self.alpha is not None
            selection = Selection.from_fixed_alpha(self.alpha)._replace(beta=self.beta)
            selection = get_given_choice(job).record_in(selection)
        settings = WeightingChoice.from_record(selection).apply_to(job.settings)
        pipelines = [pipeline.with_job_changes(settings=settings) for pipeline in self._pipelines]
        terms = self.terms._replace(alpha=selection.alpha, beta=selection.beta or 0.0)
        stacked = _solve_stacked(pipelines, terms, selection)
        solution = stacked.solution._replace(
            gap=stacked.solution.gap * float(np.mean(terms.weights)),
            status="time_limit" if selection.timed_out else stacked.solution.status,
        )
        stacked = stacked._replace(solution=solution)
        null_model = JointNullModel([pipeline.summary for pipeline in self._pipelines], terms.weights)
        edge_rates = null_model.compute_edge_rates(terms).tolist()
        settings = settings.with_options(log_returns=self.log_returns)
        results = {
            label: replace(
                _extract_result(pipeline, index, terms, stacked, edge_rates[index]), settings=settings
            )
            for index, (label, pipeline) in enumerate(zip(self.groups, pipelines, strict=True))
        }
        return Joint(results, terms, selection, stacked.coupling_term if settings.is_weighted else None)

    def attach_history(self, output: Joint, history: tuple[Event, ...]) -> Joint:
        results = {label: replace(result, history=history) for label, result in output.results.items()}
        return replace(output, results=results)

    def write_output(self, store: Store, output: Joint) -> None:
        store.finish_joint(output)

    def summarize_output(self, output: Joint) -> JobFinished:
        return final_status.make_fit_finished_event(output)
