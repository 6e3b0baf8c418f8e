"""Fit one covariance at a sequence of alphas, with warm starts, and score the fits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.errors import NoSolutionError, OutOfTimeError, TooLargeError
from dcq_dask.execution.executor import Handle
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.planning.plan import Plan
from dcq_dask.planning.screening import compute_max_penalty_ratio
from dcq_dask.results.result import Result
from dcq_dask.solvers.dual_storage import DualCache

# Once a component has this fraction of the variables, screening saves less time than caching the dual W does.
GIANT_COMPONENT_FRACTION = 0.7
# An unscreened plan is made for alpha / R, and is reused from alpha / R² to alpha R, where R is this ratio.
PLAN_REUSE_RATIO = 2.0
TIME_LIMIT_REASON = "time_limit was reached"


class PathPoint(NamedTuple):
    """The evaluation of one alpha."""

    alpha: float
    degree: float  # The mean degree of the graph.
    score: float
    detail: Any = None  # Whatever else the scoring function returned.
    rank: int = 0  # The number of latent factors.
    converged: bool = True


def _create_dual_cache(_estimate: object) -> DualCache:
    """Return an empty cache. The unused input makes the task run on a worker that holds the estimate."""
    return DualCache()


def _compute_log_alpha(alpha: float) -> float:
    return np.log(max(alpha, 1e-300))


class WarmStartPath:
    """Fits of one pipeline at many alphas, each of which starts from the Θ of the nearest fitted alpha.

    Once one component has most of the variables, the fits also share one unscreened plan, and S and the dual
    variable W stay cached on their worker.
    """

    def __init__(self, pipeline: FitPipeline) -> None:
        self._pipeline = pipeline.with_job_changes(search=None, selection=None)
        self._settings = pipeline.job.settings
        self._precision_by_alpha = {np.inf: pipeline.job.init}  # The job's `init` starts the first fit.
        self._shared_plan: Plan | None = None
        self._shared_plan_alpha = np.inf
        self._dual_cache: Handle = None

    def get_nearest_precision(self, alpha: float) -> sparse.csr_array | None:
        """Return the Θ of the fitted alpha nearest to `alpha` on a log scale, or else the job's `init`."""
        log_alpha = _compute_log_alpha(alpha)
        nearest_alpha = min(
            self._precision_by_alpha,
            key=lambda fitted_alpha: abs(_compute_log_alpha(fitted_alpha) - log_alpha),
        )
        return self._precision_by_alpha[nearest_alpha]

    def build_pipeline(self, alpha: float, **setting_changes: Any) -> FitPipeline:
        """Return a quiet, warm-started pipeline at `alpha`, with the settings `setting_changes`."""
        pipeline = self._pipeline.without_reporting(assess=True)
        settings = self._settings.with_options(setting_changes)
        return pipeline.with_job_changes(self.get_nearest_precision(alpha), alpha=alpha, settings=settings)

    def compute_alpha_max(self) -> float:
        """Return the smallest alpha without penalized edges, plus a rounding margin, or 1 if that is 0.

        With `weighting="distance"`, the graph at that alpha may still have short edges.
        """
        executor = self._pipeline.executor
        problem = self.build_pipeline(1.0, weighting="uniform").problem
        shard_count = executor.capacity.slot_count
        tasks = (
            executor.create_task(
                "largest-alpha", partial(compute_max_penalty_ratio, index, shard_count), problem
            )
            for index in range(shard_count)
        )
        return max(executor.fetch(*tasks)) * (1 + 1e-9) or 1.0

    def _choose_plan(self, alpha: float, pipeline: FitPipeline) -> Plan:
        """Return the shared unscreened plan if one suits `alpha`, and otherwise the plan of `pipeline`.

        Replacing the shared plan also replaces the dual cache.
        """
        min_alpha = self._shared_plan_alpha / PLAN_REUSE_RATIO
        max_alpha = self._shared_plan_alpha * PLAN_REUSE_RATIO**2
        if self._shared_plan and min_alpha <= alpha <= max_alpha:
            return self._shared_plan
        self._shared_plan = None
        self._dual_cache = None
        executor = pipeline.executor
        settings = self._settings
        plan = pipeline.build_plan_with_scaling()
        min_giant_size = GIANT_COMPONENT_FRACTION * len(plan.order)
        has_giant_component = plan.components and plan.components[0].size >= min_giant_size
        if has_giant_component and alpha and not (settings.levels or settings.n_clusters):
            plan_alpha = alpha / PLAN_REUSE_RATIO
            unscreened_plan = self.build_pipeline(plan_alpha, screen=False, levels=0).build_plan()
            is_distributed = plan.distributed_refinements or unscreened_plan.distributed_refinements
            if not is_distributed and unscreened_plan.capacity.fits_in_memory(unscreened_plan.peak_bytes):
                self._shared_plan = unscreened_plan
                self._shared_plan_alpha = plan_alpha
                if not settings.penalize_diagonal:  # With a diagonal penalty, the scaled S depends on alpha.
                    task = executor.create_task("keep-dual", _create_dual_cache, pipeline.estimate)
                    (self._dual_cache,) = executor.persist(task)
                return unscreened_plan
        plan.require_memory()
        return plan

    def add_warm_start(self, result: Result) -> None:
        """Make the precision matrix of `result` available as a start for later fits."""
        self._precision_by_alpha[float(result.alpha)] = result.precision

    def fit(self, alpha: float) -> Result:
        """Fit `alpha` from the nearest warm start, and add the result as a warm start."""
        pipeline = self.build_pipeline(alpha)
        result = pipeline.try_fast_path()
        if not result:
            plan = self._choose_plan(alpha, pipeline)
            result = pipeline.solve(plan, self._dual_cache)
        result = replace(pipeline.finalize_result(result), settings=self._settings)
        self.add_warm_start(result)
        return result

    def evaluate_alphas(
        self,
        alphas: list[float],
        score_result: Callable[[Result], tuple[float, Any]],
        max_degree: float = np.inf,
    ) -> tuple[list[PathPoint], str]:
        """Fit `alphas` in order, until a fit fails, reaches the time limit or exceeds `max_degree`.

        `score_result` returns a point's `score` and `detail`. Return the points, and the reason for stopping
        early or else "".
        """
        points: list[PathPoint] = []
        for alpha in alphas:
            try:
                result = self.fit(alpha)
            except (NoSolutionError, TooLargeError) as error:
                return points, f"the fit at alpha {alpha:.3g} failed ({str(error).rstrip('.')})"
            except OutOfTimeError:
                return points, TIME_LIMIT_REASON
            if result.status == "time_limit":
                return points, TIME_LIMIT_REASON
            if result.mean_degree > max_degree:
                return points, f"the next graph was denser than max_degree={max_degree:g}"
            score, detail = score_result(result)
            points.append(PathPoint(alpha, result.mean_degree, score, detail, result.rank, result.converged))
        return points, ""
