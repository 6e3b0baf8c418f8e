"""Parse numbers and missing-value markers, with either decimal mark and with thousands separators."""

import re
from collections.abc import Iterable

from dcq_dask.core.errors import InputError

_MARKERS = "NA N/A n.a. NaN -nan null None nil missing <NA> #N/A #NA #DIV/0! #VALUE! #NUM! ? . - -- --- – —"
MISSING_MARKERS = {
    "",
    *(
        convert_case(marker)
        for marker in _MARKERS.split()
        for convert_case in (str, str.lower, str.upper, str.title)
    ),
}
MAX_DECIMAL_VOTES = 15


def _compile_number_pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    """Return the pattern of a number with this `decimal` mark and optional thousands separators."""
    integer_part = rf"\d+|[1-9]\d{{0,2}}(?:[{grouping}' ]\d{{3}})+"
    return re.compile(
        rf"[-+]?(?:(?:(?:{integer_part})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?|inf(?:inity)?)",
        re.I,
    )


_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
_ASCII_TRANSLATION = str.maketrans({"−": "-", "\xa0": " ", "\u202f": " ", "’": "'"})


def _normalize_cell(cell: str) -> str:
    """Strip `cell`, and replace typographic minus signs, spaces and apostrophes with ASCII."""
    return (cell if cell.isascii() else cell.translate(_ASCII_TRANSLATION)).strip()


def parse_number(cell: str, decimal: str) -> float | None:
    """Return the number in `cell`, NaN for a missing-value marker, or None for any other text."""
    cell = _normalize_cell(cell)
    if cell in MISSING_MARKERS:
        return float("nan")
    if not _NUMBER_PATTERNS[decimal].fullmatch(cell):
        return None
    return float(re.sub(r"[.' ]" if decimal == "," else r"[,' ]", "", cell).replace(",", "."))


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark."""
    cell = _normalize_cell(cell)
    return bool(_NUMBER_PATTERNS["."].fullmatch(cell) or _NUMBER_PATTERNS[","].fullmatch(cell))


def is_number_like(cell: str) -> bool:
    """Return True for a number, also with a unit sign, a bound or an accountant's minus: 5%, <0.1, (3)."""
    return is_number(cell.strip().strip("()<>%$€£¥+- "))


def detect_decimal_mark(cells: Iterable[str], expected: str | None) -> str:
    """Return the decimal mark, "." or ",", by a majority of the cells that parse with only one of them.

    A cell such as 1,234 parses with either. If no cell is decisive, its mark is accepted only if it is the
    `expected` one and no cell is a plain integer such as 987. Otherwise raise `InputError`.
    """
    votes = dict.fromkeys(_NUMBER_PATTERNS, 0)
    ambiguous_cell = ""
    has_integer = False
    for cell in filter(is_number, cells):
        parsed = {decimal: parse_number(cell, decimal) for decimal in _NUMBER_PATTERNS}
        valid_marks = [decimal for decimal, value in parsed.items() if value is not None]
        if len(valid_marks) == 1:
            votes[valid_marks[0]] += 1
        elif len(set(parsed.values())) > 1:
            ambiguous_cell = cell
        else:
            has_integer = True
        if sum(votes.values()) == MAX_DECIMAL_VOTES:
            break
    has_expected_mark = expected and expected in ambiguous_cell
    if ambiguous_cell and not any(votes.values()) and (has_integer or not has_expected_mark):
        raise InputError(
            f"In numbers such as {ambiguous_cell}, the mark could be for decimals or for thousands. Specify "
            "the decimal mark with --decimal , or --decimal . (in Python, decimal=)."
        )
    return max(votes, key=lambda decimal: votes[decimal])
