"""Natural Earth coastlines, bundled so that maps need no network. `data/README.md` has the credit."""

from importlib.resources import files

import numpy as np

from dcq_dask.core.arrays import Floats

UNITS_PER_DEGREE = 100  # The file stores coordinates as int16 hundredths of a degree.
LINE_SEPARATOR = np.iinfo(np.int16).min  # The stored value between two polylines.
MARGIN_DEGREES = 5  # Points this far outside the map are included, so that lines reach its border.


def load_coastlines(west: float, east: float, south: float, north: float) -> tuple[Floats, Floats]:
    """Return the longitudes and latitudes of the coastlines in a bounding box, with NaN between polylines.

    All values are in degrees. `west` and `east` may lie outside [-180, 180], as the globe is repeated.
    """
    with files("dcq_dask").joinpath("data/coastlines.npz").open("rb") as file:
        encoded_points = np.load(file)["points"]
    globe = np.where(encoded_points == LINE_SEPARATOR, np.nan, encoded_points / UNITS_PER_DEGREE)
    periods = range(int((west + 180) // 360), int((east + 180) // 360) + 1)
    points = np.concatenate([globe + np.array([360 * period, 0]) for period in periods], dtype=np.float32)
    lower_corner = np.array([west, south]) - MARGIN_DEGREES
    upper_corner = np.array([east, north]) + MARGIN_DEGREES
    is_inside = ((points > lower_corner) & (points < upper_corner)).all(axis=1)
    points[~is_inside] = np.nan
    is_retained = is_inside | np.roll(is_inside, 1)  # One NaN is retained after each run of points.
    return points[is_retained, 0], points[is_retained, 1]
