"""Read the cells of a table file: as numbers where they parse as such, and otherwise as text."""

import re
from collections.abc import Iterable, Sequence
from itertools import dropwhile, islice
from typing import IO, Any, NamedTuple

import fsspec
import pandas as pd

from dcq_dask.core import limits
from dcq_dask.core.errors import InputError, choose_name
from dcq_dask.core.options import ReadingSettings
from dcq_dask.io.tabular.headers import (
    PREVIEW_COLUMNS,
    PREVIEW_ROWS,
    TableLayout,
    extract_header,
    find_layout,
)
from dcq_dask.io.tabular.numbers import (
    MISSING_MARKERS,
    detect_decimal_mark,
    is_number,
    is_number_like,
    parse_number,
)
from dcq_dask.io.tabular.records import (
    DELIMITERS,
    detect_delimiter,
    estimate_width,
    iterate_records,
    iterate_rows,
    read_first_records,
)
from dcq_dask.io.tabular.size_limits import check_workbook_size, read_parquet_shape
from dcq_dask.io.tabular.text import open_text
from dcq_dask.io.tabular.triangles import is_triangular, parse_triangle

MAX_CATEGORY_CODES = 24  # With more distinct integers than this, a column of confounds is a quantity.
IDENTIFIER_NAME = re.compile(r"(?:.*[\W_]|row|sample|subject|patient)?id", re.I)
INTEGER_LABEL = r"(?:0|-?[1-9]\d{0,14})(?:\.0)?"  # A label that converts to an integer without loss.
_DIFFERENCE_CONFOUNDS = (
    r"derivative|displacement|dvars|rmsd"  # fMRIPrep's confounds that have no first value.
)


class RawTable(NamedTuple):
    """The cells of a table file, before its labels are separated from its values."""

    body: Any  # A DataFrame with numbered columns, whose index is the file's row number.
    header: list[list[str]]  # The header rows. Empty if there is no header.
    decimal: str
    label_column_count: int = 0  # The number of leading columns that the file declares to be labels.
    annotation_rows: Sequence[str] = ()  # The names of skipped rows that the file declares to be annotations.
    sheet: str | None = None
    is_triangle: bool = False  # If so, exactly the first `n_labels` columns are labels.

    @property
    def names(self) -> list[str] | None:
        """The column names, with several header rows joined by spaces. None if there is no header."""
        if not self.header:
            return None
        return [" ".join(filter(None, parts)) for parts in zip(*self.header, strict=True)]


def _resolve_decimal_mark(
    rows: list[list[str]], layout: TableLayout, reading: ReadingSettings, expected: str | None
) -> str:
    """Return `reading.decimal`, or else detect the decimal mark from the numeric columns of `rows`."""
    cells = (
        cell
        for row in rows[layout.first_data_row :]
        for index, cell in enumerate(row[:PREVIEW_COLUMNS])
        if index in layout.numeric_columns
    )
    return reading.decimal or detect_decimal_mark(cells, expected)


def _parse_gct_counts(rows: list[list[str]]) -> tuple[int, int] | None:
    """Return the numbers of annotation columns and rows that a GCT file declares, or None for other files."""
    if len(rows) < 4 or rows[0][:1] not in (["#1.2"], ["#1.3"]):
        return None
    return (int(rows[1][2]), int(rows[1][3])) if rows[0][0] == "#1.3" else (1, 0)


def _read_triangle(rows: Iterable[list[str]], reading: ReadingSettings) -> RawTable | None:
    """Return `rows` as a triangular matrix, or None if they are not one."""
    triangle = parse_triangle(islice(rows, reading.last_row), reading.decimal)
    if not triangle:
        return None
    header = [["", *triangle.names]] if triangle.names else []
    return RawTable(triangle.body, header, triangle.decimal, label_column_count=len(header), is_triangle=True)


def _find_identifier_columns(
    header: list[list[str]], rows: list[list[str]], records: list[str], reading: ReadingSettings
) -> set[int]:
    """Return the columns to read as text, because parsing would round their labels or drop leading zeros."""
    if not header:
        return set()
    names = header[-1]
    # R's write.table omits the first name, and quotes the row names.
    has_row_names = len(rows[-1]) > len(names) and any(re.match(r'"|0\d', record) for record in records[-3:])
    if has_row_names:
        return {0}
    return {
        index
        for index in {*range(len(names))[:PREVIEW_COLUMNS], *range(len(names))[-1:]}
        if not names[index]
        or IDENTIFIER_NAME.fullmatch(names[index])
        or names[index] in (reading.index or ())
    }


