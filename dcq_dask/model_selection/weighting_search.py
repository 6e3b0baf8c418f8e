"""The default rule's choice of `weighting`, `min_weight` and `weighting_distance`, at a selected alpha.

Smaller weights predict better on smooth data, but W becomes ill-conditioned and the fit needs more sweeps. So
the search starts from the cheapest candidate, and accepts a costlier one only if its held-out gain is higher
by a margin that grows with the number of variables.

The candidates are scored on the blocks of two folds, in this order:

1. Weights by correlation, with a `min_weight` of min(0.25, 0.07 / alpha).
2. Up to two smaller values of `min_weight`, each 0.4 times the previous one.
3. With coordinates, a `weighting_distance` of 0.5, 1 and 2 times the root mean square distance.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from dcq_dask.core.errors import OutOfTimeError
from dcq_dask.covariance.estimate import Summary
from dcq_dask.execution.executor import Executor
from dcq_dask.model_selection.held_out import Score
from dcq_dask.pipeline.job import Job
from dcq_dask.pipeline.weighting_settings import (
    DEFAULT_MIN_WEIGHT,
    UNIFORM,
    WeightingChoice,
    compute_typical_distance,
)
from dcq_dask.results.selection import Selection
from dcq_dask.solvers.duplicate_reduction import MIN_GROUP_SIZE

# The first candidate shrinks a strong correlation by at most this much, and the last by at least the second.
MAX_SHRINKAGE = 0.07
MIN_SHRINKAGE = 0.002
MIN_WEIGHT_RATIO = 0.4  # Between successive candidates.
MAX_MIN_WEIGHT_STEPS = 2
DISTANCE_FACTORS = (0.5, 1.0, 2.0)  # Multiples of the typical distance between two variables.
# A costlier candidate must raise the gain by the fraction (p / `MARGIN_SIZE`)², but at least `MIN_MARGIN`.
MARGIN_SIZE = 20_000
MIN_MARGIN = 0.01
FIRST_MARGIN_RANGE = 0.02, 0.1  # The limits on that fraction for the step from uniform weights.
SEARCH_TOL = 1e-3  # The candidates are solved to this `tol`, which changes a gain by under half of that.
SEARCH_FOLD_COUNT = 2
MAX_UNDIVIDED_SIZE = 20_000  # With `max_distance`, a divided refinement of more variables is far faster.

WeightingScorer = Callable[[WeightingChoice], Score | None]  # Returns None if a fit fails.


def _round_parameter(value: float) -> float:
    """Round `value` to two significant digits, so that a user can pass it to repeat the fit."""
    return float(f"{value:.2g}")


def get_first_weighted_choice(job: Job, threshold: float, prefers_distance: bool = False) -> WeightingChoice:
    """Return the cheapest weighted candidate that the options allow, at alpha `threshold` on correlations.

    With `prefers_distance`, it is weighted by distance too if the variables have positions.
    """
    settings = job.settings
    min_weight = settings.min_weight or _round_parameter(min(DEFAULT_MIN_WEIGHT, MAX_SHRINKAGE / threshold))
    distance = settings.weighting_distance or compute_typical_distance(job.variables)
    if distance and (prefers_distance or settings.weighting == "distance"):
        return WeightingChoice("distance", min_weight, distance)
    return WeightingChoice("correlation", min_weight)


def can_select_weighting(job: Job, summary: Summary, threshold: float) -> bool:
    """Return whether there is a weighting to select at `threshold`.

    There is none with latent factors, which the blocks are scored without. With `weighting="auto"`, these
    fits stay uniform too:

    - An adaptive fit, whose second stage removes the shrinkage.
    - A fit that needs a divided refinement, which converges very slowly with small weights.
    - A fit with many duplicates, which only a uniform penalty can reduce to their means.
    """
    settings = job.settings
    if settings.latent or (job.search and job.search.latent) or not 0 < threshold < 1:
        return False
    if settings.weighting != "auto":
        return settings.is_weighted
    copies = summary.copies
    if copies is not None:
        originals = copies[~np.isin(copies[:, 0], summary.excluded), 1]
        if np.bincount(originals).max(initial=0) + 1 >= MIN_GROUP_SIZE:
            return False
    is_divided = settings.refine == "divided" or (settings.max_distance and summary.size > MAX_UNDIVIDED_SIZE)
    return not (settings.adaptive or is_divided)


class _WeightingSearch:
    """The candidates that have been scored, and the best one so far."""

    def __init__(
        self, executor: Executor, score_choice: WeightingScorer, initial_choice: WeightingChoice
    ) -> None:
        self._executor = executor
        self._score_choice = score_choice
        self.best_choice = initial_choice
        self.gains: dict[WeightingChoice, float] = {}

    def compute_gain(self, choice: WeightingChoice) -> float:
        """Return the held-out gain of `choice`, or NaN if a fit failed or did not converge."""
        if choice not in self.gains:
            max_count = 2 + MAX_MIN_WEIGHT_STEPS + len(DISTANCE_FACTORS)
            subject = f"{choice.weighting} weights"
            if choice.min_weight:
                subject += f", min_weight {choice.min_weight:g}"
            if choice.weighting_distance:
                subject += f", weighting_distance {choice.weighting_distance:g}"
            self._executor.report_step("Weighting", len(self.gains) + 1, max_count, subject, is_bound=True)
            score = self._score_choice(choice)
            if not (score and score.converged):
                return np.nan
            self.gains[choice] = score.gain
        return self.gains[choice]

    def accept_if_better(self, choice: WeightingChoice, margin: float) -> bool:
        """Make `choice` the best and return True, if it raises a positive gain by the fraction `margin`."""
        best_gain = self.compute_gain(self.best_choice)
        is_better = best_gain > 0 and self.compute_gain(choice) > (1 + margin) * best_gain
        if is_better:
            self.best_choice = choice
        return is_better

    def lower_min_weight(self, min_limit: float, margin: float) -> None:
        """Lower `min_weight` in steps for as long as the gain improves, but not below `min_limit`."""
        for _ in range(MAX_MIN_WEIGHT_STEPS):
            min_weight = _round_parameter(MIN_WEIGHT_RATIO * (self.best_choice.min_weight or 0))
            choice = self.best_choice._replace(min_weight=min_weight)
            if min_weight < min_limit or not self.accept_if_better(choice, margin):
                return

    def try_distances(self, typical_distance: float, margin: float) -> None:
        """Try each of `DISTANCE_FACTORS`, until the gain falls. A longer distance gives a denser graph."""
        previous_gain = -np.inf
        for factor in DISTANCE_FACTORS:
            distance = _round_parameter(factor * typical_distance)
            choice = WeightingChoice("distance", self.best_choice.min_weight, distance)
            self.accept_if_better(choice, margin)
            if not self.compute_gain(choice) > previous_gain:
                return
            previous_gain = self.compute_gain(choice)


def select_weighting(
    executor: Executor,
    selection: Selection,
    job: Job,
    size: int,
    threshold: float,
    score_choice: WeightingScorer,
) -> Selection:
    """Return `selection` with the weighting options that `job` leaves open, for `size` variables.

    `threshold` is the selected alpha on the correlation scale. At `time_limit`, the best so far is kept.
    """
    settings = job.settings
    first_choice = get_first_weighted_choice(job, threshold)
    search = _WeightingSearch(executor, score_choice, first_choice if settings.is_weighted else UNIFORM)
    margin = max((size / MARGIN_SIZE) ** 2, MIN_MARGIN)
    with suppress(OutOfTimeError):
        if settings.is_weighted or search.accept_if_better(
            first_choice, np.clip(margin, *FIRST_MARGIN_RANGE)
        ):
            if not settings.min_weight:
                search.lower_min_weight(MIN_SHRINKAGE / threshold, margin)
            is_distance_open = settings.weighting != "correlation" and not settings.weighting_distance
            if is_distance_open and (typical_distance := compute_typical_distance(job.variables)):
                search.try_distances(typical_distance, margin)
    curve: list[list[Any]] = [[*choice, gain] for choice, gain in search.gains.items()]
    return search.best_choice.record_in(selection)._replace(weighting_curve=curve or None)
