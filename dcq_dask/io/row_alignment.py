"""Match the rows of a per-sample argument, such as confounds, weights or groups, to the samples."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from dcq_dask.core.arrays import Indices, is_instance
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.io.containers import count_samples, get_row_index, is_default_index


def _list_label_candidates(table: Any) -> Iterator[Any]:
    """Yield the table indexed by its first column, and by each other column of distinct strings or dates."""
    if table.shape[1] > 1 and not table.columns.has_duplicates:
        distinct = (name for name, column in table.items() if column.dtype.kind in "OM" and column.is_unique)
        yield from map(table.set_index, dict.fromkeys([table.columns[0], *distinct]))


def _format_labels(data: Any) -> Any:
    return get_row_index(data).to_flat_index().astype(str).str.strip()


def _format_dates(data: Any) -> Any:
    from dcq_dask.io.dates import parse_sample_dates

    return parse_sample_dates(data, "").strftime("%Y-%m-%d %H:%M")


def _match_rows(table: Any, data: Any, skipped_count: int) -> tuple[Indices | None, list[Any]]:
    """Return the table's row for each sample, or else None with the samples' labels that it lacks."""
    unmatched: list[list[Any]] = []
    for format_keys in (_format_labels, _format_dates):
        with suppress(InputError):
            keys, sample_keys = format_keys(table), format_keys(data)
            if keys.equals(sample_keys):
                return np.arange(skipped_count, len(keys)), []
            sample_keys = sample_keys[skipped_count:]
            if keys.equals(sample_keys):
                return np.arange(len(keys)), []
            unmatched.append(sample_keys[~sample_keys.isin(keys)].tolist())
            if keys.is_unique and not unmatched[-1]:
                return keys.get_indexer(sample_keys), []
    return None, min(unmatched, key=len, default=[])


def align_rows(table: Any, has_index: bool, data: Any, argument: str, skipped_count: int = 0) -> Any:
    """Return the table's row for each sample, by label or date where both sides have labels.

    Parameters
    ----------
    table
        The argument, as a DataFrame. Its labels may be its index or one of its columns.
    has_index
        Whether the index is the caller's, and not merely the row numbers of an array or a file.
    skipped_count
        The number of leading samples that need no row, such as the first price. The result omits them.
    """
    sample_labels = get_row_index(data)
    sample_count = count_samples(data)
    has_sample_labels = sample_labels is not None and not is_default_index(sample_labels)
    if sample_labels is not None:
        is_labelled = has_index and (has_sample_labels or not is_default_index(table.index))
        candidates = _list_label_candidates(table) if has_sample_labels else ()
        for candidate in chain([table] if is_labelled else [], candidates):
            rows, _ = _match_rows(candidate, data, skipped_count)
            if rows is not None:
                return candidate.iloc[rows]
        if has_sample_labels:
            for column in {sample_labels.name, ""} & set(table.columns):
                table = table.set_index(column)
        is_numbered = is_default_index(table.index) or (
            table.index.name == "" and table.index.dtype.kind == "i"
        )
        # Against the samples' default index, only integer labels that partly overlap it are a conflict.
        if not is_numbered and (has_sample_labels or table.index.isin(sample_labels).any()):
            unmatched = _match_rows(table, data, skipped_count)[1]
            cause = f"it has no row for {format_list(unmatched, 3)}" if unmatched else "some of them repeat"
            raise InputError(
                f"The labels of {argument} ({format_list(table.index, 3)}) do not cover those of the "
                f"samples: {cause}. To match row by row, pass it without labels."
            )
    table = table.drop(columns="", errors="ignore")  # A file's row numbers.
    if len(table) not in (sample_count, sample_count - skipped_count):
        raise InputError(f"{argument} has {len(table):,} rows, and there are {sample_count:,} samples.")
    return table.iloc[len(table) - sample_count + skipped_count :]


def has_row_index(value: Any) -> bool:
    """Return whether a per-sample argument carries labels of its own."""
    if is_instance(value, "xarray", "DataArray"):
        return bool(value.ndim) and value.dims[0] in value.coords
    return is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame")


def align_labels(labels: Any, data: Any, argument: str, skipped_count: int = 0) -> Any:
    """Return a Series with one label, such as a group, for each sample after the first `skipped_count`."""
    import pandas as pd

    has_index = has_row_index(labels)
    labels = labels.to_pandas() if is_instance(labels, "xarray", "DataArray") else labels
    if np.ndim(labels) != 1:
        raise InputError(
            f"{argument} must have one label for each of the {count_samples(data):,} samples, but its "
            f"shape is {np.shape(labels)}."
        )
    column = pd.Series(labels if hasattr(labels, "dtype") else np.asarray(labels))
    return align_rows(column.to_frame("label"), has_index, data, argument, skipped_count)["label"]