def _read_body(text: IO[str], delimiter: str, first_row: int, **options: Any) -> Any:
    """Parse the rows from `first_row`. pandas' `skiprows` miscounts records with line breaks in cells."""
    text.seek(0)
    for _ in islice(iterate_rows(text, delimiter), first_row):
        pass
    try:
        body = pd.read_csv(
            text,
            sep=r"\s+" if delimiter == " " else delimiter,
            header=None,
            skip_blank_lines=False,
            skipinitialspace=True,
            na_values=MISSING_MARKERS,
            low_memory=False,
            **options,
        )
    except pd.errors.ParserError as error:
        message = re.sub(r"(?<=line | row )\d+", lambda match: str(int(match[0]) + first_row), str(error))
        raise ValueError(message) from None
    body.index += first_row + 1
    return body


def read_text(file: str, reading: ReadingSettings) -> RawTable:
    """Read a delimited text file, detecting its delimiter, header and decimal mark from its first records."""
    encoding = reading.encoding or "utf-8-sig"
    try:
        with open_text(file, "The table", encoding) as (text, line_count):
            records = read_first_records(text)
            delimiter = detect_delimiter(records)
            width = estimate_width(records, delimiter)
            limits.VARIABLES.check_size(width, "The table")
            limits.TEXT_CELLS.check_size(line_count * width, "The table")
            full_rows = list(iterate_rows(records, delimiter))
            if reading.transpose and is_triangular(full_rows[: reading.last_row]):
                limits.TEXT_CELLS.check_size(line_count**2, "The triangular matrix")
                text.seek(0)
                if triangle := _read_triangle(iterate_rows(text, delimiter), reading):
                    return triangle
            rows = [row[:PREVIEW_COLUMNS] for row in full_rows]
            label_column_count = 0
            annotation_rows = []
            if gct_counts := _parse_gct_counts(rows):
                annotation_column_count, annotation_row_count = gct_counts
                label_column_count = 1 + annotation_column_count
                first_data_row = 3 + annotation_row_count
                annotation_rows = [row[0] for row in rows[3:first_data_row]]
                layout = TableLayout(
                    [2], first_data_row, list(range(label_column_count, label_column_count + PREVIEW_COLUMNS))
                )
            else:
                layout = find_layout(rows[: reading.last_row], reading.header_row)
            decimal = _resolve_decimal_mark(rows, layout, reading, None if delimiter == ";" else ".")
            header = extract_header(full_rows, layout)
            text_columns = _find_identifier_columns(header, full_rows, records, reading)
            if 0 not in layout.numeric_columns or reading.transpose:
                text_columns.add(0)
            body = _read_body(
                text,
                delimiter,
                layout.first_data_row,
                names=range(max(map(len, [*header, *full_rows[layout.first_data_row : reading.last_row]]))),
                nrows=reading.last_row and reading.last_row - layout.first_data_row,
                decimal=decimal,
                # NA may be a gene name, and 007 an ID. A leading space stops pandas from converting them.
                converters=dict.fromkeys(text_columns, " {}".format),
            )
    except UnicodeError:
        raise InputError(
            f"The table is not {reading.encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding, "
            "such as cp1252 or utf-16, with --encoding (in Python, encoding=). If it is binary, "
            "its name must have the suffix of its format: .nc, .zarr, .h5ad, .nii.gz, .mat, .dta, "
            ".parquet, .xlsx, .npy or .npz."
        ) from None
    return RawTable(body, header, decimal, label_column_count, annotation_rows)


def _format_cell(cell: Any) -> str:
    """Return a spreadsheet cell as text. An integral float has no decimal point."""
    return f"{cell:.0f}" if isinstance(cell, float) and cell.is_integer() else str(cell)


