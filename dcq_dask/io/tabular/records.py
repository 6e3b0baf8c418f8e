"""Split delimited text into records and cells. A record spans several lines if a quoted cell does."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from dcq_dask.io.tabular.headers import PREVIEW_COLUMNS, PREVIEW_ROWS
from dcq_dask.io.tabular.numbers import MISSING_MARKERS, is_number

DELIMITERS = "\t;|, "
SUFFICIENT_NUMERIC_ROWS = 40  # This many consecutive numeric rows suffice to detect the layout.
PREVIEW_CHARACTERS = 2000  # The delimiter is detected from this many characters of each record.
# A quoted cell after any delimiter. The group is its closing quote, or empty if the line ends first.
_QUOTED_CELL = re.compile(r'(?:^|[\t;|,]|(?<=") ) *+"(?:[^"]++|"")*+("?)')


def iterate_records(lines: Iterable[str]) -> Iterator[str]:
    """Join the lines that belong to one record, without knowing the delimiter."""
    pending_lines: list[str] = []
    for line in lines:
        quoted_text = '"' + line if pending_lines else line
        pending_lines.append(line)
        if '"' not in quoted_text or _QUOTED_CELL.findall(quoted_text)[-1:] != [""]:
            yield "".join(pending_lines)
            pending_lines = []
    if pending_lines:
        yield "".join(pending_lines)


def iterate_rows(records: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Yield the cells of each row. `records` may also be lines, and is consumed only as far as needed."""
    lines: Iterable[str] = chain.from_iterable(
        io.StringIO(record, newline="") if '"' in record else [record] for record in records
    )
    if delimiter == " ":
        lines = (line.strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def estimate_width(records: list[str], delimiter: str) -> int:
    """Estimate the cell count of the longest record, without splitting all the records."""
    longest = max(records, key=len, default="")
    return len(longest.split()) if delimiter == " " else longest.count(delimiter) + 1


def detect_delimiter(records: list[str]) -> str:
    """Return the delimiter that gives the highest fraction of numeric cells in the last records."""
    prefixes = [record.lstrip(" ")[:PREVIEW_CHARACTERS] for record in records if record.strip()][-8:]

    def score_delimiter(delimiter: str) -> float:
        rows = [next(iterate_rows([prefix], delimiter)) for prefix in prefixes]
        # Most rows must split, but only one row of a 2 x 2 triangle does.
        min_split_count = 1 if len(rows) == 2 else len(rows) // 2 + 1
        if sum(len(row) > 1 for row in rows) < min_split_count:
            return 0.0
        cells = [cell for row in rows for cell in islice(filter(str.strip, row), PREVIEW_COLUMNS)]
        fraction = sum(is_number(cell) or cell.strip() in MISSING_MARKERS for cell in cells) / max(
            len(cells), 1
        )
        return fraction * {",": 0.5, " ": 0.1}.get(delimiter, 1)  # These two also occur within cells.

    return max(DELIMITERS, key=score_delimiter)


def read_first_records(lines: Iterable[str]) -> list[str]:
    """Return any preamble, and enough of the table to detect its layout."""
    records = []
    numeric_run_length = 0
    for record in islice(iterate_records(lines), PREVIEW_ROWS):
        records.append(record)
        ends_in_number = re.search(r"[,;|\s][-\d.,]+\s*$", record[-30:]) and record[0] not in "#!"
        numeric_run_length = numeric_run_length + 1 if ends_in_number else 0
        if (
            numeric_run_length * max(len(record) // PREVIEW_CHARACTERS, 1) >= SUFFICIENT_NUMERIC_ROWS
            and numeric_run_length > 7
        ):
            break
    return records
