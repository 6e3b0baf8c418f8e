"""Validators for option values.

Each `check_*` function takes the option's name and value. It returns the value normalized to built-in
types, or raises an `InputError` that names both.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from dcq_dask.core.errors import InputError


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def check_count(name: str, value: Any, minimum: int) -> int:
    """Validate an integer of at least `minimum`. Booleans are rejected."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_positive(name: str, value: Any) -> float:
    """Validate a positive, finite number."""
    if not (_is_number(value) and 0 < value < math.inf):
        raise InputError(f"{name} must be a positive, finite number, not {value!r}.")
    return float(value)


def check_fraction(name: str, value: Any) -> float:
    """Validate a number above 0 and at most 1."""
    if not (_is_number(value) and 0 < value <= 1):
        raise InputError(f"{name} must be above 0 and at most 1, not {value!r}.")
    return float(value)


def make_positive_check(boundary: float) -> Callable[[str, Any], float]:
    """Return a validator that accepts positive, finite numbers and also `boundary`, such as 0 or infinity."""

    def check_value(name: str, value: Any) -> float:
        if _is_number(value) and value == boundary:
            return boundary
        return check_positive(name, value)

    return check_value


def check_seconds(name: str, value: Any) -> float | None:
    """Validate a non-negative duration. Infinity becomes None, which means no limit."""
    if not (_is_number(value) and value >= 0):
        raise InputError(f"{name} must be a non-negative number of seconds, not {value!r}.")
    return float(value) if value < math.inf else None


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    """Return the element of `choices` that equals `value`, so that `np.True_` becomes `True`."""
    if value not in choices:
        raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return choices[choices.index(value)]


def _split_items(value: Any, separator: str = ",") -> list[Any]:
    """Convert a slice (its two bounds), a delimited string, an iterable or a scalar to a list."""
    if isinstance(value, slice):
        return [value.start, value.stop]
    if isinstance(value, str):
        return [item.strip() for item in value.split(separator)]
    return list(value) if isinstance(value, Iterable) else [value]


def _parse_numbers(
    name: str, value: Any, expected: str, is_valid: Callable[[list[float]], bool]
) -> list[float]:
    """Convert `value` to a list of floats that satisfies `is_valid`. `expected` describes such a list."""
    with suppress(TypeError, ValueError):
        numbers = [float(item) for item in _split_items(value)]
        if is_valid(numbers):
            return numbers
    raise InputError(f"{name} must be {expected}, not {value!r}.")


def check_alphas(name: str, value: Any) -> list[float]:
    """Validate a non-empty list of alphas. Return the distinct values in descending order."""

    def is_valid(alphas: list[float]) -> bool:
        return bool(alphas) and all(0 <= alpha < math.inf for alpha in alphas)

    alphas = _parse_numbers(name, value, "a list of finite numbers, none negative", is_valid)
    return sorted(set(alphas), reverse=True)


def check_region(name: str, value: Any) -> list[float]:
    """Validate a bounding box (south, north, west, east), in degrees."""

    def is_valid(bounds: list[float]) -> bool:
        return len(bounds) == 4 and -90 <= bounds[0] <= bounds[1] <= 90

    return _parse_numbers(name, value, "south, north, west and east, in degrees", is_valid)


def check_months(name: str, value: Any) -> list[float]:
    """Validate a list of calendar months."""
    return _parse_numbers(name, value, "integers from 1 to 12", set(range(1, 13)).issuperset)


def _parse_index_set(name: str, value: Any, expected: str) -> list[int]:
    """Convert `value` to a non-empty, ascending list of distinct non-negative integers."""

    def is_valid(numbers: list[float]) -> bool:
        return bool(numbers) and all(number >= 0 and number.is_integer() for number in numbers)

    numbers = _parse_numbers(name, value, expected, is_valid)
    return sorted(set(map(int, numbers)))


def check_lags(name: str, value: Any) -> list[int]:
    """Validate a list of lags. Return the distinct values in ascending order."""
    return _parse_index_set(name, value, "non-negative integers, such as [0, 1]")


def check_rows(name: str, value: Any) -> list[int]:
    """Validate a list of row numbers. Return the distinct values in ascending order."""
    return _parse_index_set(name, value, "one or more row numbers")


def check_pivot(name: str, value: Any) -> list[str]:
    """Validate three distinct column names: those of the sample, the variable and the value."""
    column_names = list(map(str, _split_items(value)))
    if len(column_names) != 3 or len(set(column_names)) != 3:
        raise InputError(f"{name} must name three columns, such as date,ticker,close, not {value!r}.")
    return column_names


def check_period(name: str, value: Any) -> list[str]:
    """Validate a date range. Return [start, end] without any time of day, and with "" for an open end."""
    dates = [str(item or "").partition(" ")[0].partition("T")[0] for item in _split_items(value, ":")]
    if len(dates) not in (1, 2) or not all(re.fullmatch(r"(\d{1,4}(-\d\d?){0,2})?", date) for date in dates):
        raise InputError(
            f"{name} must be a date range such as 1990:2000, 1990-06:2000-05-31 or 1990:, not {value!r}."
        )
    return [dates[0], dates[-1]]


def check_strings(_: str, value: Any) -> list[str]:
    """Convert `value` to a list of strings. A single string is one item, even if it contains commas."""
    if isinstance(value, str):
        return [str(value)]
    return list(map(str, _split_items(value)))


def _format_selector(selector: Any) -> str:
    """Return a scalar, list or slice in the syntax of `--select`: 500, 500,850 or 200:500."""
    if isinstance(selector, str):
        return selector
    separator = ":" if isinstance(selector, slice) else ","
    return separator.join("" if item is None else str(item) for item in _split_items(selector))


def check_select(name: str, value: Any) -> dict[str, str]:
    """Validate a mapping from coordinate names to selectors. Return the selectors in command-line syntax."""
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dict such as {{'level': 500}}, not {value!r}.")
    return {str(coordinate): _format_selector(selector) for coordinate, selector in value.items()}


def reject_misspelled_labels(labels: Iterable[Any], name: str) -> None:
    """Raise `InputError` if a label is a variant of another that is at least four times as frequent.

    Variants differ only in case, Unicode normalization, or leading and trailing periods and spaces.
    """
    counts = Counter(label for label in labels if isinstance(label, str))
    dominant_labels: dict[str, str] = {}
    for label, count in counts.most_common():
        normalized = unicodedata.normalize("NFKC", label).casefold().strip(". ")
        dominant = dominant_labels.setdefault(normalized, label)
        if 4 * count <= counts[dominant]:
            raise InputError(
                f"{name} has both {dominant!r} and {label!r}. If they are the same label, use one spelling."
            )