def _open_workbook(file: str) -> Any:
    from python_calamine import CalamineWorkbook

    with fsspec.open(file, expand=False) as stream:
        check_workbook_size(stream)
        return CalamineWorkbook.from_filelike(stream)


def read_sheet(file: str, reading: ReadingSettings) -> RawTable:
    """Read the sheet that `reading.variable` names, or the only sheet with more than one row."""
    with _open_workbook(file) as workbook:
        sheets = {name: workbook.get_sheet_by_name(name) for name in workbook.sheet_names}
        nonempty_names = [name for name, sheet in sheets.items() if sheet.height > 1]
        # With a single sheet, `variable` may select a heading instead.
        sheet_name = choose_name(
            reading.variable if len(nonempty_names) > 1 else None, nonempty_names, "sheets", "variable"
        )
        grid = sheets[sheet_name].to_python(skip_empty_area=False)
    grid = grid[: reading.last_row]
    if reading.transpose and is_triangular([list(map(_format_cell, row)) for row in grid[:PREVIEW_COLUMNS]]):
        triangle = _read_triangle((list(map(_format_cell, row)) for row in grid), reading)
        if triangle:
            return triangle._replace(sheet=sheet_name)
    rows = [list(map(_format_cell, row[:PREVIEW_COLUMNS])) for row in grid[:PREVIEW_ROWS]]
    layout = find_layout(rows, reading.header_row)
    text_cells = [
        [cell if isinstance(cell, str) else "" for cell in row[:PREVIEW_COLUMNS]]
        for row in grid[:PREVIEW_ROWS]
    ]
    body = pd.DataFrame(grid[layout.first_data_row :], index=range(layout.first_data_row + 1, len(grid) + 1))
    header = extract_header([list(map(_format_cell, row)) for row in grid[: layout.first_data_row]], layout)
    return RawTable(body, header, _resolve_decimal_mark(text_cells, layout, reading, "."), sheet=sheet_name)


def _make_raw_table(table: Any, reading: ReadingSettings) -> RawTable:
    """Convert a DataFrame to a `RawTable`. An index other than a RangeIndex becomes a label column."""
    has_index = not isinstance(table.index, pd.RangeIndex)
    if has_index:
        table = table.reset_index(allow_duplicates=True)
    header = [list(map(str, table.columns.get_level_values(level))) for level in range(table.columns.nlevels)]
    table.columns = range(table.shape[1])
    table.index = range(1, len(table) + 1)
    return RawTable(table, header, reading.decimal or ".", int(has_index))


def read_parquet(file: str, reading: ReadingSettings) -> RawTable:
    """Read a Parquet file or directory, after checking its size against the limits."""
    read_parquet_shape(file, "The table")
    return _make_raw_table(pd.read_parquet(file), reading)


def read_stata(file: str, reading: ReadingSettings) -> RawTable:
    """Read a Stata file. Columns with value labels are read as their numeric codes."""
    with fsspec.open(file, expand=False) as stream:
        limits.DENSE_VALUES.check_size(stream.seek(0, 2), "The table")
        stream.seek(0)
        return _make_raw_table(
            pd.read_stata(stream, convert_categoricals=False).reset_index(drop=True), reading
        )


READERS = {"text": read_text, "sheet": read_sheet, "parquet": read_parquet, "stata": read_stata}


def _check_row_limits(row_count: int, width: int, subject: str) -> None:
    limits.EDGES.check_size(row_count, subject)
    limits.OBJECT_CELLS.check_size(row_count * width, subject)


def _is_comment(line: str) -> bool:
    """Return True for a comment or a Markdown code fence. A spreadsheet error such as #N/A is a cell."""
    return line.startswith(("#", "```")) and re.split(r"[\s;|,]", line, maxsplit=1)[0] not in MISSING_MARKERS


