"""Adapting the over-relaxation factor ω and the lasso tolerance to the residual of each sweep."""

import math
from typing import NamedTuple

from dcq_dask.linalg.jit import jitable

WARM_START_OMEGA = 1.35  # For a first sweep that starts with known supports.
SECOND_SWEEP_OMEGA = 1.45  # Near the optimal ω for data without a smooth structure.
# Above this, the oscillation of highly correlated variables costs more sweeps than the long range gains.
MAX_OMEGA = 1.87
RELATIVE_LASSO_TOLERANCE = 2e-3  # The KKT violation allowed in a lasso, as a fraction of a row's residual.
RESIDUAL_PER_GAP = 150  # An optimistic estimate of the typical ratio |ΘW - I|² / gap.
DIVERGENCE_FACTOR = 1e4  # A residual this far above its minimum ends the solve.
MAX_STALLED_SWEEPS = 6  # ω is reduced after this many sweeps without a new minimum of the residual.


class RelaxationState(NamedTuple):
    """The factor ω for the next sweep, and the residual history from which it was chosen."""

    omega: float  # 1 on a cold start, because the first sweep only finds the supports.
    max_omega: float = MAX_OMEGA
    last_residual: float = math.inf  # |ΘW - I|² in the last sweep.
    min_residual: float = math.inf
    stalled_sweep_count: int = 0  # Sweeps since `min_residual` last fell by 2%, or ω was last reduced.
    is_stalled: bool = False  # Whether the residual has diverged, or stagnated with ω = 1.


@jitable
def _estimate_optimal_omega(omega: float, sweep_rate: float) -> float:
    """Return the optimal ω that the convergence rate at `omega` implies, or `omega` unless that is higher.

    By Young's theory of over-relaxation, a rate per step λ > ω - 1 determines the Jacobi spectral radius μ
    through (λ + ω - 1)² = λ ω² μ², and the optimal ω is 2 / (1 + √(1 - μ²)). A sweep updates each entry
    twice, with its row and with its column, so it counts as nearly two steps.
    """
    step_rate = sweep_rate**0.55
    if step_rate <= omega - 1:
        return omega
    squared_radius = (step_rate + omega - 1) ** 2 / (step_rate * omega**2)
    optimal_omega = 2 / (1 + math.sqrt(max(1 - squared_radius, 0)))
    return optimal_omega if optimal_omega > omega + 0.02 else omega


@jitable
def update_relaxation(state: RelaxationState, residual: float) -> RelaxationState:
    """Return the state after a sweep with |ΘW - I|² = `residual`.

    ω rises toward its estimated optimum while the residual falls, and is reduced when the residual stagnates.
    """
    omega, max_omega, last_residual, min_residual, stalled_sweep_count, is_stalled = state
    stalled_sweep_count = 0 if residual < 0.98 * min_residual else stalled_sweep_count + 1
    if not residual < math.inf:
        is_stalled = True
    elif last_residual == math.inf:
        omega = max(SECOND_SWEEP_OMEGA, omega)
    elif not residual < DIVERGENCE_FACTOR * min_residual:
        is_stalled = True
    elif stalled_sweep_count >= MAX_STALLED_SWEEPS:
        is_stalled = omega == 1
        stalled_sweep_count = 0
        omega = max(2 * omega - 2, (1 + omega) / 2) if omega > 1.3 else 1.0
        max_omega = omega
    elif 0 < residual < last_residual:
        omega = _estimate_optimal_omega(omega, math.sqrt(residual / last_residual))
    if stalled_sweep_count == 0:
        min_residual = min(min_residual, residual)
    omega = min(omega, max_omega)
    return RelaxationState(omega, max_omega, residual, min_residual, stalled_sweep_count, is_stalled)


@jitable
def compute_lasso_tolerance(residual: float, size: int) -> float:
    """Return the KKT tolerance that follows a sweep of `size` variables with |ΘW - I|² = `residual`."""
    return RELATIVE_LASSO_TOLERANCE * min(math.sqrt(residual / size), 0.3)
