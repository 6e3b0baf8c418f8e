"""A single fit: solve, increase an infeasible default alpha, and solve again if the fit is adaptive."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from scipy import sparse

from dcq_dask.core.errors import NoSolutionError, OutOfTimeError, TooLargeError
from dcq_dask.core.events import AlphaChosen, Event, JobFinished
from dcq_dask.drivers.run import Driver, run_driver
from dcq_dask.model_selection.adaptive import compute_adaptive_weights, select_alpha_fraction
from dcq_dask.model_selection.search import SearchResult, select_penalties
from dcq_dask.model_selection.warm_start_path import WarmStartPath
from dcq_dask.pipeline.checkpoints import SolveRecord, find_record
from dcq_dask.pipeline.em import fit_by_em
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.pipeline.weighting_settings import UNIFORM, WeightingChoice
from dcq_dask.results import final_status
from dcq_dask.results.result import Result
from dcq_dask.results.selection import Selection
from dcq_dask.store import Store

ALPHA_STEP_FACTOR = 1.2
BISECTION_STEPS = 3


def _apply_selection(
    pipeline: FitPipeline, selection: Selection, start: sparse.csr_array | None = None
) -> FitPipeline:
    """Publish the selected alpha, and return `pipeline` at the selected penalties, starting from `start`."""
    settings = WeightingChoice.from_record(selection).apply_to(pipeline.job.settings)
    pipeline.executor.publish(AlphaChosen(selection.alpha))
    settings = settings.with_options(latent=selection.latent or settings.latent)
    return pipeline.with_job_changes(start, alpha=selection.alpha, settings=settings, selection=selection)


def _find_min_feasible_alpha(infeasible_alpha: float, is_feasible: Callable[[float], bool]) -> float:
    """Increase alpha in steps until it is feasible, then bisect. The degree need not be monotone in alpha."""
    alpha = infeasible_alpha * ALPHA_STEP_FACTOR
    while not is_feasible(alpha):
        infeasible_alpha = alpha
        alpha *= ALPHA_STEP_FACTOR
    for _ in range(BISECTION_STEPS):
        midpoint = math.sqrt(infeasible_alpha * alpha)
        if is_feasible(midpoint):
            alpha = midpoint
        else:
            infeasible_alpha = midpoint
    return alpha


def _increase_alpha(
    pipeline: FitPipeline, constraint: str, max_degree: float, dense_result: Result | None = None
) -> FitPipeline:
    """Return the pipeline at the smallest feasible alpha. If memory is the constraint, no solve is needed."""
    path = WarmStartPath(pipeline.without_reporting())
    if dense_result:
        path.add_warm_start(dense_result)
    alpha_max = path.compute_alpha_max()
    infeasible_alpha = float(pipeline.job.alpha)

    def is_feasible(should_solve: bool, alpha: float) -> bool:
        try:
            if should_solve:
                return path.fit(alpha).distinct_degree <= max_degree or pipeline.clock.is_expired()
            path.build_pipeline(alpha).build_plan_with_scaling().require_memory()
        except (NoSolutionError, TooLargeError):
            if alpha > alpha_max:  # Even the empty graph is infeasible.
                raise
            return False
        return True

    needs_solves = is_feasible(False, infeasible_alpha)  # The plan fits, so only a solve shows feasibility.
    alpha = _find_min_feasible_alpha(infeasible_alpha, partial(is_feasible, needs_solves))
    reason = f"the smallest value that {constraint}. The data would support alpha {infeasible_alpha:.3g}"
    assert pipeline.job.selection
    selection = pipeline.job.selection._replace(alpha=alpha, reason=reason, at_limit=True)
    return _apply_selection(pipeline, selection, path.get_nearest_precision(alpha))


def _drop_weighting(pipeline: FitPipeline, constraint: str) -> FitPipeline:
    """Return the pipeline with uniform weights, because the selected weighting violates `constraint`."""
    selection = pipeline.job.selection
    assert selection
    reason = f"{selection.reason}. The weights are uniform, because no weighted fit {constraint}"
    selection = selection._replace(reason=reason, at_limit=True, weighting_curve=None)
    return _apply_selection(pipeline, UNIFORM.record_in(selection))


def _solve_within_limits(pipeline: FitPipeline) -> Result:
    """Fit the job. Increase a default alpha that exceeds the memory or `max_degree`, or has no solution.

    A selected weighting needs more memory, and has no solution for more covariances. It is dropped first.
    """
    search = pipeline.job.search
    if not search or search.rule != "default" or pipeline.job.settings.latent:
        return pipeline.fit()
    while True:
        try:
            result = pipeline.fit()
        except (NoSolutionError, TooLargeError) as error:
            constraint = "fits in memory" if isinstance(error, TooLargeError) else "has a solution"
            if search.selects_weighting and pipeline.job.settings.is_weighted:
                pipeline = _drop_weighting(pipeline, constraint)
            else:
                pipeline = _increase_alpha(pipeline, constraint, search.max_degree)
            continue
        if result.distinct_degree <= search.max_degree or not result.converged:
            return result
        with suppress(OutOfTimeError):
            pipeline = _increase_alpha(
                pipeline, f"satisfies max_degree={search.max_degree:g}", search.max_degree, result
            )
        if pipeline.clock.is_expired():
            return replace(result, status="time_limit")


def _select_second_fraction(pipeline: FitPipeline) -> float | None:
    """Return the second fit's alpha as a fraction of the first's, or None if `time_limit` is reached."""
    pipeline.record_event("select")
    with suppress(OutOfTimeError):
        fraction = select_alpha_fraction(pipeline.without_reporting())
        return None if pipeline.clock.is_expired() else fraction
    return None


def _solve_adaptively(pipeline: FitPipeline) -> Result:
    """Fit twice, the second time with adaptive weights. Return the first fit if it does not converge."""
    store = pipeline.store
    job = pipeline.job
    selection = job.selection or Selection.from_fixed_alpha(float(job.alpha))
    if job.first_fit is not None:
        first_precision = job.first_fit
        fraction = _select_second_fraction(pipeline) or 1.0
    elif store and (record := find_record(store.read_records(job.compute_problem_key()), "first-fit")):
        first_precision = record.precision
        fraction = float(record.arrays["fraction"])
        selection = selection._replace(chance_edges=float(record.arrays.get("chance_edges", 0)) or None)
    else:
        result = _solve_within_limits(pipeline)
        assert result.selection
        if not result.converged:
            return result
        first_precision = result.precision
        selection = result.selection
        pipeline = pipeline.with_job_changes(alpha=result.alpha, init=None)
        selected_fraction = _select_second_fraction(pipeline)
        if not selected_fraction:
            return replace(result, status="time_limit")
        fraction = selected_fraction
        if store:
            record = SolveRecord.from_precision(
                "first-fit", first_precision, fraction=fraction, chance_edges=selection.chance_edges
            )
            store.write_record(*record)
    weights = compute_adaptive_weights(
        first_precision, selection.alpha, pipeline.summary, fraction, job.edge_weights
    )
    selection = selection._replace(second_alpha=fraction * selection.alpha)
    start = first_precision if job.first_fit is None else job.init
    return pipeline.with_job_changes(start, edge_weights=weights, selection=selection).fit()


@dataclass
class SingleFitDriver(Driver[Result]):
    """Select the penalties if the job has a rule, and fit one model."""

    pipeline: FitPipeline

    def build_identity(self) -> dict[str, Any]:
        return self.pipeline.job.build_identity(self.pipeline.summary)

    def get_search(self) -> Callable[[], SearchResult] | None:
        if not self.pipeline.job.search:
            return None
        return partial(select_penalties, self.pipeline.without_reporting())

    def solve(self, search_result: SearchResult | None) -> Result:
        pipeline = self.pipeline
        settings = pipeline.job.settings
        if search_result:
            selection, warm_start = search_result
            pipeline = _apply_selection(pipeline, selection, warm_start if selection.timed_out else None)
        if settings.missing == "em":
            result = fit_by_em(pipeline, _solve_within_limits(pipeline.without_reporting(assess=True)))
        elif settings.adaptive:
            result = _solve_adaptively(pipeline)
        else:
            result = _solve_within_limits(pipeline)
        if result.selection and result.selection.timed_out:
            return replace(result, status="time_limit")
        return result

    def attach_history(self, output: Result, history: tuple[Event, ...]) -> Result:
        return replace(output, history=history)

    def write_output(self, store: Store, output: Result) -> None:
        store.finish(output)

    def summarize_output(self, output: Result) -> JobFinished:
        return final_status.make_fit_finished_event(output)


def run_single_fit(pipeline: FitPipeline) -> Result:
    """Run the job of `pipeline` to its end, including any search, and write it to its store."""
    return run_driver(SingleFitDriver(pipeline))
