"""`graphical_lasso`: a replacement for scikit-learn's function. Small problems bypass the pipeline."""

from typing import Any

import numpy as np

from dcq_dask.api.fit import fit_without_warnings
from dcq_dask.core.arrays import Floats, as_floats
from dcq_dask.core.errors import InputError, emit_warning
from dcq_dask.core.validation import check_count, make_positive_check
from dcq_dask.io.aligned_data import align_square
from dcq_dask.solvers.block_descent.dense import DenseSolution, solve_if_small

# The error in Θ scales as the square root of the duality gap, so a gap of `tol` would give a less accurate Θ
# than scikit-learn's users expect. The solver aims at this fraction of `tol`.
TOL_SAFETY_FACTOR = 1e-4
MIN_TOL_PER_VARIABLE = 1e-14
EPS: float = float(np.finfo(np.float64).eps)
_check_nonnegative = make_positive_check(0.0)


def compute_tol_per_variable(tol: float, variable_count: int) -> float:
    """Convert scikit-learn's `tol`, a bound on the total duality gap, to the `tol` per variable of `fit`."""
    return max(TOL_SAFETY_FACTOR * min(tol, 1) / variable_count, MIN_TOL_PER_VARIABLE)


def warn_if_gap_exceeds_tol(tol: float, gap: float, status: str) -> None:
    """Emit scikit-learn's `ConvergenceWarning` unless the total duality `gap` is at most `tol`."""
    if not gap <= tol:
        from sklearn.exceptions import ConvergenceWarning

        emit_warning(
            f"The fit did not converge ({status}): the duality gap is {gap:.3g}.", ConvergenceWarning
        )


def _solve_with_pipeline(
    covariance: Floats, alpha: float, tol: float, max_iter: int, verbose: bool, needs_objective: bool
) -> DenseSolution:
    """Solve with `fit`, and densify the result. The objective, which may be costly, is NaN unless needed."""
    if not (covariance.diagonal() > 0).all():
        raise InputError("emp_cov must have a positive diagonal. Remove the constant variables, or use fit.")
    tol_per_variable = compute_tol_per_variable(tol, len(covariance))
    result = fit_without_warnings(
        covariance=covariance, alpha=alpha, tol=tol_per_variable, max_iter=max_iter, progress=verbose
    )
    warn_if_gap_exceeds_tol(tol, result.gap, result.status)
    objective = result.objective if needs_objective else np.nan
    n_iter = max(event.iteration for event in result.history)
    return DenseSolution(
        result.compute_dense_covariance(),
        result.precision.toarray(),
        result.labels,
        objective,
        result.gap,
        n_iter,
    )


def graphical_lasso(
    emp_cov: Any,
    alpha: float,
    *,
    mode: str = "cd",
    tol: float = 1e-4,
    enet_tol: float = 1e-4,
    max_iter: int = 100,
    verbose: bool = False,
    return_costs: bool = False,
    eps: float = EPS,
    return_n_iter: bool = False,
) -> tuple[Any, ...]:
    """Solve the graphical lasso for a covariance matrix, as `sklearn.covariance.graphical_lasso` does.

    Parameters
    ----------
    emp_cov : array-like of shape (p, p)
        The empirical covariance, which must be symmetric with a positive diagonal. Labeled rows are aligned
        with the columns.
    alpha : float
        The penalty on the off-diagonal entries of the precision matrix, in the units of `emp_cov`.
    mode : str, default "cd"
        Ignored. Accepted for compatibility with scikit-learn.
    tol : float, default 1e-4
        A warning is emitted if the total duality gap exceeds this. The solver aims 10,000 times lower.
    enet_tol : float, default 1e-4
        Ignored. Accepted for compatibility with scikit-learn.
    max_iter : int, default 100
        The maximum number of iterations.
    verbose : bool, default False
        Whether to display progress.
    return_costs : bool, default False
        Whether to return `costs`.
    eps : float, default machine epsilon
        Ignored. Accepted for compatibility with scikit-learn.
    return_n_iter : bool, default False
        Whether to return `n_iter`.

    Returns
    -------
    covariance : ndarray of shape (p, p)
        The estimated covariance. For a small problem it is the dual iterate, as in scikit-learn, and
        otherwise the inverse of `precision`.
    precision : ndarray of shape (p, p)
        The estimated precision matrix.
    costs : list of (float, float)
        Only with `return_costs`. The objective, with scikit-learn's additive constant, and the duality gap.
        Unlike scikit-learn's list, it has an entry for the last iteration only.
    n_iter : int
        Only with `return_n_iter`. The number of iterations.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> covariance, precision = dcq.graphical_lasso([[1.0, 0.9], [0.9, 1.0]], alpha=0.3)
    >>> covariance.round(2).tolist()
    [[1.0, 0.6], [0.6, 1.0]]
    """
    covariance = as_floats(align_square(emp_cov, "emp_cov")[0])
    variable_count = len(covariance)
    alpha = _check_nonnegative("alpha", alpha)
    tol = _check_nonnegative("tol", tol)
    max_iter = max(check_count("max_iter", max_iter, 0), 1)
    solution = None
    if not verbose:  # The fast path reports no progress.
        solution = solve_if_small(covariance, alpha, compute_tol_per_variable(tol, variable_count), max_iter)
    if solution is None:
        solution = _solve_with_pipeline(covariance, alpha, tol, max_iter, bool(verbose), return_costs)
    outputs: list[Any] = [solution.covariance, solution.precision]
    if return_costs:
        outputs.append([(solution.objective + variable_count * 2 * np.log(2 * np.pi), solution.gap)])
    if return_n_iter:
        outputs.append(max(solution.n_iter, 1))
    return tuple(outputs)
