"""`check`: certify the duality gap of a result again, using only its precision matrix and the data."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from dcq_dask.api.execution_context import open_pipeline
from dcq_dask.api.job_builder import make_job
from dcq_dask.core.errors import InputError
from dcq_dask.core.events import JobFinished, Listener
from dcq_dask.core.options import Settings
from dcq_dask.pipeline.em import CONVERGENCE_FACTOR, ExpectationStep
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.results.final_status import CONVERGED, UNCONVERGED
from dcq_dask.results.summary import make_gap_row
from dcq_dask.store.reader import ResultSource, resolve_result

OBJECTIVE_ROUNDING_TOL = 1e-12  # Rounding error allowed in the objective, per variable.
# Multiples of `tol` at which the problem is solved again, in this order, until the check is decided.
TOL_FACTORS = (0.1, 0.001)


class Check(NamedTuple):
    """The certificate that `check` returns.

    Attributes
    ----------
    objective : float
        The objective of the result's precision matrix on the data. It is infinite unless that matrix is
        symmetric and positive definite.
    gap : float
        A newly certified upper bound on `objective` minus the minimum.
    target : float
        The largest gap that counts as converged: the result's `tol` times the number of modeled variables.
        After `missing="em"` it is larger, as it bounds the improvement from one more EM step.
    proven : bool
        Whether `gap` is at most `target`.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> samples = dcq.datasets.chain(500, 20)
    >>> certificate = dcq.check(dcq.fit(samples, alpha=0.6), samples)
    >>> f"{certificate.target:.0e}"
    '2e-05'
    """

    objective: float
    gap: float
    target: float

    @property
    def proven(self) -> bool:
        """Whether the certified gap is at most the target."""
        return self.gap <= self.target


def _certify_gap(pipeline: FitPipeline, settings: Settings, objective: float, target: float) -> float:
    """Return an upper bound on `objective` minus the minimum, from solves with a tighter tolerance.

    Stop when the bound meets `target`, when it provably cannot, or when a solve does not converge.
    """
    gap = math.inf
    for factor in TOL_FACTORS:
        tighter_settings = settings.with_options(tol=factor * settings.tol)
        tighter_fit = pipeline.with_job_changes(settings=tighter_settings).fit()
        improvement = objective - tighter_fit.objective
        gap = min(gap, max(improvement + tighter_fit.gap, 0.0))
        if gap <= target or improvement > target or not tighter_fit.converged:
            break
    return gap


def check(
    result: ResultSource,
    data: Any = None,
    *,
    covariance: Any = None,
    confounds: Any = None,
    sample_weight: Any = None,
    client: Any = None,
    progress: bool | Listener | None = None,
) -> Check:
    """Certify the duality gap of a result again, without trusting its stored gap.

    The objective is evaluated at the result's precision matrix Θ, and a new solve with a tighter tolerance
    bounds the minimum from below. Θ⁻¹ alone would also give a bound, but often one that is hundreds of times
    too loose.

    Parameters
    ----------
    result : Result, str or path-like
        A result, or the path or URL of its store. One group of a joint fit cannot be checked.
    data : array-like, DataFrame, DataArray or path-like, optional
        The input that the result was fitted to. It is read and preprocessed as it was for the fit.
    covariance : array-like of shape (p, p), optional
        The covariance matrix that the result was fitted to, instead of `data`.
    confounds, sample_weight : optional
        The values that were passed to `fit`. They must be passed again unless they are columns of `data`.
    client : distributed.Client or False, optional
        The Dask client. The default is the current client, if any. False runs in this process.
    progress : bool or callable, optional
        Whether to display progress, or a function to call with each event.

    Returns
    -------
    Check
        A named tuple of `objective`, `gap` and `target`. Its property `proven` is True if `gap <= target`.

    Raises
    ------
    InputError
        If the input differs from the one that the result was fitted to.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> samples = dcq.datasets.chain(500, 20)
    >>> result = dcq.fit(samples, alpha=0.6)
    >>> print(dcq.check(result, samples).proven)
    True
    """
    result = resolve_result(result)
    if result.selection and result.selection.rule == "joint":
        raise InputError(
            "check cannot certify one group of a joint fit, because that group alone does not minimize the "
            "joint objective."
        )
    options = {"covariance": covariance, "confounds": confounds, "sample_weight": sample_weight}
    job = make_job(data, result.alpha, options, reference_result=result)
    label = f"a check of a result at {job.penalty_description}"
    job = replace(job, edge_weights=result.edge_weights, label=label)
    with open_pipeline(job, client, progress, assess=False, fingerprint=True) as pipeline:
        fingerprint_matches = result.fingerprint in (None, pipeline.summary.fingerprint)
        tol = job.settings.tol
        if job.settings.missing == "em":  # Bound the improvement from one more EM step.
            pipeline = ExpectationStep(pipeline).compute_expectation(result)[0]
            tol = 2 * CONVERGENCE_FACTOR * tol
        modeled_count = len(pipeline.scaling.modeled_indices)
        objective = pipeline.evaluate_objective(result)
        # Versions of pandas parse the same text with different last bits, which changes the fingerprint.
        rounding_error = OBJECTIVE_ROUNDING_TOL * modeled_count
        if not (fingerprint_matches or abs(objective - result.objective) <= rounding_error):
            raise InputError("This is not the data that the result was fitted to: their fingerprints differ.")
        is_asymmetric = (result.precision != result.precision.T).nnz > 0
        if is_asymmetric:
            objective = math.inf
        target = tol * modeled_count
        gap = _certify_gap(pipeline, job.settings, objective, target) if objective < math.inf else math.inf
        rows = {"Objective": f"{objective:.6f}"} | make_gap_row(gap, target)
        pipeline.executor.publish(JobFinished(CONVERGED if gap <= target else UNCONVERGED, rows, gap, target))
    return Check(objective, gap, target)
