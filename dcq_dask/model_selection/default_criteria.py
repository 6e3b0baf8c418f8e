"""The criteria for the default alpha. Which one applies depends on whether samples can be held out."""

import math
from functools import cached_property, partial
from typing import Any

import numpy as np

from dcq_dask.covariance.registry import is_sample_product
from dcq_dask.model_selection.block_cv import BlockCrossValidation, BlockTrial
from dcq_dask.model_selection.criteria import Criterion, DegreeCriterion, OptimumCriterion
from dcq_dask.model_selection.grid import MIN_ALPHA_RATIO, NOISE_FLOOR_DESCRIPTION
from dcq_dask.model_selection.held_out import HELD_OUT_SCORE_NAME, Score, can_hold_out
from dcq_dask.model_selection.warm_start_path import PathPoint, WarmStartPath
from dcq_dask.model_selection.weighting_search import (
    SEARCH_FOLD_COUNT,
    SEARCH_TOL,
    can_select_weighting,
    get_first_weighted_choice,
    select_weighting,
)
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.pipeline.weighting_settings import WeightingChoice
from dcq_dask.problems.null_model import estimate_null_volume
from dcq_dask.results.result import Result
from dcq_dask.results.selection import Selection

# Multiples of the noise floor. Most real data scores best at the floor, and these three suffice to show that.
INITIAL_ALPHA_FACTORS = (1.5, 1.2, 1.0)
MAX_NULL_VOLUME_RATIO = 0.25  # The largest acceptable ratio of the volume of noise to the observed volume.
STEP_RATIO_BELOW_FLOOR = 0.6  # The ratio between successive alphas below the noise floor.


def _score_block_path(alphas: list[float], options: dict[str, Any], trial: BlockTrial) -> list[Score]:
    """Fit one block at each of `alphas`, with these `options`.

    Each gain is net of the loss from false edges to other blocks.
    """

    def compute_net_score(result: Result) -> tuple[float, Score]:
        score = trial.score_result(result)
        return 0.0, score._replace(gain=score.gain - trial.estimate_false_edge_loss(result))

    scaled_alphas = [alpha * trial.alpha_scale for alpha in alphas]
    pipeline = trial.pipeline.with_job_changes(settings=trial.pipeline.job.settings.with_options(options))
    points, _ = WarmStartPath(pipeline).evaluate_alphas(scaled_alphas, compute_net_score)
    return [point.detail for point in points]


class HeldOutCriterion(OptimumCriterion):
    """Maximize the held-out likelihood on spectral blocks, over the alphas at or above the noise floor.

    Unless the best graph predicts clearly better than the empty graph, select the largest alpha.
    """

    score_name = HELD_OUT_SCORE_NAME
    sign = 1
    batch_size = 4
    stops_at_noise_floor = True

    @cached_property
    def _cross_validation(self) -> BlockCrossValidation:
        return BlockCrossValidation(self.pipeline, min(self.search.alphas or [self.noise_floor]))

    def get_initial_alphas(self) -> list[float]:
        return [self.noise_floor * factor for factor in INITIAL_ALPHA_FACTORS]

    def can_skip_search(self, points: list[PathPoint]) -> bool:
        return self._has_signal(points) and points[self.find_best_index(points)].alpha == self.noise_floor

    def evaluate(self, alphas: list[float]) -> tuple[list[PathPoint], str]:
        points = self._cross_validation.evaluate(alphas, partial(_score_block_path, alphas, {}))
        if len(points) == len(alphas):
            return points, ""
        return points, f"a block could not be fitted at alpha {alphas[len(points)]:.3g}"

    def _has_signal(self, points: list[PathPoint]) -> bool:
        """Return whether the point with the best score predicts clearly better than the empty graph."""
        return bool(points[super().find_best_index(points)].detail.evidence.is_convincing(self.size))

    def find_best_index(self, points: list[PathPoint]) -> int:
        return super().find_best_index(points) if self._has_signal(points) else 0

    def is_satisfied(self, points: list[PathPoint]) -> bool:
        return super().is_satisfied(points) or points[-1].alpha == self.noise_floor

    def is_inconclusive(self, points: list[PathPoint]) -> bool:
        return not self.is_satisfied(points)

    def find_intervals_to_refine(self, points: list[PathPoint]) -> list[int]:
        return super().find_intervals_to_refine(points) if self._has_signal(points) else []

    def describe_choice(self, points: list[PathPoint]) -> str:
        if not self._has_signal(points):
            return (
                "the value for the empty graph, because no graph predicted held-out samples clearly better "
                "than the empty one"
            )
        if points[self.find_best_index(points)].alpha == self.noise_floor:
            return f"{NOISE_FLOOR_DESCRIPTION}, down to which the held-out likelihood improves"
        return "the value with the best held-out likelihood on spectral blocks"

    def _score_weighting(self, alpha: float, choice: WeightingChoice) -> Score | None:
        options = choice._asdict() | {"tol": max(SEARCH_TOL, self.job.settings.tol)}
        score_trial = partial(_score_block_path, [alpha], options)
        return next(iter(self._cross_validation.compute_scores(score_trial, SEARCH_FOLD_COUNT)), None)

    def choose_weighting(self, selection: Selection, points: list[PathPoint]) -> Selection:
        threshold = selection.alpha / self.summary.median_variance
        if not (self._has_signal(points) and can_select_weighting(self.job, self.summary, threshold)):
            return selection
        if self.job.settings.missing == "em":  # Folds are filled by means, which hides strong correlations.
            prefers_distance = self.job.settings.weighting == "auto"
            return get_first_weighted_choice(self.job, threshold, prefers_distance).record_in(selection)
        score_choice = partial(self._score_weighting, selection.alpha)
        return select_weighting(self.executor, selection, self.job, self.size, threshold, score_choice)

    def find_alpha_below_noise_floor(self) -> float:
        """Return the first alpha, from the noise floor down, at which the held-out gain does not improve.

        The descent also ends at a failed fit, at a graph above `max_degree`, and at a minimum alpha.
        """
        alpha = self.noise_floor
        best_score = -np.inf
        while alpha * STEP_RATIO_BELOW_FLOOR > MIN_ALPHA_RATIO * self.summary.median_variance:
            points, _ = self.evaluate([alpha])
            if (
                not points
                or points[0].score <= max(best_score, 0)
                or points[0].degree > self.search.max_degree
            ):
                break
            best_score = points[0].score
            alpha *= STEP_RATIO_BELOW_FLOOR
        return alpha


