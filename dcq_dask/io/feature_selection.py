"""Select a subset of the variables, by name or by highest variance."""

from collections import Counter
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices, as_floats, is_instance, is_lazy
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.threads import make_slices
from dcq_dask.io.annotated_matrix import AnnotatedMatrix
from dcq_dask.io.containers import find_time_dimension, get_column_names, unwrap_samples
from dcq_dask.io.request import ColumnSubset, ReadRequest
from dcq_dask.preprocessing.logarithms import compute_log1p, compute_log_returns


def split_column_names(entries: list[str], known_names: Any) -> list[str]:
    """Split each of `entries` at commas, as typed on the command line, unless it is in `known_names`."""
    names = []
    for entry in entries:
        if entry in known_names:
            names.append(entry)
        else:
            names.extend(name.strip() for name in entry.split(","))
    return names


def make_unique_names(data: Any) -> Indices:
    """Return the column names with "-1", "-2", ... appended to repeats, or indices if there are no names."""
    names = get_column_names(data)
    if len(set(names.tolist())) == len(names):
        return names
    counts = Counter[str]()
    unique_names = []
    for name in map(str, names.tolist()):
        unique_names.append(f"{name}-{counts[name]}" if counts[name] else name)
        counts[name] += 1
    return np.array(unique_names)


def retain_unselected_columns(table: Any, request: ReadRequest) -> None:
    """Add the numeric columns of the DataFrame `table` to `request.unselected`."""
    numeric = table.select_dtypes("number", exclude="timedelta")
    if numeric.shape[1] and request.settings.normalization != "none":
        values = numeric.to_numpy(float, na_value=np.nan)
        request.unselected.append(ColumnSubset(values, np.arange(values.shape[1])))


def _take_columns(data: Any, indices: Indices, request: ReadRequest) -> Any:
    """Return the columns at `indices`, with unique names. An array becomes an `AnnotatedMatrix`."""
    all_names = make_unique_names(data)
    names = all_names[indices]
    other_indices = np.delete(np.arange(len(all_names)), indices)
    if is_instance(data, "pandas", "DataFrame"):
        retain_unselected_columns(data.iloc[:, other_indices], request)
        return data.iloc[:, indices].set_axis(names, axis=1)
    if is_instance(data, "pandas", "Series"):
        retain_unselected_columns(data.iloc[other_indices].to_frame().T, request)
        return data.iloc[indices].set_axis(names)
    if not isinstance(data, AnnotatedMatrix):
        data = AnnotatedMatrix.from_matrix(
            data if np.ndim(data) > 1 and hasattr(data, "shape") else np.atleast_2d(data)
        )
    if len(other_indices) and data.matrix.dtype.kind in "iuf":
        request.unselected.append(ColumnSubset(data.to_indexable(), other_indices))
    return data.take_columns(indices, names)


def record_unselected_columns(names: list[str], request: ReadRequest) -> None:
    """Add the columns in `names`, if there are any, to `request.exclusions`."""
    if names:
        request.exclusions.append(f"the columns that were not chosen: {format_list(names, 3)}")


def select_named_columns(data: Any, requested_names: list[str], request: ReadRequest) -> Any:
    """Return the columns in `requested_names`, in that order, followed by `request.metadata_columns`."""
    index_by_name = {str(name): index for index, name in enumerate(make_unique_names(data).tolist())}
    metadata_names = [name for name in request.metadata_columns if name in index_by_name]
    names = dict.fromkeys([*split_column_names(requested_names, index_by_name), *metadata_names])
    if unknown := [name for name in names if name not in index_by_name]:
        raise InputError(
            f"There is no column {format_list(map(repr, unknown))}. The columns are "
            f"{format_list(index_by_name)}."
        )
    record_unselected_columns([name for name in index_by_name if name not in names], request)
    return _take_columns(data, np.array([index_by_name[name] for name in names], int), request)


def _compute_sparse_variances(matrix: Any, log1p: bool) -> Floats:
    """Return the column variances of a sparse matrix, optionally after log1p, without densifying it."""
    entries = matrix.tocsr()
    sums, squares = np.zeros((2, matrix.shape[1]))
    for chunk in make_slices(entries.nnz, 2**22):
        values = compute_log1p(entries.data[chunk]) if log1p else as_floats(entries.data[chunk])
        sums += np.bincount(entries.indices[chunk], values, len(sums))
        squares += np.bincount(entries.indices[chunk], values**2, len(sums))
    return squares / matrix.shape[0] - (sums / matrix.shape[0]) ** 2


def _compute_variances(data: Any, request: ReadRequest) -> Floats:
    """Return the variance of each variable after `log_returns` and `log1p`, ignoring missing values."""
    settings = request.settings
    matrix: Any = getattr(data, "matrix", None)
    if sparse.issparse(matrix) and not settings.log_returns:
        return _compute_sparse_variances(matrix, settings.log1p)
    values, variables = unwrap_samples(data)
    if settings.log_returns:
        values = compute_log_returns(as_floats(values), variables)
    values = values.astype(float) if is_lazy(values) else as_floats(values)
    with np.errstate(all="ignore"):
        values = np.log1p(values) if settings.log1p else values
        counts = (~np.isnan(values)).sum(axis=0)
        return np.asarray(np.nansum((values - np.nansum(values, axis=0) / counts) ** 2, axis=0) / counts)


def _mask_cells(field: Any, is_selected: Indices) -> Any:
    """Return `field` with NaN in each grid cell where the flat mask `is_selected` is False."""
    field = field.transpose(find_time_dimension(field), ...)
    return field.copy(data=np.where(is_selected.reshape(field.shape[1:]), field.data, np.nan))


def select_by_variance(data: Any, request: ReadRequest) -> Any:
    """Return the `most_variable` variables with the highest variance, in their original order.

    A field retains its grid, and its other cells become missing values.
    """
    if isinstance(data, dict):
        raise InputError("most_variable cannot compare fields in different units. Subset each one first.")
    variances = np.nan_to_num(_compute_variances(data, request), nan=-1)
    count = request.settings.most_variable
    if count >= len(variances):
        return data
    request.exclusions.append(f"{len(variances) - count:,} variables with less variance")
    indices = np.sort(np.argsort(-variances, kind="stable")[:count])
    if is_instance(data, "xarray", "DataArray"):
        return _mask_cells(data, np.isin(np.arange(len(variances)), indices))
    return _take_columns(data, indices, request)
