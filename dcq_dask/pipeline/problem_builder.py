"""Build a `Problem` from an estimate: scale the covariance to a unit diagonal, and the penalty with it."""

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError
from dcq_dask.core.options import Settings
from dcq_dask.core.threads import make_slices
from dcq_dask.core.variables import EARTH_RADIUS_KM, EdgeWeights, Positions, Variables
from dcq_dask.covariance.estimate import Estimate, Summary
from dcq_dask.linalg.radius_neighbors import estimate_mean_neighbor_count
from dcq_dask.linalg.sparse import build_csr, extract_submatrix
from dcq_dask.pipeline.weighting_settings import build_weighting
from dcq_dask.problems.base import Problem
from dcq_dask.problems.covariance import ScaledMatrix
from dcq_dask.problems.graphical_lasso import GraphicalLassoProblem
from dcq_dask.problems.latent import LatentProblem
from dcq_dask.problems.penalty import (
    MatrixPenalty,
    MaxDistancePenalty,
    OverlapPenalty,
    Penalty,
    StructuredPenalty,
    UniformPenalty,
)
from dcq_dask.problems.scaling import ProblemScaling
from dcq_dask.problems.weighted_penalty import WeightedPenalty


def _build_base_penalty(
    alpha: float | Floats, modeled_indices: Indices, factors: Floats
) -> tuple[Penalty, float]:
    """Return the penalty alpha_ij factors_i factors_j, and a lower bound on its off-diagonal weights."""
    if isinstance(alpha, float):
        # A power of two, moved from the factors to alpha, keeps both within float32 and changes no product.
        shift = 2.0 ** np.floor(np.log2(factors.min()))
        penalty = UniformPenalty(float(alpha * shift * shift), factors / shift)
        return penalty, penalty.alpha * float(penalty.factors.min()) ** 2
    weights = ScaledMatrix(alpha, modeled_indices, factors)
    min_penalty = np.inf
    for rows in make_slices(len(modeled_indices), 256):
        tile = weights.compute_tile(rows, slice(0, rows.stop))
        np.fill_diagonal(tile[:, rows], np.inf)
        min_penalty = min(min_penalty, float(tile.min()))
    if not weights.matrix.any():
        return _build_base_penalty(0.0, modeled_indices, factors)
    return MatrixPenalty(weights), min_penalty


def _require_positions(points: Floats, variables: Variables, modeled_indices: Indices) -> None:
    """Raise `InputError` unless `points`, which has a row for each modeled variable, is finite."""
    lacks_position = np.zeros(variables.count, bool)
    lacks_position[modeled_indices] = ~np.isfinite(points).all(axis=1)
    variables.raise_if_any(lacks_position, "The position is missing", "Remove those variables.")


def _build_max_distance_penalty(
    base: Penalty,
    positions: Positions,
    max_distance: float,
    edge_weights: EdgeWeights | None,
    variables: Variables,
    modeled_indices: Indices,
) -> MaxDistancePenalty:
    """Return `base` with all pairs beyond `max_distance` forbidden. A prior edge beyond it is an error."""
    _require_positions(positions.points, variables, modeled_indices)
    # On a grid, pairs can lie exactly at the limit. The margin keeps rounding from including only some.
    radius = positions.to_euclidean_radius(max_distance) * (1 + 1e-7)
    if (
        edge_weights
        and not edge_weights.forbids_unlisted
        and (all_positions := variables.compute_positions())
    ):
        prior_pairs = edge_weights.pairs[edge_weights.multipliers < np.inf]
        endpoints = all_positions.points[prior_pairs]
        lengths = np.linalg.norm(endpoints[:, 0] - endpoints[:, 1], axis=1)
        if conflict_count := np.count_nonzero(lengths > radius):
            raise InputError(
                f"{conflict_count:,} of the prior's edges are longer than max_distance={max_distance:g}, "
                "which forbids them."
            )
    return MaxDistancePenalty(base, np.ascontiguousarray(positions.points), radius)


