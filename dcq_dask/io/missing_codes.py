"""Apply `na_values`, and the check for undeclared missing-value codes, to data that is already numeric."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core import limits
from dcq_dask.core.arrays import as_floats, is_instance, is_lazy
from dcq_dask.core.errors import InputError
from dcq_dask.io.annotated_matrix import AnnotatedMatrix
from dcq_dask.io.containers import find_time_dimension
from dcq_dask.io.outlier_checks import MAX_CHECKED_VARIABLES, require_no_codes

SAMPLE_VALUES = 2**19  # From each of three blocks of an array that is not in memory.
MIN_SAMPLE_ROWS = 32
MAX_BLOCK_BYTES = 2**28
MAX_BLOCK_TASKS = 256  # A block that needs more tasks depends on much of the array, as an anomaly does.


def _mask_array(values: Any, codes: list[float]) -> Any:
    """Replace `codes` with NaN. They are compared in the array's precision, so -999.9 matches in float32."""
    if sparse.issparse(values):
        values = sparse.csr_array(values)
        return sparse.csr_array(
            (_mask_array(values.data, codes), values.indices, values.indptr), values.shape
        )
    values = values if is_lazy(values) else np.asanyarray(values)
    if values.dtype.kind not in "iuf":
        return values
    dtype = values.dtype if values.dtype.kind == "f" else np.dtype(float)
    if is_lazy(values):
        return values.map_blocks(_mask_array, codes, dtype=dtype, meta=np.empty((0,) * values.ndim, dtype))
    with np.errstate(over="ignore"):
        return np.where(
            np.isin(values, np.array(codes, dtype)), np.nan, np.ma.filled(values.astype(dtype), np.nan)
        )


def _get_numeric_indices(table: Any) -> list[int]:
    return [index for index, dtype in enumerate(table.dtypes.tolist()) if dtype.kind in "iuf"]


def _mask_table(table: Any, codes: list[float]) -> Any:
    """Return a shallow copy of a DataFrame with `codes` replaced by NaN in its numeric columns."""
    table = table.copy(deep=False)
    for index in _get_numeric_indices(table):
        column = table.iloc[:, index]
        values = column.to_numpy() if isinstance(column.dtype, np.dtype) else as_floats(column.astype(float))
        masked = _mask_array(values, codes)
        if (masked != values).any():  # An integer column with no code keeps its dtype: it may hold labels.
            table.isetitem(index, masked)
    return table


def mask_codes(data: Any, na_values: list[str]) -> Any:
    """Return `data` with NaN for each number in `na_values`. The caller's data is not modified."""
    codes = []
    for marker in na_values:
        with suppress(ValueError):
            codes.append(float(marker))
    if not codes:
        return data
    if isinstance(data, AnnotatedMatrix):
        return replace(data, matrix=_mask_array(data.matrix, codes))
    if is_instance(data, "pandas", "DataFrame"):
        return _mask_table(data, codes)
    if is_instance(data, "pandas", "Series"):
        return _mask_table(data.to_frame(), codes).iloc[:, 0].rename(data.name)
    if is_instance(data, "xarray", "DataArray"):
        if data.chunks is None:
            limits.LOADED_BYTES.check_size(data.nbytes, "The field")
        return data.copy(deep=False, data=_mask_array(data.data, codes))
    return _mask_array(data, codes)


