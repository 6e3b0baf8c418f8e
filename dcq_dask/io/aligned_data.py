"""Convert labelled arguments to arrays in a model's variable order, and convert results back."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats, Indices, as_floats, is_instance, is_lazy
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.variables import Variables
from dcq_dask.io.alignment import VariableMatch, get_canonical_name, get_canonical_names, match_variables
from dcq_dask.io.containers import (
    describe_grid,
    find_geographic_names,
    find_time_dimension,
    to_numeric_array,
    unwrap_table,
)

SAMPLE_DIMENSION = "sample"  # The dimension along which random draws lie.
QUERY_CHUNK_ENTRIES = 2**21  # The most values in a chunk of a lazy query, which makes about ten copies of it.


def _find_variable_dimensions(field: Any, target: Variables) -> list[str]:
    """Return the dimensions of a DataArray along which its variables lie. The others index samples."""
    canonical_names = set(get_canonical_names(target).values())
    geographic = (find_geographic_names(field) or ()) if target.geographic else ()
    recognized = set(target.grid) & set(field.dims)
    for name, axis in field.coords.items():
        if (
            name in geographic
            or get_canonical_name(str(name), axis.attrs.get("standard_name")) in canonical_names
        ):
            recognized |= set(axis.dims)
    candidates = list(field.dims)
    with suppress(InputError):
        time = find_time_dimension(field)
        if time not in target.grid:
            candidates.remove(time)
    matched = [dimension for dimension in candidates if dimension in recognized]
    expected_count = max(sum(size > 1 for size in target.grid.values()), 1)
    if len(matched) >= expected_count or math.prod(field.sizes[name] for name in matched) == target.count > 1:
        return matched
    unmatched = [dimension for dimension in candidates if dimension not in recognized]
    unmatched.sort(key=lambda dimension: field.sizes[dimension] == target.count)
    guessed = unmatched[-(expected_count - len(matched)) :]
    return [dimension for dimension in candidates if dimension in (*matched, *guessed)]


def _replace_values(data: Any, values: Floats) -> Any:
    """Return `values`, which have the shape of `data`, in a container with the type and labels of `data`."""
    if is_instance(data, "xarray", "DataArray"):
        return data.copy(data=values).drop_encoding()
    if is_instance(data, "pandas", "DataFrame"):
        return type(data)(values, data.index, data.columns)
    if is_instance(data, "pandas", "Series"):
        return type(data)(values, data.index, name=data.name)
    return values


def _reorder_columns(values: Any, indices: Indices) -> Any:
    """Return the columns at `indices` as floats, with NaN for the index -1."""
    if is_lazy(values):
        chunks = values.chunks[0], (len(indices),)
        return values.rechunk({1: -1}).map_blocks(
            _reorder_columns, indices, chunks=chunks, meta=np.empty((0, 0))
        )
    reordered = as_floats(values[..., indices])
    reordered[..., indices < 0] = np.nan
    return reordered


@dataclass(frozen=True)
class DataLayout:
    """The arrangement of samples and variables in an array, a table or a field."""

    data: Any
    variables: Variables
    sample_dimensions: tuple[str, ...] = ()  # Empty unless `data` is a DataArray.

    @staticmethod
    def flatten(data: Any, target: Variables, argument: str, keep_lazy: bool) -> tuple["DataLayout", Floats]:
        """Return the layout of `data`, and its values as (n_samples, n_variables) in their original order.

        With `keep_lazy`, a Dask array is not computed.
        """
        if is_instance(data, "xarray", "DataArray"):
            dimensions = _find_variable_dimensions(data, target)
            variables = describe_grid(data, dimensions)
            values = to_numeric_array(data.transpose(..., *dimensions).data, argument)
            layout = DataLayout(data, variables, tuple(name for name in data.dims if name not in dimensions))
        elif is_instance(data, "pandas", "DataFrame") or is_instance(data, "pandas", "Series"):
            values, variables = unwrap_table(data.to_frame().T if data.ndim == 1 else data, argument)
            labels = data.axes[-1]
            if labels.nlevels > 1 and target.grid:  # Its levels, such as lat and lon, are coordinates.
                import xarray as xr

                coordinates = xr.Coordinates.from_pandas_multiindex(labels, "variable")
                variables = describe_grid(xr.DataArray(np.empty(len(labels)), coordinates), ["variable"])
            layout = DataLayout(data, variables)
        else:
            values = to_numeric_array(data, argument)
            grid = tuple(target.grid.values())
            if values.shape[-1:] != (target.count,) and not (grid and values.shape[-len(grid) :] == grid):
                raise InputError(
                    f"{argument} must have {target.count} values for each sample, but its shape is "
                    f"{values.shape}."
                )
            layout = DataLayout(values, Variables(target.count))
        if not layout.variables.count:
            raise InputError(f"{argument} has no variables.")
        values = values if keep_lazy and is_lazy(values) else as_floats(values)
        return layout, values.reshape(-1, layout.variables.count)

    def unflatten(self, rows: Floats) -> Any:
        """Invert `flatten`: return `rows` with the shape, type and labels of `self.data`."""
        if not is_instance(self.data, "xarray", "DataArray"):
            return _replace_values(self.data, rows.reshape(self.data.shape))
        transposed = self.data.transpose(*self.sample_dimensions, ...)
        return _replace_values(transposed, rows.reshape(transposed.shape)).transpose(*self.data.dims)

    def repeat(self, count: int) -> "DataLayout":
        """Return the layout of `count` copies of the data, along a new first axis."""
        data = self.data
        if is_instance(data, "xarray", "DataArray"):
            dimension = "draw" if SAMPLE_DIMENSION in data.dims else SAMPLE_DIMENSION
            return DataLayout(
                data.expand_dims({dimension: count}), self.variables, (dimension, *self.sample_dimensions)
            )
        if not (is_instance(data, "pandas", "DataFrame") or is_instance(data, "pandas", "Series")):
            return DataLayout(np.broadcast_to(0, (count, *data.shape)), self.variables)
        import pandas as pd

        if data.ndim == 1:
            return DataLayout(
                pd.DataFrame(0, pd.RangeIndex(count, name=SAMPLE_DIMENSION), data.index), self.variables
            )
        return DataLayout(
            pd.concat(dict.fromkeys(range(count), data), names=[SAMPLE_DIMENSION]), self.variables
        )


@dataclass(frozen=True)
class AlignedData:
    """A labelled argument whose values are reordered to match a model's variables."""

    values: Floats  # Shape (n_samples, n_model_variables). NaN for a variable that the argument lacks.
    match: VariableMatch
    layouts: dict[str | None, DataLayout]  # By field, or under None for a single input.

    @property
    def is_absent(self) -> Indices:
        """For each of the model's variables, whether the argument lacks it."""
        return self.match.source_indices < 0

    def unflatten(self, rows: Floats) -> Any:
        """Convert `rows`, of shape (n_samples, n_model_variables), to the argument's container and order.

        An optional leading third axis holds several copies of the samples, such as random draws.
        """
        layouts = self.layouts
        if rows.ndim > 2:
            layouts = {name: layout.repeat(len(rows)) for name, layout in layouts.items()}
        rows = rows if self.match.is_identity else _reorder_columns(rows, self.match.target_indices)
        stops = np.cumsum([layout.variables.count for layout in layouts.values()])
        outputs = {
            name: layout.unflatten(rows[..., stop - layout.variables.count : stop])
            for (name, layout), stop in zip(layouts.items(), stops, strict=True)
        }
        return outputs.get(None, outputs)

    def label_samples(self, values: Floats, name: Any) -> Any:
        """Return `values`, of shape (n_samples,), with the argument's sample labels, or one map's scalar."""
        layout = next(iter(self.layouts.values()))
        data = layout.data
        if is_instance(data, "xarray", "DataArray"):
            samples = data.isel(dict.fromkeys(layout.variables.grid, 0), drop=True)
            return type(data)(values.reshape(samples.shape), samples.coords, samples.dims, name)
        if is_instance(data, "pandas", "DataFrame"):
            import pandas as pd

            return pd.Series(values, data.index, name=name)
        return values[0] if data.size == layout.variables.count and data.shape[0] != 1 else values


