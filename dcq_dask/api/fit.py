"""`fit`, `fit_many` and `dry_run`: solve or plan the graphical lasso for one data set or for many."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from dcq_dask.api.execution_context import lock_store, open_pipeline
from dcq_dask.api.job_builder import make_job
from dcq_dask.api.result_warnings import warn_about_outcomes, warn_about_result
from dcq_dask.core.errors import InputError, JobError, OutOfTimeError
from dcq_dask.core.events import JobFinished
from dcq_dask.core.option_schema import expand_signature
from dcq_dask.core.options import ExecutionOptions, FitOptions, ProblemOptions, Settings
from dcq_dask.drivers.single import run_single_fit
from dcq_dask.execution.executor import Clock, TaskContext
from dcq_dask.execution.factory import map_in_batches, open_executor
from dcq_dask.execution.local import open_in_task_executor
from dcq_dask.pipeline.job import Job
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.planning.plan import LARGE_BLOCK_SIZE, Plan
from dcq_dask.results.result import Result
from dcq_dask.solvers.registry import check_solver_name

READ_LOCK_TIMEOUT = 60.0  # Seconds.
_READ_LOCK = threading.Lock()


@expand_signature
def fit(data: Any = None, alpha: Any = None, **options: Unpack[FitOptions]) -> Result:
    """Estimate a sparse precision (inverse covariance) matrix with the graphical lasso.

    The estimate is the positive definite Θ that minimizes

        -log det Θ + tr(SΘ) + Σ Λ_ij |Θ_ij|,

    where S is the covariance of the p variables and Λ holds the penalties. Samples are standardized by
    default, so `alpha` is on the correlation scale, while the returned precision is in the data's units.

    Parameters
    ----------
    data : array-like of shape (n, p), DataFrame, DataArray or path-like, optional
        The samples, one per row: a NumPy or Dask array, a DataFrame, or a DataArray with a time dimension.
        Or the path of a file; for NetCDF and Zarr, also a glob pattern or a list of paths. Pass either
        `data` or `covariance`.
    alpha : float, str or array-like of shape (p, p), optional
        The penalty on every off-diagonal entry, or the matrix Λ, in which `inf` forbids an edge. Or a
        selection rule: "ebic", "cv", "stars", or a mean degree such as "degree:20". The default is the alpha
        with the best held-out likelihood, but not below the noise floor sqrt(log p / n). The default
        also selects a `weighting`, which penalizes strong correlations less.

    Returns
    -------
    Result
        The sparse `precision` of shape (p, p), its certified duality `gap`, whether it `converged`, and
        methods to query the model.

    Raises
    ------
    InputError
        If an argument, file or store is invalid. Its subclass `NoSolutionError` means that the problem has no
        minimum, and `TooLargeError` that it exceeds the memory or an input limit.
    JobError
        If the scheduler is lost, the disk is full or the job is cancelled.

    Warns
    -----
    ConvergenceWarning
        If the fit stops before its duality gap is at most `tol` per variable.
    DataWarning
        If variables are excluded or duplicated, or the input looks mistaken.
    ModelWarning
        If the fitted model could mislead.

    Notes
    -----
    The default alpha gives the empty graph unless another graph predicts held-out samples better by odds of
    20 p to 1. Heavy tails and duplicate rows raise these odds.

    If no samples can be held out, the default weighting is by correlation, for Pearson correlations and
    normal scores. With `missing="em"` it also uses any coordinates, and a weighted fit's default alpha is
    multiplied by the fraction of observed values. The default is uniform if the weighted fit would exceed the
    memory or has no solution, and for 200 or more copies of one variable. If alpha is 1 or more, all weights
    are uniform.

    "ebic" minimizes n (tr SΘ - log det Θ) + n_edges (log n + 4 `ebic_gamma` log p). "stars" selects the
    smallest alpha, down to the noise floor, at which the mean of 2θ(1 - θ) over all pairs is at most
    `instability`. θ is the fraction of the subsamples that have the edge, and a subsample has 10 √n samples,
    or 0.8 n up to n = 144.

    A step that is still running max(4 s, `time_limit` / 4) after the time limit is discarded. If the time
    limit expires while the input is being read, `JobError` is raised.

    This function never starts a cluster. Inside a Dask task, it runs on that task's thread unless `client` is
    given.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> result = dcq.fit(dcq.datasets.chain(n=500, p=20), alpha=0.6)
    >>> result.converged, result.n_edges
    (True, 19)
    """
    job = make_job(data, alpha, options)
    return warn_about_result(execute_job(job, options))


def fit_without_warnings(data: Any = None, alpha: Any = None, **options: Unpack[FitOptions]) -> Result:
    """Run `fit` without assessing the model's quality or warning about the result."""
    job = make_job(data, alpha, options)
    return execute_job(job, options, assess=False)


def execute_job(job: Job, options: ExecutionOptions, assess: bool = True) -> Result:
    """Fit `job` with the client, store and progress in `options`. `assess` measures model quality."""
    with (
        lock_store(options) as store,
        open_pipeline(
            job, options.get("client"), options.get("progress"), store, ends_with_solve=True, assess=assess
        ) as pipeline,
    ):
        needs_events = assess or pipeline.executor.listeners
        return run_single_fit(pipeline if needs_events else replace(pipeline, quiet=True))


