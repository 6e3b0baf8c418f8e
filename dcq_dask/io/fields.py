"""Select one field from a dataset, and a subset of its grid and its times."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dcq_dask.core import limits
from dcq_dask.core.arrays import Indices
from dcq_dask.core.errors import InputError, choose_name, format_list
from dcq_dask.core.options import ReadingSettings
from dcq_dask.io.concatenation import concatenate_fields
from dcq_dask.io.containers import (
    ENSEMBLE_NAME,
    check_dimension_limits,
    check_field_limits,
    find_geographic_names,
    find_time_dimension,
)
from dcq_dask.io.dates import compute_date_mask
from dcq_dask.io.formats.netcdf import chunk_by_time
from dcq_dask.io.request import ReadRequest
from dcq_dask.io.time_bounds import center_times

_VERTICAL_NAMES = {
    "level",
    "lev",
    "plev",
    "levels",
    "pressure",
    "pressure_level",
    "depth",
    "height",
    "altitude",
}
_COORDINATE_TOLERANCE = 1e-4  # Coordinates are often float32.
_PRINTED_RTOL = 5e-6  # The relative error of a value that is printed with six significant digits.
_MAX_LISTED_VALUES = 40


def _format_values(axis: Any) -> str:
    """List the distinct values with all their digits, so that `select` accepts each as it is listed."""
    values = pd.unique(axis.values.ravel())
    items = [
        str(value).removesuffix(".0") if values.dtype.kind == "f" else value
        for value in values[:_MAX_LISTED_VALUES]
    ]
    remaining_count = len(values) - _MAX_LISTED_VALUES
    suffix = f" and {remaining_count:,} more" if remaining_count > 0 else ""
    return format_list(items, _MAX_LISTED_VALUES) + suffix


def _flatten_dimension_coordinates(field: Any) -> Any:
    """Make every coordinate that is named after a dimension one-dimensional, such as siglay(siglay, node).

    If its values vary along the other dimensions, it becomes NAME_value, and NAME is selected by index.
    """
    for name in field.dims:
        if name not in field.coords:
            continue
        coordinate = field.coords[name].variable
        if coordinate.ndim < 2:
            continue
        limits.AXIS.check_size(coordinate.size, f"The coordinate {name}")
        coordinate = coordinate.compute()
        field = field.drop_vars(name)
        other_dimensions = [dimension for dimension in coordinate.dims if dimension != name]
        if coordinate.dtype.kind in "iuf":
            minima = coordinate.min(other_dimensions, keep_attrs=True)
            if np.allclose(minima, coordinate.max(other_dimensions), rtol=_PRINTED_RTOL, atol=0):
                field = field.assign_coords({name: minima})
                continue
        attributes = {"axis": "Z"} if "positive" in coordinate.attrs else {}
        indices = (name, np.arange(field.sizes[name]), attributes)
        field = field.assign_coords({name: indices, f"{name}_value": coordinate})
    return field


def _convert_to_degrees(field: Any) -> Any:
    """Convert the latitudes and longitudes of `field` to degrees, if their units are radians."""
    for name in find_geographic_names(field) or ():
        axis = field[name]
        if str(axis.attrs.get("units")).lower().startswith("rad"):
            degrees = axis.dims, np.degrees(axis.values), axis.attrs | {"units": "degrees"}
            field = field.assign_coords({name: degrees})
    return field


def _merge_versions(field: Any, name: str) -> Any:
    """Merge two versions along dimension `name` that cover different times, or return None.

    ERA5's final and preliminary data is stored that way. Exactly one version must have data at the first
    time, and exactly one at the last.
    """
    if field.sizes[name] != 2:
        return None
    time = find_time_dimension(field)
    is_observed = field.isel({time: [0, -1]}).notnull().transpose(time, name, ...)
    has_data = is_observed.values.reshape(2, 2, -1).any(axis=2)  # Indexed by (first or last time, version).
    if (has_data.sum(axis=1) != 1).any():
        return None
    earlier_version = int(has_data[0].argmax())
    first, second = (
        chunk_by_time(field.isel({name: version}, drop=True))
        for version in (earlier_version, 1 - earlier_version)
    )
    merged = first.fillna(second)
    merged.encoding = field.encoding
    return merged


def _has_time_dimension(variable: Any, reading: ReadingSettings) -> bool:
    try:
        return (reading.time_dimension or find_time_dimension(variable)) in variable.dims
    except InputError:
        return False


def _select_variable(dataset: Any, reading: ReadingSettings, field_name: str | None) -> Any:
    """Return the variable `field_name` if it exists, or else `reading.variable` or the only candidate."""
    # Some files do not mark their two-dimensional latitudes and longitudes as coordinates.
    geographic_names = find_geographic_names(dataset.set_coords(list(dataset.data_vars))) or ()
    bounds_names = {
        variable.encoding.get("bounds", variable.attrs.get("bounds"))
        for variable in dataset.variables.values()
    }
    candidates = [
        str(name)
        for name, variable in dataset.variables.items()
        if variable.ndim > 1
        and variable.dtype.kind in "biuf"
        and name not in (*geographic_names, *bounds_names, *dataset.dims)
        and not {"bnds", "bounds"} & set(str(name).split("_"))
    ]
    data_names = [name for name in candidates if name in dataset.data_vars]
    # xarray makes a coordinate of any field that formula_terms or cell_measures references, such as zeta.
    names = [name for name in candidates if name in data_names or _has_time_dimension(dataset[name], reading)]
    requested = field_name if field_name in names else reading.variable
    if requested is None and len(data_names) == 1:
        requested = data_names[0]
    selected = choose_name(requested, names, "variables", "variable")
    field = dataset.set_coords(geographic_names)[selected].drop_vars(selected, errors="ignore")
    return center_times(field, dataset)


def _match_range(values: Any, low: float, high: float, is_longitude: bool) -> Any:
    """Return a mask of the `values` from `low` to `high`. A longitude range runs eastward, modulo 360."""
    if not is_longitude or not np.isfinite(high - low):
        return (values >= min(low, high) - _COORDINATE_TOLERANCE) & (
            values <= max(low, high) + _COORDINATE_TOLERANCE
        )
    width = 360 if high - low >= 360 else (high - low) % 360
    return (values - low + _COORDINATE_TOLERANCE) % 360 <= width + 2 * _COORDINATE_TOLERANCE


def _match_value(axis: Any, value: float, is_longitude: bool) -> Any:
    """Return a mask of where `axis` equals `value`, allowing for float32 storage or six printed digits."""
    is_close = _match_range(axis, value, value, is_longitude)
    if is_close.any() or axis.dtype.kind != "f" or not np.isfinite(value):
        return is_close
    distances = abs(axis - value)
    return (distances <= _PRINTED_RTOL * abs(value)) & (distances == distances.min())


def _match_selection(axis: Any, selection: str, is_longitude: bool) -> Any:
    """Return a mask of the coordinate values that `selection` names.

    `selection` is one value, a comma-separated list, LOW:HIGH or "all". Each item must match a value.
    """
    limits.AXIS.check_size(axis.size, f"The coordinate {axis.name}")
    if selection == "all":
        return xr.ones_like(axis, bool)
    try:
        if axis.dtype.kind not in "iuf":
            masks = [axis.astype(str) == item for item in selection.split(",")]
        elif ":" in selection:
            low, high = selection.split(":")
            masks = [_match_range(axis, float(low or "-inf"), float(high or "inf"), is_longitude)]
        else:
            masks = [_match_value(axis, float(item), is_longitude) for item in selection.split(",")]
    except ValueError:
        masks = [xr.zeros_like(axis, bool)]
    if not all(mask.any() for mask in masks):
        raise InputError(f"No cell has {axis.name}={selection}. Its values are {_format_values(axis)}.")
    return sum(masks) > 0


def _make_indexer(mask: Any, dimension: Any) -> Indices | slice:
    """Return the indices along `dimension` where `mask` has any True.

    Contiguous indices are returned as a slice, which files read much faster.
    """
    other_dimensions = [name for name in mask.dims if name != dimension]
    indices = np.flatnonzero(mask.any(other_dimensions))
    is_contiguous = indices[-1] - indices[0] < len(indices)
    return slice(indices[0], indices[-1] + 1) if is_contiguous else indices


def _crop_field(field: Any, selections: dict[str, str]) -> Any:
    """Crop `field` to the bounding box of `selections`, and set the unselected cells inside it to NaN."""
    geographic_names = find_geographic_names(field)
    longitude = geographic_names[1] if geographic_names else None
    coordinate_names = [str(name) for name in dict.fromkeys([*field.dims, *field.coords])]
    masks: dict[tuple[Any, ...], Any] = {}
    for name, selection in selections.items():
        axis = field[choose_name(name, coordinate_names, "coordinates", "select")]
        mask = _match_selection(axis, selection, name == longitude).variable
        masks[axis.dims] = masks.get(axis.dims, True) & mask
    for mask in masks.values():
        if not mask.any():
            conditions = format_list(f"{name}={selection}" for name, selection in selections.items())
            raise InputError(f"No cell has {conditions}.")
        indexers = {dimension: _make_indexer(mask, dimension) for dimension in mask.dims}
        field = field.isel(indexers)
        if not mask.isel(indexers).all():  # On a curvilinear grid, a region is not a rectangle.
            field = chunk_by_time(field).where(mask.isel(indexers))
    return field


def _find_ensemble_dimensions(field: Any) -> list[str]:
    """Return the dimensions that index ensemble members, by their names or their CF attributes.

    A dimension is excluded if latitude or longitude varies along it, or if it is the only one besides time.
    """
    non_time_dimensions = [str(name) for name in field.dims if name != find_time_dimension(field)]
    horizontal = {dimension for name in find_geographic_names(field) or () for dimension in field[name].dims}
    marked = {
        coordinate.dims[0]
        for coordinate in field.coords.values()
        if coordinate.ndim == 1
        and (coordinate.attrs.get("standard_name") == "realization" or coordinate.attrs.get("axis") == "E")
    }
    return [
        name
        for name in non_time_dimensions
        if (name in marked or ENSEMBLE_NAME.fullmatch(name))
        and name not in horizontal
        and field.sizes[name] > 1
        and len(non_time_dimensions) > 1
    ]


def _find_non_horizontal_dimensions(field: Any) -> list[str]:
    """Return the dimensions besides time and the horizontal grid, such as vertical levels."""
    non_time_dimensions = [str(name) for name in field.dims if name != find_time_dimension(field)]
    if names := find_geographic_names(field):
        return [name for name in non_time_dimensions if not any(name in field[axis].dims for axis in names)]
    vertical = [
        name
        for name in non_time_dimensions
        if name.lower() in _VERTICAL_NAMES
        or field[name].attrs.get("axis") == "Z"
        or "positive" in field[name].attrs
    ]
    identified = vertical + _find_ensemble_dimensions(field)
    remaining = [name for name in non_time_dimensions if name not in identified]
    return identified + remaining[:-2] if len(non_time_dimensions) > 1 else []


def _resolve_unselected_dimensions(
    field: Any, selections: dict[str, str], dimensions: list[str], time_name: str
) -> Any:
    """Raise `InputError` for any of `dimensions` that `selections` omits, since it multiplies the variables.

    The exception is a dimension of two versions that `_merge_versions` can merge.
    """
    selected_dimensions = {
        dimension
        for name in selections
        if name in field.coords or name in field.dims
        for dimension in field[name].dims
    }
    for name in dict.fromkeys(dimensions):
        if name in selected_dimensions:
            continue
        merged = _merge_versions(field, name)
        if merged is None:
            message = (
                f"{field.name or 'The field'} has {field.sizes[name]} values of {name}: "
                f"{_format_values(field[name])}. Choose with --select {name}=VALUE (in Python, "
                f"select={{{name!r}: VALUE}}), or {name}=all for all at once."
            )
            if name in _find_ensemble_dimensions(field):
                message += (
                    " To use the members as samples instead of variables, stack the DataArray with "
                    f'.stack(sample=("{name}", "{time_name}")).'
                )
            raise InputError(message)
        field = merged
    return field


def select_field(source: Any, reading: ReadingSettings, request: ReadRequest) -> Any:
    """Return the field of `source` that `reading` selects.

    A Dataset needs a selection for every non-horizontal dimension, and a DataArray only for ensemble members.
    """
    is_dataset = isinstance(source, xr.Dataset)
    field = _select_variable(source, reading, request.field_name) if is_dataset else source
    check_dimension_limits(field)
    field = _convert_to_degrees(_flatten_dimension_coordinates(field))
    if reading.time_dimension not in (None, "time"):
        name = choose_name(reading.time_dimension, list(map(str, field.dims)), "dimensions", "time_dimension")
        field = field.rename({"time": "other_time"} if "time" in {*field.dims, *field.coords} else {})
        field = field.rename({name: "time"})
    time = find_time_dimension(field)
    selections = {name: selection for name, selection in reading.select.items() if name != time}
    if request.field_name:  # Of several fields, only some may have levels.
        selections = {
            name: selection for name, selection in selections.items() if name in (*field.dims, *field.coords)
        }
    if reading.region:
        names = find_geographic_names(field)
        if not names:
            raise InputError(
                f"region needs latitudes and longitudes, and the coordinates are {format_list(field.coords)}."
            )
        south, north, west, east = reading.region
        selections |= {names[0]: f"{south}:{north}", names[1]: f"{west}:{east}"}
    field = _crop_field(field, selections)
    if is_dataset:
        field = field.squeeze([name for name, size in field.sizes.items() if size == 1 and name != time])
    # The dimensions of a query are checked against its model's grid instead.
    dimensions = [] if request.model_variables else _find_ensemble_dimensions(field)
    if is_dataset:
        dimensions += _find_non_horizontal_dimensions(field)
    return _resolve_unselected_dimensions(field, selections, dimensions, reading.time_dimension or time)


def join_fields(parts: list[Any], reading: ReadingSettings) -> Any:
    """Concatenate `parts` along time, and apply `period`, `months` and any `select` of the time dimension."""
    time = find_time_dimension(parts[0])
    field = parts[0] if len(parts) == 1 else concatenate_fields(parts, time)
    for date_filter in (reading, ReadingSettings(period=reading.select.get(time))):
        if date_filter.period or date_filter.months:
            mask = xr.Variable(time, compute_date_mask(field, date_filter))
            field = field.isel({time: _make_indexer(mask, time)})
    check_field_limits(field)
    return field
