"""Labeling of query outputs like the input, and lookup of a variable by name, index or coordinates."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats, Indices, as_floats, is_instance
from dcq_dask.core.errors import InputError, choose_name, format_list
from dcq_dask.core.variables import FIELD, Variables
from dcq_dask.io.aligned_data import SAMPLE_DIMENSION, AlignedData, DataLayout, align_data


def make_grid_coordinates(variables: Variables) -> dict[str, Any]:
    """Return the coordinates as xarray Variables, each reduced to the dimensions along which it varies."""
    import xarray as xr

    grid = variables.grid or {"variable": variables.count}
    coordinates = {}
    for name, values in variables.coordinates.items():
        coordinate = xr.Variable(tuple(grid), values.reshape(tuple(grid.values())))
        for dimension in grid:
            if dimension == name:
                continue
            first_slice = coordinate.isel({dimension: 0})
            if name in grid or (coordinate.ndim > 1 and coordinate.broadcast_equals(first_slice)):
                coordinate = first_slice
        coordinates[name] = coordinate
    if variables.geographic:
        latitude_name, longitude_name = variables.geographic
        coordinates[latitude_name].attrs = {"standard_name": "latitude", "units": "degrees_north"}
        coordinates[longitude_name].attrs = {"standard_name": "longitude", "units": "degrees_east"}
    return coordinates


def label_values(variables: Variables, values: Floats, name: str | None = None) -> Any:
    """Attach the labels of `variables` to `values`, which has shape (p,) or (n, p).

    Return a dict for several fields, a DataArray for a grid, a Series or DataFrame for named variables, and
    otherwise `values` itself. `name` is the name of a DataArray or Series.
    """
    if variables.fields:
        return {
            field_name: label_values(field_variables, field_values, name)
            for field_name, field_variables, field_values in variables.split_by_field(values)
        }
    if variables.grid:
        import xarray as xr

        sizes = dict(variables.grid)
        if values.ndim > 1:
            sample_dimension = "draw" if SAMPLE_DIMENSION in variables.grid else SAMPLE_DIMENSION
            sizes = {sample_dimension: len(values)} | sizes
        gridded = values.reshape(*sizes.values())
        return xr.DataArray(gridded, make_grid_coordinates(variables), tuple(sizes), name)
    if "name" not in variables.coordinates:
        return values
    import pandas as pd

    names = variables.coordinates["name"]
    return pd.Series(values, names, name=name) if values.ndim == 1 else pd.DataFrame(values, columns=names)


def _label_with_layout(layout: DataLayout, variables: Variables, values: Floats) -> Any:
    """Return values with the labels of `variables`, and with the sample labels of `layout`."""
    import xarray as xr

    data = layout.data
    grid = variables.grid or {"name": variables.count}
    coordinates = make_grid_coordinates(replace(variables, grid=grid))
    if is_instance(data, "xarray", "DataArray"):
        samples = data.isel(dict.fromkeys(layout.variables.grid, 0), drop=True)
        samples = samples.drop_vars([*grid, *coordinates], errors="ignore")
    else:
        samples = xr.DataArray(data.iloc[:, 0] if data.ndim > 1 else 0)
    field = xr.DataArray(
        values.reshape(*samples.shape, *grid.values()), samples.coords, (*samples.dims, *grid)
    )
    field = field.assign_coords(coordinates)
    if is_instance(data, "xarray", "DataArray"):
        return field.rename(data.name).assign_attrs(data.attrs)
    if len(grid) > 1:
        return field
    table = field.to_pandas().rename_axis(data.axes[-1].name, axis=-1 % data.ndim)
    return table.set_axis(data.index) if data.ndim > 1 else table.rename(data.name)


def expand_to_all_variables(aligned: AlignedData, variables: Variables) -> Any:
    """Return the samples in the model's layout, with NaN for the variables that they lack."""
    first_layout = next(iter(aligned.layouts.values()))
    if None in aligned.layouts:
        return _label_with_layout(first_layout, variables, aligned.values)
    return {
        name: _label_with_layout(aligned.layouts.get(name, first_layout), field_variables, values)
        for name, field_variables, values in variables.split_by_field(aligned.values)
    }


def align_weights(variables: Variables, weights: Any) -> Floats:
    """Return one weight for each variable. Omitted variables, and NaN cells of a map, get 0."""
    if isinstance(weights, dict) and not variables.fields:
        import pandas as pd

        weights = pd.Series(weights)
    if is_instance(weights, "pandas", "DataFrame") and weights.shape[1] == 1:
        weights = weights.iloc[:, 0]
    aligned = align_data(weights, variables, "weights", optional=True)
    if len(aligned.values) != 1:
        raise InputError(f"weights must have one value for each variable, but has {len(aligned.values)}.")
    is_map = isinstance(weights, dict) or is_instance(weights, "xarray", "DataArray")
    is_omitted = aligned.is_absent | (np.isnan(aligned.values[0]) & is_map)
    values = np.where(is_omitted, 0, aligned.values[0])
    variables.raise_if_any(~np.isfinite(values), "weights has NaN or infinity", "Set those weights to 0.")
    return values


def label_columns(variables: Variables, columns: Floats, indices: Indices) -> Any:
    """Label `columns`, which are the columns at `indices` of a (p, p) matrix.

    A grid gives a DataArray with the dimensions "row" and "column", along which the cells are flattened.
    """
    if variables.grid:
        import xarray as xr

        row_coordinates = {name: ("row", values) for name, values in variables.coordinates.items()}
        column_coordinates = {
            f"column_{name}": ("column", values[indices]) for name, values in variables.coordinates.items()
        }
        return xr.DataArray(columns, row_coordinates | column_coordinates, ("row", "column"), "covariance")
    transposed = label_values(variables, columns.T)
    if isinstance(transposed, np.ndarray):
        return columns
    return transposed.set_axis(transposed.columns[indices]).T


