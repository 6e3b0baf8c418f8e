"""GRIB files that ecCodes writes, against the arrays that went into them."""

import eccodes
import numpy as np
import pandas as pd
import pytest

import dcq_dask as dcq
from tests.io.commands import assert_commands_succeed

DATES = pd.date_range("2001-01-01", periods=40)
# Multiples of 1/64 survive 16-bit packing exactly.
VALUES = 280 + np.round(64 * dcq.datasets.chain(40, 12)).reshape(40, 3, 4) / 64
GRID = {
    "Ni": 4,
    "Nj": 3,
    "latitudeOfFirstGridPointInDegrees": 20,
    "latitudeOfLastGridPointInDegrees": 0,
    "longitudeOfFirstGridPointInDegrees": 0,
    "longitudeOfLastGridPointInDegrees": 30,
    "iDirectionIncrementInDegrees": 10,
    "jDirectionIncrementInDegrees": 10,
    "bitsPerValue": 16,
}


def append_messages(path, dates, maps, sample="regular_ll_pl_grib2", **keys):
    with path.open("ab") as stream:
        for date, values in zip(dates, maps, strict=True):
            message = eccodes.codes_grib_new_from_samples(sample)
            for key, value in (GRID | {"dataDate": int(f"{date:%Y%m%d}"), "dataTime": 0} | keys).items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, np.nan_to_num(values.ravel(), nan=9999))
            eccodes.codes_write(message, stream)
            eccodes.codes_release(message)
    return path


@pytest.mark.parametrize("edition", [1, 2])
def test_grib_supports_select_region_and_period(tmp_path, edition):
    path = tmp_path / "no_suffix"
    for level in (500, 850):
        append_messages(path, DATES, VALUES + level, f"regular_ll_pl_grib{edition}", level=level)
    with pytest.raises(dcq.InputError, match="2 values of isobaricInhPa: 850, 500"):
        dcq.read(path)
    field = dcq.read(path, select={"isobaricInhPa": 500}, region=(5, 25, 10, 20), period="2001-02")
    np.testing.assert_array_equal(field, VALUES[31:, :2, 1:3] + 500)
    np.testing.assert_array_equal(field.time, DATES[31:])
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("eager_bytes", [0, 2**28])
def test_commands_run_on_grib(tmp_path, monkeypatch, eager_bytes):
    monkeypatch.setattr("dcq_dask.io.formats.netcdf.MAX_EAGER_BYTES", eager_bytes)
    path = append_messages(tmp_path / "t.grib", DATES, VALUES)
    result = assert_commands_succeed(path, VALUES.reshape(40, 12), tmp_path)
    assert result.variables.geographic == ("latitude", "longitude")


@pytest.mark.slow
def test_variable_selects_among_level_types(tmp_path):
    path = append_messages(tmp_path / "mixed.grb2", DATES, VALUES, shortName="t", level=500)
    append_messages(path, DATES, VALUES + 1, shortName="u", level=850)
    append_messages(path, DATES, VALUES + 2, shortName="t", typeOfLevel="hybrid", level=10)
    for name, offset in [("t_isobaricInhPa", 0), ("u", 1), ("t_hybrid", 2)]:
        with pytest.raises(dcq.InputError, match=name):
            dcq.read(path)
        np.testing.assert_array_equal(dcq.read(path, variable=name), VALUES + offset)
    assert list(tmp_path.iterdir()) == [path]


def test_forecast_steps_are_dated_by_valid_time(tmp_path):
    path = append_messages(tmp_path / "steps.grib", DATES[::2], VALUES[::2], step=0)
    append_messages(path, DATES[::2], VALUES[1::2], step=24)
    with pytest.raises(dcq.InputError, match="2 values of step"):
        dcq.read(path)
    for options, rows in [
        ({"select": {"step": 24}}, slice(1, None, 2)),
        ({"time_dimension": "valid_time"}, ...),
    ]:
        field = dcq.read(path, **options)
        np.testing.assert_array_equal(field, VALUES[rows])
        np.testing.assert_array_equal(field.time, DATES.to_numpy()[rows])


def test_files_of_one_message_are_joined(tmp_path):
    for index in range(3):
        append_messages(tmp_path / f"f{index}.grib", DATES[:1], VALUES[index : index + 1], step=24 * index)
    field = dcq.read(tmp_path / "f*.grib")
    np.testing.assert_array_equal(field, VALUES[:3])
    assert [date.day for date in field.indexes["time"]] == [1, 2, 3]


def test_bitmap_marks_missing_values(tmp_path):
    expected = np.where(np.eye(3, 4), np.nan, VALUES)
    path = append_messages(tmp_path / "sst.grib", DATES, expected, bitmapPresent=1)
    np.testing.assert_array_equal(dcq.read(path), expected)


def test_truncated_grib_is_rejected_with_a_conversion_hint(tmp_path):
    path = append_messages(tmp_path / "t.grib", DATES, VALUES)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(dcq.InputError, match=r"as GRIB.*grib_to_netcdf"):
        dcq.read(path)
