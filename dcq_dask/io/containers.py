"""Unwrap arrays, tables and fields into a numeric matrix and a description of its columns."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core import limits
from dcq_dask.core.arrays import Indices, is_instance, is_lazy
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.variables import VOXEL, Image, Variables
from dcq_dask.io.annotated_matrix import AnnotatedMatrix, chunk_sparse_matrix, densify_matrix

_TIME_NAMES = ("time", "t", "times", "date", "valid_time", "time_counter")
_SAMPLE_NAMES = ("year", "month", "day", "sample", "samples")
# Scalar coordinates that identify one sample or version of a field, or only its projection.
_PER_SAMPLE_NAMES = {
    *_TIME_NAMES,
    *_SAMPLE_NAMES,
    *("hour", "season", "dayofyear", "step", "forecast_period", "draw", "expver", "spatial_ref", "crs"),
}
ENSEMBLE_NAME = re.compile(
    r"(ens|ensemble|(ens|ensemble|dcpp|perturbation)?_?(member|mem|number)|reali[sz]ation|run|variant|simulation)"
    r"s?_?(id|index|label|number|num)?",
    re.IGNORECASE,
)


def to_label_array(labels: Any) -> Indices:
    """Return `labels` as a 1-D array of numbers or strings, which any store can serialize."""
    values = np.asarray(labels)
    if values.ndim == 1 and values.dtype.kind in "biuf":
        return values
    items = values if values.ndim == 1 and values.dtype.kind in "OU" else labels
    return np.array([item.decode() if isinstance(item, bytes) else str(item) for item in items], str)


def require_array_like(value: Any, name: str) -> None:
    """Raise `InputError` if `value` has a length but is neither an array nor a sequence.

    NumPy would treat such an object as nested lists, and fetch its items one by one.
    """
    while isinstance(value, list | tuple) and value:
        value = value[0]
    is_array = hasattr(value, "__array__") or hasattr(value, "__array_interface__") or sparse.issparse(value)
    if hasattr(value, "__len__") and not is_array and not isinstance(value, Sequence):
        raise InputError(
            f"{name} must be an array, a DataFrame, a DataArray or a file, not {type(value).__name__}. Pass "
            "the matrix of numbers that it holds."
        )


def _check_shape_limits(n_samples: int, n_variables: int, subject: str) -> None:
    limits.VARIABLES.check_size(n_variables, subject)
    limits.STREAMED_SAMPLES.check_size(n_samples, subject)
    limits.STREAMED_VALUES.check_size(n_samples * n_variables, subject)


def check_dimension_limits(field: Any) -> None:
    """Raise `TooLargeError` for an oversized dimension, whose mere access makes xarray allocate an index."""
    for dimension, size in field.sizes.items():
        limits.AXIS.check_size(size, f"The dimension {dimension}")


def check_field_limits(field: Any) -> None:
    """Raise `TooLargeError` if a DataArray has too many samples, variables or values."""
    check_dimension_limits(field)
    n_samples = field.sizes[find_time_dimension(field)]
    _check_shape_limits(n_samples, field.size // max(n_samples, 1), "The field")


def to_numeric_array(value: Any, name: str) -> Any:
    """Return a NumPy, masked or Dask array of real numbers. `name` is the argument's, for error messages."""
    require_array_like(value, name)
    value = densify_matrix(value, name)
    if not is_lazy(value) and not isinstance(value, np.ma.MaskedArray):
        if not isinstance(value, np.ndarray):  # Such as an array of HDF5 or Zarr, which is still on disk.
            limits.DENSE_VALUES.check_size(math.prod(getattr(value, "shape", ())), name)
        try:
            value = np.asarray(value)
            value = value.astype(np.float64) if value.dtype == object else value
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be an array of numbers: {error}") from None
    if value.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {value.dtype}.")
    if is_lazy(value) and np.isnan(value.shape).any():
        value = value.copy().compute_chunk_sizes()
    return value


