"""Detect from a table's labels that it is transposed, in long format, or has rows that are not samples."""

import re
from typing import Any

import numpy as np
import pandas as pd

from dcq_dask.core.errors import DataWarning, InputError, emit_warning, format_list
from dcq_dask.io.tabular.labels import COARSE_DATE_PATTERNS, detect_date_pattern, normalize_name

_FEATURE_NAMES = re.compile(
    r"gene|probe|symbol|ticker|otu|asv|taxon|taxa|feature|transcript|protein|ensembl|id ref"
)
_FEATURE_IDS = re.compile(r"ENS[A-Z]*[GT]\d{6,}.*|\w+_at|ILMN_\d+|cg\d{8}|(OTU|ASV)_?\d+")
_SORTABLE_DATE = r"\d{4}(?:\d\d){0,2}|\d{4}-\d\d(?:-\d\d(?:[ T]\d\d:.*)?)?"
MIN_LONG_DENSITY = 0.3  # A long table has at least this fraction of all (sample, variable) pairs.


def _is_feature(name: str | None) -> bool:
    return bool(_FEATURE_NAMES.match(normalize_name(name or "")))


def warn_if_transposed(index: Any) -> None:
    """Warn if the name or the first label of `index` suggests that the rows are variables, such as genes."""
    if _is_feature(index.name) or (len(index) and _FEATURE_IDS.fullmatch(str(index[0]))):
        subject = index.name if _is_feature(index.name) else f"row, such as {index[0]},"
        emit_warning(
            f"Each {subject} is treated as a sample. To model them instead, pass --transpose.", DataWarning
        )


def _is_crossed(index: Any, column: Any) -> bool:
    """Return whether each row has a unique (index, column) pair, and many of the possible pairs occur."""
    is_dense = column.nunique() > 1 and len(index) >= MIN_LONG_DENSITY * index.nunique() * column.nunique()
    return is_dense and not column.is_unique and not pd.MultiIndex.from_arrays([index, column]).has_duplicates


def _reject_long_table(
    index: Any, are_dates: bool, label_columns: dict[str, Any], value_columns: dict[str, Any]
) -> None:
    """Raise `InputError` if an `index` with duplicates suggests a long table, and propose a `pivot`.

    The evidence is either repeated dates, or two crossed label columns with at most two value columns.
    """
    if any(re.search(r"\b(time|hour|minute|hr|hh)\b", normalize_name(name)) for name in label_columns):
        return
    candidates = label_columns | value_columns if are_dates else label_columns
    crossed_names = [name for name, column in candidates.items() if _is_crossed(index, column)]
    has_ids = any(column.is_unique for column in label_columns.values())
    if not ((crossed_names and len(value_columns) <= 2) or (are_dates and (crossed_names or not has_ids))):
        return
    key_names = [index.name or "SAMPLE", crossed_names[0] if crossed_names else "VARIABLE"]
    if _is_feature(index.name):
        key_names.reverse()
    value_names = [name for name in value_columns if name not in key_names]
    value_names.sort(key=lambda name: name.lower() != "close")
    pivot = ",".join([*key_names, value_names[0] if value_names else "VALUE"])
    raise InputError(
        f"Several rows have the {index.name or 'label'} {index[index.duplicated()][0]}. If the table is "
        f"long, name the columns of its samples, variables and values, as in --pivot {pivot} (in Python, "
        "pivot=). If rows were entered twice, remove them. If each row is a separate sample, pass --keep "
        f"{index.name or 'index'!r}."
    )


def _reject_irregular_dates(labels: Any, is_date: Any, row_numbers: Any, keep: list[str]) -> None:
    """Raise `InputError` for a label that is not a date or that breaks the date order, unless in `keep`."""
    suspects = np.flatnonzero(~is_date)
    problem = "is not a date like the other labels"
    if not len(suspects) and labels.str.fullmatch(_SORTABLE_DATE).all():
        is_decrease = np.asarray(labels[1:]) < np.asarray(labels[:-1])
        is_ascending = 2 * is_decrease.sum() < len(is_decrease)
        suspects = 1 + np.flatnonzero(is_decrease if is_ascending else ~is_decrease)
        problem = "is out of order"
        if len(suspects) > len(labels) // 20:  # The rows are not sorted by date.
            return
    for index in suspects:
        label = labels[index]
        if label in keep:
            continue
        if is_date[index]:
            hint = "Correct it or the row above, or sort the rows"
        elif index and not is_date[index:].any():
            hint = f"If the table ends above it, pass --last-row {row_numbers[index - 1]}"
        else:
            hint = f"Exclude it with --drop {label!r}"
        raise InputError(
            f"Row {row_numbers[index]} is labelled {label!r}, which {problem}. {hint}. If it is a valid "
            f"sample, pass --keep {label!r} (in Python, keep=)."
        )


def check_sample_labels(
    index: Any,
    row_numbers: Any,
    label_columns: dict[str, Any],
    value_columns: dict[str, Any],
    keep: list[str],
    is_coarse: bool,
) -> None:
    """Raise `InputError` if the sample labels suggest a long table, or a row that is not a sample.

    Parameters
    ----------
    index, row_numbers
        The label of each sample, and its one-based row number in the file.
    label_columns, value_columns
        The other label columns, and the first few value columns, by name.
    keep
        The labels, or the name of the index, that the user has exempted from this check.
    is_coarse
        Whether the dates are coarse, such as a year and a month, so that they may legitimately repeat.
    """
    is_sorted_dates = index.dtype.kind == "M" and index.is_unique and index.is_monotonic_increasing
    if is_sorted_dates or (index.name or "index") in keep or len(index) < 4:
        return
    labels = pd.Index(index.astype(str).fillna(""))
    has_date_name = re.search(r"^$|date|time|day|month|year|yyyy|unnamed", normalize_name(index.name or ""))
    # Integer IDs can resemble dates, so they count as dates only under a date-like name.
    pattern = detect_date_pattern(labels) if has_date_name or index.dtype.kind not in "iu" else None
    is_date = np.asarray(labels.str.fullmatch(pattern) if pattern else np.zeros(len(labels)), bool)
    are_dates = bool(is_date.mean() > 0.6) and not _is_feature(index.name)
    if (index[is_date] if are_dates else index).has_duplicates:
        _reject_long_table(
            index,
            are_dates and not (is_coarse or pattern in COARSE_DATE_PATTERNS),
            label_columns,
            value_columns,
        )
    elif are_dates:
        _reject_irregular_dates(labels, is_date, row_numbers, keep)


def check_variable_names(names: Any, keep: list[str]) -> None:
    """Raise `InputError` if more than a quarter of `names` are repeats, unless `keep` has the first repeat.

    A few genes may share a symbol, but many repeats suggest that another header row distinguishes the
    columns.
    """
    names = pd.Index(names)
    repeated = names[names.duplicated() & (names != "")]
    if 4 * len(repeated) > len(names) and str(repeated[0]) not in keep:
        raise InputError(
            f"Several variables have the same name: {format_list(repeated.unique())}. If the header has more "
            "rows, list them, as in --header-row 1,2. If another column has the names, pass --index. If the "
            f"names are correct, pass --keep {str(repeated[0])!r} (in Python, header_row=, index= and keep=)."
        )
