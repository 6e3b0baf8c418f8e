"""The adaptive lasso: a second fit on the first fit's edges, which penalizes weak edges more heavily.

With the first alpha a and the second b, an edge's weight is a b / |Θ_ij| + a (1 - b / a)⁴. At b = a that is
the standard adaptive lasso, which suits strong edges. As b falls, the second fit tends to the first, so some
b always predicts as well as the first fit. Without the second term, no b does on data with many weak edges.
"""

from functools import partial

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.variables import EdgeWeights
from dcq_dask.covariance.estimate import Summary
from dcq_dask.linalg.sparse import get_row_indices, scale_symmetric
from dcq_dask.model_selection.block_cv import BlockCrossValidation, BlockTrial
from dcq_dask.model_selection.held_out import Score
from dcq_dask.model_selection.warm_start_path import WarmStartPath
from dcq_dask.pipeline.stages import FitPipeline

FRACTION_BATCHES = ([1.0, 0.5], [0.25, 0.125, 0.0625, 0.03125, 0.015625, 0.0078125])  # Candidates for b / a.
MIN_GAIN_RATIO = 0.98  # The second fit must retain this fraction of the first fit's held-out gain.
MIN_LEADING_VARIANCE_RATIO = 0.8  # It must also retain this fraction of its variance of the leading mode.


def extract_edge_magnitudes(precision: sparse.csr_array, scales: Floats) -> tuple[Indices, Floats]:
    """Return the edges i < j, of shape (n_edges, 2), and each one's |Θ_ij| scales_i scales_j."""
    scaled = scale_symmetric(precision, scales)
    rows = get_row_indices(scaled)
    columns = scaled.indices
    is_upper = rows < columns
    return np.column_stack([rows, columns])[is_upper], np.abs(scaled.data[is_upper])


def compute_inverse_magnitude_weights(
    first_precision: sparse.csr_array, alpha: float, scales: Floats, variance: float
) -> EdgeWeights:
    """Return the multipliers `alpha` / |Θ_ij| for the edges of `first_precision`, and forbid other pairs.

    `variance` is a typical variance after division by `scales`. It makes the multipliers dimensionless.
    """
    pairs, magnitudes = extract_edge_magnitudes(first_precision, scales)
    return EdgeWeights(pairs, alpha / (variance**2 * magnitudes), forbids_unlisted=True)


def compute_adaptive_weights(
    first_precision: sparse.csr_array,
    alpha: float,
    summary: Summary,
    fraction: float,
    user_weights: EdgeWeights | None,
) -> EdgeWeights:
    """Return the second fit's weights, as multiples of the first `alpha`, for b / a = `fraction`.

    The pairs in `user_weights` keep those weights.
    """
    weights = compute_inverse_magnitude_weights(
        first_precision, alpha, summary.scales, summary.median_variance
    )
    multipliers = fraction * weights.multipliers + (1 - fraction) ** 4
    return weights._replace(multipliers=multipliers).merge_with(user_weights)


def _score_adaptive_fits(fractions: list[float], trial: BlockTrial) -> list[Score]:
    """Return the score of the first fit and then of the second fit at each of `fractions`, or [] on failure.

    Each score's `leading_variance` is the model's variance of the block's leading mode over the data's.
    """
    pipeline = trial.pipeline
    summary = pipeline.summary
    mode = pipeline.estimate.compute_leading_mode()
    alpha = float(pipeline.job.alpha) * trial.alpha_scale
    points, _ = WarmStartPath(pipeline).evaluate_alphas([alpha], lambda result: (0.0, result))
    if not points:
        return []
    first_result = points[0].detail
    results = [first_result]
    for fraction in fractions:
        weights = compute_adaptive_weights(
            first_result.precision, alpha, summary, fraction, pipeline.job.edge_weights
        )
        results.append(
            WarmStartPath(pipeline.with_job_changes(first_result.precision, edge_weights=weights)).fit(alpha)
        )
    pattern = mode.pattern / summary.scales
    return [
        trial.score_result(result)._replace(
            leading_variance=result.compute_sum_variance(pattern, 1e-2) / mode.variance
        )
        for result in results
    ]


def select_alpha_fraction(pipeline: FitPipeline) -> float:
    """Return the largest b / a, and so the fewest edges, that scores about as well as the first fit.

    The scores are computed on spectral blocks. If no candidate qualifies, return the one with the best score.
    """
    cross_validation = BlockCrossValidation(pipeline, float(pipeline.job.alpha))
    best_score_and_fraction = (-np.inf, 1.0)
    for number, fractions in enumerate(FRACTION_BATCHES, 1):
        pipeline.executor.report_step(
            "Round", number, len(FRACTION_BATCHES), "the second fit's alpha", is_bound=True
        )
        # Here each point's `alpha` is a fraction b / a, and 0 labels the first fit.
        points = cross_validation.evaluate([0.0, *fractions], partial(_score_adaptive_fits, fractions))
        for point in points[1:]:
            baseline = points[0]
            retains_gain = point.score >= MIN_GAIN_RATIO * baseline.score
            retains_leading_mode = (
                point.detail.leading_variance >= MIN_LEADING_VARIANCE_RATIO * baseline.detail.leading_variance
            )
            if baseline.score <= 0 or (retains_gain and retains_leading_mode):
                return point.alpha
            best_score_and_fraction = max(best_score_and_fraction, (point.score, point.alpha))
    return best_score_and_fraction[1]