def unwrap_table(table: Any, name: str) -> tuple[Any, Variables]:
    """Return a DataFrame's values as float64, and its columns as variables."""
    non_numeric = [
        repr(table.columns[index]) for index, dtype in enumerate(table.dtypes) if dtype.kind not in "biuf"
    ]
    if non_numeric:
        raise InputError(
            f"{name} has columns that are not numeric: {format_list(non_numeric)}. Drop them, or make them "
            "the index."
        )
    if any(is_instance(dtype, "pandas", "SparseDtype") for dtype in set(table.dtypes)):
        limits.DENSE_VALUES.check_size(math.prod(table.shape), f"With its zeros, {name}")
    values = table.to_numpy(np.float64, na_value=np.nan)
    return values, Variables(table.shape[1], {"name": to_label_array(table.columns)})


def find_stacked_time(field: Any, dimension: Any) -> str | None:
    """Return the time level of a stacked dimension, such as one of members and times."""
    index = field.indexes.get(dimension)
    if not is_instance(index, "pandas", "MultiIndex"):
        return None
    levels = (
        name for name in index.names if str(name).lower() in _TIME_NAMES or field[name].dtype.kind == "M"
    )
    return next(levels, None)


def _has_time_coordinate(field: Any, dimension: Any) -> bool:
    """Return whether the dtype or the CF attributes of a dimension's coordinate mark it as time."""
    axis = field[dimension]
    return (
        axis.dtype.kind == "M"
        or axis.attrs.get("axis") == "T"
        or " since " in str(axis.attrs.get("units", axis.encoding.get("units")))
        or is_instance(field.indexes.get(dimension), "xarray", "CFTimeIndex")
    )


def find_time_dimension(field: Any) -> str:
    """Return the dimension of a DataArray that indexes samples. Raise `InputError` unless it is unique.

    The criteria, in order of priority, are a name such as "time", a stacked time level, a time coordinate,
    and a name such as "year" or "sample".
    """
    candidates = (
        [dimension for dimension in field.dims if str(dimension).lower() in _TIME_NAMES]
        or [dimension for dimension in field.dims if find_stacked_time(field, dimension)]
        or [dimension for dimension in field.dims if _has_time_coordinate(field, dimension)]
        or [dimension for dimension in field.dims if str(dimension).lower() in _SAMPLE_NAMES]
    )
    if len(candidates) != 1:
        raise InputError(
            "The data needs one time dimension that indexes the samples, and its dimensions are "
            f"{format_list(field.dims)}. Specify it with --time-dimension (in Python, time_dimension=)."
        )
    return str(candidates[0])


def _is_projected(axis: Any) -> bool:
    """Return whether a coordinate is projected or rotated, and so not geographic whatever its name."""
    description = f"{axis.attrs.get('standard_name')} {axis.attrs.get('long_name')}".lower()
    return bool(re.search(r"grid_l|projection_|rotated", description)) or axis.attrs.get("units") in (
        "m",
        "km",
    )


def find_geographic_names(field: Any) -> tuple[str, str] | None:
    """Return the names of the latitude and longitude coordinates, by CF attributes or else by name."""

    def find_coordinates(standard_name: str, direction: str) -> list[str]:
        axes = {
            str(name): axis for name, axis in field.coords.items() if axis.dims and axis.dtype.kind in "iuf"
        }
        units = re.compile(f"degrees?[_ ]?({direction}|{direction[0]})", re.IGNORECASE)
        by_attributes = [
            name
            for name, axis in axes.items()
            if axis.attrs.get("standard_name") == standard_name
            or units.fullmatch(str(axis.attrs.get("units")))
        ]
        by_name = [
            name
            for name in axes
            if name.lower() in (standard_name, standard_name[:3], f"nav_{standard_name[:3]}")
        ]
        return by_attributes or [name for name in by_name if not _is_projected(axes[name])]

    latitudes = find_coordinates("latitude", "north")
    longitudes = find_coordinates("longitude", "east")
    return (latitudes[0], longitudes[0]) if latitudes and longitudes else None


