"""The dashboard's treemap of a job's blocks, colored by their status."""

from typing import Any

from bokeh.layouts import column
from bokeh.models import ColumnDataSource, HoverTool, Range1d

from dcq_dask.viz.dashboard import style
from dcq_dask.viz.dashboard.state import JobState
from dcq_dask.viz.dashboard.treemap import ASPECT_RATIO, Tile, compute_treemap

STATUS_COLORS = {
    "Waiting": "#9aa5b1",
    "Solving": style.ORANGE,
    "Solved": "#4f9fb8",
    "From the store": "#8a6fb3",
    "Refining": style.BLUE,
    "Proven": style.GREEN,
    "Unfinished": style.RED,
}


def _convert_to_columns(tiles: list[Tile]) -> Any:
    return {field: [getattr(tile, field) for tile in tiles] for field in Tile._fields}


def _format_tile_label(tile: Tile, size: int) -> str:
    """Return the block's size as text, or an empty string if the tile is too small for it."""
    is_large_enough = tile.right - tile.left > 0.13 and tile.top - tile.bottom > 0.08
    return f"{size:,}" if is_large_enough else ""


class BlockTreemapPlot:
    """One rectangle for each leaf block, with a thick outline around each parent block, and a legend."""

    def __init__(self) -> None:
        ranges = {"x_range": Range1d(0, ASPECT_RATIO), "y_range": Range1d(0, 1)}
        plot = style.create_figure("Blocks, by their number of variables", **ranges)
        plot.axis.visible = plot.grid.visible = False
        self._leaves = ColumnDataSource(name="blocks")
        self._parents = ColumnDataSource()
        self.set_block_sizes({})
        sides = {side: side for side in Tile._fields[1:]}
        leaf_renderer = plot.quad(**sides, source=self._leaves, fill_color="color", line_color="white")
        plot.quad(**sides, source=self._parents, fill_color=None, line_color="white", line_width=4)
        text_style = {"text_color": "white", "text_font_size": "11px", "text_font": {"value": style.FONT}}
        plot.text("left", "top", "label", source=self._leaves, anchor="top_left", padding=6, **text_style)
        plot.add_tools(HoverTool(renderers=[leaf_renderer], tooltips="Block @name: @size variables. @state"))
        swatches = (style.render_swatch(color, status) for status, color in STATUS_COLORS.items())
        legend = style.create_div(f'<span style="font-size:12px">{" &emsp;".join(swatches)}</span>')
        self.panel = column(plot, legend, sizing_mode="stretch_width")

    def set_block_sizes(self, block_sizes: dict[str, int]) -> None:
        """Recompute the treemap from the variable count of each block, and mark all blocks as waiting."""
        leaves, parents = compute_treemap(block_sizes)
        self._leaves.data = _convert_to_columns(leaves) | {
            "size": [block_sizes[tile.name] for tile in leaves],
            "label": [_format_tile_label(tile, block_sizes[tile.name]) for tile in leaves],
            "state": ["Waiting"] * len(leaves),
            "color": [STATUS_COLORS["Waiting"]] * len(leaves),
        }
        self._parents.data = _convert_to_columns(parents)

    def update(self, job: JobState) -> None:
        """Color each leaf block by its status in `job`."""
        statuses = [job.get_block_status(name) for name in self._leaves.data["name"]]
        if statuses != self._leaves.data["state"]:
            self._leaves.data.update(state=statuses, color=[STATUS_COLORS[status] for status in statuses])
