"""Parse the date of each sample, in any calendar. Dates are parsed only when an option needs them."""

from contextlib import suppress
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError
from dcq_dask.core.options import ReadingSettings
from dcq_dask.io.containers import find_time_dimension, get_first_field, get_sample_labels

_DATE = r"^\d{4}(?:$|\d{4}$|\D)|\w[-/. ]\w+[-/., ]+\d|[a-zA-Z]{3}[- ]\d{4}$"
_DATE_WITH_TWO_DIGIT_YEAR = r"(?:\d\d?[-/. ]\w+,?|[A-Za-z]+\.?[-/ ]\d\d?,?)[-/. ]\d\d?(?![\d:])"


def _has_cf_time_units(axis: Any) -> bool:
    return " since " in str(axis.attrs.get("units"))


def _decode_cf_times(axis: Any) -> Any:
    """Decode a numeric coordinate with units such as "days since 2001-01-01" to a CFTimeIndex.

    Units of months or years are decoded in the 360-day calendar, the only one where their length is fixed.
    """
    unit, _, origin = str(axis.attrs["units"]).partition(" since ")
    offsets = axis.values.astype(float)
    calendar = str(axis.attrs.get("calendar", "standard")).lower()
    if unit.lower().rstrip("s") in ("month", "year"):
        offsets = offsets * (12 if "year" in unit.lower() else 1)
        unit = "months"
        calendar = "360_day"
    return xr.CFTimeIndex(cftime.num2date(offsets, f"{unit} since {origin}", calendar))


def expand_two_digit_years(years: Any, months: Any) -> Indices:
    """Return the latest four-digit years for which no sample is after the current month.

    A series in chronological or reverse order stays contiguous: 20 to 99, then 00 to 20, is 1920 to 2020.
    Otherwise each year is expanded independently.
    """
    today = pd.Timestamp.today()
    latest_years = today.year - (np.asarray(months) > today.month)
    unwrapped = np.unwrap(np.asarray(years, int), period=100)
    steps = set(np.diff(unwrapped).tolist()) - {0}
    # A year that recurs after an irregular step starts another series, as in a long table.
    is_one_series = len(steps) <= 1 or (min(steps) * max(steps) > 0 and np.ptp(unwrapped) < 100)
    centuries = (latest_years - unwrapped) // 100
    return np.asarray(unwrapped + 100 * (centuries.min() if is_one_series else centuries))


def _correct_centuries(dates: Any, has_two_digit_year: Any) -> Any:
    """Replace the centuries that pandas assumes for two-digit years, which can be in the future."""
    if not has_two_digit_year.any():
        return dates
    parsed = dates[has_two_digit_year]
    year_shifts = np.zeros(len(dates), int)
    year_shifts[has_two_digit_year] = expand_two_digit_years(parsed.year % 100, parsed.month) - parsed.year
    months = dates.tz_localize(None).to_numpy("datetime64[M]")
    return dates.as_unit("us") + ((months + 12 * year_shifts).astype("datetime64[D]") - months)


def _parse_labels(labels: Any) -> Any:
    """Parse sample labels as dates, ignoring UTC offsets. Raise ValueError if a label is not a date."""
    strings = labels.astype(str).str.strip()
    if strings.str.fullmatch(r"[12]\d{3}(0[1-9]|1[0-2])").all():
        return pd.to_datetime(strings, format="%Y%m")
    is_date = strings.str.contains(_DATE, na=False)
    if not is_date.all():
        raise ValueError(f"one is labelled {strings[~is_date][0]!r}")
    local_dates = strings.str.replace(r"(?<=:\d\d)(Z|[+-]\d\d:?\d\d)$", "", regex=True)
    return _correct_centuries(
        _parse_date_strings(local_dates), local_dates.str.match(_DATE_WITH_TWO_DIGIT_YEAR)
    )


def _parse_date_strings(strings: Any) -> Any:
    """Parse date strings, inferring the order of day, month and year. Raise ValueError if it is ambiguous."""
    if not strings.str.match(r"\d\d?[-/.]\d\d?[-/.]").any():
        return pd.to_datetime(strings, format="ISO8601" if strings.str.match(r"\d{4}-").all() else "mixed")
    components = strings.str.extract(r"(\d+)\D(\d+)").astype(int)
    year_first_count = components[0].between(32, 99).sum()
    if year_first_count == 1:
        raise ValueError(
            f"the first number of {strings[components[0].idxmax()]} is not a day or a month; write YYYY-MM-DD"
        )
    if year_first_count:
        return pd.to_datetime(strings, format="mixed", yearfirst=True)
    can_be_month = (components <= 12).all()
    if can_be_month.sum() != 1:
        raise ValueError(
            f"in dates such as {strings[0]}, day and month cannot be told apart; write YYYY-MM-DD"
        )
    return pd.to_datetime(strings, format="mixed", dayfirst=not can_be_month[0])


