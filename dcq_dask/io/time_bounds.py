"""Date each sample of a field by the midpoint of its CF time bounds."""

from typing import Any

import numpy as np
import xarray as xr

from dcq_dask.core.errors import InputError
from dcq_dask.io.dates import parse_sample_dates

_ENCODING_ATTRIBUTES = ("units", "calendar")


def _get_time_encoding(variable: Any) -> dict[str, Any]:
    """Return the attributes that convert the numbers of `variable` to dates."""
    encoding = {name: variable.attrs[name] for name in _ENCODING_ATTRIBUTES if name in variable.attrs}
    if " since " not in str(encoding.get("units")):
        encoding.pop("units", None)
    return encoding


def _compute_date_keys(values: Any, encoding: dict[str, Any]) -> Any:
    """Return integers YYYYMMDDhhmmss, which can be compared across time units and calendars."""
    times = xr.DataArray(values, {"time": ("time", values, encoding)}, "time")
    dates = parse_sample_dates(times, "Reading time bounds").round("s")
    keys = np.zeros(len(dates), np.int64)
    for component in (dates.year, dates.month, dates.day, dates.hour, dates.minute, dates.second):
        keys = 100 * keys + np.asarray(component)
    return keys


def _compute_midpoints(axis: Any, bounds: Any) -> xr.Variable | None:
    """Return the midpoints in the encoding of `bounds`, or None if `bounds` does not enclose `axis`."""
    axis_encoding = _get_time_encoding(axis)
    is_numeric = bounds.dtype.kind in "iuf"
    # CF lets bounds inherit the units and the calendar that they do not state.
    encoding = axis_encoding | _get_time_encoding(bounds) if is_numeric else {}
    if is_numeric and "units" not in encoding:
        return None
    starts, ends = np.sort(bounds.transpose(axis.name, ...).values).T
    lower, upper = starts, ends
    timestamps = axis.values
    if encoding != axis_encoding or (bounds.dtype.kind == "M") != (axis.dtype.kind == "M"):
        try:
            lower, upper = (_compute_date_keys(values, encoding) for values in (starts, ends))
            timestamps = _compute_date_keys(timestamps, axis_encoding)
        except InputError:
            return None
    if not ((lower <= timestamps) & (timestamps <= upper)).all():
        return None
    attributes = {name: value for name, value in axis.attrs.items() if name not in _ENCODING_ATTRIBUTES}
    return xr.Variable(axis.dims, starts + (ends - starts) / 2, attributes | encoding)


def center_times(field: Any, dataset: Any) -> Any:
    """Replace the times of `field` with the midpoints of their bounds in `dataset`, if it has any.

    A monthly mean may be stamped with the end of its interval, which is the first day of the next month.
    """
    for name in set(field.dims) & set(field.coords):
        axis = field[name]
        bounds_name = axis.encoding.get("bounds", axis.attrs.get("bounds"))
        is_time = axis.dtype.kind in "MO" or "units" in _get_time_encoding(axis)
        if not is_time or bounds_name not in dataset.variables:
            continue
        bounds = dataset.variables[bounds_name]
        is_interval = bounds.ndim == 2 and name in bounds.dims and bounds.size == 2 * axis.size
        midpoints = _compute_midpoints(axis, bounds) if is_interval else None
        if midpoints is not None:
            field = field.assign_coords({name: midpoints})
    return field
