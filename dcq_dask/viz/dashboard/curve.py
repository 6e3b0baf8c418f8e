"""The dashboard's plot of the model selection score against the penalty."""

from collections.abc import Sequence

from bokeh.models import BasicTickFormatter, ColumnDataSource, HoverTool

from dcq_dask.viz.dashboard.style import BLUE, GREEN, create_figure


class SelectionCurvePlot:
    """The score of each penalty value that a search has evaluated, with the selected value highlighted."""

    def __init__(self, penalty_name: str = "Alpha") -> None:
        title = f"{penalty_name}: the values tried"
        plot = create_figure(title, 300, x_axis_type="log", x_axis_label=penalty_name)
        self.figure = plot
        self._evaluated, self._selected = (
            ColumnDataSource({"alpha": [], "score": []}, name=name) for name in ("evaluated", "selected")
        )
        plot.xaxis.formatter = BasicTickFormatter()
        plot.line("alpha", "score", source=self._evaluated, color=BLUE, width=2)
        markers = plot.scatter("alpha", "score", source=self._evaluated, color=BLUE, size=5)
        plot.scatter("alpha", "score", source=self._selected, color=GREEN, size=12)
        plot.add_tools(HoverTool(renderers=[markers], tooltips=f"{penalty_name} @alpha: @score"))

    def update(self, measure: str, points: Sequence[Sequence[float]], selected_alpha: float | None) -> None:
        """Plot `points`, which are (alpha, score) pairs, and label the score axis with `measure`."""
        self.figure.yaxis.axis_label = measure
        selected_points = [point for point in points if point[0] == selected_alpha]
        for source, pairs in ((self._evaluated, points), (self._selected, selected_points)):
            source.data = {"alpha": [alpha for alpha, _ in pairs], "score": [score for _, score in pairs]}
