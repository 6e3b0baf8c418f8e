"""Proximal Newton steps that decrease the objective f over one patch's entries of Θ, with the rest fixed.

Eliminating the rest of Θ leaves a small dense matrix, whose inverse is exactly W = Θ⁻¹ on the patch.

Strongly correlated variables make the Newton model ill-conditioned, so that plain coordinate descent would
converge slowly. Each pair therefore moves together with its two diagonal entries, along
(e_i ∓ e_j)(e_i ∓ e_j)ᵀ, with the sign for which W (e_i ∓ e_j) nearly cancels. Between passes over the pairs,
the model is minimized exactly over the diagonal.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.linalg import lapack
from dcq_dask.solvers.nested_dissection.subproblem_kernels import (
    NewtonModel,
    apply_diagonal_change,
    run_coordinate_descent,
)

COORDINATE_DESCENT_PASSES = 10  # With fewer passes, the solver needs more sweeps.
MAX_NEWTON_STEPS = 4
MIN_DECREMENT_PER_VARIABLE = 1e-3  # Below this Newton decrement, another step costs more than it gains.
ARMIJO_FRACTION = 0.1
MIN_STEP_SIZE = 1e-4
OBJECTIVE_ROUNDING_ERROR = 1e-10  # Allowed in a computed change of f.
MAX_FLOAT32_VARIANCE_EXCESS = 10  # While every W_ii - 1 is below this, the direction is computed in float32.


class PatchEntries(NamedTuple):
    """The candidate pairs of one patch."""

    endpoints: Indices  # (2, n_pairs) Indices in the patch's variables.
    values: Floats  # Θ_ij
    covariances: Floats  # S_ij
    weights: Floats  # Λ_ij


def _invert_from_cholesky(factor: Floats) -> Floats:
    """Return the full symmetric inverse, given an upper Cholesky `factor` with zeros below its diagonal."""
    upper = factor.copy()
    lapack.invert_from_cholesky(upper)
    inverse = upper + upper.T
    np.fill_diagonal(inverse, upper.diagonal())
    return inverse


class PatchSubproblem:
    """The graphical lasso on one patch.

    `matrix` is the upper triangle of the Schur complement of Θ on the patch, and `factor` is its Cholesky
    factor.
    """

    def __init__(self, matrix: Floats, factor: Floats, entries: PatchEntries) -> None:
        self._matrix = matrix
        self._factor = factor
        self.entries = entries
        self.dual = _invert_from_cholesky(factor)  # W before the latest step.
        self.diagonal_increments = np.zeros(len(matrix))  # The total that the steps have added to diag(Θ).

    def compute_residuals(self) -> Floats:
        """Return the change to W, per pair, that gives |W - S| <= Λ, and W = S + Λ sign(Θ) on the edges."""
        endpoints, values, covariances, weights = self.entries
        deviations = self.dual[*endpoints] - covariances
        targets = np.where(values == 0, deviations.clip(-weights, weights), weights * np.sign(values))
        return targets - deviations

    def _compute_direction(self) -> tuple[Floats, Floats] | None:
        """Return the pairs' values after a full Newton step, and the step's change to the diagonal.

        Return None if W∘W, the Hessian with respect to the diagonal, cannot be factored.
        """
        endpoints, values, covariances, weights = self.entries
        dual = self.dual
        size = len(dual)
        hessian_factor = dual * dual + np.diag(1e-12 * dual.diagonal() ** 2)
        if not lapack.factorize_cholesky(hessian_factor):
            return None
        gradients = covariances - dual[*endpoints]
        variance_excess = dual.diagonal() - 1  # The negative gradient with respect to the diagonal.
        free = np.flatnonzero((values != 0) | (np.abs(gradients) > weights))
        rows = endpoints[0, free]
        columns = endpoints[1, free]
        signs = np.copysign(1.0, dual[rows, columns])
        pair_excess = variance_excess[rows] + variance_excess[columns]
        curvatures = (pair_excess + 2 - 2 * signs * dual[rows, columns]) ** 2 / 2
        free_gradients = gradients[free] + signs * pair_excess / 2
        model = NewtonModel(rows, columns, signs, free_gradients, curvatures, weights[free])

        allows_float32 = variance_excess.max(initial=0) < MAX_FLOAT32_VARIANCE_EXCESS
        dual = dual.astype(np.float32 if allows_float32 else np.float64)
        product = np.zeros_like(dual)  # -DW, for the direction D.
        diagonal, column_buffer = np.zeros((2, size), dual.dtype)  # `diagonal` is diag(-WDW).
        free_values = values[free]
        diagonal_step = np.zeros(size)
        for remaining_passes in range(COORDINATE_DESCENT_PASSES, -1, -1):
            right_hand_side = variance_excess + diagonal
            changes = linalg.cho_solve((hessian_factor.T, True), right_hand_side, check_finite=False)
            diagonal_step += changes
            if remaining_passes:
                apply_diagonal_change(changes.astype(dual.dtype), dual, product)
                diagonal[:] = -variance_excess
                run_coordinate_descent(model, dual, free_values, product, diagonal, column_buffer)

        new_values = values.copy()
        new_values[free] = free_values
        # Each pair's move also changes the diagonal entries of both of its endpoints.
        coupled_changes = signs * (values[free] - free_values)
        diagonal_step += np.bincount(rows, coupled_changes, size)
        diagonal_step += np.bincount(columns, coupled_changes, size)
        return new_values, diagonal_step

    def _take_step(self) -> float:
        """Take one Newton step with Armijo backtracking. Return its decrement, or 0 if no step lowers f."""
        direction = self._compute_direction()
        if not direction:
            return 0.0
        new_values, diagonal_step = direction
        endpoints, old_values, covariances, weights = self.entries
        pair_step = new_values - old_values
        upper_indices = endpoints.min(axis=0), endpoints.max(axis=0)
        pair_slope = 2 * (covariances - self.dual[*endpoints]) @ pair_step
        smooth_slope = pair_slope + (1 - self.dual.diagonal()) @ diagonal_step
        decrement = -smooth_slope - 2 * weights @ (np.abs(new_values) - np.abs(old_values))
        step_size = 1.0
        while step_size > MIN_STEP_SIZE:
            values = old_values + step_size * pair_step
            matrix = self._matrix + np.diag(step_size * diagonal_step)
            matrix[upper_indices] += step_size * pair_step
            factor = matrix.copy()
            if lapack.factorize_cholesky(factor):
                objective_change = step_size * (diagonal_step.sum() + 2 * covariances @ pair_step)
                objective_change += 2 * weights @ (np.abs(values) - np.abs(old_values))
                objective_change -= 2 * np.log(factor.diagonal() / self._factor.diagonal()).sum()
                if objective_change <= OBJECTIVE_ROUNDING_ERROR - ARMIJO_FRACTION * step_size * decrement:
                    self._matrix = matrix
                    self._factor = factor
                    self.entries = self.entries._replace(values=values)
                    self.diagonal_increments += step_size * diagonal_step
                    return float(decrement)
            step_size /= 2
        return 0.0

    def run_newton_steps(self) -> None:
        """Take up to `MAX_NEWTON_STEPS` steps, which update `entries` and `diagonal_increments`."""
        for step in range(MAX_NEWTON_STEPS):
            if step:
                self.dual = _invert_from_cholesky(self._factor)
            decrement = self._take_step()
            if decrement <= MIN_DECREMENT_PER_VARIABLE * len(self.dual):
                break