def _get_sample_row_count(shape: tuple[int, ...]) -> int:
    return max(SAMPLE_VALUES // max(math.prod(shape[1:]), 1), MIN_SAMPLE_ROWS)


def _sample_blocks(values: Any) -> Iterator[tuple[Any, list[int]]]:
    """Yield the first rows of a Dask array's first, middle and last blocks, each with its offsets."""
    from distributed import futures_of

    if np.isnan(values.shape).any() or math.prod(values.chunksize) * values.itemsize > MAX_BLOCK_BYTES:
        return
    block_indices = {tuple((count - 1) * half // 2 for count in values.numblocks) for half in range(3)}
    for block_index in sorted(block_indices):
        block = values.blocks[block_index]
        block = block[: _get_sample_row_count(block.shape)]
        if len(block.dask.cull({(block.name, *[0] * block.ndim)})) > MAX_BLOCK_TASKS:
            return
        futures = futures_of(block)
        try:
            sample = block.compute(scheduler=futures[0].client if futures else "synchronous")
        except Exception:  # Only the workers may be able to read it. Otherwise the fit reports the error.
            return
        yield sample, [sum(sizes[:index]) for sizes, index in zip(values.chunks, block_index, strict=True)]


def _check_array(values: Any, describe: Callable[[tuple[int, ...]], str]) -> None:
    """Check an array with samples along axis 0. `describe` names a variable, given its other indices."""
    if values.ndim < 2 or not values.size or values.dtype.kind not in "iuf":
        return
    offsets = [0] * values.ndim
    if is_lazy(values):
        blocks = _sample_blocks(values)
    elif isinstance(values, np.memmap) and values.nbytes > MAX_BLOCK_BYTES:
        row_step = max(len(values) // (3 * _get_sample_row_count(values.shape)), 1)
        blocks = iter([(values[::row_step], offsets)])
    else:
        blocks = iter([(values, offsets)])

    def describe_column(column: int) -> str:
        return describe(tuple(np.add(np.unravel_index(column, block.shape[1:]), offsets[1:]).tolist()))

    for block, offsets in blocks:  # noqa: B007
        if block.size:
            array = as_floats(block) if isinstance(block, np.ma.MaskedArray) else np.asarray(block)
            require_no_codes(array.reshape(len(block), -1), describe_column)


def _check_field(field: Any) -> None:
    """Check a DataArray for missing-value codes, and name a cell by its coordinates."""
    if field.chunks is None and not limits.LOADED_BYTES.is_allowed(field.nbytes):
        return  # The fit raises `TooLargeError` for it.
    try:
        variable = field.variable.transpose(find_time_dimension(field), ...)
    except InputError:  # A single map has no series from which a code could stand out.
        return

    def describe_cell(indices: tuple[int, ...]) -> str:
        pairs = zip(variable.dims[1:], indices, strict=True)
        return f"The cell ({', '.join(f'{name}={field[name].values[index]!s}' for name, index in pairs)})"

    _check_array(variable.data, describe_cell)


def _check_matrix(matrix: Any, names: Any) -> None:
    """Check a dense or sparse matrix for missing-value codes.

    Without `names`, columns are numbered from 1, as in a text file with no header.
    """
    columns: Any = range(matrix.shape[-1])
    if sparse.issparse(matrix):
        # Any large count is far from a column of zeros, so only a negative minimum's columns are checked.
        if not matrix.nnz or matrix.dtype.kind not in "if":
            return
        matrix = matrix if matrix.format in ("csr", "csc", "coo") else matrix.tocsr()
        minimum = np.fmin.reduce(matrix.data)
        if not minimum < 0:
            return
        entries = matrix.tocoo()
        columns = np.unique(entries.col[entries.data == minimum])[:MAX_CHECKED_VARIABLES]
        matrix = entries.tocsc()[:, columns].toarray()

    def describe_column(indices: tuple[int, ...]) -> str:
        index = int(columns[indices[-1]])
        return f"The column {index + 1 if names is None else str(names[index])!r}"

    _check_array(matrix, describe_column)


def _check_table(table: Any) -> None:
    """Check the numeric columns of a DataFrame for missing-value codes, unless it has sparse columns."""
    dtypes = set(table.dtypes.tolist())
    if any(is_instance(dtype, "pandas", "SparseDtype") for dtype in dtypes):
        return
    common_dtype = dtypes.pop() if len(dtypes) == 1 else None
    if isinstance(common_dtype, np.dtype):
        if common_dtype.kind in "iuf":
            _check_matrix(table.to_numpy(), table.columns)
        return
    numeric = table.iloc[:, _get_numeric_indices(table)]
    _check_matrix(numeric.to_numpy(float, na_value=np.nan), numeric.columns)


def check_codes(data: Any) -> None:
    """Raise InputError if `data` holds a value such as -9999 that is far from its variable's other values."""
    if is_instance(data, "xarray", "DataArray"):
        _check_field(data)
    elif is_instance(data, "pandas", "DataFrame"):
        _check_table(data)
    elif is_instance(data, "pandas", "Series"):
        _check_table(data.to_frame().T)
    elif isinstance(data, AnnotatedMatrix):
        _check_matrix(data.matrix, data.columns)
    elif data.ndim == 2:
        _check_matrix(data, None)
