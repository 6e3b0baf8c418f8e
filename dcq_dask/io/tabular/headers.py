"""Locate the header and the first data row among the first rows of a file, below any titles."""

import re
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dcq_dask.core.errors import InputError
from dcq_dask.io.tabular.numbers import MISSING_MARKERS, is_number, parse_number

# The layout is detected from this many leading rows and columns.
PREVIEW_ROWS = 200
PREVIEW_COLUMNS = 24
MAX_HEADER_ROWS = 5


class TableLayout(NamedTuple):
    """The position of a table in a file. All indices are zero-based."""

    header_indices: list[int]
    first_data_row: int
    numeric_columns: list[int]  # Columns that hold mostly numbers.


def _is_increasing(row: list[str]) -> bool:
    """Return whether `row` has at least 8 numbers, in strictly increasing order."""
    values = [parse_number(cell, ".") or 0.0 for cell in row if is_number(cell)]
    return len(values) >= 8 and all(current > previous for previous, current in pairwise(values))


def _is_numeric_header(row: list[str], next_rows: list[list[str]], numeric_columns: list[int]) -> bool:
    """Return whether the numbers in `row` are column names, such as years, wavelengths or gene IDs."""
    cells = [row[column] for column in numeric_columns if is_number(row[column])]
    if _is_increasing(row) and not any(map(_is_increasing, next_rows)):
        return True
    if len(set(cells)) < len(cells) or not all(cell.strip().isdigit() for cell in cells):
        return False
    values = list(map(int, cells))
    body = [next_row[column] for next_row in next_rows for column in numeric_columns]
    is_consecutive = all(current - previous == 1 for previous, current in pairwise(values))
    is_counter = is_consecutive and (len(values) > 3 or values[:2] == [0, 1])
    is_index_name = re.fullmatch(r"(.*[ _])?(id|gene|probe|name|date)?", row[0].strip(), re.I)
    has_label_column = is_index_name and next_rows[0][0].strip()
    is_body_fractional = sum(bool(re.search(r"[.,]\d", cell)) for cell in body) > 0.8 * len(body)
    has_text = any(
        row[column].strip() not in MISSING_MARKERS and not is_number(row[column])
        for column in numeric_columns
    )
    return bool(is_counter or has_label_column or has_text or (is_body_fractional and len(values) > 1))


def _has_duplicates(row: list[str], numeric_columns: list[int]) -> bool:
    cells = [row[column].strip() for column in numeric_columns if row[column].strip()]
    return len(set(cells)) < len(cells)


def _is_code_row(row: list[str], numeric_columns: list[int]) -> bool:
    """Return whether `row` holds integers with repeats, as an upper level of a multi-row header may."""
    return _has_duplicates(row, numeric_columns) and all(
        row[column].strip().isdigit() for column in numeric_columns if column
    )


