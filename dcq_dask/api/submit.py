"""`submit`: start a fit that continues after the calling process exits."""

import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Unpack

from dcq_dask.api.execution_context import make_start_event, open_pipeline
from dcq_dask.api.job_builder import make_job
from dcq_dask.api.result_warnings import warn_about_result
from dcq_dask.core.errors import InputError, JobError, format_list
from dcq_dask.core.events import JobExited
from dcq_dask.core.location import Location
from dcq_dask.core.option_schema import expand_signature
from dcq_dask.core.options import FitOptions
from dcq_dask.drivers.single import run_single_fit
from dcq_dask.execution.cluster import can_workers_access, translate_cluster_errors
from dcq_dask.execution.detached import launch_driver
from dcq_dask.execution.executor import Clock
from dcq_dask.execution.factory import choose_client, open_executor
from dcq_dask.execution.versions import require_same_version
from dcq_dask.pipeline.job import Job
from dcq_dask.results.result import Result
from dcq_dask.store import JobStatus, Store, cancel, job_status, open_result
from dcq_dask.store.claims import (
    HEARTBEAT_TIMEOUT,
    POLL_INTERVAL,
    Claim,
    create_next_claim,
    read_latest_claim,
    remove_job_files,
)
from dcq_dask.store.writer import claim_store
from dcq_dask.viz.dashboard import publish_event, publish_job