def parse_sample_dates(data: Any, purpose: str) -> Any:
    """Return the sample dates as a DatetimeIndex or a CFTimeIndex.

    Raise `InputError` if a sample has no date. `purpose` names the option or operation in that message.
    """
    data = get_first_field(data)
    axis = data[find_time_dimension(data)] if isinstance(data, xr.DataArray) else None
    index = get_sample_labels(data)
    try:
        if index is None:
            raise ValueError("they have none; pass a DataFrame or DataArray that has them as labels")
        if axis is not None and _has_cf_time_units(axis):
            return _decode_cf_times(axis)
        index = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
        dates = index if isinstance(index, pd.DatetimeIndex | xr.CFTimeIndex) else _parse_labels(index)
        if dates.hasnans:
            raise ValueError("some are missing")
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{purpose} needs the samples' dates, but {error}.") from None
    return dates


def format_sample_labels(data: Any, rows: list[int]) -> list[str]:
    """Return the labels of the samples at `rows` for display, with numeric CF times decoded."""
    data = get_first_field(data)
    labels = get_sample_labels(data)[rows]
    if isinstance(data, xr.DataArray):
        axis = data[find_time_dimension(data)]
        if _has_cf_time_units(axis):
            with suppress(ValueError, TypeError, OverflowError):
                labels = _decode_cf_times(axis[rows])
    return [str(label).strip().removesuffix(" 00:00:00") for label in labels]


def convert_labels_to_dates(data: Any) -> Any:
    """Return `data` with its sample labels converted to dates, if they are unambiguously dates.

    Dates in a non-Gregorian calendar, or before 1583, are cftime objects.
    """
    with suppress(InputError):
        if isinstance(data, pd.DataFrame) and not data.index.astype(str).str.strip().str.isdigit().all():
            return data.set_axis(parse_sample_dates(data, "read").rename(data.index.name))
        if isinstance(data, xr.DataArray):
            time = find_time_dimension(data)
            if _has_cf_time_units(data[time]):
                dates = parse_sample_dates(data, "read")
                if dates.calendar in ("standard", "proleptic_gregorian") and dates.year.min() > 1582:
                    dates = dates.to_datetimeindex(time_unit="us")
                return data.assign_coords({time: dates})
    return data


def compute_elapsed_seconds(dates: Any) -> tuple[Floats, float]:
    """Return the seconds from the first date to each date, and from 1970 to the first, in their calendar."""
    first_date = dates[0]
    epoch = first_date.replace(year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0)
    start = (first_date - epoch).total_seconds()
    if isinstance(dates, pd.DatetimeIndex):
        return (dates - first_date).total_seconds().to_numpy(), start
    return np.array([(date - first_date).total_seconds() for date in dates]), start


def _encode_period_bound(text: str, fill_value: int) -> int:
    """Encode "YYYY", "YYYY-MM" or "YYYY-MM-DD" as the integer YYYYMMDD.

    `fill_value` replaces an omitted month or day: 0 for a start, and 99 for an end. An empty `text` is an
    open bound, which is encoded as a year far in the past or the future.
    """
    components = [int(component) for component in text.split("-") if component]
    year, month, day = [*components, fill_value, fill_value, fill_value][:3]
    if not text:
        year = 10**6 * (fill_value - 1)
    return 10_000 * year + 100 * month + day


def compute_date_mask(data: Any, reading: ReadingSettings) -> Indices:
    """Return a mask of the samples in `reading.months` and in `reading.period`, including both bounds."""
    dates = parse_sample_dates(data, "period" if reading.period else "months")
    date_keys = 10_000 * np.asarray(dates.year) + 100 * np.asarray(dates.month) + np.asarray(dates.day)
    start, end = reading.period or ("", "")
    is_selected = (date_keys >= _encode_period_bound(start, 0)) & (date_keys <= _encode_period_bound(end, 99))
    is_selected &= np.isin(dates.month, reading.months or range(1, 13))
    if not is_selected.any():
        raise InputError(
            f"No sample matches period and months. The dates run from {min(dates)} to {max(dates)}."
        )
    return is_selected