def find_layout(rows: list[list[str]], header_rows: list[int] | None) -> TableLayout:
    """Find the header rows, the first data row and the numeric columns among the first `rows` of a file.

    `header_rows` is the user's `header_row` option: one-based row numbers, [0] for no header, or None to
    detect the header. Raise `InputError` if there is no numeric column or the header is ambiguous.
    """
    rows = [[] if row and row[0].startswith("!") else row for row in rows]  # GEO series metadata.
    width = max(map(len, rows), default=0)
    rows = [row + [""] * (width - len(row)) for row in rows]
    is_numeric = np.array([[is_number(cell) for cell in row] for row in rows], bool, ndmin=2)
    is_filled = np.array(
        [[cell.strip() not in MISSING_MARKERS for cell in row] for row in rows], bool, ndmin=2
    )
    rows_with_numbers = np.flatnonzero(is_numeric.any(axis=1))
    lower_half = rows_with_numbers[len(rows_with_numbers) // 2 :]
    numeric_columns = np.flatnonzero(
        2 * is_numeric[lower_half].sum(axis=0) > is_filled[lower_half].sum(axis=0)
    ).tolist()
    if not numeric_columns:
        raise InputError(
            f"There is no table of numbers in the first {PREVIEW_ROWS} rows and {PREVIEW_COLUMNS} columns. "
            "Cells must be plain numbers, without units, % or currency signs."
        )
    number_counts = is_numeric[:, numeric_columns].sum(axis=1)
    text_counts = (is_filled & ~is_numeric)[:, numeric_columns].sum(axis=1)
    is_nonblank = np.array([[bool(row[column].strip()) for column in numeric_columns] for row in rows])
    missing_counts = is_nonblank.sum(axis=1) - number_counts - text_counts
    text_counts += missing_counts * (text_counts > number_counts)  # In a row of names, NA is a name.

    def make_layout(header_indices: list[int]) -> TableLayout:
        """Start the data at the first mostly numeric row after the header."""
        header_stop = max(header_indices, default=-1) + 1
        data_rows = (
            index for index in range(header_stop, len(rows)) if number_counts[index] > text_counts[index]
        )
        return TableLayout(header_indices, next(data_rows, header_stop), numeric_columns)

    if header_rows is not None:
        if header_rows[-1] >= len(rows):
            raise InputError(
                f"header_row is {header_rows[-1]}, and must be followed by data within {PREVIEW_ROWS} rows."
            )
        headers = [row - 1 for row in header_rows if row]
        name_count = sum(any(rows[row][column].strip() for row in headers) for column in numeric_columns)
        if headers and 2 * name_count < len(numeric_columns):
            raise InputError(
                f"header_row is {headers[-1] + 1}, but that row is empty above most columns of numbers. Pass "
                "the number of the row that names them, counting titles and blank rows, or 0 for none."
            )
        return make_layout(headers)

    # A header has text where the rows below have numbers. A title has fewer text cells.
    first_numeric = int(np.argmax(2 * number_counts > number_counts.max()))
    max_text_count = text_counts[:first_numeric].max(initial=0)
    candidates = [
        index
        for index in range(first_numeric)
        if text_counts[index] == max_text_count
        and 2 * max_text_count >= len(numeric_columns)
        and max_text_count > number_counts[index]
    ]
    unique_candidates = [
        index for index in candidates if not _has_duplicates(rows[index], numeric_columns)
    ] or candidates
    candidates = [index for index in candidates if not rows[index][0].startswith("#")] or unique_candidates[
        -1:
    ]
    candidates = [
        index for index in candidates if is_filled[index].sum() > 1 or len(candidates) == 1
    ] or candidates[-1:]
    # Of several header rows, the upper ones repeat their names, which may be numbers.
    last_header = next(
        (
            index
            for index in range(first_numeric, len(rows))
            if not _is_code_row(rows[index], numeric_columns)
        ),
        first_numeric,
    )
    if (
        first_numeric < last_header < first_numeric + MAX_HEADER_ROWS
        and text_counts[last_header] >= len(numeric_columns) - (0 in numeric_columns)
        and len({rows[last_header][index] for index in numeric_columns}) > 1
    ):
        return make_layout([*candidates, *range(first_numeric, last_header + 1)])
    if (
        len(candidates) > 1
        and candidates[-1] - candidates[0] < len(candidates)
        and _has_duplicates(rows[candidates[0]], numeric_columns)
    ):
        return make_layout(candidates)
    if len(candidates) > 1:
        raise InputError(
            f"Rows {candidates[0] + 1} and {candidates[1] + 1} could each hold the column names. Specify "
            "the header with --header-row (in Python, header_row=)."
        )
    if (
        candidates
        and candidates[0]
        and text_counts[candidates[0] - 1] > 1
        and _has_duplicates(rows[candidates[0]], numeric_columns)
    ):
        return make_layout([candidates[0] - 1, candidates[0]])  # A merged cell stores its name once.
    if candidates:
        if rows[candidates[0] + 1][0].startswith("#"):
            return make_layout(candidates)
        return TableLayout(candidates, candidates[0] + 1, numeric_columns)
    next_rows = [rows[index] for index in rows_with_numbers[rows_with_numbers > first_numeric][:5]]
    if next_rows and _is_numeric_header(rows[first_numeric], next_rows, numeric_columns):
        return TableLayout([first_numeric], first_numeric + 1, numeric_columns)
    return TableLayout(
        [], min(first_numeric, int(np.argmax((number_counts > 0) & (text_counts == 0)))), numeric_columns
    )


def extract_header(rows: list[list[str]], layout: TableLayout) -> list[list[str]]:
    """Return the stripped cells of each header row.

    In a multi-row header, a name that spans several columns is repeated in each. If a row lies between the
    header and the data, its first cell names the first column, as pandas writes it.
    """
    levels = [[cell.strip() for cell in rows[index]] for index in layout.header_indices]
    if len(levels) < 2:
        return levels
    width = max(map(len, levels))
    levels = [level + [""] * (width - len(level)) for level in levels]
    for level in levels[:-1]:
        for column in range(layout.numeric_columns[0] + 1, width):
            level[column] = level[column] or level[column - 1]
    index_name_row = layout.header_indices[-1] + 1
    if index_name_row < layout.first_data_row:
        for level in levels:
            level[0] = ""
        levels[-1][0] = "".join(rows[index_name_row][:1])
    return levels
