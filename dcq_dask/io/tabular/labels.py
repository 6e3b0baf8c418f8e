"""Identify the columns of a table that label its rows, and build the row index from them."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from dcq_dask.core.arrays import Floats
from dcq_dask.core.errors import InputError, choose_name
from dcq_dask.core.options import ReadingSettings
from dcq_dask.io.dates import expand_two_digit_years
from dcq_dask.io.tabular.cells import IDENTIFIER_NAME, INTEGER_LABEL, RawTable
from dcq_dask.io.tabular.headers import PREVIEW_COLUMNS, PREVIEW_ROWS
from dcq_dask.io.tabular.numbers import MISSING_MARKERS, is_number_like

# A column with such a name labels the rows if its values are integers or are monotonic.
_ID_NAMES = re.compile(
    r"(.* )?(id|date)|id .*|(row|sample|subject|patient|gene|probe|entrez)(id| no)?|entrez gene"
    r"|year|month|day|hour|datum|yyyymm(dd)?"
)
# A first column with such a name labels the rows if its values are monotonic.
_COUNTER_NAMES = re.compile(r"|unnamed 0|index|time|t|timestamp|obs|observation|no|nr")
# By date component: the pattern of its column name, and its maximum value.
_DATE_COMPONENTS = {
    "year": (r"year|yr|yy|yyyy", 9999),
    "month": (r"month|mon?|mm|mn|mth", 12),
    "day": (r"day|dy|dd|da", 31),
    "hour": (r"hour|hr|hh", 24),
    "minute": (r"minute|min|mm|mn", 59),
    "day of year": (r"doy|day of year|jday|julian day", 366),
}
_ANNOTATION_NAMES = re.compile(
    r"(gene |transcript |effective |eff |exon )?(length|width|start|end|stop|pos|position)( bp)?"
    r"|chr|chrom|chromosome|strand|gc( content)?"
)
_DAY_PATTERNS = (
    r"[12]\d{3}[-/.]\d\d?[-/.]\d\d?(?:[ T].*)?",
    r"\d\d?[-/. ](?:\d\d?|[A-Za-z]{3,9})[-/. ]\d\d(?:\d\d)?(?: .*)?",
    r"[A-Za-z]{3,9} \d\d?,? \d{4}",
)
_YEAR = r"(?:1[5-9]|2[01])\d\d"
_COMPACT_DATE_PATTERNS = (
    rf"{_YEAR}(?:0[1-9]|1[0-2])[0-3]\d",
    rf"{_YEAR}[-/.:M]?(?:0[1-9]|1[0-2])",
    r"[A-Za-z]{3}[- ]\d\d(?:\d\d)?",
)
COARSE_DATE_PATTERNS = (rf"{_YEAR}[-: ]?Q[1-4]", _YEAR)


def detect_date_pattern(labels: Any) -> str | None:
    """Return the date pattern that three labels from the middle of `labels` match, or None."""
    middle_labels = list(labels[len(labels) // 2 :][:3])
    patterns = (*_DAY_PATTERNS, *_COMPACT_DATE_PATTERNS, *COARSE_DATE_PATTERNS)
    return next(
        (
            pattern
            for pattern in patterns
            if middle_labels and all(re.fullmatch(pattern, str(label)) for label in middle_labels)
        ),
        None,
    )


def normalize_name(name: str) -> str:
    """Return a column name as lowercase words separated by spaces, so that "SampleID" is "sample id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _is_text_column(column: Any) -> bool:
    """Return whether `column` is non-numeric, judging an object column by most of its first cells."""
    if column.dtype.kind != "O":
        return column.dtype.kind not in "biuf"
    cells = [
        cell
        for cell in map(str, column.dropna().iloc[: PREVIEW_ROWS // 4])
        if cell.strip() not in MISSING_MARKERS
    ]
    return 2 * sum(map(is_number_like, cells)) < len(cells)


def _is_numeric_label_column(values: Floats, normalized_name: str, is_first: bool) -> bool:
    """Return whether a numeric column holds dates, IDs or row numbers. `is_first` marks the first column."""
    steps = np.diff(values)
    are_integers = bool((values % 1 == 0).all())
    is_monotonic = len(values) > 2 and bool((steps > 0).all() or (steps < 0).all())
    if _ID_NAMES.fullmatch(normalized_name):
        return are_integers or is_monotonic
    if not is_first:
        return False
    are_dates = are_integers and 18000101 <= values.min() <= values.max() <= 21001231
    is_counter = len(values) > 4 and bool((steps == 1).all())
    is_unnamed_index = normalized_name == "unnamed 0" and are_integers and len(set(values)) == len(values)
    return is_unnamed_index or (
        is_monotonic and (are_dates or is_counter or bool(_COUNTER_NAMES.fullmatch(normalized_name)))
    )


def _to_floats(column: Any) -> Floats:
    return pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)


def _find_date_components(body: Any, names: list[str]) -> dict[str, int]:
    """Return the column of each date component, such as {"year": 0, "month": 1}.

    The result is empty unless there is a year with a month or a day of year: "Mo" alone may be molybdenum.
    """
    components: dict[str, int] = {}
    for column in body.columns[:PREVIEW_COLUMNS].union(body.columns[-PREVIEW_COLUMNS:]):
        for component, (name_pattern, max_value) in _DATE_COMPONENTS.items():
            is_unassigned = component not in components and column not in components.values()
            if is_unassigned and re.fullmatch(name_pattern, normalize_name(names[column])):
                values = _to_floats(body[column])
                if ((values % 1 == 0) & (values >= 0) & (values <= max_value)).all():
                    components[component] = column
    return components if "year" in components and {"month", "day of year"} & components.keys() else {}


def _find_annotation_columns(columns: Any, label_columns: set[int], names: list[str]) -> set[int]:
    """Return the annotation columns of a table with genes in rows.

    They precede a label column in the left half of the table, or have a name such as "Length".
    """
    last_label = max((column for column in label_columns if column < columns[len(columns) // 2]), default=-1)
    return {
        column
        for column in columns[:PREVIEW_COLUMNS]
        if column < last_label or _ANNOTATION_NAMES.fullmatch(normalize_name(names[column]))
    }


def _find_unnamed_columns(columns: Any, names: list[str]) -> set[int]:
    """Return the columns that an empty header marks as row labels: the first ones, or else the last."""
    unnamed = [index for index in columns if not names[index]]
    is_at_edge = unnamed in (list(columns[: len(unnamed)]), list(columns[-1:]))
    return set(unnamed) if is_at_edge and len(unnamed) < len(columns) else set()


def find_label_columns(
    body: Any, names: list[str], raw_table: RawTable, reading: ReadingSettings, rows_are_variables: bool
) -> list[int]:
    """Return the columns of `body` that hold row labels and not values.

    These are the text columns, and either the columns that `reading.index` names or the numeric columns
    that are inferred to hold dates, IDs or annotations. `reading.keep` exempts any but the first column from
    that inference.
    """
    if raw_table.is_triangle:
        return list(range(raw_table.label_column_count))
    text_columns = {
        column
        for column, dtype in body.dtypes.items()
        if dtype.kind not in "biuf" and _is_text_column(body[column])
    }
    if reading.index is not None:
        named = [names.index(choose_name(name, names, "columns", "index")) for name in reading.index if name]
        return list(dict.fromkeys([*named, *sorted(text_columns)]))
    first_column = body.columns[0]
    inferred = set(_find_date_components(body, names).values())
    for column in {*body.columns[:PREVIEW_COLUMNS], *body.columns[-PREVIEW_COLUMNS:]} - text_columns:
        normalized_name = normalize_name(names[column]) or ("unnamed 0" if raw_table.header else "no name")
        if column == first_column or _ID_NAMES.fullmatch(normalized_name):
            values = _to_floats(body[column])
            values = values[np.isfinite(values)]
            if len(values) and _is_numeric_label_column(values, normalized_name, column == first_column):
                inferred.add(column)
    inferred |= _find_unnamed_columns(body.columns, names)
    if IDENTIFIER_NAME.fullmatch(names[first_column]) and body[first_column].is_unique:
        inferred.add(first_column)
    if rows_are_variables:
        inferred |= _find_annotation_columns(body.columns, text_columns, names)
    keep = reading.keep or ()
    inferred = {column for column in inferred if column == first_column or names[column] not in keep}
    declared_count = raw_table.label_column_count
    declared = {column for column in body.columns[:declared_count] if column < declared_count}
    return sorted(text_columns | declared | inferred)


def _assemble_dates(body: Any, component_columns: dict[str, int]) -> Any:
    """Return a DatetimeIndex from the columns that `_find_date_components` found."""
    components = {component: _to_floats(body[column]) for component, column in component_columns.items()}
    years = components["year"]
    if years.max() < 100:
        months = components["month"] if "month" in components else np.ceil(components["day of year"] / 31)
        components["year"] = expand_two_digit_years(years, months)
    day_offsets = components.pop("day of year", 1) - 1
    dates = pd.to_datetime(pd.DataFrame({"month": 1, "day": 1} | components))
    return pd.DatetimeIndex(
        dates + pd.to_timedelta(0 if "month" in components else day_offsets, "D"), name="date"
    )


def build_row_index(
    body: Any, label_columns: list[int], names: list[str], reading: ReadingSettings
) -> tuple[Any, list[int]]:
    """Return the row index, and the columns that it was built from.

    Unless `reading.index` is set, date components come first, then a date column, then the first label
    column. Raise `InputError` if the last row is a summary, such as "Total".
    """
    if reading.index is None and len(body):
        components = _find_date_components(body[label_columns], names)
        if components:
            with suppress(ValueError):
                return _assemble_dates(body, components), list(components.values())
    date_columns = [
        column
        for column in label_columns
        if body[column].dtype.kind == "M" or re.search(r"\bdate\b", normalize_name(names[column]))
    ]
    date_columns = date_columns or [
        column
        for column in label_columns[1:]
        if detect_date_pattern(body[column].astype(str).str.strip()) in _DAY_PATTERNS
    ]
    uses_dates = date_columns and reading.index is None and not reading.transpose
    index_column = date_columns[0] if uses_dates else label_columns[0]
    labels = body[index_column].infer_objects()
    if labels.dtype.kind == "f" and (labels.dropna() % 1 == 0).all():
        labels = labels.astype("Int64")
    if labels.dtype.kind == "O":
        labels = labels.astype(str).str.strip()
    if labels.dtype.kind == "O" and not reading.transpose and labels.str.fullmatch(INTEGER_LABEL).all():
        labels = pd.to_numeric(labels).astype(int)
    last_label = normalize_name(str(labels.iloc[-1])) if len(labels) else ""
    if re.fullmatch(r"(grand )?totals?|sum|mean|average", last_label):
        raise InputError(f"Row {labels.index[-1]} is labelled {labels.iloc[-1]!r}. Remove this summary row.")
    return pd.Index(labels, name=names[index_column]), [index_column]
