"""The criteria that select alpha: a target mean degree, EBIC, cross-validation and StARS."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import DataWarning, InputError, emit_warning
from dcq_dask.covariance.estimate import Estimate
from dcq_dask.linalg.sparse import build_csr
from dcq_dask.model_selection.grid import compute_noise_floor
from dcq_dask.model_selection.resampling import PathSegment, ResamplingTasks
from dcq_dask.model_selection.warm_start_path import PathPoint, WarmStartPath
from dcq_dask.pipeline.covariance_tasks import (
    RESAMPLING_BYTES_PER_VALUE,
    find_duplicate_samples,
    get_input_handle,
)
from dcq_dask.pipeline.selection_settings import make_contiguous_folds
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.results.result import Result
from dcq_dask.results.selection import Selection

MAX_DEGREE_OVERSHOOT = 1.04  # Refinement ends once the mean degree is at most this times its target.


class Criterion(ABC):
    """A rule that scores alphas and directs the grid search in `search.py`.

    Every `points` argument is a list of the evaluated alphas in descending order.
    """

    score_name: str
    batch_size = 1  # The number of alphas that are most efficiently evaluated in one call.
    stops_at_noise_floor = False  # Whether the grid ends at the noise floor.

    def __init__(self, pipeline: FitPipeline) -> None:
        assert pipeline.job.search
        self.pipeline = pipeline
        self.search = pipeline.job.search
        self.path = WarmStartPath(pipeline)
        self.job = pipeline.job
        self.executor = pipeline.executor
        self.summary = pipeline.summary
        self.size = self.summary.size
        self.noise_floor = compute_noise_floor(self.summary)

    def get_initial_alphas(self) -> list[float]:
        """Return the alphas to evaluate before the search descends from alpha_max."""
        return []

    def can_skip_search(self, points: list[PathPoint]) -> bool:
        """Return whether the `points` of the initial alphas already determine the choice."""
        return False

    @abstractmethod
    def evaluate(self, alphas: list[float]) -> tuple[list[PathPoint], str]:
        """Score `alphas` in order. Return their points, and the reason for stopping early or else ""."""

    @abstractmethod
    def find_best_index(self, points: list[PathPoint]) -> int:
        """Return the index of the point that the criterion selects."""

    @abstractmethod
    def is_satisfied(self, points: list[PathPoint]) -> bool:
        """Return whether the best point meets the criterion, and is not best only because it is the last."""

    def should_stop_descent(self, points: list[PathPoint]) -> bool:
        """Return whether smaller alphas need not be evaluated."""
        return self.is_satisfied(points)

    @abstractmethod
    def find_intervals_to_refine(self, points: list[PathPoint]) -> list[int]:
        """Return each index i for which a better alpha may lie between `points[i]` and `points[i + 1]`.

        The search ignores intervals that are out of range.
        """

    @abstractmethod
    def describe_choice(self, points: list[PathPoint]) -> str:
        """Return why the best point was selected, as a phrase that completes "Alpha 0.3 is ..."."""

    def is_inconclusive(self, points: list[PathPoint]) -> bool:
        """Return whether a search that a limit ended at `points` may have missed a better alpha."""
        return not self.is_satisfied(points)

    def choose_weighting(self, selection: Selection, points: list[PathPoint]) -> Selection:
        """Return `selection`, which holds the best of `points`, with the weighting for its final fit."""
        return selection

    def build_extra_columns(self, points: list[PathPoint]) -> dict[str, Floats]:
        """Return additional columns for `Selection.curve`, each with one value per point."""
        return {}

    def build_edge_frequencies(self, point: PathPoint) -> sparse.csr_array | None:
        """Return the fraction of subsamples that have each edge at `point`, or None without subsamples."""
        return None


class DegreeCriterion(Criterion):
    """Select the largest alpha whose mean degree reaches a target.

    The degree need not be monotone in alpha, so that alpha is found by descending from alpha_max.
    """

    score_name = "Mean degree"

    def __init__(self, pipeline: FitPipeline) -> None:
        super().__init__(pipeline)
        self.target_degree = self.search.degree or 0.0

    def evaluate(self, alphas: list[float]) -> tuple[list[PathPoint], str]:
        return self.path.evaluate_alphas(alphas, lambda result: (result.mean_degree, None))

    def find_best_index(self, points: list[PathPoint]) -> int:
        for index, point in enumerate(points):
            if point.degree >= self.target_degree:
                return index
        return len(points) - 1

    def is_satisfied(self, points: list[PathPoint]) -> bool:
        return points[self.find_best_index(points)].degree >= self.target_degree

    def find_intervals_to_refine(self, points: list[PathPoint]) -> list[int]:
        best_index = self.find_best_index(points)
        overshoots = points[best_index].degree > MAX_DEGREE_OVERSHOOT * self.target_degree
        return [best_index - 1] if overshoots else []

    def describe_choice(self, points: list[PathPoint]) -> str:
        return f"the largest value that reaches a mean degree of {self.target_degree:.3g}"


class OptimumCriterion(Criterion):
    """Select the alpha that maximizes or minimizes a score."""

    sign: int  # 1 for a maximum, and -1 for a minimum.

    def find_best_index(self, points: list[PathPoint]) -> int:
        return int(np.argmax([self.sign * point.score for point in points]))

    def is_satisfied(self, points: list[PathPoint]) -> bool:
        return self.find_best_index(points) < len(points) - 1

    def get_initial_alphas(self) -> list[float]:
        """With a `time_limit`, start at the noise floor: a far better fallback than a nearly empty graph."""
        return [self.noise_floor] if self.noise_floor and self.job.settings.time_limit is not None else []

    def _is_improving(self, points: list[PathPoint]) -> bool:
        """Return whether the last point scores better than the one before it."""
        return len(points) > 1 and self.sign * (points[-1].score - points[-2].score) > 0

    def should_stop_descent(self, points: list[PathPoint]) -> bool:
        """Stop only below the noise floor, after two steps without improvement past the best point.

        The first edges are shrunk too much to outweigh their cost, so near alpha_max the score may worsen
        for many steps before it improves.
        """
        if self._is_improving(points) or self._is_improving(points[:-1]):
            return False
        return points[-1].alpha < self.noise_floor and self.find_best_index(points) < len(points) - 2

    def is_inconclusive(self, points: list[PathPoint]) -> bool:
        return not self.is_satisfied(points) or self._is_improving(points)

    def find_intervals_to_refine(self, points: list[PathPoint]) -> list[int]:
        best_index = self.find_best_index(points)
        return [best_index - 1, best_index]


class EbicCriterion(OptimumCriterion):
    """Minimize the extended BIC, n (tr SΘ - log det Θ) + |E| (log n + 4γ log p), on the scale of alpha.

    Each free parameter of the latent factors' loadings adds log n.
    """

    score_name = "EBIC"
    sign = -1

    def _compute_ebic(self, sample_size: float, result: Result) -> tuple[float, None]:
        executor = self.executor
        trace = executor.run_task(
            "score-ebic",
            Estimate.compute_trace,
            self.pipeline.estimate,
            executor.broadcast(result.precision),
            executor.broadcast(result.loadings),
        )
        loss = trace - result.log_det - 2 * np.log(result.scales).sum()
        cost_per_edge = math.log(sample_size) + 4 * self.search.ebic_gamma * math.log(self.size)
        loading_count = result.rank * (self.size - (result.rank - 1) / 2)
        return sample_size * loss + result.n_edges * cost_per_edge + loading_count * math.log(
            sample_size
        ), None

    def evaluate(self, alphas: list[float]) -> tuple[list[PathPoint], str]:
        sample_size = self.summary.effective_sample_size
        if not sample_size:
            raise InputError("alpha='ebic' with covariance= needs n_samples.")
        return self.path.evaluate_alphas(
            alphas, partial(self._compute_ebic, sample_size), self.search.max_degree
        )

    def describe_choice(self, points: list[PathPoint]) -> str:
        return f"the value with the lowest EBIC, at ebic_gamma={self.search.ebic_gamma:g}"


class _ResamplingCriterion(Criterion):
    """A criterion that fits each alpha to several subsets of the samples, with one task per subset."""

    batch_size = 4

    def __init__(self, pipeline: FitPipeline) -> None:
        super().__init__(pipeline)
        job = self.job
        executor = self.executor
        required_bytes = RESAMPLING_BYTES_PER_VALUE * job.values.size
        executor.capacity.require_memory(required_bytes, "Resampling", "choose alpha by another rule")
        (self._samples,) = executor.persist(get_input_handle(job, executor))
        worker_job = replace(job, values=None, search=None)
        self._tasks = ResamplingTasks(executor.context, worker_job, self.search.max_degree)
        self._splits = self.make_splits(job.row_count)
        self._has_warned = False

    @abstractmethod
    def make_splits(self, row_count: int) -> list[tuple[Indices, Any]]:
        """Return each subset's training rows, and its test rows or None."""

    @abstractmethod
    def combine_scores(self, split_points: tuple[PathPoint, ...]) -> tuple[float, Any]:
        """Return the overall `score` and `detail` of one alpha, from its point in each split."""

    def _warn_about_excluded_variables(self, segments: tuple[PathSegment, ...]) -> None:
        """Warn, at most once, if a subset excludes variables that the full sample models."""
        excluded = np.concatenate([segment.excluded for segment in segments])
        newly_excluded = np.setdiff1d(excluded, self.summary.excluded)
        if len(newly_excluded) and not self._has_warned:
            self._has_warned = True
            message = (
                "Some resamples exclude variables that are constant or missing in them: "
                f"{self.job.variables.format_labels(newly_excluded)}."
            )
            emit_warning(message, DataWarning)

    def _merge_points(self, split_points: tuple[PathPoint, ...]) -> PathPoint:
        score, detail = self.combine_scores(split_points)
        return PathPoint(
            alpha=split_points[0].alpha,
            degree=float(np.mean([point.degree for point in split_points])),
            score=score,
            detail=detail,
            rank=max(point.rank for point in split_points),
            converged=all(point.converged for point in split_points),
        )

    def evaluate(self, alphas: list[float]) -> tuple[list[PathPoint], str]:
        """Return a point for each alpha that every split fitted, and the shortest path's stop reason."""
        task_name = "fit-fold" if self.search.rule == "cv" else "fit-subsample"
        functions = (partial(self._tasks.evaluate_path, alphas, *split) for split in self._splits)
        tasks = (
            self.executor.create_task(task_name, function, self._samples, spread=True)
            for function in functions
        )
        segments = self.executor.fetch(*tasks)
        self._warn_about_excluded_variables(segments)
        points_by_alpha = zip(*(segment.points for segment in segments), strict=False)
        points = [self._merge_points(split_points) for split_points in points_by_alpha]
        shortest_segment = min(segments, key=lambda segment: len(segment.points))
        return points, shortest_segment.stop_reason


