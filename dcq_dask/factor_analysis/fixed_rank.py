"""Factor analysis at a fixed rank. The optimal L for any ψ has a closed form, so only ψ is searched."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import minimize

from dcq_dask.core.arrays import Floats
from dcq_dask.core.threads import SERIAL, ThreadPool, make_slices
from dcq_dask.factor_analysis.likelihood import FactorModel, SampleStatistics
from dcq_dask.linalg.eigen import compute_leading_eigenpairs

OVERSAMPLING = 6  # The iterative eigensolver tracks this many extra vectors, which speeds its convergence.
MAX_DIRECT_ROWS_PER_VECTOR = 12  # Up to this ratio, decomposing the Gram matrix costs less than iterating.
CHUNK_COLUMNS = 896  # The whitened samples of this many variables fit in the CPU cache.
LINE_SEARCH_FAILED = 2  # The status code of SciPy's L-BFGS-B.
MIN_GRADIENT_TOL = 1e-8  # A squared gradient norm below this counts as converged, whatever `tol` is.
MIN_NOISE_RATIO = 1e-12  # The lower bound on ψ / variance. Without a prior, the likelihood may be unbounded.


class FactorFit(NamedTuple):
    """A fitted model, and how its optimization ended."""

    model: FactorModel
    iteration_count: int
    converged: bool


def compute_log_noise_bounds(statistics: SampleStatistics) -> tuple[Floats, Floats]:
    """Return the lower and upper bounds on log ψ. The upper bound is the optimum without factors."""
    max_noise = statistics.regularized_variances / (1 + statistics.pooling)
    max_noise = max_noise.clip(MIN_NOISE_RATIO * (statistics.variances.max() or 1))
    min_noise = np.maximum(MIN_NOISE_RATIO * max_noise, statistics.noise_floor)
    return np.log(min_noise), np.log(max_noise)


def minimize_lbfgs(
    objective: Callable[[Floats], tuple[float, Floats]], start: Floats, tol: float, max_iter: int
) -> Any:
    """Run L-BFGS until three iterations together lower the objective by less than `tol`.

    `objective` returns a value and its gradient. Return SciPy's `OptimizeResult`, with the extra attribute
    `failed`, which is true if a line search failed away from a minimum.
    """
    values: list[float] = []

    def check_progress(intermediate_result: Any) -> None:  # SciPy requires this parameter name.
        values.append(intermediate_result.fun)
        if len(values) > 3 and values[-4] - values[-1] < tol:
            raise StopIteration

    options = {"maxiter": max_iter, "ftol": 0, "gtol": 0}
    result = minimize(objective, start, jac=True, method="L-BFGS-B", callback=check_progress, options=options)
    # A line search also fails at the minimum, where rounding hides any descent. There the gradient is small.
    is_stationary = result.jac @ result.jac < max(tol, MIN_GRADIENT_TOL)
    result.failed = result.status == LINE_SEARCH_FAILED and not is_stationary
    return result


class ProfileObjective:
    """The objective as a function of log ψ alone, with L at its optimum for that ψ.

    That L comes from the leading eigenpairs of the whitened Gram matrix R diag(ψ)⁻¹ Rᵀ, where S = RᵀR. An
    iterative eigensolve starts from the eigenvectors of the previous evaluation.
    """

    def __init__(self, statistics: SampleStatistics, rank: int, seed: Any, pool: ThreadPool = SERIAL) -> None:
        self._statistics = statistics
        self._rank = min(rank, *statistics.covariance_root.shape)
        row_count = len(statistics.covariance_root)
        vector_count = min(self._rank + OVERSAMPLING, row_count)
        self._eigenvectors = np.random.default_rng(seed).standard_normal((row_count, vector_count))
        self._min_log_noise = compute_log_noise_bounds(statistics)[0]
        self._pool = pool

    def _compute_eigenpairs(self, noise: Floats) -> tuple[Floats, Floats]:
        """Return the `rank` leading eigenpairs of the whitened Gram matrix, in descending order."""
        root = self._statistics.covariance_root
        row_count = len(root)
        rank = self._rank
        whitening_factors = noise**-0.5

        def compute_partial_gram(columns: slice) -> Floats:
            whitened = root[:, columns] * whitening_factors[columns]
            return whitened @ whitened.T

        def has_converged(values: Floats, errors: Floats) -> bool:
            return bool((errors[:rank] < 1e-6 * values[:rank].clip(1)).all())

        if row_count <= MAX_DIRECT_ROWS_PER_VECTOR * max(self._eigenvectors.shape[1], 24):
            chunks = make_slices(len(noise), max(CHUNK_COLUMNS, row_count))
            gram = sum(self._pool.map(compute_partial_gram, chunks))
            values, vectors = eigh(
                gram, subset_by_index=(row_count - rank, row_count - 1), check_finite=False
            )
            return values[::-1], vectors[:, ::-1]
        values, self._eigenvectors, _ = compute_leading_eigenpairs(
            lambda columns: root @ (root.T @ columns / noise[:, None]),
            self._eigenvectors,
            100,
            has_converged=has_converged,
        )
        return values[:rank], self._eigenvectors[:, :rank]

    def fit_loadings(self, log_noise: Floats) -> tuple[FactorModel, float]:
        """Return the model with the optimal L for `log_noise`, and its objective value."""
        statistics = self._statistics
        root = statistics.covariance_root
        noise = np.exp(log_noise.clip(min=self._min_log_noise))
        if self._rank:
            eigenvalues, eigenvectors = self._compute_eigenpairs(noise)
        else:
            eigenvalues = np.empty(0)
            eigenvectors = root[:, :0]
        eigenvalues = eigenvalues.clip(1)  # An eigenvalue of at most 1 gives a zero column of L.
        variance_ratios = statistics.regularized_variances / noise
        diagonal_terms = (1 + statistics.pooling) * np.log(noise).sum() + variance_ratios.sum()
        factor_gain = (eigenvalues - 1 - np.log(eigenvalues)).sum()
        loadings = ((eigenvectors * np.sqrt(1 - 1 / eigenvalues)).T @ root).T
        return FactorModel(loadings, noise), float(diagonal_terms - factor_gain) / 2

    def __call__(self, log_noise: Floats) -> tuple[float, Floats]:
        """Return the objective and its gradient, which is 0 where `log_noise` is below its lower bound."""
        (loadings, noise), value = self.fit_loadings(log_noise)
        residual_variances = self._statistics.regularized_variances - np.einsum(
            "ij,ij->i", loadings, loadings
        )
        gradient = (1 + self._statistics.pooling - residual_variances / noise) / 2
        return value, gradient * (log_noise >= self._min_log_noise)

    def update_log_noise(self, log_noise: Floats) -> Floats:
        """Take a fixed-point step: set ψ to the variance that the optimal L leaves unexplained.

        Far from the optimum, this makes more progress than a line search. ψ shrinks by at most 100 times.
        """
        gradient = self(log_noise)[1]
        noise_ratios = 1 - 2 * gradient / (1 + self._statistics.pooling)
        return np.maximum(log_noise + np.log(noise_ratios.clip(0.01)), self._min_log_noise)


def fit_fixed_rank(
    statistics: SampleStatistics, rank: int, tol: float, max_iter: int, seed: Any, pool: ThreadPool = SERIAL
) -> FactorFit:
    """Fit at most `rank` factors, by three fixed-point steps and then L-BFGS on log ψ."""
    objective = ProfileObjective(statistics, rank, seed, pool)
    log_noise = compute_log_noise_bounds(statistics)[1]
    for _ in range(3):
        log_noise = objective.update_log_noise(log_noise)
    result = minimize_lbfgs(objective, log_noise, tol, max_iter)
    model, _ = objective.fit_loadings(result.x)
    return FactorFit(model, max(result.nit, 1), result.nit < max_iter and not result.failed)