def align_data(
    data: Any, target: Variables, argument: str, optional: Indices | bool = False, keep_lazy: bool = False
) -> AlignedData:
    """Match one or more samples to the target variables. See `match_variables` for the rules.

    With `keep_lazy`, the values of Dask-backed data are a Dask array in chunks of whole samples.
    """
    layouts: dict[str | None, DataLayout] = {}
    values: Any
    if isinstance(data, dict):
        if not data or not data.keys() <= target.fields.keys():
            expected = format_list(target.fields) or "a single table or field"
            raise InputError(f"{argument} has the fields {format_list(data)}, but the model has {expected}.")
        parts = []
        for name, field in data.items():
            layouts[name], part = DataLayout.flatten(
                field, target.fields[name], f"the field {name} of {argument}", keep_lazy
            )
            parts.append(part)
        if len({len(part) for part in parts}) > 1:
            raise InputError(f"The fields of {argument} have different numbers of samples.")
        values = np.hstack(parts)
        source = Variables.from_fields({str(name): layout.variables for name, layout in layouts.items()})
    else:
        layouts[None], values = DataLayout.flatten(data, target, argument, keep_lazy)
        source = layouts[None].variables
    match = match_variables(source, target, argument, optional)
    if is_lazy(values):
        # The chunks have equal sizes, so that a query's output can be written to Zarr.
        chunk_rows = max(values.chunks[0])
        split_count = math.ceil(chunk_rows * target.count / QUERY_CHUNK_ENTRIES)
        values = values.rechunk((math.ceil(chunk_rows / split_count), -1))
    if not match.is_identity:
        values = _reorder_columns(values, match.source_indices)
    return AlignedData(values, match, layouts)