def _get_scalar_coordinates(field: Any) -> dict[str, float | str]:
    """Return the scalar coordinates that identify the quantity, such as its level, and not a sample."""
    scalars: dict[str, float | str] = {}
    for name, axis in field.coords.items():
        aliases = str(name).lower(), str(axis.attrs.get("standard_name"))
        is_per_sample = any(alias in _PER_SAMPLE_NAMES or ENSEMBLE_NAME.fullmatch(alias) for alias in aliases)
        is_date = " since " in str(axis.attrs.get("units"))
        if axis.dims or axis.dtype.kind not in "biufUS" or is_date or is_per_sample:
            continue
        value = to_label_array(axis.values.reshape(1)).item()
        if isinstance(value, str) or np.isfinite(value):
            scalars[str(name)] = value
    return scalars


def describe_grid(field: Any, dimensions: Sequence[Any]) -> Variables:
    """Return the variables of a DataArray that lie along these dimensions, in C order."""
    grid = {str(dimension): field.sizes[dimension] for dimension in dimensions}
    coordinates = {
        str(name): to_label_array(field[name].variable.set_dims(grid).values.ravel())
        for name in dict.fromkeys([*grid, *field.coords])
        if field[name].dims and set(field[name].dims) <= grid.keys()
    }
    names = find_geographic_names(field)
    scalars = _get_scalar_coordinates(field)
    standard_names = {name: field[name].attrs.get("standard_name") for name in [*coordinates, *scalars]}
    return Variables(
        math.prod(grid.values()),
        coordinates,
        grid,
        geographic=names if names and set(names) <= set(coordinates) else None,
        image=Image(*field.attrs["image"]) if VOXEL in grid and "image" in field.attrs else None,
        scalars=scalars,
        standard_names={
            name: str(standard_name) for name, standard_name in standard_names.items() if standard_name
        },
        unlabelled=tuple(name for name in grid if name not in field.coords),
    )


def _unwrap_field(field: Any) -> tuple[Any, Variables]:
    check_field_limits(field)
    if field.chunks is None:
        limits.LOADED_BYTES.check_size(field.nbytes, "The field")
    field = field.transpose(find_time_dimension(field), ...)
    variables = describe_grid(field, field.dims[1:])
    return to_numeric_array(field.data, "data").reshape(len(field), variables.count), variables


def _unwrap_matrix(data: AnnotatedMatrix) -> tuple[Any, Variables]:
    _check_shape_limits(*data.shape, "data")
    values = to_numeric_array(
        chunk_sparse_matrix(data.matrix) if sparse.issparse(data.matrix) else data.matrix, "data"
    )
    return values, Variables(
        data.shape[1], {} if data.columns is None else {"name": to_label_array(data.columns)}
    )


def unwrap_samples(data: Any) -> tuple[Any, Variables]:
    """Return the samples as a NumPy or Dask array of shape (n_samples, n_variables), and their variables.

    `data` is an array, a DataFrame, a DataArray, an `AnnotatedMatrix` or a dict of aligned DataArrays.
    """
    if is_instance(data, "xarray", "DataArray"):
        values, variables = _unwrap_field(data)
    elif is_instance(data, "pandas", "DataFrame"):
        values, variables = unwrap_table(data, "data")
    elif isinstance(data, AnnotatedMatrix):
        values, variables = _unwrap_matrix(data)
    elif isinstance(data, dict):
        field_values, field_variables = zip(*map(_unwrap_field, data.values()), strict=True)
        values = np.concatenate(field_values, axis=1)
        variables = Variables.from_fields(dict(zip(data, field_variables, strict=True)))
    else:
        values = to_numeric_array(data, "data")
        variables = Variables(values.shape[-1] if values.ndim else 0)
    if values.ndim != 2 or values.shape[0] < 2 or values.shape[1] < 1:
        raise InputError(
            "data must be two-dimensional, with a row for each of at least 2 samples and a column "
            f"for each variable, but its shape is {values.shape}."
        )
    _check_shape_limits(len(values), variables.count, "data")
    return values, variables


