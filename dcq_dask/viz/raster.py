"""Nearest-neighbor rasterization, which draws values on regular, curvilinear or scattered map coordinates."""

import numpy as np
from scipy.spatial import KDTree

from dcq_dask.core.arrays import Floats

PIXELS_PER_IRREGULAR_CELL = 4  # Along an axis whose coordinates are not evenly spaced.
MAX_PIXELS_PER_AXIS = 1440


def _unwrap_longitudes(longitudes: Floats) -> Floats:
    """Shift longitudes by multiples of 360 so that a region that crosses any meridian is contiguous.

    The map is cut in the widest interval without data. If no interval stands out, the grid is global, and the
    map starts at its smallest longitude.
    """
    distinct = np.unique(longitudes % 360)
    intervals = np.diff(distinct, prepend=distinct[-1] - 360)
    is_regional = intervals.max() > 1.5 * np.median(intervals)
    west = distinct[intervals.argmax()] if is_regional else longitudes.min()
    return west + (longitudes - west + 1e-6) % 360 - 1e-6


def _estimate_spacing(coordinates: Floats) -> tuple[float, int]:
    """Return the step along one axis, and the number of pixels per step.

    For scattered points, the step is that of a square grid with as many points.
    """
    distinct = np.unique(coordinates.round(5))
    intervals = np.diff(distinct)
    is_evenly_spaced = np.allclose(intervals, intervals[:1], rtol=0.01)
    is_gridded = is_evenly_spaced or 2 * len(distinct) <= len(coordinates)
    cell_count = len(distinct) if is_gridded else np.sqrt(len(coordinates))
    step = float(np.ptp(coordinates) / max(cell_count - 1, 1)) or 1.0
    is_regular = np.allclose(intervals, step, rtol=0.01)
    return step, 1 if is_regular else PIXELS_PER_IRREGULAR_CELL


class Raster:
    """An image that maps each pixel to the nearest of the points (x, y). Non-finite points are ignored.

    Attributes
    ----------
    x, y : ndarray of shape (n_points,)
        The coordinates. If `is_geographic`, they are unwrapped longitudes and latitudes, in degrees.
    bounds : list of float
        The left, bottom, width and height of the image, in the units of the coordinates.
    point_indices : int32 ndarray of shape (n_rows, n_columns)
        The point that each pixel shows, or -1 if none is near. Row 0 is at the bottom. Of several points with
        equal coordinates, such as vertical levels, the first is shown.
    """

    def __init__(self, x: Floats, y: Floats, is_geographic: bool) -> None:
        self.is_geographic = is_geographic
        self.x = x.astype(float)
        self.y = y.astype(float)
        finite_indices = np.flatnonzero(np.isfinite(x + y))
        if is_geographic:
            self.x[finite_indices] = _unwrap_longitudes(self.x[finite_indices])
        points, first_occurrences = np.unique((self.x + 1j * self.y)[finite_indices], return_index=True)
        points = np.column_stack([points.real, points.imag])

        steps, pixels_per_step = np.transpose([_estimate_spacing(axis) for axis in points.T])
        lower = points.min(axis=0) - steps / 2
        upper = points.max(axis=0) + steps / 2
        self.bounds = [*lower.tolist(), *(upper - lower).tolist()]
        pixel_counts = np.rint((upper - lower) / steps) * pixels_per_step
        pixel_counts = np.clip(pixel_counts, 1, MAX_PIXELS_PER_AXIS).astype(int)
        pixel_centers = [
            start + (np.arange(count) + 0.5) * (stop - start) / count
            for start, stop, count in zip(lower, upper, pixel_counts, strict=True)
        ]

        # Distances are in steps. A point covers 0.75 of the distance to its fourth neighbor, or of one step.
        tree = KDTree(points / steps)
        neighbor_distances = tree.query(tree.data, [min(5, len(points))], p=np.inf)[0][:, 0]
        radii = 0.75 * neighbor_distances.clip(1)
        distances, nearest = tree.query(np.stack(np.meshgrid(*pixel_centers), axis=-1) / steps)
        nearest_indices = finite_indices[first_occurrences][nearest]
        self.point_indices = np.where(distances <= radii[nearest], nearest_indices, -1).astype(np.int32)

    @property
    def aspect_ratio(self) -> float:
        """The displayed width over the height. Longitude is scaled by the cosine of the central latitude."""
        _, bottom, width, height = self.bounds
        central_latitude = np.radians(bottom + height / 2) if self.is_geographic else 0
        return float(width * max(np.cos(central_latitude), 0.3) / height)
