"""Load the samples to be modelled, and separate them from their metadata, such as confounds and weights."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices, is_instance
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.options import ReadingSettings
from dcq_dask.core.variables import LAG, AsRead
from dcq_dask.io.containers import (
    count_samples,
    extract_columns,
    get_first_field,
    get_sample_labels,
)
from dcq_dask.io.feature_selection import (
    make_unique_names,
    select_by_variance,
    select_named_columns,
    split_column_names,
)
from dcq_dask.io.read import load_source, translate_errors
from dcq_dask.io.request import ColumnSubset, ReadRequest
from dcq_dask.io.row_alignment import align_rows, has_row_index
from dcq_dask.preprocessing.pipeline import count_dropped_rows

METADATA_OPTIONS = ("confounds", "sample_weight")


class LoadedSamples(NamedTuple):
    """The samples of an input, with the per-sample metadata that was separated from them."""

    data: Any
    columns: dict[str, Indices]  # The values of the requested metadata columns.
    confounds: Any = None  # A DataFrame. Like `weights`, it omits the first row under `log_returns`.
    weights: Floats | None = None
    as_read: AsRead = AsRead()
    full_table: Any = None  # The data with all its columns, if only a model's variables were taken from it.
    unselected: Sequence[ColumnSubset] = ()  # The numeric columns that were not selected as variables.


def is_file(value: Any) -> bool:
    """Return whether `value` is a path object, or a string that names an existing file."""
    return isinstance(value, os.PathLike) or (
        isinstance(value, str) and os.path.isfile(os.path.expanduser(value))
    )


def _parse_column_names(value: Any, sample_count: int | None = None) -> list[str]:
    """Return the column names that an option's `value` gives, or an empty list if it is data or a file.

    A list of `sample_count` strings is treated as data: one label for each sample.
    """
    if isinstance(value, str):
        return [] if is_file(value) else [value]
    are_strings = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    return list(value) if are_strings and len(value) != sample_count else []


def _load_metadata_table(value: Any, option: str) -> Any:
    """Return a file or an array-like `value` as a DataFrame whose column names are strings."""
    import pandas as pd

    if is_file(value):
        from dcq_dask.io.tabular.cells import read_mixed_table

        file = os.path.expanduser(value)
        with translate_errors(file):
            return read_mixed_table(file)
    value = value.to_pandas() if is_instance(value, "xarray", "DataArray") else value
    try:
        return pd.DataFrame(value).rename(columns=str).infer_objects()
    except ValueError as error:
        raise InputError(f"{option} must be a table, a file, or the names of columns: {error}") from None


def _extract_weights(table: Any) -> Floats:
    """Return the single column of `table` as sample weights, which must be finite and non-negative."""
    is_numeric = table.shape[1] == 1 and table.dtypes.iloc[0].kind in "biuf"
    weights = table.to_numpy(float, na_value=np.nan)[:, 0] if is_numeric else np.array([np.nan])
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError("sample_weight must be one finite number of 0 or more for each sample.")
    return weights


def _summarize_sample_labels(data: Any) -> str:
    """Return the first two sample labels and the last, as in "s0, s1, ..., s8", or "" if there are none."""
    labels = get_sample_labels(data)
    if labels is None or not len(labels):
        return ""
    from dcq_dask.io.dates import format_sample_labels

    shown_labels = format_sample_labels(data, [*range(min(len(labels) - 1, 2)), -1])
    return ", ".join(
        shown_labels if len(labels) == len(shown_labels) else [*shown_labels[:-1], "...", shown_labels[-1]]
    )


def _select_variables(data: Any, request: ReadRequest, by_name: bool) -> Any:
    """Apply `most_variable` for a fit. For a query, select the model's columns if `by_name` is True."""
    model_variables = request.model_variables
    if not model_variables:
        return select_by_variance(data, request) if request.settings.most_variable else data
    is_field = isinstance(data, dict) or is_instance(data, "xarray", "DataArray")
    if by_name and "name" in model_variables.coordinates and not is_field:
        names = list(dict.fromkeys(model_variables.coordinates["name"].astype(str).tolist()))
        available = set(make_unique_names(data).astype(str).tolist())
        shared = [name for name in names if name in available]
        if len(available) > len(names) and shared:
            return select_named_columns(data, shared, request)
    return data