class CrossValidationCriterion(_ResamplingCriterion, OptimumCriterion):
    """Maximize the mean log-density of the held-out samples. A point's `detail` has each split's score."""

    score_name = "Held-out log-likelihood"
    sign = 1

    def make_splits(self, row_count: int) -> list[tuple[Indices, Any]]:
        if not self.search.has_default_folds:
            return self.search.cv
        original_rows = find_duplicate_samples(self.job, self.executor)
        return make_contiguous_folds(row_count, len(self.search.cv), self.job.metadata, original_rows)

    def combine_scores(self, split_points: tuple[PathPoint, ...]) -> tuple[float, Any]:
        scores = np.array([point.score for point in split_points])
        return float(np.nanmean(scores)), scores

    def build_extra_columns(self, points: list[PathPoint]) -> dict[str, Floats]:
        scores_by_split = np.transpose([point.detail for point in points])
        return {f"split{index}": scores for index, scores in enumerate(scores_by_split)}

    def describe_choice(self, points: list[PathPoint]) -> str:
        return f"the value with the best held-out likelihood over {len(self.search.cv)} splits"


class StarsCriterion(_ResamplingCriterion):
    """StARS: select the smallest alpha before the instability first exceeds the option `instability`.

    The instability is the mean of 2θ(1 - θ) over all pairs, where θ is the fraction of the subsamples that
    have the edge. A point's `detail` has the keys (row * p + column) of the edges that occur, and their θ.
    """

    score_name = "Instability"
    stops_at_noise_floor = True

    def make_splits(self, row_count: int) -> list[tuple[Indices, Any]]:
        """Draw the subsamples. Autocorrelated rows are drawn in runs, one run per effective sample."""
        run_count = max(round(min(self.summary.n_effective or row_count, row_count)), 3)
        runs = np.array_split(np.arange(row_count), run_count)
        rng = np.random.default_rng(self.job.settings.random_state)
        runs_per_subsample = int(10 * math.sqrt(run_count) if run_count > 144 else 0.8 * run_count)
        splits: list[tuple[Indices, Any]] = []
        for _ in range(self.search.n_subsamples):
            run_indices = np.sort(rng.choice(run_count, runs_per_subsample, replace=False))
            splits.append((np.concatenate([runs[index] for index in run_indices]), None))
        return splits

    def combine_scores(self, split_points: tuple[PathPoint, ...]) -> tuple[float, Any]:
        keys, counts = np.unique(np.concatenate([point.detail for point in split_points]), return_counts=True)
        frequencies = counts / len(split_points)
        ordered_pair_count = max(self.size * (self.size - 1), 1)
        instability = float(4 * frequencies @ (1 - frequencies) / ordered_pair_count)
        return instability, (keys, frequencies)

    def _count_stable_points(self, points: list[PathPoint]) -> int:
        """Return the number of points before the first whose instability exceeds the threshold."""
        for index, point in enumerate(points):
            if point.score > self.search.instability:
                return index
        return len(points)

    def find_best_index(self, points: list[PathPoint]) -> int:
        return max(self._count_stable_points(points) - 1, 0)

    def is_satisfied(self, points: list[PathPoint]) -> bool:
        return self._count_stable_points(points) < len(points)

    def find_intervals_to_refine(self, points: list[PathPoint]) -> list[int]:
        return [self._count_stable_points(points) - 1]

    def build_edge_frequencies(self, point: PathPoint) -> sparse.csr_array:
        keys, frequencies = point.detail
        size = self.job.variables.count
        rows, columns = np.divmod(keys, size)
        return build_csr(
            np.concatenate([rows, columns]), np.concatenate([columns, rows]), np.tile(frequencies, 2), size
        )

    def describe_choice(self, points: list[PathPoint]) -> str:
        return (
            f"the smallest value whose instability over {self.search.n_subsamples} subsamples is at most "
            f"{self.search.instability:g}"
        )


# By `SelectionSettings.rule`. For the rule "default", see `default_criteria.py`.
CRITERIA: dict[str, type[Criterion]] = {
    "degree": DegreeCriterion,
    "ebic": EbicCriterion,
    "given": EbicCriterion,
    "cv": CrossValidationCriterion,
    "stars": StarsCriterion,
}
