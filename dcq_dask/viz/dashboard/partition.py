"""The dashboard's map of the block that each variable belongs to."""

from typing import Any

import numpy as np
from bokeh.models import AdaptiveTicker, CustomJSTickFormatter, LinearColorMapper, Range1d
from bokeh.palettes import Category20, Category20b

from dcq_dask.core.arrays import Floats
from dcq_dask.viz.coastlines import load_coastlines
from dcq_dask.viz.dashboard.style import TEXT_COLOR, create_figure
from dcq_dask.viz.raster import Raster

MAX_WIDTH, MAX_HEIGHT = 660, 400  # In pixels.
BLOCK_COLORS = [*Category20[20][::2], *Category20[20][1::2], *Category20b[20]]
SINGLETON_COLOR = "#cbd2d9"
_FORMAT_LONGITUDE_JS = """const x = (tick % 360 + 540) % 360 - 180
return +Math.abs(x).toFixed(4) + (x % 180 ? x > 0 ? '°E' : '°W' : '°')"""
_FORMAT_LATITUDE_JS = "return +Math.abs(tick).toFixed(4) + (tick ? tick > 0 ? '°N' : '°S' : '°')"


def plot_partition_map(raster: Raster, labels: Floats) -> Any:
    """Return a Bokeh figure that colors each point of `raster` by its block label.

    Blocks of one variable are gray. Variables with the label -1, which are not modeled, are transparent.
    """
    x, y, width, height = raster.bounds
    frame_width = min(MAX_WIDTH, MAX_HEIGHT * raster.aspect_ratio)
    plot = create_figure(
        "The solver's blocks",
        None,
        x_range=Range1d(x, x + width),
        y_range=Range1d(y, y + height),
        frame_width=int(frame_width),
        frame_height=max(int(frame_width / raster.aspect_ratio), 20),
        sizing_mode=None,
    )
    plot.grid.visible = False
    if raster.is_geographic:
        for axis in plot.axis:
            axis.ticker = AdaptiveTicker(mantissas=[1, 3, 6], desired_num_ticks=7)
        plot.xaxis.formatter = CustomJSTickFormatter(code=_FORMAT_LONGITUDE_JS)
        plot.yaxis.formatter = CustomJSTickFormatter(code=_FORMAT_LATITUDE_JS)
        plot.line(*load_coastlines(x, x + width, y, y + height), color=TEXT_COLOR, width=0.7)
    labels = labels.astype(int)
    is_singleton = np.bincount(labels + 1)[labels + 1] == 1
    color_indices = np.where(is_singleton, -1, labels % len(BLOCK_COLORS))
    color_indices = np.where(labels < 0, np.nan, color_indices)
    mapper = LinearColorMapper(
        [SINGLETON_COLOR, *BLOCK_COLORS], low=-1.5, high=len(BLOCK_COLORS) - 0.5, nan_color="#00000000"
    )
    # A pixel without a point has the index -1, which selects the appended NaN.
    pixels = np.append(color_indices, np.nan).astype(np.float32)[raster.point_indices]
    plot.image(
        [pixels], x, y, width, height, color_mapper=mapper, level="image", global_alpha=0.6, name="partition"
    )
    return plot