def _read_text_rows(file: str, subject: str) -> list[list[str]]:
    """Return the cells of a text file, without blank lines and comments.

    The delimiter is the first that splits most rows. If there is none, each line is one cell.
    """
    # Line ends stay as they are, since a quoted name may hold one.
    with open_text(file, subject, "utf-8-sig", newline="") as (text, line_count):
        _check_row_limits(line_count, 2, subject)
        lines = [record for record in iterate_records(text) if record.strip() and not _is_comment(record)]
    _check_row_limits(
        len(lines), max(estimate_width(lines[:PREVIEW_ROWS], delimiter) for delimiter in DELIMITERS), subject
    )
    # An exported table's header shows its delimiter, whatever the names below it hold.
    export_header = re.match(r'"?source"?([,\t])"?target\b', "".join(lines[:1]))
    splits = (
        list(iterate_rows(lines, delimiter))
        for delimiter in (export_header[1] if export_header else DELIMITERS)
    )
    tables = (rows for rows in splits if 2 * sum(len(row) > 1 for row in rows) > len(rows))
    return next(tables, None) or [[line] for line in lines]


def read_rows(file: str, subject: str) -> list[list[str]]:
    """Read a text, Parquet or workbook file as rows of strings.

    Rows before the first with two non-empty cells are skipped, if there is such a row. `subject` names the
    file in error messages.
    """
    if file.lower().endswith((".parquet", ".pq")):
        _check_row_limits(*read_parquet_shape(file, subject), subject)
        table = pd.read_parquet(file, dtype_backend="numpy_nullable")
        rows = [list(map(str, table.columns)), *table.astype("string").fillna("").to_numpy().tolist()]
    elif file.lower().endswith((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")):
        with _open_workbook(file) as workbook:
            rows = [list(map(_format_cell, row)) for row in workbook.get_sheet_by_index(0).to_python()]
    else:
        rows = _read_text_rows(file, subject)
    rows = [[cell.strip() for cell in row] for row in rows if any(row)]
    return list(dropwhile(lambda row: sum(map(bool, row)) < 2, rows)) or rows


def _reject_malformed_numbers(column: Any, name: str, decimal: str) -> None:
    """Raise if a column with text is mostly a quantity, which would otherwise be encoded as categories."""
    cells = [cell for cell in column if cell not in MISSING_MARKERS]
    numeric_cells = list(filter(is_number_like, cells))
    has_fractions = any(re.search(r"[.,]\d", cell) for cell in numeric_cells)
    has_many_values = len(set(numeric_cells)) > MAX_CATEGORY_CODES and not column.is_unique
    if 2 * len(numeric_cells) > len(cells) and (has_fractions or has_many_values):
        row, cell = next(
            (row, cell) for row, cell in enumerate(column, 1) if parse_number(cell, decimal) is None
        )
        raise InputError(
            f"The column {name!r} holds numbers, but its data row {row} has {cell!r}, which is not a plain "
            f"number with {decimal!r} as its decimal mark. Correct the cell or, if the column holds "
            "categories, start each value with a letter."
        )


def read_mixed_table(file: str) -> Any:
    """Read a small table of numeric and categorical columns, such as confounds, as a DataFrame.

    Without a header, the columns are named "0", "1", ...
    """
    rows = read_rows(file, "The table")
    has_header = bool(rows) and not all(is_number(cell) or cell in MISSING_MARKERS for cell in rows[0])
    if len(rows) == has_header:
        raise ValueError("it has no rows of data.")
    table = pd.DataFrame(rows[has_header:]).fillna("")
    names = rows[0] if has_header else list(map(str, table.columns))
    table.columns = [""] * (table.shape[1] - len(names)) + names  # R leaves out the first name.
    decimal = detect_decimal_mark(table.iloc[:PREVIEW_ROWS].to_numpy().ravel(), ".")
    table = table.loc[:, (table != "").any().to_numpy() | (table.columns != "")]
    for index, (name, column) in enumerate(table.items()):
        numbers = [parse_number(cell, decimal) for cell in column]
        is_identifier = not name or IDENTIFIER_NAME.fullmatch(name)
        if None in numbers and not is_identifier:
            _reject_malformed_numbers(column, name, decimal)
        if None in numbers or (is_identifier and not column.str.fullmatch(INTEGER_LABEL).all()):
            table.isetitem(index, column.mask(column.isin(("", "NA", "n/a"))))
            continue
        if len(numbers) > 1 and column.iloc[0] == "n/a" and re.search(_DIFFERENCE_CONFOUNDS, name, re.I):
            numbers[0] = numbers[1]
        table.isetitem(index, pd.to_numeric(pd.Series(numbers), downcast="integer"))
    return table
