"""The colors, fonts and styled Bokeh models that all parts of the dashboard page share."""

from typing import Any

from bokeh.models import Div
from bokeh.plotting import figure

TEXT_COLOR = "#1f2933"
MUTED_COLOR = "#616e7c"
BORDER_COLOR = "#e4e7eb"
BLUE = "#2563a8"
ORANGE = "#e08a1e"
GREEN = "#2f8f6b"
RED = "#c2413b"
FONT = "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif"


def create_figure(title: str, height: int | None = 340, **options: Any) -> Any:
    """Return a full-width figure without a toolbar. `options` are passed to `bokeh.plotting.figure`."""
    defaults = {"tools": "", "toolbar_location": None, "sizing_mode": "stretch_width"}
    plot: Any = figure(title=title, height=height, outline_line_color=None, **defaults | options)
    plot.title.update(text_font=FONT, text_font_size="14px", text_color=TEXT_COLOR)
    plot.toolbar.logo = None
    plot.grid.grid_line_color = BORDER_COLOR
    for axis in plot.axis:
        axis.update(
            axis_line_color=BORDER_COLOR,
            major_tick_line_color=BORDER_COLOR,
            minor_tick_line_color=None,
            major_label_text_color=MUTED_COLOR,
            major_label_text_font=FONT,
            axis_label_text_font=FONT,
            axis_label_text_color=MUTED_COLOR,
            axis_label_text_font_style="normal",
        )
    return plot


def create_div(markup: str = "", **options: Any) -> Any:
    """Return a full-width `Div`. `markup` is HTML, so the caller must escape any user text in it."""
    styles: Any = {"font-family": FONT, "color": TEXT_COLOR, "font-size": "14px"}
    return Div(
        text=markup,
        styles=styles,
        stylesheets=[".bk-clearfix { width: 100%; }"],
        disable_math=True,
        sizing_mode="stretch_width",
        **options,
    )


def render_swatch(color: str, label: str) -> str:
    """Return HTML for one legend entry: a square of `color`, followed by `label`, which is not escaped."""
    return f'<span style="color:{color}">■</span>&nbsp;{label}'


def render_metric_tiles(metrics: dict[str, str]) -> str:
    """Return HTML for a row of large values, each below its caption. Neither is escaped."""
    cells = (
        f'<div><div style="color:{MUTED_COLOR};font-size:12px">{caption}</div>'
        f'<div style="font-size:22px;font-weight:600">{value}</div></div>'
        for caption, value in metrics.items()
    )
    return f'<div style="display:flex;flex-wrap:wrap;gap:12px 48px;margin:10px 0">{"".join(cells)}</div>'
