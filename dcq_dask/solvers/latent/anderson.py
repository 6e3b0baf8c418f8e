"""Anderson acceleration of a fixed-point iteration on low-rank matrices X = BBᵀ, each stored as its B.

In the latent-variable problem the covariance is Σ + X, so an increase of X reduces Σ.
"""

import numpy as np

from dcq_dask.core.arrays import Floats

HISTORY_LENGTH = 8  # The earlier iterations that are used in addition to the last one.
TRUST_FRACTION = 0.5  # An extrapolation may remove at most this fraction of Σ, in any direction.
STEP_SIZE_GROWTH = 1.15  # After a backtrack, the step size recovers by this factor per iteration.


class AndersonAccelerator:
    """The recent iterations of a fixed-point map, from which it extrapolates the next iterate."""

    def __init__(self) -> None:
        self._history: list[tuple[Floats, Floats]] = []  # The input and output B of each iteration.
        self._directions = np.empty((0, 0))
        self.step_size = 1.0  # The fraction of the map's own update that is applied.

    def record(self, input_factor: Floats, output_factor: Floats, directions: Floats) -> None:
        """Record that the map took `input_factor` to `output_factor`.

        The columns V of `directions`, with VᵀΣV = I, are those along which `TRUST_FRACTION` is enforced.
        """
        self._history = [*self._history[-HISTORY_LENGTH:], (input_factor, output_factor)]
        self._directions = directions
        self.step_size = min(STEP_SIZE_GROWTH * self.step_size, 1.0)

    def backtrack(self) -> None:
        """Make the next iterate a shorter step, without extrapolation, from the last recorded input."""
        self._history = self._history[-1:]
        self.step_size /= 3

    def compute_next_iterate(self) -> Floats:
        """Return the B of the next iterate, which is the damped update plus a bounded extrapolation."""
        factors = [factor for pair in self._history for factor in pair]
        ranks = [factor.shape[1] for factor in factors]
        if not sum(ranks):
            return factors[-1]
        # Every X is expressed in an orthonormal basis of all the factors, so no p x p matrix is formed.
        basis, coordinates = np.linalg.qr(np.hstack(factors))
        reduced_factors = np.split(coordinates, np.cumsum(ranks)[:-1], axis=1)
        matrices = np.array([factor @ factor.T for factor in reduced_factors])
        inputs = matrices[::2]
        residuals = matrices[1::2] - inputs
        iterates = inputs + self.step_size * residuals

        extrapolation = self._compute_extrapolation(residuals, iterates)
        directions = basis.T @ self._directions
        max_increase = np.linalg.eigvalsh(directions.T @ extrapolation @ directions)[-1]
        extrapolation *= min(1, TRUST_FRACTION / max(max_increase, 1e-300))

        eigenvalues, eigenvectors = np.linalg.eigh(iterates[-1] + extrapolation)
        max_rank = ranks[-1] if self.step_size == 1 else max(ranks[-2:])
        is_positive = eigenvalues > 1e-14 * abs(eigenvalues[-1])
        leading = np.flatnonzero(is_positive)[::-1][:max_rank]
        return basis @ (eigenvectors[:, leading] * np.sqrt(eigenvalues[leading]))

    def _compute_extrapolation(self, residuals: Floats, iterates: Floats) -> Floats:
        """Return the offset from the last of `iterates` to their affine combination of least residual."""
        last_residual = residuals[-1]
        differences = (last_residual - residuals[:-1]).reshape(-1, last_residual.size)
        gram = differences @ differences.T
        regularized_gram = gram + 1e-8 * np.diag(gram.diagonal())
        coefficients = np.linalg.lstsq(regularized_gram, differences @ last_residual.ravel())[0]
        extrapolation = -np.tensordot(coefficients, iterates[-1] - iterates[:-1], 1)
        if np.vdot(extrapolation + self.step_size * last_residual, last_residual) >= 0:
            return extrapolation
        # If the sparse precision can substitute for a factor, the residuals barely change, and the
        # combination may point against them. Drop the older history, and repeat the last change if it agrees.
        self._history = self._history[-2:]
        last_change = iterates[-1] - iterates[-2]
        return last_change * (np.vdot(last_change, last_residual) > 0)