@dataclass(frozen=True)
class Submission:
    """A handle to a detached job, as returned by `submit`.

    The job's entire state is in its store, so any process can query it with `job_status`, `cancel` and
    `open_result`.

    Attributes
    ----------
    store : str
        The path or URL of the job's store.

    Examples
    --------
    A handle can also be made for an existing store:

    >>> import tempfile
    >>> import dcq_dask as dcq
    >>> with tempfile.TemporaryDirectory() as store:
    ...     _ = dcq.fit(dcq.datasets.chain(500, 20), alpha=0.6, store=store)
    ...     submission = dcq.Submission(store)
    ...     submission.status().state, submission.cancel(), submission.result(timeout=60).n_edges
    ('finished', False, 19)
    """

    store: str = field(repr=False)

    def status(self) -> JobStatus:
        """Return the current status of the job, without waiting.

        Returns
        -------
        JobStatus
            Its `state` is "queued", "running", "interrupted", "failed", "cancelled" or "finished", and its
            `detail` is the latest progress or the error.

        Examples
        --------
        >>> import tempfile
        >>> import dcq_dask as dcq
        >>> with tempfile.TemporaryDirectory() as store:
        ...     _ = dcq.fit(dcq.datasets.chain(500, 20), alpha=0.6, store=store)
        ...     dcq.Submission(store).status().state
        'finished'
        """
        return job_status(self.store)

    def cancel(self) -> bool:
        """Stop the job. Running the same fit with the same store resumes it.

        Returns
        -------
        bool
            True if the job was queued or running, and False otherwise.

        Examples
        --------
        >>> import tempfile
        >>> import dcq_dask as dcq
        >>> with tempfile.TemporaryDirectory() as store:
        ...     _ = dcq.fit(dcq.datasets.chain(500, 20), alpha=0.6, store=store)
        ...     dcq.Submission(store).cancel()
        False
        """
        return cancel(self.store)

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the job to finish, and return its result.

        Parameters
        ----------
        timeout : float, optional
            The maximum time to wait, in seconds. By default there is no limit.

        Returns
        -------
        Result
            The result, read from the store. The warnings that `fit` would emit are emitted here.

        Raises
        ------
        JobError
            If the job fails, is cancelled, or is interrupted and not resumed.
        TimeoutError
            If `timeout` elapses first. The job keeps running.

        Examples
        --------
        >>> import tempfile
        >>> import dcq_dask as dcq
        >>> with tempfile.TemporaryDirectory() as store:
        ...     _ = dcq.fit(dcq.datasets.chain(500, 20), alpha=0.6, store=store)
        ...     dcq.Submission(store).result(timeout=60).n_edges
        19
        """
        start_time = time.monotonic()
        last_active_time = start_time
        while (status := self.status()).state != "finished":
            if status.is_active:
                last_active_time = time.monotonic()
            # An interrupted job gets a grace period, as another worker may resume it.
            is_abandoned = time.monotonic() - last_active_time > HEARTBEAT_TIMEOUT
            if status.state in ("failed", "cancelled") or is_abandoned:
                message = f"The job at {Location(self.store)} is {status.state}. {status.detail}"
                raise JobError(message.strip())
            if timeout is not None and time.monotonic() - start_time > timeout:
                raise TimeoutError(f"The job at {Location(self.store)} is still {status.state}.")
            time.sleep(POLL_INTERVAL)
        return warn_about_result(open_result(self.store))


@dataclass(frozen=True, repr=False)
class _DetachedFit:
    """A picklable callable that runs a submitted job, on a worker or in a separate process."""

    job: Job
    location: Location
    overwrite: bool
    job_id: str

    def __call__(self, client: Any) -> None:
        """Take over the store's claim from the submitter, or from a lost worker, and run or resume the job.

        Do nothing if the latest claim is no longer this job's. The store records an input error or job error.
        """
        with self.location.translate_errors():
            latest_claim = read_latest_claim(self.location)
            if latest_claim is None or latest_claim.job != self.job_id:
                if client:
                    publish_event(client, self.job_id, JobExited("Cancelled"))
                return
            claim = create_next_claim(self.location, latest_claim, self.job_id, "running")
        store = Store(self.location, self.overwrite, claim, detached=True)
        with (
            suppress(InputError, JobError),
            store,
            open_pipeline(self.job, client, False, store, ends_with_solve=True) as pipeline,
        ):
            run_single_fit(pipeline)


def _can_read_claim(location: Location, claim: Claim) -> bool:
    """Return whether this process sees `claim` in the store at `location`."""
    with suppress(InputError), location.translate_errors():
        return location.read(claim.file) == claim.content
    return False


def _require_store_access(client: Any, location: Location, claim: Claim) -> None:
    """Raise an error unless every worker has this package version and can read `claim` in the store."""
    with translate_cluster_errors(client):
        require_same_version(client)
        access_by_worker = client.run(_can_read_claim, location, claim)
    workers_without_access = [worker for worker, has_access in access_by_worker.items() if not has_access]
    if workers_without_access:
        raise InputError(
            f"A detached job needs a store that all workers can access, but these workers cannot reach "
            f"{location}: {format_list(workers_without_access, 3)}. Use a shared directory, or a URL such as "
            "s3:// for which the workers have credentials. Otherwise use `fit`, which stays attached."
        )


def _launch_job(fit: _DetachedFit, client: Any) -> None:
    """Claim the store of `fit`, check that its driver can reach the store and the input, and start it."""
    location = fit.location
    claim = claim_store(location, fit.overwrite, fit.job_id, "queued")
    try:
        if client:
            _require_store_access(client, location, claim)
            if not can_workers_access(client, fit.job.files):
                raise InputError(
                    "The input is too large to send, and the workers cannot see its files. Use `fit`, which "
                    "stays attached."
                )
        elif location.url.startswith("memory://"):
            raise InputError("A store in this process's memory cannot be reached by another process.")
        launch_driver(fit, client, claim.job)
    except BaseException:
        remove_job_files(location, [claim.file])
        raise


@expand_signature
def submit(data: Any = None, alpha: Any = None, **options: Unpack[FitOptions]) -> Submission:
    """Start a fit in the background, and return without waiting for it to finish.

    The arguments are those of `fit`, but `store` is required. With a client, the whole job runs on the
    cluster: this function waits for a worker, and all workers must be able to access the store. Without a
    client, the job runs in a separate process. In both cases it continues after the caller exits.

    Parameters
    ----------
    data : array-like of shape (n, p), DataFrame, DataArray or path-like, optional
        The samples, as for `fit`.
    alpha : float, str or array-like of shape (p, p), optional
        The penalty or selection rule, as for `fit`.

    Returns
    -------
    Submission
        A handle with the methods `status`, `result` and `cancel`.

    Examples
    --------
    >>> import tempfile
    >>> import dcq_dask as dcq
    >>> with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as store:
    ...     submission = dcq.submit(dcq.datasets.chain(500, 20), alpha=0.6, store=store, client=False)
    ...     submission.result().n_edges
    19
    """
    location = Location(options.get("store"))
    overwrite = options.get("overwrite", False)
    job = make_job(data, alpha, options)
    client = choose_client(options.get("client"))
    job_id = uuid.uuid4().hex
    with ExitStack() as stack:
        if client:
            start_event = make_start_event(job, location, ends_with_solve=True)
            listener = stack.enter_context(publish_job(client, start_event, job_id, is_detached=True))
            clock = Clock(job.settings.time_limit)
            executor = stack.enter_context(
                open_executor(
                    client, clock=clock, attach=lambda executor: executor.listeners.append(listener)
                )
            )
            executor.report_progress("wait", "Queued")
        _launch_job(_DetachedFit(job, location, overwrite, job_id), client)
    return Submission(location.url)
