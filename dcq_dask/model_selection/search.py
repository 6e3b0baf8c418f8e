"""Select alpha: descend a coarse grid until the criterion is met, then bisect around the best point."""

import math
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats
from dcq_dask.core.errors import InputError, OutOfTimeError, format_list
from dcq_dask.core.events import Event, SearchCurve
from dcq_dask.execution.executor import Executor
from dcq_dask.model_selection.criteria import CRITERIA, Criterion, DegreeCriterion
from dcq_dask.model_selection.default_criteria import build_default_criterion
from dcq_dask.model_selection.grid import MAX_GRID_SIZE, NOISE_FLOOR_DESCRIPTION, build_alpha_grid
from dcq_dask.model_selection.latent_penalty import select_latent_penalty, with_latent_penalty
from dcq_dask.model_selection.warm_start_path import TIME_LIMIT_REASON, PathPoint
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.pipeline.weighting_settings import get_given_choice
from dcq_dask.results.selection import Selection

MAX_ALTERNATIONS = 3  # Between the selection of mu and that of alpha.


def publish_search_progress(
    executor: Executor, score_name: str, points: list[PathPoint], new_points: list[PathPoint]
) -> None:
    """Publish a "select" event for each of `new_points`, and then the score curve of all `points`."""
    for point in new_points:
        seconds = executor.context.clock.get_elapsed_seconds()
        executor.publish(
            Event("select", iteration=len(points), seconds=seconds, alpha=point.alpha, degree=point.degree)
        )
    executor.publish(SearchCurve(score_name, [(float(point.alpha), float(point.score)) for point in points]))


class SearchResult(NamedTuple):
    """The selected penalties, and a starting point for the final fit."""

    selection: Selection
    warm_start: sparse.csr_array | None  # The Θ of the nearest alpha that was fitted to all samples, if any.


