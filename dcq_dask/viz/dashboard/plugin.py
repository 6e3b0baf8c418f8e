"""The scheduler's side of the dashboard: a plugin that records job events, and the route of the page."""

import asyncio
import itertools
import time
from typing import Any

from distributed import SchedulerPlugin

from dcq_dask.core.events import JobExited, JobStarted
from dcq_dask.viz.dashboard.serialization import deserialize_event
from dcq_dask.viz.dashboard.state import JobState

TOPIC = "dcq"  # The topic in Dask's event log. It is also the name of the plugin and of the page.
MAX_ENDED_JOBS = 12  # Older jobs are discarded.
FLUSH_TIMEOUT_SECONDS = 2.0


class JobMonitorPlugin(SchedulerPlugin):
    """Maintain the state of each job from the events that clients log under `TOPIC`."""

    def __init__(self) -> None:
        self.jobs: dict[str, JobState] = {}  # By job ID, oldest first.
        self.pages: list[Any] = []  # One `Page` for each open browser session.
        self._job_numbers = itertools.count(1)

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != TOPIC:
            return
        job_id, event = deserialize_event(msg)
        if isinstance(event, JobStarted):
            # A detached job starts again on a worker.
            number = self.jobs[job_id].number if job_id in self.jobs else next(self._job_numbers)
            self.jobs[job_id] = JobState(event, number)
        elif job_id in self.jobs:
            self.jobs[job_id].apply_event(event)
        if isinstance(event, JobStarted | JobExited):
            self._discard_old_jobs()

    def _discard_old_jobs(self) -> None:
        ended_job_ids = [job_id for job_id, job in self.jobs.items() if job.outcome]
        for job_id in ended_job_ids[:-MAX_ENDED_JOBS]:
            del self.jobs[job_id]

    def remove_client(self, scheduler: Any, client: str) -> None:
        """Mark the running jobs of a client that has disconnected as interrupted."""
        for job in self.jobs.values():
            if job.client_id == client and not job.outcome:
                job.apply_event(JobExited("Interrupted"))


def _build_document(scheduler: Any, template_variables: dict[str, Any], document: Any) -> None:
    """Fill the Bokeh `document` of a new browser session with a `Page`."""
    from dcq_dask.viz.dashboard.page import Page

    plugin = scheduler.plugins[TOPIC]
    requested_ids = document.session_context.request.arguments.get("job", [b""])
    page = Page(plugin.jobs, scheduler.workers, requested_ids[0].decode(errors="replace"))
    plugin.pages.append(page)
    document.on_session_destroyed(lambda _: plugin.pages.remove(page))
    page.attach(document, template_variables)


async def wait_for_pages(dask_scheduler: Any) -> None:
    """Wait up to `FLUSH_TIMEOUT_SECONDS` until each open page has been sent the final status of every job."""
    plugin = dask_scheduler.plugins[TOPIC]
    deadline = time.monotonic() + FLUSH_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if all(plugin.jobs.keys() <= page.flushed_job_ids for page in plugin.pages):
            return
        await asyncio.sleep(0.02)


def register_plugin(dask_scheduler: Any) -> str | None:
    """Add the plugin and the page to a running scheduler, unless it already has them.

    Return the URL prefix of the scheduler's dashboard, or None if it has no dashboard.
    """
    router = dask_scheduler.http_application
    dashboard = next((app for app in router.applications if hasattr(app, "app_paths")), None)
    if dashboard is None:
        return None
    if TOPIC not in dask_scheduler.plugins:
        from distributed.dashboard.core import BokehApplication
        from distributed.dashboard.scheduler import template_variables

        variables = template_variables(dask_scheduler)
        variables["pages"].append(TOPIC)
        routes = {f"/{TOPIC}": _build_document}
        application = BokehApplication(routes, dask_scheduler, dashboard.prefix, variables)
        application.initialize(dask_scheduler.loop)
        application.start()
        router.add_application(application)
        dask_scheduler.add_plugin(JobMonitorPlugin(), name=TOPIC)
    return dashboard.prefix
