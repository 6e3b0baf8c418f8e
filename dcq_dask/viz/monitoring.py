"""The listeners that show one job in the terminal or notebook, and on the dashboard."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from dcq_dask.core.events import Event, JobStarted, Listener, Message
from dcq_dask.viz.progress import LargestComponentFilter, ProgressDisplay, is_interactive


def filter_messages(message_type: type, listener: Callable[[Any], None]) -> Callable[[Any], None]:
    """Return a listener that forwards only the instances of `message_type` to `listener`."""
    return lambda message: listener(message) if isinstance(message, message_type) else None


@contextmanager
def open_listeners(
    client: Any, progress: bool | Listener | None, start_event: JobStarted, job_id: str | None = None
) -> Iterator[list[Callable[[Message], None]]]:
    """Yield the listeners for `progress` and, with a `client`, for the dashboard of its cluster."""
    listeners = []
    with ExitStack() as stack:
        if progress is None:
            progress = is_interactive()
        if progress and not callable(progress):
            progress = LargestComponentFilter(stack.enter_context(closing(ProgressDisplay())))
        if callable(progress):
            listeners.append(filter_messages(Event, progress))
        if client:
            from dcq_dask.viz.dashboard import publish_job

            listeners.append(stack.enter_context(publish_job(client, start_event, job_id)))
        yield listeners