def split_sample_metadata(data: Any, options: Mapping[str, Any], request: ReadRequest) -> LoadedSamples:
    """Separate the metadata columns, confounds and weights from the result of `load_source`.

    Then select the variables and stack the `lags`, and keep the metadata aligned with the remaining rows.
    """
    settings = request.settings
    sample_count = count_samples(data)
    skipped_count = count_dropped_rows(settings)
    data, columns = extract_columns(data, request.metadata_columns)
    tables = {}
    for option in METADATA_OPTIONS:
        value = options.get(option)
        names = split_column_names(_parse_column_names(value, sample_count), columns)
        if names:
            _require_columns(names, columns, f" For {option}, pass a table or a file, or name other columns.")
            named_columns = {name: columns[name][skipped_count:] for name in names}
            tables[option] = _load_metadata_table(named_columns, option)
        elif value is not None:
            table = _load_metadata_table(value, option)
            tables[option] = align_rows(table, has_row_index(value), data, option, skipped_count)
    selected = _select_variables(data, request, bool(settings.most_variable or options.get("columns")))
    full_table = None if selected is data or settings.lags else data
    data = selected
    first_field = get_first_field(data)
    if settings.lags and not (request.model_variables and LAG in getattr(first_field, "dims", ())):
        from dcq_dask.io.multiple_fields import find_rows_with_lags, stack_lags

        rows = find_rows_with_lags(data, settings.lags[-1], bool(options.get("months")))
        request.exclusions.append(f"the samples that lack some of the lags ({sample_count - len(rows):,})")
        data = stack_lags(data, settings.lags, rows)
        columns = {name: values[rows] for name, values in columns.items()}
        tables = {
            option: table.iloc[rows[skipped_count:] - skipped_count] for option, table in tables.items()
        }
    weights = None
    weight_column = None
    if "sample_weight" in tables:
        weights = _extract_weights(tables["sample_weight"])
        weight_column = "".join(_parse_column_names(options["sample_weight"]))
    as_read = AsRead(_summarize_sample_labels(data), tuple(request.exclusions), weight_column)
    return LoadedSamples(
        data, columns, tables.get("confounds"), weights, as_read, full_table, request.unselected
    )


def _require_columns(names: Sequence[str], columns: Mapping[str, Any], hint: str = "") -> None:
    if missing := [name for name in names if name not in columns]:
        raise InputError(
            "The samples have no column, or coordinate along time, named "
            f"{format_list(map(repr, missing))}.{hint}"
        )


def add_metadata_columns(
    request: ReadRequest, options: Mapping[str, Any], extra_columns: Sequence[str] = ()
) -> ReadRequest:
    """Return `request` with `metadata_columns` set to `extra_columns` and the columns named in `options`."""
    option_columns = [
        name for option in METADATA_OPTIONS for name in _parse_column_names(options.get(option))
    ]
    return replace(
        request, metadata_columns=[*extra_columns, *option_columns, *split_column_names(option_columns, ())]
    )


def read_source(
    source: Any,
    options: Mapping[str, Any],
    request: ReadRequest,
    required_columns: Sequence[str] = (),
    optional_columns: Sequence[str] = (),
) -> LoadedSamples:
    """Load `source`, and separate its samples from their metadata.

    `required_columns`, and those of `optional_columns` that exist, are moved from the data to
    `LoadedSamples.columns`.
    """
    request = add_metadata_columns(request, options, [*required_columns, *optional_columns])
    loaded = split_sample_metadata(load_source(source, ReadingSettings(**options), request), options, request)
    _require_columns(required_columns, loaded.columns)
    return loaded