def apply_to_columns(variables: Variables, function: Callable[[Floats], Floats], values: Any) -> Any:
    """Apply `function`, a map of (p, k) arrays, to a vector, the columns of a matrix or the maps of a field.

    Labeled `values` are aligned with `variables` first. The output has the shape and the labels of `values`.
    """
    if is_instance(values, "pandas", "DataFrame"):
        aligned = align_data(values.T, variables, "values")
        return aligned.unflatten(function(aligned.values.T).T).T
    is_field = is_instance(values, "xarray", "DataArray") and (
        values.coords or set(variables.grid) & set(values.dims)
    )
    if is_field or is_instance(values, "pandas", "Series") or isinstance(values, dict):
        aligned = align_data(values, variables, "values")
        return aligned.unflatten(function(aligned.values.T).T)
    array = as_floats(values)
    if array.ndim not in (1, 2) or len(array) != variables.count:
        raise InputError(f"values must have {variables.count} rows, but its shape is {array.shape}.")
    return function(array.reshape(len(array), -1)).reshape(array.shape)


def _find_nearest_variables(variables: Variables, requested: Mapping[str, Any]) -> Indices:
    """Return the indices of the variables that are nearest to the `requested` coordinates.

    Latitude and longitude are matched together, as are x, y and z. Other numeric coordinates are matched one
    at a time, and text must be equal.
    """
    unknown_names = requested.keys() - variables.coordinates.keys()
    if unknown_names:
        valid_names = format_list(variables.coordinates) or "none"
        raise InputError(
            f"There is no coordinate {format_list(unknown_names)}. The coordinates are: {valid_names}."
        )
    candidates = np.arange(variables.count)
    remaining = dict(requested)
    if variables.fields and FIELD in remaining:  # Each field has a separate grid.
        requested_field = choose_name(remaining.pop(FIELD), list(variables.fields), "fields", FIELD)
        for field_name, field_variables, indices in variables.split_by_field(candidates):
            if field_name == requested_field:
                return indices[_find_nearest_variables(field_variables, remaining)]
    if {"x", "y", "z"} <= remaining.keys():
        points = np.column_stack([variables.coordinates[name] for name in "xyz"]).astype(float)
        target = np.array([remaining.pop(name) for name in "xyz"], float)
        candidates = _select_nearest_points(points, target, candidates, requested)
    if variables.geographic and set(variables.geographic) <= remaining.keys():
        target_coordinates = {name: np.array([remaining.pop(name)]) for name in variables.geographic}
        target = Variables(1, target_coordinates, {}, variables.geographic).compute_unit_vectors()[0]
        candidates = _select_nearest_points(variables.compute_unit_vectors(), target, candidates, requested)
    for name, value in remaining.items():
        values = variables.coordinates[name]
        if values.dtype.kind in "iuf" and isinstance(value, Real):
            points = values[:, None].astype(float)
            candidates = _select_nearest_points(points, np.array([value], float), candidates, requested)
        else:
            candidates = candidates[values[candidates].astype(str) == str(value)]
    return candidates


def _select_nearest_points(
    points: Floats, target: Floats, candidates: Indices, requested: Mapping[str, Any]
) -> Indices:
    """Return all `candidates` at the location that is nearest to `target`.

    Raise `InputError`, naming `requested`, if `target` is outside the grid: if its distance from that
    location exceeds the fourth smallest distinct distance from there to the other `points`.
    """
    if not len(candidates):
        return candidates
    target_distances = np.nan_to_num(np.linalg.norm(points[candidates] - target, axis=1), nan=np.inf)
    nearest_point = points[candidates[target_distances.argmin()]]
    separations = np.linalg.norm(points - nearest_point, axis=1)
    rounding_tolerance = 1e-9 * np.nanmax(np.abs(points))
    spacings = np.unique(separations[separations > rounding_tolerance])
    if not len(spacings):
        return candidates
    if target_distances.min() > spacings[:4].max():
        raise InputError(f"No variable is near the coordinates {dict(requested)}.")
    return candidates[separations[candidates] < spacings[0]]


def find_variable_index(variables: Variables, selector: Any) -> int:
    """Return the index of the one variable that a name, an index or a dict of coordinates selects.

    An integer is a name if some variable has that name, and otherwise an index, which may be negative.
    """
    names = variables.coordinates.get("name", np.empty(0))
    if isinstance(selector, Mapping):
        matches = _find_nearest_variables(variables, selector)
        grid_axes = variables.coordinates.keys() & variables.grid.keys()
        if variables.geographic and grid_axes and grid_axes <= selector.keys():
            matches = matches[:1]  # With every axis specified, all matches share a location, such as a pole.
    elif isinstance(selector, Integral) and (names.dtype.kind not in "iu" or selector not in names):
        if not -variables.count <= int(selector) < variables.count:
            raise InputError(f"Variable index {selector} is out of range for {variables.count} variables.")
        return int(selector) % variables.count
    else:
        matches = np.flatnonzero(names.astype(str) == str(selector))
    if not len(matches):
        raise InputError(
            f"There is no variable {selector!r}. Pass a name, an index or a dict of coordinates."
        )
    if len(matches) > 1:
        raise InputError(
            f"{selector!r} is ambiguous: it matches {len(matches):,} variables: "
            f"{variables.format_labels(matches)}."
        )
    return int(matches[0])