def _build_structured_penalty(
    base: Penalty,
    edge_weights: EdgeWeights | None,
    variables: Variables,
    distance_scale: float | None,
    modeled_indices: Indices,
    min_base_penalty: float,
) -> tuple[Penalty, float]:
    """Apply `edge_weights` and `distance_scale` to `base`. Also return a lower bound on the new weights."""
    pairs, multipliers, forbids_unlisted = edge_weights or EdgeWeights(np.empty((0, 2), int), np.empty(0))
    multiplier_matrix = build_csr(
        pairs.ravel(), pairs[:, ::-1].ravel(), multipliers.repeat(2), variables.count
    )
    points = np.zeros((variables.count, 3)) if distance_scale is None else variables.compute_unit_vectors()
    _require_positions(points[modeled_indices], variables, modeled_indices)
    penalty = StructuredPenalty(
        base,
        extract_submatrix(multiplier_matrix, modeled_indices),
        points[modeled_indices],
        EARTH_RADIUS_KM / (distance_scale or np.inf),
        forbids_unlisted,
    )
    return penalty, min_base_penalty * float(penalty.pair_multipliers.data.min(initial=1))


def _compute_duplicate_group_ids(summary: Summary) -> Indices | None:
    """Return an ID for each modeled variable that duplicates share, or None if there are no duplicates."""
    if summary.copies is None:
        return None
    group_ids = np.arange(len(summary.means))
    group_ids[summary.copies[:, 0]] = summary.copies[:, 1]
    return group_ids[summary.modeled_indices]


def compute_problem_scaling(
    summary: Summary, alpha: float | Floats, variables: Variables, settings: Settings
) -> ProblemScaling:
    """Return the scaling that gives the covariance, plus any diagonal penalty, a unit diagonal."""
    modeled_indices = summary.modeled_indices
    if len(modeled_indices) == 0:
        raise InputError("Every variable is constant or entirely missing, so there is nothing to model.")
    if isinstance(alpha, float):
        diagonal_penalty = np.full(variables.count, alpha if settings.penalize_diagonal else 0.0)
    else:
        diagonal_penalty = alpha.diagonal()
    variables.raise_if_any(np.isinf(diagonal_penalty), "alpha is infinite on the diagonal", "Make it finite.")
    scales = summary.scales[modeled_indices]
    diagonal = summary.variances[modeled_indices] / scales**2 + diagonal_penalty[modeled_indices]
    return ProblemScaling(variables.count, modeled_indices, diagonal, diagonal**-0.5 / scales)


@np.errstate(over="ignore")  # A weight that overflows float64 is equivalent to an infinite one.
def build_problem(
    scaling: ProblemScaling,
    edge_weights: EdgeWeights | None,
    variables: Variables,
    settings: Settings,
    degrees_of_freedom: float | None,
    estimate: Estimate,
    alpha: float | Floats,
) -> Problem:
    """Return the problem for the modeled variables of `estimate`, on the scale that `scaling` defines."""
    summary = estimate.summary
    modeled_indices = scaling.modeled_indices
    factors = scaling.diagonal**-0.5
    penalty, min_penalty = _build_base_penalty(alpha, modeled_indices, factors)
    covariance = estimate.make_scaled_covariance(modeled_indices, scaling.factors)
    if settings.is_weighted:
        assert isinstance(penalty, UniformPenalty)
        threshold = float(alpha / np.median(scaling.diagonal))
        weighting = build_weighting(settings, variables, modeled_indices, threshold)
        if weighting.slope:
            penalty = WeightedPenalty(penalty, weighting, (covariance,))
            min_penalty *= weighting.min_weight
    if edge_weights or settings.distance_scale:
        penalty, min_penalty = _build_structured_penalty(
            penalty, edge_weights, variables, settings.distance_scale, modeled_indices, min_penalty
        )
    if summary.observed is not None and summary.n_samples and settings.min_overlap:
        observed = summary.observed[modeled_indices]
        penalty = OverlapPenalty(penalty, observed, summary.n_samples, settings.min_overlap)
    positions = variables.compute_positions()
    positions = positions and positions.take(modeled_indices)
    n_candidates = None
    if positions and settings.max_distance:
        penalty = _build_max_distance_penalty(
            penalty, positions, settings.max_distance, edge_weights, variables, modeled_indices
        )
        n_candidates = estimate_mean_neighbor_count(penalty.points, penalty.radius)
    problem = GraphicalLassoProblem(
        size=len(modeled_indices),
        covariance=covariance,
        penalty=penalty,
        min_penalty=min_penalty,
        n_samples=degrees_of_freedom,
        is_semidefinite=estimate.is_semidefinite,
        duplicate_group_ids=_compute_duplicate_group_ids(summary),
        positions=positions,
        n_candidates=n_candidates,
        should_extrapolate=settings.is_weighted and not settings.latent,
    )
    return LatentProblem.from_problem(problem, settings.latent, factors) if settings.latent else problem
