"""The dashboard page of one browser session: its layout, its text and its periodic refresh."""

import html
from collections.abc import Sized
from typing import Any

import numpy as np
from bokeh.layouts import column, row
from bokeh.models import CustomJS, Select
from distributed.dashboard.components.scheduler import env

from dcq_dask.core.events import STAGE_LABELS, PartitionPlanned, SearchCurve
from dcq_dask.results.summary import format_html_table
from dcq_dask.viz.dashboard import style
from dcq_dask.viz.dashboard.blocks import BlockTreemapPlot
from dcq_dask.viz.dashboard.convergence import ConvergencePlot
from dcq_dask.viz.dashboard.curve import SelectionCurvePlot
from dcq_dask.viz.dashboard.partition import plot_partition_map
from dcq_dask.viz.dashboard.state import JobState
from dcq_dask.viz.dashboard.workers import render_worker_timings
from dcq_dask.viz.raster import Raster

REFRESH_INTERVAL_MS = 400
MAX_LISTED_WORKER_EVENTS = 5
MIN_PLOT_WIDTH = 300  # In pixels. On a narrow page, the plots are stacked.
_FIT_STAGES = ("prepare", "plan", "blocks", "refine", "done")
# Runs in the browser. It keeps the selected job in the URL, from which a reload restores it.
_JOB_SELECTED_JS = "history.replaceState(null, '', cb_obj.value ? `?job=${cb_obj.value}` : location.pathname)"
# Runs in the browser. `status.tags[0]` is true if the displayed job has ended, so that its status is final.
_CONNECTION_LOST_JS = """
if (!status.tags[0]) status.text = unknown_status
notice.visible = true
notice.text = "This page has lost the scheduler, and no longer changes."
"""


def _format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _render_stages(job: JobState) -> str:
    """Return HTML with one cell for each stage of `job`, showing its duration and whether it completed."""
    start_times = job.stage_start_times
    end_times = dict(zip(start_times, [*list(start_times.values())[1:], job.elapsed_seconds], strict=False))
    last_stage = [stage for stage in start_times if stage != "done" or not job.outcome][-1:]
    incomplete_color = style.RED if job.outcome else style.ORANGE
    cells = []
    for stage, label in STAGE_LABELS.items():
        if stage in start_times:
            is_incomplete = stage in (*last_stage, "done") and not job.has_succeeded
            color = incomplete_color if is_incomplete else style.GREEN
            duration = _format_duration(max(end_times[stage] - start_times[stage], 0))
        elif stage not in _FIT_STAGES or job.has_finished or not job.start_event.ends_with_solve:
            continue  # The stage is optional, or was skipped.
        else:
            color = style.BORDER_COLOR
            duration = "&nbsp;"
        cells.append(
            f'<div style="flex:1;border-top:5px solid {color};padding-top:4px">{label}<br>'
            f'<span style="color:{style.MUTED_COLOR}">{duration}</span></div>'
        )
    layout = "display:flex;flex-wrap:wrap;gap:6px;font-size:13px;margin:12px 0"
    return f'<div style="{layout}">{"".join(cells)}</div>'


def _render_metrics(job: JobState) -> str:
    """Return HTML with the current metrics of `job` or, once it has finished, the command line's summary."""
    if job.summary_rows:
        return format_html_table(job.summary_rows)
    metrics = {"Elapsed": _format_duration(job.elapsed_seconds)}
    remaining_seconds = job.estimate_remaining_seconds()
    if remaining_seconds is not None and not job.outcome:
        metrics["Time left"] = f"about {_format_duration(remaining_seconds)}"
    if job.chosen_alpha is not None:
        metrics["Alpha, as chosen"] = f"{job.chosen_alpha:g}"
    gap_history = job.gap_history
    if gap_history and not job.has_finished:
        metrics["Edges so far"] = f"{job.edge_count:,}"
        metrics["Gap"] = f"≈ {gap_history[-1].gap:.1e}"
        metrics["Tolerance"] = f"{job.target_gap or gap_history[-1].target:.1e}"
    return style.render_metric_tiles(metrics)


def _render_notices(job: JobState) -> str:
    """Return HTML with the current step and activity of `job`, and the latest changes of its workers."""
    lines = [] if job.outcome else [job.step, job.activity]
    for event in job.worker_events[-MAX_LISTED_WORKER_EVENTS:]:
        lines.append(f"{event.detail} after {_format_duration(event.seconds)}")
    return "".join(f'<div style="overflow-wrap:anywhere">{html.escape(line)}</div>' for line in lines if line)


def _render_status(status: str, color: str) -> str:
    text = html.escape(status)
    return f'<div role="status" style="font-size:22px;font-weight:600;color:{color}">{text}</div>'


def _get_status_color(job: JobState) -> str:
    if job.has_succeeded:
        return style.GREEN
    return style.RED if job.outcome else style.TEXT_COLOR


def _describe_job(job: JobState) -> str:
    return f"Job {job.number}, begun {job.start_time}, {job.start_event.store_name or 'with no store'}"


