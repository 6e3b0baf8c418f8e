"""Assess a fit: how well it reproduces the data's leading mode, and how many of its edges may be false."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dcq_dask.covariance.mode import Mode
from dcq_dask.problems import null_model
from dcq_dask.problems.scaling import ProblemScaling
from dcq_dask.results.quality import Quality
from dcq_dask.results.result import Result

# With at most this many degrees of freedom, or at most log p, noise alone gives nearly perfect correlations.
MAX_UNINFORMATIVE_DEGREES_OF_FREEDOM = 4
# The estimate omits false edges between correlated variables, so a smaller one can be far below the truth.
MIN_STATED_FALSE_EDGE_FRACTION = 0.7
CONJUGATE_GRADIENT_TOL = 1e-2  # The relative error of the model's variance is about its square.


def _estimate_false_edge_fraction(
    result: Result,
    scaling: ProblemScaling,
    penalties: null_model.PenaltySample,
    volume: float,
    degrees_of_freedom: float,
) -> float:
    """Estimate the fraction of the edges of `result` that are false, as the larger of two estimates.

    The first suits a graph with strong edges: a false edge then joins two residuals, whose variances are
    1 / Θ_ii and 1 / Θ_jj. It is too low for a fit to noise, which also shrinks its residuals. The second
    covers that case: it is the expected volume of noise divided by the observed `volume`.
    """
    if not result.n_edges:
        return 0.0
    size = len(scaling.modeled_indices)
    if degrees_of_freedom <= max(MAX_UNINFORMATIVE_DEGREES_OF_FREEDOM, np.log(size)):
        return 1.0
    diagonal = result.precision.diagonal()[scaling.modeled_indices] / scaling.factors**2
    rows, columns = null_model.sample_pairs(size)
    residual_weights = penalties.weights * np.sqrt(diagonal[rows] * diagonal[columns])
    residual_penalties = penalties._replace(weights=residual_weights)
    false_edge_count = null_model.estimate_null_edge_count(residual_penalties, size, degrees_of_freedom)
    volume_ratio = 0.0
    if volume:
        volume_ratio = null_model.estimate_null_volume(penalties, size, degrees_of_freedom) / volume
    return min(max(false_edge_count / result.n_edges, volume_ratio), 1.0)


def attach_quality(
    result: Result,
    mode: Mode,
    degrees_of_freedom: float | None,
    scaling: ProblemScaling,
    volume: float = 0.0,
    sample_penalties: Callable[[], null_model.PenaltySample] | None = None,
) -> Result:
    """Return `result` with its `quality` and `selection.chance_edges`.

    `mode` is the data's leading mode, and `volume` is Σ max(|S_ij| - Λ_ij, 0)² over i ≠ j. False edges are
    estimated only with `degrees_of_freedom` and `sample_penalties`, and not for a fit on a fixed edge list.
    """
    size = result.n_modelled
    selection = result.selection
    false_edge_fraction = None
    has_fixed_edge_list = result.edge_weights and result.edge_weights.forbids_unlisted
    if degrees_of_freedom and sample_penalties and not has_fixed_edge_list:
        penalties = sample_penalties()
        estimate = _estimate_false_edge_fraction(result, scaling, penalties, volume, degrees_of_freedom)
        false_edge_fraction = estimate if estimate >= MIN_STATED_FALSE_EDGE_FRACTION else None
        if selection:
            null_edge_count = null_model.estimate_null_edge_count(penalties, size, degrees_of_freedom)
            selection = selection._replace(chance_edges=null_edge_count)
    noise_variance = 0.0
    if degrees_of_freedom:
        null_eigenvalue = null_model.estimate_null_max_eigenvalue(size, degrees_of_freedom)
        noise_variance = (null_eigenvalue - 1) * mode.total_variance / size
    model_variance = result.compute_sum_variance(mode.pattern / result.scales, CONJUGATE_GRADIENT_TOL)
    quality = Quality(
        leading_variance=model_variance / mode.variance,
        leading_fraction=mode.variance / mode.total_variance,
        leading_noise=min(noise_variance / mode.variance, 1.0),
        chance_fraction=false_edge_fraction,
    )
    return replace(result, selection=selection, quality=quality)
