"""Convert the cells of a table file to a numeric DataFrame, indexed by its dates or IDs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from dcq_dask.core.arrays import Floats
from dcq_dask.core.errors import DataWarning, InputError, choose_name, emit_warning, format_list
from dcq_dask.core.options import ReadingSettings
from dcq_dask.io.feature_selection import (
    record_unselected_columns,
    retain_unselected_columns,
    split_column_names,
)
from dcq_dask.io.outlier_checks import require_no_codes_in_table
from dcq_dask.io.request import ReadRequest
from dcq_dask.io.tabular.cells import RawTable
from dcq_dask.io.tabular.headers import MAX_HEADER_ROWS, PREVIEW_COLUMNS
from dcq_dask.io.tabular.label_checks import check_sample_labels, check_variable_names, warn_if_transposed
from dcq_dask.io.tabular.labels import build_row_index, find_label_columns
from dcq_dask.io.tabular.numbers import MISSING_MARKERS, is_number, is_number_like, parse_number
from dcq_dask.io.tabular.pivot import pivot_long_table
from dcq_dask.io.tabular.read_counters import drop_read_counters


def _strip_cell(cell: Any) -> Any:
    return cell.strip() if isinstance(cell, str) else cell


def _is_blank(column: Any) -> Any:
    """Return a mask of the cells in `column` that are missing or only whitespace."""
    return column.isna() | (column.astype(str).str.strip() == "" if column.dtype.kind == "O" else False)


def _drop_blanks_and_footnotes(body: Any) -> Any:
    """Drop blank rows, and the footnotes below the table, which fill only its first column."""
    # Only a row whose middle cell is blank can be a blank row or a footnote.
    is_candidate = _is_blank(body.iloc[:, body.shape[1] // 2])
    if not is_candidate.any():
        return body
    rows = body.index[is_candidate]
    cells = body[is_candidate].to_numpy(object)
    is_blank = np.strings.strip(np.where(pd.isna(cells), "", cells).astype("T")) == ""
    empty_rows = rows[is_blank.all(axis=1)]
    label_only_rows = set(rows[is_blank[:, 1:].all(axis=1)] if body.shape[1] > 1 else empty_rows)
    data_stop = len(body)
    while data_stop and body.index[data_stop - 1] in label_only_rows:
        data_stop -= 1
    trailing_labels = body.iloc[data_stop:, 0]
    # Directly below the table, a short label with no values is a sample or variable with missing values.
    follows_empty_row = trailing_labels.index.isin(empty_rows).cumsum().astype(bool)
    is_footnote = follows_empty_row | trailing_labels.astype(str).str.contains(r"^\s*[#!`]|\w:? \D")
    return body.drop(index=empty_rows.union(trailing_labels.index[is_footnote]))


def _resolve_column_names(raw_table: RawTable, body: Any) -> list[str]:
    """Return a name, possibly empty, for each column. Raise `InputError` if a row has too many cells."""
    width = body.shape[1]
    if raw_table.names is None:
        return [""] * width
    names = [name.strip() for name in raw_table.names]
    # numpy.savetxt prefixes the header with "#".
    prefixed_count = len(names) if all(name.startswith("#") for name in names if name) else 1
    names[:prefixed_count] = [name.removeprefix("#").strip() for name in names[:prefixed_count]]
    if raw_table.names[0] == "#" and _is_blank(body.iloc[:, -1]).all():
        names = names[1:]
    extra_columns = [column for column in range(len(names), width) if not _is_blank(body[column]).all()]
    if extra_columns:
        overlong_rows = body.index[~_is_blank(body[extra_columns[0]])]
        has_row_names = (
            len(extra_columns) == 1
            and (body[0].dtype.kind != "f" or (body[0] % 1 == 0).all())
            and body[0].is_unique
            and 2 * len(overlong_rows) > len(body)
        )
        if not has_row_names:
            raise InputError(
                f"Row {overlong_rows[0]} has more cells than the header has names. Is a comma in a number "
                "unquoted?"
            )
        names = ["", *names]  # R omits the name of the column of row names.
    return names + [""] * (width - len(names))


def _parse_column(column: Any, name: str, decimal: str, na_values: list[str]) -> Floats:
    """Convert `column` to floats, with NaN for missing values. Raise `InputError` for any other text."""

    def parse_cell(row: int, cell: Any) -> float:
        if isinstance(cell, int | float):
            return cell
        number = (
            np.nan if pd.isna(cell) or str(cell).strip() in na_values else parse_number(str(cell), decimal)
        )
        if number is None:
            raise InputError(
                f"Row {row} has {cell!r} in the column {name}, which is not a plain number with {decimal!r} "
                "as its decimal mark. Correct it or, if it marks a missing value, pass it as --na-value (in "
                "Python, na_values=)."
            )
        return number

    return np.array([parse_cell(row, cell) for row, cell in column.items()], float)


def _reject_second_table(body: Any, columns: list[int], na_values: Sequence[str]) -> None:
    """Raise `InputError` if a row has distinct names in the numeric `columns`, as a second header does."""
    text_columns = body[[column for column in columns[:PREVIEW_COLUMNS] if body[column].dtype.kind == "O"]]
    if text_columns.shape[1] < max(len(columns[:PREVIEW_COLUMNS]) / 2, 2):
        return
    for row, cell in text_columns.iloc[:, -1].dropna().astype(str).items():
        if is_number(cell):
            continue
        distinct_cells = {str(value).strip() for value in text_columns.loc[row].dropna()} - {
            *MISSING_MARKERS,
            *na_values,
        }
        if len(distinct_cells) < 2 or any(map(is_number_like, distinct_cells)):
            continue
        preceding_rows = text_columns.loc[: row - 1].dropna(how="all").index
        if len(preceding_rows) < MAX_HEADER_ROWS:
            raise InputError(
                f"Row {row} has names where the rows above it have numbers. If all of those are the header, "
                "list them with --header-row, such as 1,2,3 (in Python, header_row=)."
            )
        raise InputError(
            f"A second table starts at row {row}. To read only the first, pass --last-row "
            f"{preceding_rows[-1]} (in Python, last_row=)."
        )


def _select_heading(
    raw_table: RawTable, columns: list[int], names: list[str], reading: ReadingSettings, request: ReadRequest
) -> list[int]:
    """Return the `columns` under the heading that `reading.variable` names in a multi-row header.

    A heading is required if two header rows are crossed, as price types and tickers are. The entries of
    `names` for the selected columns are replaced in place with their names in the other header rows.
    """
    levels = [[level[column] for column in columns if column < len(level)] for level in raw_table.header]
    headings_by_level = [list(dict.fromkeys(level)) for level in levels]
    counts = [len(headings) for headings in headings_by_level]
    is_crossed = len(levels) == 2 and min(counts) > 1 and counts[0] * counts[1] <= 1.3 * len(columns)
    heading = None if reading.variable == raw_table.sheet else reading.variable
    if heading and len(levels) < 2:
        raise InputError(f"There is no sheet or heading {heading!r}. To choose variables, pass --columns.")
    if heading == "all" or not (is_crossed or heading):
        return columns
    has_prices = [bool({"Close", "Adj Close"} & set(headings)) for headings in headings_by_level]
    matching_levels = (index for index, headings in enumerate(headings_by_level) if heading in headings)
    level_index = next(matching_levels, int(np.argmax(has_prices)))
    headings = headings_by_level[level_index]
    selected = choose_name(heading, [*headings, "all"], "headings", "variable")
    request.exclusions.append(
        f"the columns under {format_list(name for name in headings if name != selected)}"
    )
    selected_columns = [column for column in columns if raw_table.header[level_index][column] == selected]
    other_levels = [level for index, level in enumerate(raw_table.header) if index != level_index]
    for column in selected_columns:
        names[column] = " ".join(level[column] for level in other_levels)
    return selected_columns


def _select_columns(
    body: Any, columns: list[int], names: list[str], reading: ReadingSettings, request: ReadRequest
) -> list[int]:
    """Restrict `columns` to `reading.columns`, so that invalid cells in other columns cause no error.

    Unknown names, and the columns of a transposed table, are left to `select_named_columns`.
    """
    known_names = {names[column] for column in columns}
    requested_names = set(split_column_names(reading.columns or [], known_names))
    if reading.transpose or not requested_names or not requested_names <= known_names:
        return columns
    retained_names = requested_names.union(request.metadata_columns)
    unselected_columns = [column for column in columns if names[column] not in retained_names]
    record_unselected_columns([names[column] for column in unselected_columns], request)
    retain_unselected_columns(body[unselected_columns], request)
    return [column for column in columns if names[column] in retained_names]


def _apply_drop(body: Any, names: list[str], reading: ReadingSettings, request: ReadRequest) -> Any:
    """Drop the rows and columns that `reading.drop` names. A row is identified by its first cell."""
    if not reading.drop:
        return body
    labels = body.iloc[:, 0].fillna("").astype(str).str.strip()
    known_names = {*names, *labels}
    dropped = split_column_names(reading.drop, known_names)
    unknown = [name for name in dropped if name not in known_names]
    if unknown and not request.model_variables:
        raise InputError(f"There is no row or column {format_list(map(repr, unknown))} to drop.")
    request.exclusions.append(f"{format_list(map(repr, dropped))}, as asked")
    is_retained_column = [not names[column] or names[column] not in dropped for column in body.columns]
    return body.loc[~labels.isin(dropped), is_retained_column]


def _parse_values(
    body: Any, columns: list[int], names: list[str], raw_table: RawTable, na_values: list[str]
) -> Floats:
    """Return `columns` of `body` as a float array, with NaN for `na_values`.

    An undeclared missing-value code raises `InputError`, unless `na_values` includes "NA".
    """
    is_selected = body.columns.isin(columns)
    body = body.copy(deep=False)
    for (column, dtype), is_value_column in zip(body.dtypes.items(), is_selected, strict=True):
        if dtype.kind in "biuf":
            continue
        if is_value_column:
            name = repr(names[column] or column + 1)
            body[column] = _parse_column(body[column], name, raw_table.decimal, na_values)
        else:
            body[column] = np.nan
    values = body.to_numpy(float, na_value=np.nan).T[is_selected].T
    if na_values:
        values[
            np.isin(
                values, np.array([parse_number(marker, raw_table.decimal) for marker in na_values], float)
            )
        ] = np.nan
    if "NA" not in na_values:
        require_no_codes_in_table(values, [names[column] or column + 1 for column in columns])
    return values


def _build_from_long_table(
    body: Any, names: list[str], raw_table: RawTable, reading: ReadingSettings, request: ReadRequest
) -> Any:
    """Parse the value column of a long table, and pivot the table as `reading.pivot` specifies."""
    value_column = names.index(choose_name(reading.pivot[2], names, "columns", "pivot"))
    columns = {
        names[column]: body[column].map(_strip_cell).replace("", np.nan)
        for column in body.columns
        if column != value_column
    }
    values = _parse_values(body, [value_column], names, raw_table, reading.na_values or [])[:, 0]
    return pivot_long_table(pd.DataFrame(columns | {names[value_column]: values}), reading.pivot, request)


def build_dataframe(raw_table: RawTable, reading: ReadingSettings, request: ReadRequest) -> Any:
    """Return the values of `raw_table` as a float DataFrame in the file's orientation, indexed by its labels.

    Other label columns are dropped with a warning, except for those in `request.metadata_columns`.
    """
    if raw_table.is_triangle and not request.is_covariance:
        raise InputError(
            "The table is one triangle of a matrix, not samples. Pass it with --covariance (in "
            "Python, covariance=)."
        )
    keep = reading.keep or []
    na_values = reading.na_values or []
    body = _drop_blanks_and_footnotes(raw_table.body)
    names = _resolve_column_names(raw_table, body)
    unnamed = [
        column
        for column in body.columns
        if not names[column] and (raw_table.header or column in (0, len(names) - 1))
    ]
    if blank_columns := [column for column in unnamed if _is_blank(body[column]).all()]:
        body = body.drop(columns=blank_columns)
    body = _apply_drop(body, names, reading, request)
    if not request.is_covariance:
        body = drop_read_counters(body, names, reading, request)
    if reading.pivot:
        return _build_from_long_table(body, names, raw_table, reading, request)
    label_columns = find_label_columns(
        body, names, raw_table, reading, reading.transpose and not request.is_covariance
    )
    columns = _select_heading(
        raw_table, body.columns.difference(label_columns).tolist(), names, reading, request
    )
    _reject_second_table(body, columns, na_values)
    columns = _select_columns(body, columns, names, reading, request)
    index, index_columns = (
        build_row_index(body, label_columns, names, reading) if label_columns else (None, [])
    )
    other_labels = {
        names[column] or f"column {column + 1}": body[column]
        for column in label_columns
        if column not in index_columns
    }
    metadata = {
        names[column]: body[column].map(_strip_cell).to_numpy()
        for column in label_columns
        if names[column] in request.metadata_columns
    }
    column_names: list[Any] = [
        names[column] if raw_table.header else position for position, column in enumerate(columns)
    ]
    variable_names = index if reading.transpose else column_names
    if not request.is_covariance and variable_names is not None:
        check_variable_names(variable_names, keep)
    if index is not None and not reading.transpose and not metadata:
        leading_values = {
            names[column] or f"column {column + 1}": body[column] for column in columns[:PREVIEW_COLUMNS]
        }
        check_sample_labels(
            index, body.index, other_labels, leading_values, keep, is_coarse=len(index_columns) == 2
        )
        warn_if_transposed(index)
    if ignored := [name for name in other_labels if name not in metadata]:
        emit_warning(f"These columns hold labels, and are not modelled: {format_list(ignored)}.", DataWarning)
        request.exclusions.append(f"the columns {format_list(ignored, 12)}, which hold labels")
    if raw_table.annotation_rows:
        request.exclusions.append(
            f"the rows {format_list(raw_table.annotation_rows)}, which the file calls annotations"
        )
    table = pd.DataFrame(
        _parse_values(body, columns, names, raw_table, na_values), index, column_names, copy=False
    )
    return table.assign(**metadata) if metadata and not reading.transpose else table
