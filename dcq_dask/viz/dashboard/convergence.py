"""The dashboard's plot of the duality gap against time."""

from bokeh.models import ColumnDataSource, HoverTool, Legend

from dcq_dask.viz.dashboard.state import JobState
from dcq_dask.viz.dashboard.style import BLUE, GREEN, MUTED_COLOR, RED, create_figure


class ConvergencePlot:
    """The estimated duality gap of a job, its target gap and, at the end, its certified gap."""

    def __init__(self) -> None:
        title = "Duality gap, of all components"
        plot = create_figure(title, 365, y_axis_type="log", x_axis_label="Seconds since the start")
        self.figure = plot
        self._estimates, self._certificate, self._target = (
            ColumnDataSource({"seconds": [], "gap": []}, name=name)
            for name in ("gaps", "certificate", "target")
        )
        legend = Legend(orientation="horizontal", border_line_color=None, padding=0, margin=0, spacing=16)
        plot.add_layout(legend, "below")
        plot.line("seconds", "gap", source=self._estimates, color=BLUE, width=2, legend_label="Estimate")
        estimate_markers = plot.scatter("seconds", "gap", source=self._estimates, color=BLUE, size=5)
        certificate_marker = plot.scatter(
            "seconds", "gap", source=self._certificate, color=GREEN, size=11, legend_label="Proven"
        )
        plot.line("seconds", "gap", source=self._target, color=RED, dash="dashed", legend_label="Tolerance")
        self._worker_changes = ColumnDataSource({"seconds": [], "color": [], "detail": []}, name="workers")
        worker_lines = plot.vspan(
            "seconds",
            source=self._worker_changes,
            line_color="color",
            line_width=2,
            legend_label="Workers",
        )
        plot.add_tools(HoverTool(renderers=[worker_lines], tooltips="@detail"))
        renderers = [estimate_markers, certificate_marker]
        plot.add_tools(HoverTool(renderers=renderers, tooltips="@gap after @seconds{0.0} s"))

    def update(self, job: JobState) -> None:
        """Replace the plotted data with that of `job`. Hide the plot if there is no gap."""
        estimates = [(event.seconds, event.gap) for event in job.gap_history if event.gap > 0]
        certificate = [(job.elapsed_seconds, job.certified_gap)] if job.certified_gap else []
        times = [seconds for seconds, _ in estimates + certificate]
        target = [(seconds, job.target_gap) for seconds in times[:1] + times[-1:] if job.target_gap]
        series = (self._estimates, estimates), (self._certificate, certificate), (self._target, target)
        for source, points in series:
            source.data = {"seconds": [point[0] for point in points], "gap": [point[1] for point in points]}
        self.figure.legend.items[1].visible = bool(certificate)
        events = job.worker_events
        self._worker_changes.data = {
            "seconds": [event.seconds for event in events],
            "color": [RED if event.stage == "worker_lost" else MUTED_COLOR for event in events],
            "detail": [event.detail for event in events],
        }
        self.figure.legend.items[3].visible = bool(events)
        self.figure.visible = bool(times)