class GridSearch:
    """One search for alpha under a criterion. `points` holds the evaluated alphas in descending order.

    A stop reason is a clause that names the limit which ended the evaluations, or "" if there was none.
    """

    def __init__(self, criterion: Criterion) -> None:
        self._criterion = criterion
        self.points: list[PathPoint] = []
        self.timed_out = False

    def _count_refinement_rounds(self) -> int:
        return self._criterion.search.refinements * (3 if isinstance(self._criterion, DegreeCriterion) else 1)

    def _report_step(self, alphas: list[float]) -> None:
        """Publish that `alphas` are next. Each round of refinement adds at most two candidates."""
        search = self._criterion.search
        max_count = (len(search.alphas or ()) or MAX_GRID_SIZE) + 2 * self._count_refinement_rounds()
        max_count = max(max_count, len(self.points) + len(alphas))
        subject = f"alpha {format_list([f'{alpha:.3g}' for alpha in alphas], 4)}"
        self._criterion.executor.report_step(
            "Candidate", len(self.points) + 1, max_count, subject, is_bound=True
        )

    def _evaluate_alphas(self, alphas: list[float]) -> str:
        """Evaluate those of `alphas` that are not yet in `points`, and return the stop reason."""
        criterion = self._criterion
        evaluated_alphas = {point.alpha for point in self.points}
        new_alphas = [alpha for alpha in alphas if alpha not in evaluated_alphas]
        new_points: list[PathPoint] = []
        stop_reason = ""
        if new_alphas:
            self._report_step(new_alphas)
            new_points, stop_reason = criterion.evaluate(new_alphas)
        self.points = sorted(self.points + new_points, key=attrgetter("alpha"), reverse=True)
        publish_search_progress(criterion.executor, criterion.score_name, self.points, new_points)
        if stop_reason and criterion.executor.context.clock.is_expired():
            self.timed_out = True
        return TIME_LIMIT_REASON if self.timed_out else stop_reason

    def _traverse_grid(self) -> str:
        """Evaluate the grid in batches from alpha_max until the criterion stops. Return the stop reason."""
        criterion = self._criterion
        alpha_min = criterion.noise_floor if criterion.stops_at_noise_floor else 0
        remaining_alphas = build_alpha_grid(criterion.path.compute_alpha_max(), alpha_min)
        ends_at_noise_floor = remaining_alphas[-1] == criterion.noise_floor
        batch_size = (
            2 * criterion.batch_size - 1
        )  # The first batch is larger, because large alphas are cheap.
        while remaining_alphas:
            batch = remaining_alphas[:batch_size]
            remaining_alphas = remaining_alphas[batch_size:]
            batch_size = criterion.batch_size
            if stop_reason := self._evaluate_alphas(batch):
                return stop_reason
            if criterion.should_stop_descent([point for point in self.points if point.alpha >= batch[-1]]):
                return ""
        if ends_at_noise_floor:
            return f"it reached {NOISE_FLOOR_DESCRIPTION}"
        return "it reached the smallest alpha of its grid"

    def _refine_grid(self) -> None:
        """Repeatedly evaluate the geometric midpoints of the intervals that may hold a better alpha."""
        criterion = self._criterion
        for _ in range(self._count_refinement_rounds()):
            points = self.points
            midpoints = [
                math.sqrt(points[index].alpha * points[index + 1].alpha)
                for index in criterion.find_intervals_to_refine(points)
                if 0 <= index < len(points) - 1 and points[index + 1].alpha
            ]
            if not midpoints or self._evaluate_alphas(midpoints):
                return

    def run(self) -> str:
        """Run the search. Return the stop reason of the descent, or "" if the criterion ended it."""
        criterion = self._criterion
        if user_alphas := criterion.search.alphas:
            stop_reason = self._evaluate_alphas(user_alphas) or "it reached the smallest value in alphas"
        else:
            stop_reason = self._evaluate_alphas(criterion.get_initial_alphas())
            if self.timed_out or (self.points and not stop_reason and criterion.can_skip_search(self.points)):
                return stop_reason
            stop_reason = self._traverse_grid()
        if self.points and not self.timed_out:
            self._refine_grid()
        return TIME_LIMIT_REASON if self.timed_out else stop_reason


def _build_curve_columns(points: list[PathPoint]) -> dict[str, Floats]:
    return {
        "alpha": np.array([point.alpha for point in points]),
        "mean_degree": np.array([point.degree for point in points]),
        "score": np.array([point.score for point in points]),
        "converged": np.array([point.converged for point in points], bool),
    }


def _select_fallback_alpha(criterion: Criterion, stop_reason: str, timed_out: bool) -> Selection:
    """Return the selection of a search that scored no alpha.

    Only a timeout, or the default rule with a noise floor, has a fallback. Otherwise raise `InputError`.
    """
    rule = criterion.search.rule
    if not (timed_out or (rule == "default" and criterion.noise_floor)):
        raise InputError(f"No alpha could be evaluated: {stop_reason}.")
    alpha = min(criterion.search.alphas or [criterion.noise_floor or criterion.summary.median_variance])
    description = NOISE_FLOOR_DESCRIPTION if alpha == criterion.noise_floor else "a fallback value"
    reason = f"{description}, because no alpha could be scored: {stop_reason}"
    columns = _build_curve_columns([])
    return Selection(rule, alpha, reason, True, criterion.score_name, columns, timed_out=timed_out)