@expand_signature
def fit_many(
    datasets: Iterable[Any] | Mapping[Any, Any],
    alpha: Any = None,
    *,
    client: Any = None,
    progress: bool | None = None,
    **options: Unpack[ProblemOptions],
) -> Any:
    """Run `fit` independently on each of many data sets, in batches on threads or on a cluster.

    Use it for subjects, rolling windows or bootstrap samples. The options apply to every fit, and
    `time_limit` limits each fit separately.

    Parameters
    ----------
    datasets : iterable or mapping
        The data sets, each in a form that `fit` accepts as `data`. On a cluster, the workers read the files.
    alpha : float, str or array-like of shape (p, p), optional
        The penalty or selection rule, as for `fit`. A rule selects alpha for each data set separately.
    client : distributed.Client or False, optional
        The Dask client. The default is the current client, if any. False uses threads in this process.
    progress : bool, optional
        Whether to display a progress bar. By default it is displayed on a terminal.

    Returns
    -------
    list or dict
        One `Result` per data set: a dict with the same keys if `datasets` is a mapping, and otherwise a list.
        The entry of a failed fit is its exception, and one `DataWarning` lists all failed fits.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> results = dcq.fit_many([dcq.datasets.chain(500, 20, seed=seed) for seed in range(3)], alpha=0.6)
    >>> [result.converged for result in results]
    [True, True, True]
    """
    from tqdm import tqdm

    if hasattr(datasets, "columns") or isinstance(datasets, str):
        raise InputError("datasets must be a list or a dict of data sets. For a single data set, use fit.")
    datasets_by_key = dict(datasets if isinstance(datasets, Mapping) else enumerate(datasets))
    # Validate the shared options here, so that an invalid one raises instead of failing every fit.
    settings = Settings(**options)
    check_solver_name(settings.solver)
    hide_progress = None if progress is None else not progress
    with (
        open_executor(client, settings.n_threads) as executor,
        tqdm(total=len(datasets_by_key), unit="fit", leave=False, disable=hide_progress) as bar,
    ):
        fit_dataset = partial(_fit_in_task, alpha, options, executor.context)
        inputs = list(datasets_by_key.values())
        outputs = map_in_batches(
            executor, "fit-batch", fit_dataset, inputs, on_progress=lambda count: bar.update(count - bar.n)
        )
    outcomes = dict(zip(datasets_by_key, outputs, strict=True))
    warn_about_outcomes(outcomes)
    return outcomes if isinstance(datasets, Mapping) else list(outcomes.values())


@contextmanager
def _serialize_reading() -> Iterator[None]:
    """Let one thread of this process at a time read a data set of `fit_many`.

    The readers import interdependent libraries on first use, change the process's warning filters and call
    HDF5, none of which is thread-safe. The timeout prevents a deadlock on a worker, where the holder may be
    computing a lazy input whose tasks need the waiting threads.
    """
    is_acquired = _READ_LOCK.acquire(timeout=READ_LOCK_TIMEOUT)
    try:
        yield
    finally:
        if is_acquired:
            _READ_LOCK.release()


def _fit_in_task(
    alpha: Any, options: ProblemOptions, context: TaskContext, data: Any
) -> Result | InputError | JobError:
    """Fit one data set of `fit_many` inside a task. An input error or timeout is returned, not raised."""
    try:
        with _serialize_reading():
            job = make_job(data, alpha, options)
        with open_in_task_executor(context, job.variables.count >= LARGE_BLOCK_SIZE) as executor:
            executor.clock = Clock(job.settings.time_limit)
            pipeline = replace(FitPipeline.from_job(job, executor), quiet=True)
            return run_single_fit(pipeline)
    except (InputError, OutOfTimeError) as error:
        return error.with_traceback(None)


@expand_signature
def dry_run(data: Any = None, alpha: Any = None, **options: Unpack[FitOptions]) -> Plan:
    """Return the plan that `fit` would follow with the same arguments, without solving or writing anything.

    The input is read, thresholded and clustered.

    Parameters
    ----------
    data : array-like of shape (n, p), DataFrame, DataArray or path-like, optional
        The samples, as for `fit`.
    alpha : float or array-like of shape (p, p)
        The penalty, as for `fit`. A selection rule is not accepted, because it would have to solve.

    Returns
    -------
    Plan
        The components, blocks and refinement strategy. Print it for a summary with the projected memory.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> plan = dcq.dry_run(dcq.datasets.chain(500, 20), alpha=0.6)
    >>> "Projected memory" in str(plan)
    True
    """
    job = make_job(data, alpha, options)
    if job.search:
        raise InputError("A dry run needs a number for alpha, because a selection rule would have to solve.")
    job = replace(job, label=f"a dry run at {job.penalty_description}")
    with open_pipeline(job, options.get("client"), progress=False, assess=False) as pipeline:
        plan = pipeline.build_plan()
        status = "Planned" if plan.capacity.fits_in_memory(plan.peak_bytes) else "Not enough memory"
        pipeline.executor.publish(JobFinished(status, {"Dry run": "nothing was solved"}))
    return plan
