"""A regularization path: one fit per alpha, each warm-started from the previous one."""

from typing import Any

import numpy as np

from dcq_dask.core.errors import NoSolutionError, OutOfTimeError, TooLargeError
from dcq_dask.core.events import JobFinished
from dcq_dask.drivers.run import Driver
from dcq_dask.model_selection.default_criteria import HeldOutCriterion, build_default_criterion
from dcq_dask.model_selection.grid import MIN_ALPHA_RATIO
from dcq_dask.model_selection.search import SearchResult, publish_search_progress
from dcq_dask.model_selection.warm_start_path import TIME_LIMIT_REASON, PathPoint, WarmStartPath
from dcq_dask.pipeline.selection_settings import SelectionSettings
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.results import final_status
from dcq_dask.results.path import AlphaPath
from dcq_dask.results.result import Result
from dcq_dask.store import Store


def _generate_alphas(pipeline: FitPipeline, count: int, max_degree: float) -> list[float]:
    """Return `count` log-spaced alphas below alpha_max.

    They end at the noise floor or, if the held-out gain still improves there, where it stops improving.
    """
    pipeline.executor.report_progress("select")
    pipeline.executor.report_progress("step", "Finding the range of alphas")
    search = SelectionSettings(max_degree=max_degree)
    criterion = build_default_criterion(pipeline.without_reporting().with_job_changes(search=search))
    alpha_max = criterion.path.compute_alpha_max()
    if isinstance(criterion, HeldOutCriterion):
        alpha_min = criterion.find_alpha_below_noise_floor()
    else:
        alpha_min = criterion.noise_floor
    alpha_min = np.clip(alpha_min or alpha_max / 10, MIN_ALPHA_RATIO * alpha_max, alpha_max / 2)
    return np.geomspace(alpha_max, alpha_min, count + 1)[1:].tolist()


class PathDriver(Driver[AlphaPath]):
    """Fit each alpha in turn. With a store, write each result as it ends, and reuse the converged ones."""

    def __init__(self, pipeline: FitPipeline, alphas: list[float] | int, max_degree: float) -> None:
        """`alphas` is a descending list, or the number of alphas to generate from the data."""
        self.pipeline = pipeline
        self._requested_alphas = alphas
        self._alphas = _generate_alphas(pipeline, alphas, max_degree) if isinstance(alphas, int) else alphas
        self._max_degree = max_degree
        self._result_indices: list[int] = []  # Into `_alphas`, for each result of the path.

    def build_identity(self) -> dict[str, Any]:
        return self.pipeline.job.build_identity(self.pipeline.summary) | {"alpha": self._requested_alphas}

    def solve(self, search_result: SearchResult | None) -> AlphaPath:
        pipeline = self.pipeline
        store = pipeline.store
        path = WarmStartPath(pipeline)
        results: list[Result] = []
        failures: dict[float, str] = {}
        stop_reason = ""
        if store:
            store.begin("", "path")
        pipeline.record_event("select")
        for index, alpha in enumerate(self._alphas):
            pipeline.executor.report_step("Fit", index + 1, len(self._alphas), f"alpha {alpha:.3g}")
            stored = store.read_point(index) if store else None
            if stored:
                path.add_warm_start(stored)
            reusable = stored if stored and stored.converged and stored.alpha == alpha else None
            try:
                result = reusable or path.fit(alpha)
            except (NoSolutionError, TooLargeError) as error:
                failures[alpha] = str(error)
                continue
            except OutOfTimeError:
                stop_reason = TIME_LIMIT_REASON
                break
            if result.mean_degree > self._max_degree:
                stop_reason = (
                    f"at alpha {alpha:.3g}, the mean degree of {result.mean_degree:.3g} is above "
                    f"max_degree={self._max_degree:g}"
                )
                break
            if store and result is not stored:
                store.write_point(index, result)
            results.append(result)
            self._result_indices.append(index)
            points = [PathPoint(float(fit.alpha), fit.mean_degree, fit.mean_degree) for fit in results]
            publish_search_progress(pipeline.executor, "Mean degree", points, points[-1:])
            if result.status == "time_limit":
                stop_reason = TIME_LIMIT_REASON
                break
        return AlphaPath(tuple(results), failures, stop_reason)

    def write_output(self, store: Store, output: AlphaPath) -> None:
        store.finish_path(output, self._result_indices)

    def summarize_output(self, output: AlphaPath) -> JobFinished:
        return final_status.make_path_finished_event(output)
