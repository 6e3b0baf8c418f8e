"""Querying and cancellation of the job that writes to a store."""

import os
from dataclasses import replace
from typing import NamedTuple

from dcq_dask.core.errors import InputError
from dcq_dask.core.location import Location
from dcq_dask.store.atomic_replace import get_current_location
from dcq_dask.store.claims import (
    ACTIVE_STATES,
    create_next_claim,
    read_latest_claim,
    wait_for_heartbeat_timeout,
)
from dcq_dask.store.layout import is_finished, read_root_attributes


class JobStatus(NamedTuple):
    """The state of the latest job that wrote to a store, as `job_status` returns it.

    Attributes
    ----------
    state : {"queued", "running", "interrupted", "failed", "cancelled", "finished"}
        The job's state. Running the same fit again resumes an interrupted, failed or cancelled job.
    detail : str
        The latest progress message, or the error of a failed job.
    host : str
        The host that wrote the latest claim on the store. It is "" for a finished job.
    has_result : bool
        Whether the store opens as a result. Unless the job has finished, it is the result to be overwritten.
    """

    state: str
    detail: str = ""
    host: str = ""
    has_result: bool = True

    @property
    def is_active(self) -> bool:
        """Whether the job is queued or running."""
        return self.state in ACTIVE_STATES


def job_status(store: str | os.PathLike[str]) -> JobStatus:
    """Return the state of the latest job that wrote to a store.

    If the heartbeat of a job on another host looks stale, this polls it for up to 20 seconds.

    Parameters
    ----------
    store : str or path-like
        The store's path or fsspec URL.

    Returns
    -------
    JobStatus
        The job's `state`, its latest progress or error as `detail`, its `host`, and `has_result`.

    Raises
    ------
    InputError
        If there is neither a result nor a job at `store`.

    Examples
    --------
    >>> import tempfile
    >>> import dcq_dask as dcq
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = dcq.fit(dcq.datasets.chain(400, 4), alpha=0.45, store=f"{directory}/run.zarr")
    ...     dcq.job_status(f"{directory}/run.zarr").state
    'finished'
    """
    location = Location(store)
    with location.translate_errors():
        claim = read_latest_claim(location)
        if (
            claim
            and claim.state == "running"
            and claim.is_heartbeat_stale
            and wait_for_heartbeat_timeout(location, claim)
        ):
            claim = replace(claim, state="interrupted")
        attributes = read_root_attributes(get_current_location(location))
    has_result = is_finished(attributes)
    if has_result and (claim is None or claim.job == attributes["writer"]["job"]):
        return JobStatus("finished")
    if claim:
        return JobStatus(claim.state, claim.detail, claim.host, has_result)
    if attributes:
        return JobStatus("interrupted", has_result=False)
    raise InputError(f"There is no result at {location}, and no job is writing one.")


def cancel(store: str | os.PathLike[str]) -> bool:
    """Cancel the job that is writing to a store.

    The job stops at its next heartbeat or write. Running the same fit again resumes it.

    Parameters
    ----------
    store : str or path-like
        The store's path or fsspec URL.

    Returns
    -------
    bool
        True if a job was queued or running, and False if there was none to cancel.

    Raises
    ------
    InputError
        If there is neither a result nor a job at `store`.

    Examples
    --------
    >>> import tempfile
    >>> import dcq_dask as dcq
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = dcq.fit(dcq.datasets.chain(400, 4), alpha=0.45, store=f"{directory}/run.zarr")
    ...     dcq.cancel(f"{directory}/run.zarr")
    False
    """
    location = Location(store)
    if not job_status(store).is_active:
        return False
    with location.translate_errors():
        create_next_claim(location, read_latest_claim(location), "", "cancelled")
    return True
