"""Parse one triangle of a symmetric matrix, whose rows may be ragged or padded, and labelled or not."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dcq_dask.core.errors import InputError
from dcq_dask.io.tabular.headers import PREVIEW_COLUMNS
from dcq_dask.io.tabular.numbers import MISSING_MARKERS, detect_decimal_mark, is_number


class Row(NamedTuple):
    """A non-blank row of the file, without its padding."""

    number: int  # In the file, from 1.
    cells: list[str]  # Without padding.
    number_count: int  # How many of the last cells are numbers.


class Triangle(NamedTuple):
    """A triangular matrix, expanded to a square table."""

    body: Any  # As `RawTable.body`: the row labels if there are `names`, then a square with NaN as padding.
    names: list[str]
    decimal: str


def _strip_padding(rows: Iterable[list[str]]) -> list[Row]:
    """Drop blank rows, blank cells and missing-value markers. In a label or a header, NA is a name."""
    stripped_rows = []
    for number, row in enumerate(rows, 1):
        cells = [cell for cell in map(str.strip, row) if cell]
        present = [cell for cell in cells if cell not in MISSING_MARKERS]
        text_indices = [index for index, cell in enumerate(present[:PREVIEW_COLUMNS]) if not is_number(cell)]
        number_count = len(present) - max(text_indices, default=-1) - 1
        if cells:
            stripped_rows.append(Row(number, present if number_count else cells, number_count))
    return stripped_rows


def is_triangular(first_rows: list[list[str]]) -> bool:
    """Return True if most of `first_rows` have one number more, or one fewer, than the row before."""
    steps = np.diff([row.number_count for row in _strip_padding(first_rows) if row.number_count])
    return bool(2 * max(np.count_nonzero(steps == 1), np.count_nonzero(steps == -1)) > len(steps))


def _find_names(preamble: list[Row], labels: list[str]) -> tuple[list[str], list[str]]:
    """Return the row names and the column names. Each defaults to the other."""
    size = len(labels)
    header = preamble[-1].cells if preamble else []
    has_corner = len(header) == size + 1 and (any(labels) or header[0] == "#")
    column_names = header[-size:] if len(header) == size or has_corner else []
    if not any(labels):
        return column_names, column_names
    is_numbered = column_names == [str(number + 1) for number in range(size)]
    return labels, column_names if column_names and not is_numbered else labels


def _require_diagonal(other_rows: list[Row], preamble: list[Row], size: int) -> None:
    """Raise if the names show that the triangle has one row fewer than there are variables."""
    names = {cell for row in preamble if len(row.cells) > size for cell in row.cells}
    for row in other_rows:
        if row.cells[0] in names and MISSING_MARKERS.issuperset(row.cells[1:]):
            raise InputError(
                f"Row {row.number} has the label {row.cells[0]!r} and no values. A triangular matrix must "
                "include its diagonal, which is 1 for correlations."
            )


def _build_square(values: list[list[str]], is_upper: bool, decimal: str) -> Any:
    """Return a square of floats if all `values` parse, or else of text for `build_dataframe` to convert."""

    def fill_square(dtype: type) -> Any:
        square: Any = np.full((len(values), len(values)), np.nan, dtype)
        for index, row in enumerate(values):
            square[index, slice(index, None) if is_upper else slice(index + 1)] = row
        return square

    if decimal == ".":
        with suppress(ValueError):
            return fill_square(float)
    return fill_square(object)


def parse_triangle(all_rows: Iterable[list[str]], decimal: str | None) -> Triangle | None:
    """Return the triangle that ends the table, or None if other rows of data precede it."""
    rows = _strip_padding(all_rows)
    numeric_indices = [index for index, row in enumerate(rows) if row.number_count]
    if len(numeric_indices) < 2:
        return None
    stop = numeric_indices[-1] + 1
    start = stop - 1
    step = rows[start].number_count - rows[start - 1].number_count
    while start and rows[start - 1].number_count == rows[start].number_count - step > 0:
        start -= 1
    preamble = rows[:start]
    matrix_rows = rows[start:stop]
    size = len(matrix_rows)
    if abs(step) != 1 or size < 2:
        return None

    lengths = range(1, size + 1)[::step]
    labels = [" ".join(row.cells[:-length]) for row, length in zip(matrix_rows, lengths, strict=True)]
    values = [row.cells[-length:] for row, length in zip(matrix_rows, lengths, strict=True)]
    # Integer labels count as one more number in each row, and integer names as numbers in the header.
    has_integer_labels = matrix_rows[0].number_count > lengths[0]
    other_numbers = [label.split(" ")[-1] for label in labels if has_integer_labels]
    other_numbers += [cell for row in preamble if row.number_count > 1 for cell in row.cells[1:]]
    if any(labels) != all(labels) or not all(cell.isdigit() for cell in other_numbers if is_number(cell)):
        return None
    if any(row.number_count > 1 for row in preamble[:-1]):
        return None

    _require_diagonal([*preamble, *rows[stop:]], preamble, size)
    row_names, column_names = _find_names(preamble, labels)
    decimal = decimal or detect_decimal_mark(
        (cell for row in values[:PREVIEW_COLUMNS] for cell in row[:PREVIEW_COLUMNS]), "."
    )
    body = pd.DataFrame(_build_square(values, step < 0, decimal), [row.number for row in matrix_rows])
    if row_names:
        body.insert(0, "label", row_names)
    return Triangle(body.set_axis(range(body.shape[1]), axis=1), column_names, decimal)