def _describe_axes(matrix: Any, argument: str) -> tuple[Any, list[Variables]]:
    """Return a matrix's values, and the variables of its rows and of its columns."""
    if is_instance(matrix, "pandas", "DataFrame"):
        values, columns = unwrap_table(matrix, argument)
        return values, [unwrap_table(matrix.iloc[:, :0].T, argument)[1], columns]
    if not (is_instance(matrix, "xarray", "DataArray") and matrix.ndim == 2):
        return to_numeric_array(matrix, argument), []
    axes = []
    for dimension in matrix.dims:
        axis = matrix.isel({other: 0 for other in matrix.dims if other != dimension}, drop=True)
        # `Result.covariance` names the coordinates of its columns column_lat and so on.
        axis = axis.rename({name: str(name).removeprefix(f"{dimension}_") for name in axis.coords})
        variables = describe_grid(axis, [dimension])
        is_named = list(variables.coordinates) == [dimension] and not variables.unlabelled
        axes.append(unwrap_table(axis.to_series().to_frame().T, argument)[1] if is_named else variables)
    return to_numeric_array(matrix.data, argument), axes


def align_square(matrix: Any, argument: str, target: Variables | None = None) -> tuple[Any, Variables]:
    """Return a p x p array whose rows and columns are in the order of `target`, and its variables.

    Without a target, the rows are matched to the columns.
    """
    values, axes = _describe_axes(matrix, argument)
    size = target.count if target else max(values.shape[0] if values.ndim else 1, 1)
    if values.shape != (size, size) and not (axes and target):
        expected = f"{size} x {size}, one row and column for each variable" if target else "square"
        raise InputError(f"{argument} must be {expected}, but its shape is {values.shape}.")
    if not axes:
        return values, target or Variables(size)
    rows, columns = axes
    if columns.coordinates.keys() <= set(columns.unlabelled):
        return values, target or Variables(size)
    row_match = match_variables(rows, columns, f"the rows of {argument}")
    values = values if row_match.is_identity else values[row_match.source_indices]
    if not target:
        return values, columns
    match = match_variables(columns, target, argument)
    if not match.is_identity:
        values = values[match.source_indices][:, match.source_indices]
    return values, target
