"""Align several fields by date, and stack a field with lagged copies of itself."""

from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dcq_dask.core import limits
from dcq_dask.core.arrays import Indices, is_lazy
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.variables import LAG
from dcq_dask.io.containers import (
    find_geographic_names,
    find_stacked_time,
    find_time_dimension,
    get_first_field,
    get_sample_labels,
    unwrap_samples,
)
from dcq_dask.io.dates import compute_elapsed_seconds, parse_sample_dates
from dcq_dask.io.request import ReadRequest

SECONDS_PER_DAY = 86_400
# By time resolution: the minimum median step in seconds, and the date format by which samples are matched.
_RESOLUTIONS = {
    "yearly": (350 * SECONDS_PER_DAY, "%Y"),
    "monthly": (27 * SECONDS_PER_DAY, "%Y-%m"),
    "daily": (0.95 * SECONDS_PER_DAY, "%Y-%m-%d"),
}


def _to_field(data: Any) -> Any:
    """Return a DataArray whose first dimension is `time`. A table's columns become the dimension `name`."""
    if isinstance(data, xr.DataArray):
        time = find_time_dimension(data)
        if level := find_stacked_time(data, time):
            data = data.reset_index(time).swap_dims({time: level})
            time = level
        if time != "time":
            data = data.drop_vars("time", errors="ignore").rename({time: "time"})
        return data.transpose("time", ...)
    values, variables = unwrap_samples(data)
    labels = get_sample_labels(data)
    coordinates = {"name": variables.coordinates.get("name", np.arange(variables.count))}
    if labels is not None:
        coordinates["time"] = labels.rename("time")
    return xr.DataArray(values, coordinates, ("time", "name"))


def _make_date_keys(name: str, field: Any) -> tuple[str, Any]:
    """Return the time resolution of `field`, and its dates formatted to that resolution."""
    dates = parse_sample_dates(field, f"Aligning {name} with the other fields")
    step = np.median(np.abs(np.diff(compute_elapsed_seconds(dates)[0]))) if len(dates) > 1 else np.inf
    resolutions = (resolution for resolution, (min_step, _) in _RESOLUTIONS.items() if step >= min_step)
    resolution = next(resolutions, "finer than daily")
    date_format = _RESOLUTIONS[resolution][1] if resolution in _RESOLUTIONS else "%Y-%m-%d %H:%M:%S"
    keys = pd.Index(dates.strftime(date_format))
    if keys.has_duplicates:
        raise InputError(f"{name} has more than one sample for {keys[keys.duplicated()][0]}.")
    return resolution, keys


def _unify_geographic_names(fields: dict[str, Any]) -> dict[str, Any]:
    """Rename the latitude and longitude of each field to the names in the first field that has them."""
    coordinate_names = {name: find_geographic_names(field) or () for name, field in fields.items()}
    common_names = next(filter(None, coordinate_names.values()), ())
    return {
        name: field.rename(
            {old: new for old, new in zip(coordinate_names[name], common_names, strict=False) if old != new}
        )
        for name, field in fields.items()
    }


def align_fields(parts: dict[str, Any], request: ReadRequest) -> dict[str, Any]:
    """Return each of `parts` as a DataArray, restricted to the dates that all of them have.

    If no field has sample labels, they are aligned by row.
    """
    fields = _unify_geographic_names({name: _to_field(part) for name, part in parts.items()})
    reference = next(iter(fields.values()))
    if all(get_sample_labels(field) is None for field in fields.values()) or len(fields) == 1:
        if len({len(field) for field in fields.values()}) > 1:
            raise InputError("The fields have no dates, and different numbers of samples.")
        return fields
    if all(
        np.array_equal(field.time, reference.time) and field.time.attrs == reference.time.attrs
        for field in fields.values()
    ):
        return fields
    resolutions, keys = zip(*(_make_date_keys(*item) for item in fields.items()), strict=True)
    if len(set(resolutions)) > 1:
        steps = format_list(
            f"{name} is {resolution}" for name, resolution in zip(fields, resolutions, strict=True)
        )
        raise InputError(f"The fields have different time steps: {steps}. Resample them to one step.")
    common_keys = reduce(pd.Index.intersection, keys).sort_values()
    if len(common_keys) < 2:
        date_ranges = format_list(
            f"{name} from {field_keys.min()} to {field_keys.max()}"
            for name, field_keys in zip(fields, keys, strict=True)
        )
        raise InputError(f"The fields have fewer than two dates in common: {date_ranges}.")
    times = reference.time[keys[0].get_indexer(common_keys)]
    for (name, field), field_keys in zip(list(fields.items()), keys, strict=True):
        fields[name] = field.isel(time=field_keys.get_indexer(common_keys)).assign_coords(time=times.variable)
        if len(field_keys) > len(common_keys):
            request.exclusions.append(
                f"{len(field_keys) - len(common_keys):,} dates of {name} that another field lacks"
            )
    return fields


def find_rows_with_lags(data: Any, max_lag: int, has_breaks: bool) -> Indices:
    """Return the indices of the samples that have `max_lag` preceding samples.

    If `has_breaks` is True, as when `months` selects a season, no lag may cross a break in the dates.
    """
    field = _to_field(get_first_field(data))
    rows = np.arange(max_lag, len(field))
    try:
        steps = np.diff(compute_elapsed_seconds(parse_sample_dates(field, "lags"))[0])
    except InputError:
        return rows
    if (steps < 0).any():
        raise InputError("lags need the samples in order of time, with the earliest first.")
    if has_breaks and len(steps):
        segment_ids = np.append(0, np.cumsum(steps > max(1.5 * np.median(steps), 27 * SECONDS_PER_DAY)))
        rows = rows[segment_ids[rows] == segment_ids[rows - max_lag]]
    return rows


def stack_lags(data: Any, lags: list[int], rows: Indices) -> Any:
    """Return the samples at `rows` with a new dimension `lag`, where lag k holds the sample at row - k."""
    if isinstance(data, dict):
        return {name: stack_lags(field, lags, rows) for name, field in data.items()}
    field = _to_field(data)
    values = field.data
    if not is_lazy(values):
        limits.DENSE_VALUES.check_size(len(lags) * values.size, "With its lags, the data")
    stacked = np.stack([values[rows - lag] for lag in lags], axis=1)
    coordinates = {LAG: lags, **field.isel(time=rows).coords}
    return xr.DataArray(stacked, coordinates, ("time", LAG, *field.dims[1:]), field.name, field.attrs)
