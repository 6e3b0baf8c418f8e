"""The format in which a job's events travel through Dask's event log to the scheduler."""

from typing import Any, get_args

from dcq_dask.core.events import JobEvent

_EVENT_TYPES = {event_type.__name__: event_type for event_type in get_args(JobEvent)}


def serialize_event(job_id: str, event: JobEvent) -> dict[str, Any]:
    """Return a dictionary that msgpack can encode."""
    return {"job": job_id, "type": type(event).__name__, "fields": list(event)}


def deserialize_event(message: dict[str, Any]) -> tuple[str, JobEvent]:
    """Return the job ID and the event that `serialize_event` was given."""
    return message["job"], _EVENT_TYPES[message["type"]](*message["fields"])