def fill_missing_triangle(matrix: Any) -> Any:
    """Return a square matrix with an all-NaN triangle replaced by the transpose of the other triangle."""
    if is_lazy(matrix) or len(matrix) < 2:
        return matrix
    for view in (matrix, matrix.T):
        if not np.isnan(view[0, 1:]).all():
            continue
        is_upper = ~np.tri(len(view), dtype=bool)
        if np.isnan(view[is_upper]).all():
            return np.where(is_upper, view.T, view)
    return matrix


def get_first_field(data: Any) -> Any:
    """Return the first field of a dict, whose samples represent all the fields, or else `data` itself."""
    return next(iter(data.values())) if isinstance(data, dict) else data


def get_sample_labels(data: Any) -> Any:
    """Return the sample labels as a pandas index, or None if the samples are only numbered."""
    data = get_first_field(data)
    if is_instance(data, "xarray", "DataArray"):
        with suppress(InputError):
            time = find_time_dimension(data)
            if level := find_stacked_time(data, time):
                return data.indexes[time].get_level_values(level)
            return data[time].to_index() if time in data.coords else None
    is_table = is_instance(data, "pandas", "DataFrame") or isinstance(data, AnnotatedMatrix)
    return data.index if is_table and not is_instance(data.index, "pandas", "RangeIndex") else None


def get_row_index(data: Any) -> Any:
    """Return the samples' pandas index, even a default or stacked one. None for unlabelled arrays."""
    data = get_first_field(data)
    if is_instance(data, "xarray", "DataArray"):
        with suppress(InputError):
            time = find_time_dimension(data)
            return data[time].to_index() if time in data.coords else None
    return (
        data.index if is_instance(data, "pandas", "DataFrame") or isinstance(data, AnnotatedMatrix) else None
    )


def is_default_index(index: Any) -> bool:
    """Return whether this is the index 0, 1, 2, ... that pandas gives to rows without labels."""
    return is_instance(index, "pandas", "RangeIndex") and index.start == 0 and index.step == 1


def count_samples(data: Any) -> int:
    """Return the number of samples. A vector, or a field with no time dimension, is one sample."""
    data = get_first_field(data)
    if is_instance(data, "xarray", "DataArray"):
        with suppress(InputError):
            return int(data.sizes[find_time_dimension(data)])
        return 1
    shape = getattr(data, "shape", None)
    if not shape:
        return len(data) if isinstance(data, Sequence) else 1
    return int(shape[0]) if len(shape) > 1 else 1


def get_column_names(table: Any) -> Indices:
    """Return the variable names of a table, or the column indices if it has no names."""
    names = table.index if is_instance(table, "pandas", "Series") else getattr(table, "columns", None)
    return np.arange(np.shape(table)[-1]) if names is None else to_label_array(names)


def extract_columns(data: Any, names: Sequence[str]) -> tuple[Any, dict[str, Any]]:
    """Return `data` without the columns in `names`, and a dict of their values.

    A name may also be an index level, a column of `obs` or a coordinate along time, which stay in `data`.
    Names that do not exist are ignored.
    """
    if not names:
        return data, {}
    extracted = {}
    first_field = get_first_field(data)
    table = data.obs if isinstance(data, AnnotatedMatrix) else data
    if is_instance(table, "pandas", "DataFrame"):
        extracted = {
            name: table.index.get_level_values(name).array for name in names if name in table.index.names
        }
        extracted |= {name: table[name].array for name in names if name in table.columns}
        data = data.drop(columns=list(extracted), errors="ignore") if table is data else data
    elif is_instance(first_field, "xarray", "DataArray"):
        along_time = (
            name
            for name in names
            if name in first_field.coords and first_field[name].dims == (find_time_dimension(first_field),)
        )
        extracted = {name: first_field[name].values for name in along_time}
    return data, extracted
