"""The live page at /dcq in Dask's dashboard. A failure of the page never fails a job."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from dcq_dask.core.errors import JobCancelledError
from dcq_dask.core.events import JobDetached, JobEvent, JobExited, JobStarted, Message, Outcome
from dcq_dask.viz.dashboard.plugin import TOPIC, register_plugin, wait_for_pages
from dcq_dask.viz.dashboard.serialization import serialize_event


def install_page(client: Any) -> str | None:
    """Add the page to the scheduler of `client`, and return its URL, or None if it cannot be served."""
    with suppress(Exception):  # The page uses Dask internals, which any version may change.
        prefix = client.run_on_scheduler(register_plugin)
        if prefix is not None:
            url = urlsplit(client.dashboard_link)
            root = url.path.rstrip("/").removesuffix("/status").removesuffix(prefix)
            return url._replace(path=f"{root}{prefix}/dcq").geturl()
    return None


def dask_setup(scheduler: Any) -> None:
    """Add the page before the first job. `dask scheduler --preload dcq_dask.viz.dashboard` calls this."""
    register_plugin(scheduler)


def _classify_error(error: BaseException) -> Outcome:
    if isinstance(error, JobCancelledError):
        return "Cancelled"
    return "Failed" if isinstance(error, Exception) else "Interrupted"


def publish_event(client: Any, job_id: str, message: Message) -> None:
    """Send `message` to the page, if it is a `JobEvent`."""
    if isinstance(message, JobEvent) and client.status == "running":
        with suppress(OSError, RuntimeError):  # The job itself reports a lost scheduler.
            client.log_event(TOPIC, serialize_event(job_id, message))


@contextmanager
def publish_job(
    client: Any, start_event: JobStarted, job_id: str | None = None, is_detached: bool = False
) -> Iterator[Callable[[Message], None]]:
    """Yield a listener that sends a job's events to the page, and publish the job's start and exit.

    With `is_detached`, a job whose block succeeds stays listed, for a driver with the same `job_id`.
    Error messages are not published, because the dashboard has no authentication.
    """
    publish = partial(publish_event, client, job_id or uuid.uuid4().hex)
    install_page(client)
    publish(start_event._replace(client_id=client.id))
    try:
        yield publish
    except BaseException as error:
        publish(JobExited(_classify_error(error)))
        raise
    publish(JobDetached(client.id) if is_detached else JobExited("Finished"))


def flush_pages(client: Any) -> None:
    """Wait briefly for open pages to receive each job's final status. Call before closing a local cluster."""
    with suppress(Exception):  # The page may not be installed.
        client.run_on_scheduler(wait_for_pages)
