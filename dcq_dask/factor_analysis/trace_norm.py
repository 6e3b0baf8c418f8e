"""Factor analysis with a penalty on L's trace norm (the sum of its singular values), which sets the rank.

At a zero column of L the likelihood has no gradient and the penalty does, so a column that has shrunk to zero
never grows back. The optimization therefore starts from a high rank.
"""

from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats
from dcq_dask.factor_analysis.fixed_rank import (
    FactorFit,
    compute_log_noise_bounds,
    fit_fixed_rank,
    minimize_lbfgs,
)
from dcq_dask.factor_analysis.likelihood import FactorModel, SampleStatistics, evaluate_objective

INITIAL_RANK = 48
ITERATIONS_PER_ROUND = 30  # L is orthogonalized and pruned between rounds of L-BFGS.
MIN_SIGNAL_TO_NOISE = 1e-3  # A column with Σ_i L_ij² / ψ_i below this can only shrink further, and is pruned.


class PenalizedObjective:
    """The penalized objective near an initial model, in variables that make it smooth and well conditioned.

    Each column of L is g² sqrt(ψ₀) v, where g is a scalar gain and ψ₀ is the initial noise. A point is the
    concatenation of all v, all g, and log ψ. The penalty is on the sum of the columns' lengths. That is at
    least the trace norm, and equals it after a rotation that makes them orthogonal and leaves LLᵀ unchanged.
    """

    def __init__(self, statistics: SampleStatistics, initial_model: FactorModel, penalty: float) -> None:
        self._statistics = statistics
        self._penalty = penalty
        self._shape = initial_model.loadings.shape
        self._noise_stds = np.sqrt(initial_model.noise)[:, None]
        self._min_log_noise = compute_log_noise_bounds(statistics)[0]
        directions = (initial_model.loadings / self._noise_stds).ravel()
        gains = np.ones(self._shape[1])
        self.initial_point = np.concatenate([directions, gains, np.log(initial_model.noise)])

    def _unpack_point(self, point: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the columns sqrt(ψ₀) v, of shape (p, rank), the gains g, and log ψ."""
        size, rank = self._shape
        directions, gains, log_noise = np.split(point, [size * rank, size * rank + rank])
        return directions.reshape(self._shape) * self._noise_stds, gains, log_noise

    def build_model(self, point: Floats) -> FactorModel:
        """Return the model that `point` represents, with ψ raised to its lower bound."""
        columns, gains, log_noise = self._unpack_point(point)
        return FactorModel(columns * gains**2, np.exp(log_noise.clip(min=self._min_log_noise)))

    def __call__(self, point: Floats) -> tuple[float, Floats]:
        """Return the penalized objective at `point`, and its gradient."""
        columns, gains, log_noise = self._unpack_point(point)
        value, loadings_gradient, noise_gradient = evaluate_objective(
            self._statistics, self.build_model(point)
        )
        lengths = np.linalg.norm(columns, axis=0)
        loadings_gradient += columns * (self._penalty / lengths)
        gain_gradient = 2 * gains * np.einsum("ij,ij->j", loadings_gradient, columns)
        direction_gradient = (loadings_gradient * self._noise_stds * gains**2).ravel()
        noise_gradient = noise_gradient * (log_noise >= self._min_log_noise)
        gradient = np.concatenate([direction_gradient, gain_gradient, noise_gradient])
        return value + self._penalty * float(lengths @ gains**2), gradient


def _prune_factors(model: FactorModel) -> FactorModel:
    """Rotate L to orthogonal columns in descending order of length, and drop the negligible ones."""
    rotation = np.linalg.eigh(model.loadings.T @ model.loadings)[1][:, ::-1]
    loadings = model.loadings @ rotation
    signal_to_noise = (1 / model.noise) @ loadings**2
    return FactorModel(loadings[:, signal_to_noise > MIN_SIGNAL_TO_NOISE], model.noise)


def _minimize_penalized(
    statistics: SampleStatistics, model: FactorModel, penalty: float, tol: float, max_iter: int
) -> FactorFit:
    """Alternate pruning and L-BFGS from `model`, until a round gains less than `tol` per three iterations."""
    iteration_count = 0
    previous_value = np.inf
    while iteration_count < max_iter:
        objective = PenalizedObjective(statistics, _prune_factors(model), penalty)
        round_limit = min(ITERATIONS_PER_ROUND, max_iter - iteration_count)
        result = minimize_lbfgs(objective, objective.initial_point, tol, round_limit)
        model = objective.build_model(result.x)
        iteration_count += max(result.nit, 1)
        if previous_value - result.fun < tol * max(result.nit, 3) / 3:
            return FactorFit(_prune_factors(model), iteration_count, not result.failed)
        previous_value = result.fun
    return FactorFit(_prune_factors(model), iteration_count, False)


def fit_trace_norm(
    statistics: SampleStatistics, penalty: float, max_rank: int | None, tol: float, max_iter: int, seed: Any
) -> FactorFit:
    """Fit the penalized model, starting from `max_rank` factors.

    If `max_rank` is None, start from `INITIAL_RANK`, and restart at twice the rank while no factor is pruned.
    """
    row_count, size = statistics.covariance_root.shape
    if max_rank is None:
        max_rank = min(row_count - 2, size - 1)
        rank = max(min(INITIAL_RANK, row_count // 2, size // 2, max_rank), 0)
    else:
        rank = max(max_rank, 0)
    while True:
        fit = _minimize_penalized(
            statistics, fit_fixed_rank(statistics, rank, tol, 1, seed).model, penalty, tol, max_iter
        )
        if fit.model.loadings.shape[1] < rank or rank >= max_rank:
            return fit
        rank = min(2 * rank or 1, max_rank)
