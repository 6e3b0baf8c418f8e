"""The latent-variable graphical lasso, whose precision is a sparse A minus a low-rank UUᵀ.

Its objective f(A, U) has the additional term tr(UᵀMU), for a diagonal M. The dual maximizes log det W + p
over the box |W - S| <= Λ, subject to W ⪰ S - M. So for any such W and any positive definite A - UUᵀ, the
duality gap is at most f(A, U) - log det W - p. The certificate takes two dense Cholesky factorizations: one
of W, and one of W - S + M.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.threads import SERIAL, ThreadPool, make_slices
from dcq_dask.linalg.cholesky import factorize_sparse
from dcq_dask.linalg.dense import compute_log_det, compute_log_det_in_place, multiply_dense
from dcq_dask.linalg.eigen import compute_leading_eigenpairs
from dcq_dask.linalg.sparse import is_symmetric
from dcq_dask.problems.base import PANEL, Problem, TileReader
from dcq_dask.problems.certificate import Certificate, Solution

MARGIN_FRACTION = 0.2  # The fraction of the target gap that is spent on making W - S + M strictly definite.
MAX_PROJECTION_ROUNDS = 30
MAX_EIGENSOLVER_STEPS = 12  # In each projection round.


class LatentDual(NamedTuple):
    """The dual iterate that a solver passes to the certificate."""

    read_tile: TileReader  # Reads W, which need not be feasible.
    vectors: Floats  # Columns that approximately span U, and a few more directions.


@dataclass(frozen=True, kw_only=True)
class LatentProblem(Problem):
    """Minimize -log det (A - UUᵀ) + tr(S (A - UUᵀ)) + Σ_{i≠j} Λ_ij |A_ij| + tr(UᵀMU).

    In the methods, `precision` is the sparse part A, and `loadings` is U.
    """

    trace_weights: Floats  # The diagonal of M.

    is_separable = False
    certificate_bytes = 8

    @staticmethod
    def from_problem(problem: Problem, mu: float, factors: Floats) -> "LatentProblem":
        """Add latent factors with the trace penalty `mu`, for variables that were rescaled by `factors`."""
        return LatentProblem(**vars(problem), trace_weights=mu * factors**2)

    def take(self, variables: Indices) -> Self:
        return replace(super().take(variables), trace_weights=self.trace_weights[variables])

    def multiply_shifted_covariance(self, columns: Floats) -> Floats:
        """Return (S - M) @ columns. The diagonal of S is the data's, without any penalty on the diagonal."""
        return self.covariance.multiply(columns) - self.trace_weights[:, None] * columns

    def compute_max_mu(self) -> float:
        """Return the largest eigenvalue of M⁻¹S: with mu this many times larger, the solution has rank 0."""
        initial_vectors = np.random.default_rng(0).standard_normal((self.size, 4))
        weights = self.trace_weights[:, None]
        eigenpairs = compute_leading_eigenpairs(
            self.covariance.multiply, initial_vectors, 12, lambda columns: weights * columns
        )
        return float(eigenpairs.values[0])

    def compute_objective(
        self, precision: sparse.csr_array, loadings: Floats | None = None, pool: ThreadPool = SERIAL
    ) -> float:
        factor = factorize_sparse(precision, pool) if is_symmetric(precision) else None
        if not factor:
            return np.inf
        objective = self.compute_linear_terms(precision) - factor.log_det
        if loadings is not None and loadings.size:
            objective -= np.vdot(loadings, self.multiply_shifted_covariance(loadings))
            objective -= compute_log_det(np.eye(loadings.shape[1]) - loadings.T @ factor.solve(loadings))
        return float(objective)

    def evaluate_objective(self, precision: sparse.csr_array, dual: LatentDual, pool: ThreadPool) -> Solution:
        """Return A with its objective and its best loadings U near the span of `dual.vectors`.

        Each eigenpair of (S - M) x = λ A⁻¹x with λ > 1 gives the column x sqrt(1 - 1 / λ) of U. So A - UUᵀ is
        positive definite if A is.
        """
        factor = factorize_sparse(precision, pool) if is_symmetric(precision) else None
        if not factor:
            return Solution(precision)
        values, vectors, _ = compute_leading_eigenpairs(
            self.multiply_shifted_covariance, dual.vectors, 3, factor.solve
        )
        is_factor = values > 1
        values = values[is_factor]
        vectors = vectors[:, is_factor]
        low_rank_gain = float((values - 1 - np.log(values)).sum())
        objective = self.compute_linear_terms(precision) - factor.log_det - low_rank_gain
        signs = np.where(vectors.sum(axis=0) < 0, -1, 1)
        return Solution(precision, Certificate(objective), vectors * signs * np.sqrt(1 - 1 / values))

    def _build_dual_candidate(
        self,
        iterate: LatentDual,
        precision: sparse.csr_array,
        loadings: Floats,
        target: float,
        pool: ThreadPool,
    ) -> Floats:
        """Return a dense W that is in the box and probably satisfies W ⪰ S - M, by alternating projections.

        Each round shifts the leading eigenvalues of S - M - W to -margin by a low-rank update, and projects
        onto the box again. Each projection undoes only a small part of the other.
        """
        vectors = iterate.vectors
        rank = loadings.shape[1]
        min_trace_weight = self.trace_weights.min()
        dual = self.project_dual(iterate.read_tile, precision, pool)
        margin = min(MARGIN_FRACTION * target / max((loadings**2).sum(), 1e-300), 1e-3 * min_trace_weight)

        def multiply_violation(columns: Floats) -> Floats:
            """Return (S - M - W) @ columns."""
            return self.multiply_shifted_covariance(columns) - multiply_dense(dual, columns, pool)

        def read_updated_tile(left: Floats, right: Floats, rows: slice, columns: slice) -> Floats:
            """Return a tile of W + left @ right.T."""
            return dual[rows, columns] + left[rows] @ right[columns].T

        def has_converged(values: Floats, residual_norms: Floats) -> bool:
            # The error of an eigenvalue is about its squared residual norm divided by the spectral gap.
            is_accurate = residual_norms**2 < 3e-4 * min_trace_weight * (margin + np.abs(values))
            return bool(is_accurate[: rank + 1].all())

        def read_blended_tile(fraction: float, rows: slice, columns: slice) -> Floats:
            """Return a tile of W moved toward S, which stays in the box and removes the last violation."""
            covariance = self.covariance.compute_tile(rows, columns)
            return (dual[rows, columns] + fraction * covariance) / (1 + fraction)

        previous_max_shift = np.inf
        for _ in range(MAX_PROJECTION_ROUNDS):
            values, vectors, _ = compute_leading_eigenpairs(
                multiply_violation, vectors, MAX_EIGENSOLVER_STEPS, has_converged=has_converged
            )
            is_active = (np.arange(len(values)) < rank) | (values > -margin)
            shifts = np.where(is_active, values + margin, 0)
            max_shift = np.abs(shifts).max()
            if not 0.7 * margin < max_shift < 0.95 * previous_max_shift:  # Converged or stalled.
                break
            previous_max_shift = max_shift
            self.project_dual(partial(read_updated_tile, vectors * shifts, vectors), precision, pool, dual)
        fraction = max(values[0] + margin / 4, 0) / min_trace_weight
        if fraction:
            self.project_dual(partial(read_blended_tile, fraction), None, pool, dual)
        return dual

    def _satisfies_semidefinite_constraint(self, dual: Floats, pool: ThreadPool) -> bool:
        """Return whether W - S + M is positive definite, for the W in the strict lower triangle of `dual`.

        The upper triangle is overwritten, first with that matrix and then with its Cholesky factor.
        """

        def fill_panel(rows: slice) -> None:
            columns = slice(rows.start, self.size)
            lower = np.tril(dual[rows, rows], -1)
            panel = dual[columns, rows].T.copy()
            panel[:, : len(lower)] = lower + lower.T + np.diag(1 + self.trace_weights[rows])
            dual[rows, columns] = panel - self.covariance.compute_tile(rows, columns)

        pool.map(fill_panel, make_slices(self.size, PANEL))
        return compute_log_det_in_place(dual, pool) > -np.inf

    def certify_any_gap(
        self, precision: sparse.csr_array, dual: LatentDual, target: float, pool: ThreadPool
    ) -> Solution:
        return self._certify_gap(precision, dual, target, pool, max_gap=np.inf)

    def certify_target(
        self, precision: sparse.csr_array, dual: LatentDual, target: float, pool: ThreadPool
    ) -> Solution:
        return self._certify_gap(precision, dual, target, pool, max_gap=target)

    def _certify_gap(
        self, precision: sparse.csr_array, dual: LatentDual, target: float, pool: ThreadPool, max_gap: float
    ) -> Solution:
        """Return A with its loadings, its objective and, if a feasible W is found, a certified gap.

        A gap above `max_gap` is returned as an estimate, which saves one dense factorization.
        """
        primal = self.evaluate_objective(precision, dual, pool)
        if primal.loadings is None:
            return primal
        try:
            candidate = self._build_dual_candidate(dual, precision, primal.loadings, target, pool)
        except np.linalg.LinAlgError:  # The solver has diverged.
            return primal
        objective = primal.certificate.objective
        gap = max(objective - compute_log_det_in_place(candidate, pool) - self.size, 0.0)
        if gap > max_gap:
            return primal._replace(certificate=Certificate(objective, estimate=gap))
        if not self._satisfies_semidefinite_constraint(candidate, pool):
            return primal
        return primal._replace(certificate=Certificate(objective, gap))
