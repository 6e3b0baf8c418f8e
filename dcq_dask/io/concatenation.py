"""Concatenating the fields of several files along time, after aligning their grids by coordinate values."""

from typing import Any

import numpy as np
import xarray as xr

from dcq_dask.core import limits
from dcq_dask.core.arrays import Floats
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.io.containers import find_geographic_names, find_time_dimension
from dcq_dask.io.dates import parse_sample_dates
from dcq_dask.io.formats.netcdf import chunk_by_time, mask_invalid_values

_FLOAT32_RTOL = 1e-6  # Covers a few float32 operations on the largest value of a coordinate.
_MIN_DECIMALS = 2  # Values with fewer decimals are treated as exact, not as rounded.
_MAX_DECIMALS = 7
_MAX_SPACING_FRACTION = 0.05  # Upper bound on the tolerance of a dimension coordinate.
_MAX_MAGNITUDE_FRACTION = 1e-3  # Upper bound on the tolerance of a coordinate that has no spacing.


def _make_grid_error(cause: str) -> InputError:
    return InputError(f"The files must share one grid, but {cause}.")


def _count_decimals(values: Floats) -> int:
    """Return the fewest decimals that represent all `values` to float32 precision."""
    for count in range(_MAX_DECIMALS):
        if np.allclose(values.round(count), values, rtol=np.finfo(np.float32).eps, atol=0):
            return count
    return _MAX_DECIMALS


def _estimate_rounding_error(coordinate: Any, reference: Any) -> float:
    """Return the largest difference of two coordinates that float32 storage or decimal rounding explains."""
    arrays = [axis.values[np.isfinite(axis.values)].astype(float) for axis in (coordinate, reference)]
    if all((values == values.round()).all() for values in arrays):
        return 0.0
    magnitude = np.abs(np.concatenate(arrays)).max()
    decimal_counts = [count for count in map(_count_decimals, arrays) if count >= _MIN_DECIMALS]
    error = _FLOAT32_RTOL * magnitude + 0.5 * 10.0 ** -min(decimal_counts, default=np.inf)
    spacings = np.diff(np.unique(arrays[1]))
    if reference.dims == (reference.name,) and len(spacings):
        return float(min(error, _MAX_SPACING_FRACTION * spacings.min()))
    return float(min(error, _MAX_MAGNITUDE_FRACTION * magnitude))


def _is_numeric(*coordinates: Any) -> bool:
    return all(coordinate.dtype.kind in "iuf" for coordinate in coordinates)


def _find_mismatches(coordinate: Any, reference: Any, is_longitude: bool) -> Any:
    """Return a boolean array that is True where two coordinates of one shape differ beyond rounding."""
    is_equal = (coordinate.values == reference.values) | (
        coordinate.isnull().values & reference.isnull().values
    )
    if np.all(is_equal) or not _is_numeric(coordinate, reference):
        return ~is_equal
    differences = coordinate.values.astype(float) - reference.values
    if is_longitude:
        differences = (differences + 180) % 360 - 180
    return ~(is_equal | (np.abs(differences) <= _estimate_rounding_error(coordinate, reference)))


def _reorder_dimension(field: Any, reference: Any, is_longitude: bool) -> Any:
    """Permute `field` along the dimension coordinate `reference`, so that values of equal rank correspond."""
    coordinate = field[reference.name]
    is_ambiguous = not reference.to_index().is_unique
    if is_ambiguous or not _find_mismatches(coordinate, reference, is_longitude).any():
        return field
    keys = [coordinate.values, reference.values]
    if is_longitude:  # The offset keeps a longitude that was rounded to just below 0 next to 0.
        offset = _estimate_rounding_error(coordinate, reference)
        keys = [(key.astype(float) + offset) % 360 for key in keys]
    return field.isel({reference.name: np.argsort(keys[0])[np.argsort(np.argsort(keys[1]))]})


def _get_grid_coordinates(field: Any, time: str) -> dict[Any, Any]:
    return {name: coordinate for name, coordinate in field.coords.items() if time not in coordinate.dims}


def _align_grid(field: Any, reference: Any, time: str) -> Any:
    """Return `field` in the cell order of `reference`. Raise `InputError` if their grids differ."""
    if set(field.dims) != set(reference.dims):
        raise _make_grid_error(
            f"one has dimensions ({format_list(reference.dims)}) and another ({format_list(field.dims)})"
        )
    geographic_names = find_geographic_names(reference)
    longitude = geographic_names[1] if geographic_names else None
    expected = _get_grid_coordinates(reference, time)
    for name, size in reference.sizes.items():
        if name != time and field.sizes[name] != size:
            raise _make_grid_error(f"{name} has {size} values in one and {field.sizes[name]} in another")
        if name in expected and name in field.coords:
            field = _reorder_dimension(field, expected[name], name == longitude)
    actual = _get_grid_coordinates(field, time)
    shared = [name for name in expected if name in actual]
    for name in shared:
        if set(actual[name].dims) != set(expected[name].dims):
            raise _make_grid_error(f"the coordinate {name} has different dimensions in two of them")
        coordinate = actual[name].transpose(*expected[name].dims)
        mismatches = _find_mismatches(coordinate, expected[name], name == longitude)
        if mismatches.any():
            first = expected[name].values[mismatches][0]
            second = coordinate.values[mismatches][0]
            raise _make_grid_error(f"the coordinate {name} has {first!s} in one and {second!s} in another")
    verified_dimensions = {dimension for name in shared for dimension in expected[name].dims}
    for name, coordinate in (expected | actual).items():
        if not verified_dimensions.issuperset(coordinate.dims):
            raise _make_grid_error(f"only some of them have the coordinate {name}")
    return field.assign_coords({name: expected[name].variable for name in shared})


def concatenate_fields(parts: list[Any], time: str) -> Any:
    """Concatenate `parts` in date order, on the grid of the earliest. Each may have its own time units."""
    parts = [
        part.rename({find_time_dimension(part): time})
        if time not in part.coords and time not in part.dims
        else part
        for part in parts
    ]
    limits.AXIS.check_size(sum(part.sizes[time] for part in parts), f"The dimension {time}")
    for part in parts:
        limits.VARIABLES.check_size(part.size // max(part.sizes[time], 1), "The field")
    if len({part.name for part in parts}) > 1 or len({part.attrs.get("units") for part in parts}) > 1:
        quantities = dict.fromkeys(f"{part.name} ({part.attrs.get('units', 'no units')})" for part in parts)
        raise InputError(
            f"The files hold different variables or units: {format_list(quantities)}. Pass the files of one."
        )
    dated_parts = []
    for part in parts:
        # Loading the grid's coordinates keeps their comparison out of Dask's thread pool.
        grid = {name: axis.variable.compute() for name, axis in _get_grid_coordinates(part, time).items()}
        dates = parse_sample_dates(part, "Joining several files")
        dated_parts.append(mask_invalid_values(chunk_by_time(part)).assign_coords(grid | {time: dates}))
    try:
        earliest, *later_parts = sorted(dated_parts, key=lambda part: part.indexes[time][0])
        aligned = [earliest, *(_align_grid(part, earliest, time) for part in later_parts)]
        field = xr.concat(aligned, time, join="exact", coords="minimal", compat="equals")
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"The files must share one grid and one calendar: {error}") from None
    is_duplicate = field.indexes[time].duplicated()
    if is_duplicate.any():
        date = field.indexes[time][is_duplicate][0]
        raise InputError(f"The files overlap in time: more than one contains {date}.")
    field.encoding = parts[0].encoding
    return field