class NullVolumeCriterion(Criterion):
    """Without held-out samples, select the smallest alpha at which the volume far exceeds that of noise.

    The volume is Σ max(|S_ij| - Λ_ij, 0)² over i ≠ j. The score is its expectation for independent Gaussian
    variables, divided by its observed value. No fit is needed.
    """

    score_name = "Fraction of the excess due to chance"
    stops_at_noise_floor = True

    def get_initial_alphas(self) -> list[float]:
        return [self.noise_floor]

    def can_skip_search(self, points: list[PathPoint]) -> bool:
        return points[-1].score <= MAX_NULL_VOLUME_RATIO

    def _evaluate_alpha(self, alpha: float) -> PathPoint:
        pipeline = self.path.build_pipeline(alpha, levels=0, n_clusters=None, refine="single")
        observed_volume = float(pipeline.build_plan().weighted_degrees.sum())
        penalties = pipeline.sample_penalties()
        degrees_of_freedom = self.summary.degrees_of_freedom
        assert degrees_of_freedom
        # Add one pair that exceeds alpha by a standard error, so that a few such pairs are no signal.
        null_volume = estimate_null_volume(penalties, self.size, degrees_of_freedom) + 2 / degrees_of_freedom
        return PathPoint(alpha, np.nan, null_volume / max(observed_volume, null_volume))

    def evaluate(self, alphas: list[float]) -> tuple[list[PathPoint], str]:
        return [self._evaluate_alpha(alpha) for alpha in alphas], ""

    def find_best_index(self, points: list[PathPoint]) -> int:
        acceptable = [index for index, point in enumerate(points) if point.score <= MAX_NULL_VOLUME_RATIO]
        return max(acceptable, default=0)

    def is_satisfied(self, points: list[PathPoint]) -> bool:
        return True

    def should_stop_descent(self, points: list[PathPoint]) -> bool:
        return False

    def find_intervals_to_refine(self, points: list[PathPoint]) -> list[int]:
        best_index = self.find_best_index(points)
        return [best_index] if points[best_index].score <= MAX_NULL_VOLUME_RATIO else []

    def describe_choice(self, points: list[PathPoint]) -> str:
        best_point = points[self.find_best_index(points)]
        if best_point.score > MAX_NULL_VOLUME_RATIO:
            return "the value for the empty graph, because no covariance clearly exceeds those of noise"
        if best_point.alpha == self.noise_floor:
            return f"{NOISE_FLOOR_DESCRIPTION}, above which the covariances far exceed those of noise"
        return "the smallest value above which the covariances far exceed those of noise"

    def choose_weighting(self, selection: Selection, points: list[PathPoint]) -> Selection:
        """Weight by correlation, which predicts at least about as well as uniform weights on real data."""
        threshold = selection.alpha / self.summary.median_variance
        has_signal = points[self.find_best_index(points)].score <= MAX_NULL_VOLUME_RATIO
        is_semidefinite = is_sample_product(self.job.settings)
        if has_signal and is_semidefinite and can_select_weighting(self.job, self.summary, threshold):
            return get_first_weighted_choice(self.job, threshold).record_in(selection)
        return selection


class FallbackDegreeCriterion(DegreeCriterion):
    """Aim for a mean degree of up to 10. Without n_samples, signal and noise are indistinguishable."""

    def __init__(self, pipeline: FitPipeline) -> None:
        super().__init__(pipeline)
        self.target_degree = min(10, math.sqrt(self.size), (self.size - 1) / 2)

    def describe_choice(self, points: list[PathPoint]) -> str:
        return f"{super().describe_choice(points)}, because n_samples was not given"


def build_default_criterion(pipeline: FitPipeline) -> Criterion:
    """Return the criterion for `alpha=None` that the job's input supports."""
    if not pipeline.summary.effective_sample_size or pipeline.summary.size == 1:
        return FallbackDegreeCriterion(pipeline)
    if can_hold_out(pipeline):
        return HeldOutCriterion(pipeline)
    return NullVolumeCriterion(pipeline)