class Page:
    """The Bokeh models of one browser session, which show the latest job or the one that the user selects.

    `jobs`, by job ID, and `workers` are the scheduler's live collections, which each refresh reads.
    """

    def __init__(self, jobs: dict[str, JobState], workers: Sized, selected_id: str = "") -> None:
        self._jobs = jobs
        self._workers = workers
        self.flushed_job_ids: set[str] = set()  # The jobs whose final status has been sent to the browser.
        self._ended_job_ids: set[str] = set()  # As of the latest refresh.

        self._job_selector = Select(
            options=[],
            value=selected_id if selected_id in jobs else "",
            visible=False,
            sizing_mode="stretch_width",
        )
        self._job_selector.js_on_change("value", CustomJS(code=_JOB_SELECTED_JS))
        self._heading = style.create_div("<h2>No fit has started on this cluster yet.</h2>")
        self._status = style.create_div()
        self._notice = style.create_div(visible=False)
        self._metrics = style.create_div()
        self._worker_timings = style.create_div()
        self._treemap = BlockTreemapPlot()
        self._convergence = ConvergencePlot()
        self._curve = SelectionCurvePlot()
        self._map = column(sizing_mode="stretch_width")
        self._curve.figure.visible = self._treemap.panel.visible = self._convergence.figure.visible = False

        # What is currently displayed, so that a refresh skips the plots that have not changed.
        self._displayed_partition: PartitionPlanned | None = None
        self._displayed_revision: tuple[str, int] | None = None
        self._displayed_cells: bytes | None = None

    def attach(self, document: Any, template_variables: dict[str, Any]) -> None:
        """Add the page's models to the Bokeh `document`, and start the periodic refresh."""
        full_width: Any = {"sizing_mode": "stretch_width"}
        header = self._job_selector, self._heading, self._status, self._notice, self._metrics
        wrapping: Any = {"flex-wrap": "wrap"}
        self._treemap.panel.min_width = self._convergence.figure.min_width = MIN_PLOT_WIDTH
        top_row = row(self._treemap.panel, self._convergence.figure, styles=wrapping, **full_width)
        plots = top_row, self._worker_timings, self._curve.figure, self._map
        card_style = {"background": "white", "padding": "16px 24px", "border-radius": "8px"}
        document.add_root(column(*header, *plots, margin=16, styles=card_style, max_width=1300, **full_width))
        document.title = "Dask: dcq"
        document.template = env.get_template("simple.html")
        document.template_variables.update(template_variables)
        unknown_status = _render_status("Unknown: the scheduler has gone", style.RED)
        arguments = {"status": self._status, "notice": self._notice, "unknown_status": unknown_status}
        document.js_on_event("connection_lost", CustomJS(args=arguments, code=_CONNECTION_LOST_JS))
        self.refresh()
        document.add_periodic_callback(self.refresh, REFRESH_INTERVAL_MS)

    def _get_status(self, job: JobState) -> str:
        if job.outcome or job.wait_reason:
            return job.outcome or job.wait_reason
        return "Running" if len(self._workers) else "Waiting for a worker"

    def refresh(self) -> None:
        """Update the job selector, and show the current state of the selected job."""
        self.flushed_job_ids = self._ended_job_ids  # Bokeh has sent the previous refresh's changes by now.
        self._ended_job_ids = {job_id for job_id, job in self._jobs.items() if job.outcome}
        if not self._jobs:
            return
        options = [
            (job_id, f"{_describe_job(job)}: {self._get_status(job)}. {job.start_event.title}")
            for job_id, job in self._jobs.items()
        ]
        self._job_selector.update(options=[("", "The latest job"), *options[::-1]], visible=len(options) > 1)
        job_id = self._job_selector.value if self._job_selector.value in self._jobs else options[-1][0]
        self._update_header(self._jobs[job_id])
        self._update_plots(job_id)

    def _update_header(self, job: JobState) -> None:
        title = html.escape(job.start_event.title)
        description = html.escape(_describe_job(job))
        self._heading.text = (
            f'<h2 style="margin:0">{title}</h2><span style="color:{style.MUTED_COLOR}">{description}</span>'
        )
        status = _render_status(self._get_status(job), _get_status_color(job))
        self._status.update(text=status, tags=[bool(job.outcome)])
        self._metrics.text = _render_stages(job) + _render_notices(job) + _render_metrics(job)

    def _update_plots(self, job_id: str) -> None:
        job = self._jobs[job_id]
        if self._displayed_partition is not job.partition:
            self._displayed_partition = job.partition
            self._treemap.set_block_sizes(job.block_sizes)
            self._treemap.panel.visible = bool(job.block_sizes)
            self._update_map(job.partition)
        if self._displayed_revision != (job_id, job.revision):
            self._displayed_revision = job_id, job.revision
            self._treemap.update(job)
            self._convergence.update(job)
            self._worker_timings.text = render_worker_timings(job.worker_timings)
            self._curve.figure.visible = job.curve is not None
            self._curve.update(*(job.curve or SearchCurve("", ())), job.chosen_alpha)

    def _update_map(self, partition: PartitionPlanned | None) -> None:
        cells = partition.cells if partition else None
        previous_cells = self._displayed_cells
        self._displayed_cells = cells
        if not (partition and cells):
            self._map.children = []
        elif cells != previous_cells:
            x, y, labels = np.frombuffer(cells, "<f4").reshape(3, -1)
            self._map.children = [plot_partition_map(Raster(x, y, partition.is_geographic), labels)]
