"""The worker tasks of cross-validation and StARS: fit a segment of the path to a subset of the samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.covariance.duplicates import record_duplicates
from dcq_dask.covariance.estimate import Estimate
from dcq_dask.execution.executor import TaskContext
from dcq_dask.execution.local import open_in_task_executor
from dcq_dask.linalg.sparse import get_row_indices
from dcq_dask.model_selection.latent_moments import LatentMoments, estimate_latent_moments
from dcq_dask.model_selection.warm_start_path import PathPoint, WarmStartPath
from dcq_dask.pipeline.covariance_tasks import EstimateTasks
from dcq_dask.pipeline.job import Job
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.planning.plan import LARGE_BLOCK_SIZE
from dcq_dask.results.result import Result


class PathSegment(NamedTuple):
    """The points of consecutive alphas on one subset of the samples."""

    points: list[PathPoint]
    stop_reason: str  # Why there are fewer points than alphas, or "".
    excluded: Indices  # The variables that are not modeled in this subset.


@np.errstate(all="ignore")
def estimate_training_rows(
    job: Job, context: TaskContext, training_rows: Indices, test_rows: Indices, samples: Any
) -> tuple[Estimate, Floats]:
    """Return the training rows' estimate, and the test rows after the same preprocessing.

    Missing values in the test rows remain NaN.
    """
    tasks = EstimateTasks.from_job(job, context)
    estimate, test_samples = tasks.estimate_fold(job.metadata, training_rows, test_rows, samples)
    return record_duplicates(estimate, job.variables, job.merge_duplicates), test_samples


def _score_held_out(samples: Floats, weights: Floats, result: Result) -> tuple[float, None]:
    """Return the weighted mean log-density of `samples` (NaN if all `weights` are 0), and no detail."""
    if not weights.any():
        return np.nan, None
    return float(weights @ result.compute_log_density(samples) / weights.sum()), None


def _score_latent_moments(moments: LatentMoments, result: Result) -> tuple[float, None]:
    """Return the mean log-density of the held-out samples' latent variables, and no detail."""
    return moments.compute_log_density(result.gaussian) + len(result.excluded) * np.log(2 * np.pi) / 2, None


def _collect_edge_keys(result: Result) -> tuple[float, Indices]:
    """Return a placeholder score, and as the detail the key row * p + column of each edge."""
    rows = get_row_indices(result.precision).astype(np.int64)
    columns = result.precision.indices
    keys = rows * result.variables.count + columns
    return 0.0, keys[rows < columns]


@dataclass(frozen=True)
class ResamplingTasks:
    """The task that each fold or subsample runs, with the arguments that all of them share."""

    context: TaskContext
    job: Job  # Without its values.
    max_degree: float

    def evaluate_path(
        self, alphas: list[float], training_rows: Indices, test_rows: Indices | None, samples: Any
    ) -> PathSegment:
        """Fit the preprocessing and each of `alphas` to `training_rows`.

        Each point has the held-out likelihood of `test_rows` or, if that is None, the keys of its edges.
        """
        is_large = self.job.variables.count >= LARGE_BLOCK_SIZE
        with open_in_task_executor(self.context, is_large) as executor:
            rows_to_transform = training_rows[:0] if test_rows is None else test_rows
            estimate, test_samples = estimate_training_rows(
                self.job, executor, training_rows, rows_to_transform, samples
            )
            score_result: Callable[[Result], tuple[float, Any]] = _collect_edge_keys
            if test_rows is not None:
                score_result = partial(_score_held_out, test_samples, self.job.get_sample_weights(test_rows))
                variances = estimate.summary.variances.copy()
                variances[estimate.summary.excluded] = 0
                if moments := estimate_latent_moments(self.job.settings, test_samples, variances):
                    score_result = partial(_score_latent_moments, moments)
            pipeline = FitPipeline(replace(self.job, init=None), executor, estimate, estimate.summary)
            points, stop_reason = WarmStartPath(pipeline).evaluate_alphas(
                alphas, score_result, self.max_degree
            )
            return PathSegment(points, stop_reason, estimate.summary.excluded)