def _select_best_point(
    criterion: Criterion, points: list[PathPoint], stop_reason: str, timed_out: bool
) -> Selection:
    """Return the selection of the best of `points`. Its reason names any limit or unconverged fit."""
    best_point = points[criterion.find_best_index(points)]
    reason = criterion.describe_choice(points)
    ended_early = timed_out or (bool(stop_reason) and criterion.is_inconclusive(points))
    if ended_early:
        reason = f"the best so far: the search ended because {stop_reason}. It was seeking {reason}"
    unconverged_alphas = [f"{point.alpha:.3g}" for point in points if not point.converged]
    if unconverged_alphas:
        alphas = format_list(unconverged_alphas, 4)
        reason += f". The fits at alpha {alphas} did not converge, so their scores may be inaccurate"
    return Selection(
        rule=criterion.search.rule,
        alpha=best_point.alpha,
        reason=reason,
        at_limit=ended_early or bool(unconverged_alphas),
        measure=criterion.score_name,
        columns=_build_curve_columns(points) | criterion.build_extra_columns(points),
        frequencies=criterion.build_edge_frequencies(best_point),
        timed_out=timed_out,
    )


def _select_alpha(pipeline: FitPipeline) -> SearchResult:
    """Select alpha by the job's rule, at the job's fixed mu if it has one."""
    assert pipeline.job.search
    rule = pipeline.job.search.rule
    criterion = build_default_criterion(pipeline) if rule == "default" else CRITERIA[rule](pipeline)
    search = GridSearch(criterion)
    try:
        stop_reason = search.run()
    except OutOfTimeError:
        stop_reason = TIME_LIMIT_REASON
        search.timed_out = True
    if search.points:
        selection = _select_best_point(criterion, search.points, stop_reason, search.timed_out)
    else:
        selection = _select_fallback_alpha(criterion, stop_reason, search.timed_out)
    selection = get_given_choice(pipeline.job).record_in(selection)
    if search.points and not search.timed_out:
        selection = criterion.choose_weighting(selection, search.points)
    return SearchResult(selection, criterion.path.get_nearest_precision(selection.alpha))


def _select_alpha_and_mu(pipeline: FitPipeline) -> SearchResult:
    """Select mu and alpha alternately, starting from the best alpha without factors.

    Alternation needs a score of the whole model, which "degree" and "stars" lack. Those rules alternate under
    EBIC, and then select alpha at the final mu. The default rule's alpha does not depend on mu.
    """
    assert pipeline.job.search
    rule = pipeline.job.search.rule
    clock = pipeline.clock
    uses_ebic_proxy = rule not in ("ebic", "cv", "given", "default")
    scoring_pipeline = pipeline
    if uses_ebic_proxy:
        scoring_pipeline = pipeline.with_job_changes(search=pipeline.job.search.with_rule("ebic"))
    result = _select_alpha(with_latent_penalty(scoring_pipeline, None))
    mu: float | None = None
    mu_curve: list[list[float]] = []
    for _ in range(MAX_ALTERNATIONS):
        previous_alpha = result.selection.alpha
        previous_mu = mu
        with suppress(OutOfTimeError):
            mu, mu_curve = select_latent_penalty(scoring_pipeline, previous_alpha)
        if mu != previous_mu and rule != "default" and not clock.is_expired():
            new_result = _select_alpha(with_latent_penalty(scoring_pipeline, mu))
            if not new_result.selection.timed_out:
                result = new_result
        if result.selection.alpha == previous_alpha or clock.is_expired():
            break
    if uses_ebic_proxy and not clock.is_expired():
        result = _select_alpha(with_latent_penalty(pipeline, mu))
    selection = result.selection._replace(rule=rule, latent=mu, latent_curve=mu_curve)
    if rule == "given":
        selection = selection._replace(reason="as given", at_limit=False)
    if clock.is_expired() and not selection.timed_out:
        reason = f"{selection.reason}. The search for mu ended early, because {TIME_LIMIT_REASON}"
        selection = selection._replace(reason=reason, at_limit=True, timed_out=True)
    return SearchResult(selection, result.warm_start)


def select_penalties(pipeline: FitPipeline) -> SearchResult:
    """Select alpha by the rule in `pipeline.job.search`, and also mu for `latent="auto"`."""
    assert pipeline.job.search
    if pipeline.job.search.latent:
        return _select_alpha_and_mu(pipeline)
    return _select_alpha(pipeline)
