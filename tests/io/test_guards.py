"""Irregular files from genetics, imaging and finance give the expected table, or an error with the cause."""

import gzip
import subprocess
import sys

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dcq_dask as dcq
from tests.conftest import SHARED_DIRECTORY

RNG = np.random.default_rng(0)
DAYS = pd.date_range("1999-12-01", periods=40, name="date")
PRICES = pd.DataFrame(np.exp(3 + 0.1 * dcq.datasets.chain(40, 6)).round(3), DAYS, list("ABCDEF"))
COUNTS = pd.DataFrame(
    RNG.poisson(40, (9, 14)), [f"s{index}" for index in range(9)], [f"g{index}" for index in range(14)]
)
GENES = COUNTS.T.rename_axis("Geneid")
LINES = PRICES.to_csv().splitlines(keepends=True)
LONG = PRICES.rename_axis(columns="ticker").stack().rename("close").reset_index()
GENE_LENGTHS = RNG.integers(900, 5000, 14)


def write_and_read(tmp_path, text, name="t.csv", **options):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return dcq.read(tmp_path / name, **options)


def assert_table_equal(actual, expected):
    assert list(map(str, actual.columns)) == list(expected.columns)
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-12)


REJECTED_TABLES = {
    "a row of codes": ("".join([LINES[0], "tcode,5,5,2,1,6,5\n", *LINES[1:]]), "Row 2", {"drop": "tcode"}),
    "long": (LONG.assign(n=1).to_csv(index=False), "date,ticker,close", {"pivot": "date,ticker,close"}),
    "long, by ticker": (
        LONG.sort_values(["ticker", "date"], ascending=[True, False]).to_csv(index=False),
        "is long",
        {"pivot": ["date", "ticker", "close"]},
    ),
    "two headers": (
        pd.concat({"Close": PRICES, "Open": PRICES + 1}, axis=1).to_csv(),
        "Close, Open",
        {"variable": "Close"},
    ),
    "tickers first": (
        pd.concat({"Close": PRICES, "Open": PRICES + 1}, axis=1).swaplevel(axis=1).to_csv(),
        "Close, Open",
        {"variable": "Close"},
    ),
    "a second table": ("".join([*LINES, "\nYearly\n", *LINES[:9]]), "--last-row 41", {"last_row": 41}),
    "codes above years": (
        "".join(
            [
                "year" + LINES[0][4:],
                "tcode,5,5,2,1,6,5\n",
                PRICES.set_axis(range(1950, 1990)).to_csv(header=False),
            ]
        ),
        "Row 2",
        {"drop": "tcode"},
    ),
    "years below days": (
        "".join([*LINES, "1999,1,2,3,4,5,6\n2000,1,2,3,4,5,6\n"]),
        "--last-row 41",
        {"last_row": 41},
    ),
    "long, with the dates second": (
        LONG.rename(columns={"date": "day"})[["ticker", "day", "close"]]
        .assign(a=1.5, b=2.5)
        .to_csv(index=False),
        "day,ticker,close",
        {"pivot": "day,ticker,close"},
    ),
    "a date out of order": (
        "".join([*LINES[:9], "1990-01-01,1,2,3,4,5,6\n", *LINES[9:]]),
        "Row 10",
        {"drop": "1990-01-01"},
    ),
}


@pytest.mark.parametrize("case", REJECTED_TABLES)
def test_option_in_error_message_gives_the_expected_table(tmp_path, case):
    text, cause, options = REJECTED_TABLES[case]
    with pytest.raises(dcq.InputError, match=cause):
        write_and_read(tmp_path, text)
    assert_table_equal(write_and_read(tmp_path, text, **options), PRICES)


def test_query_rejects_duplicate_dates_in_an_unnamed_index(tmp_path):
    prices = PRICES.rename_axis(None)
    model = dcq.fit(PRICES, 0.3)
    path = tmp_path / "t.csv"
    prices.to_csv(path)
    assert model.log_likelihood(path) == pytest.approx(model.log_likelihood(prices))
    pd.concat([prices, prices]).to_csv(path)
    with pytest.raises(dcq.InputError, match="1999-12-01"):
        model.log_likelihood(path)


def test_keep_overrides_the_label_checks(tmp_path):
    assert len(write_and_read(tmp_path, REJECTED_TABLES["a row of codes"][0], keep="tcode")) == 41
    with pytest.warns(dcq.DataWarning, match="ticker"):
        assert len(write_and_read(tmp_path, REJECTED_TABLES["long"][0], keep="date")) == 240


def test_dominant_sample_is_rejected_unless_dropped_or_exempted(tmp_path):
    text = GENES.assign(bases=GENE_LENGTHS).to_csv()
    with pytest.raises(dcq.InputError, match="'bases' holds nearly all"):
        write_and_read(tmp_path, text, transpose=True)
    assert_table_equal(write_and_read(tmp_path, text, transpose=True, drop="bases"), COUNTS)
    assert len(write_and_read(tmp_path, text, transpose=True, keep="bases")) == 10


def test_summary_reports_labels_and_excluded_columns(tmp_path):
    pd.concat([GENES.iloc[:, :0].assign(Chr="X", Length=GENE_LENGTHS), GENES], axis=1).to_csv(
        tmp_path / "t.featureCounts"
    )
    with pytest.warns(dcq.DataWarning, match="Chr, Length"):
        dcq.fit(tmp_path / "t.featureCounts", 0.5, transpose=True, store=tmp_path / "s")
    summary = dcq.open_result(tmp_path / "s").summary()
    assert summary["Variables"] == "14 (g0, g1, g2, ...)"
    assert summary["Samples"] == "9 (s0, s1, ..., s8)"
    assert "Chr, Length" in summary["Set aside"]


@pytest.mark.parametrize("code", [999, 99, -9, 88])
def test_missing_value_code_in_survey_answers_is_detected(rng, tmp_path, code):
    answers = pd.DataFrame(rng.integers(1, 6, (60, 5)), columns=list("abcde"))
    text = answers.mask(np.eye(60, 5, dtype=bool), code).to_csv(index=False)
    with pytest.raises(dcq.InputError, match=f"--na-value={code}"):
        write_and_read(tmp_path, text)
    assert write_and_read(tmp_path, text, na_values=code).isna().sum().sum() == 5


@pytest.mark.parametrize("seed", range(12))
def test_heavy_tailed_data_passes_the_outlier_checks(tmp_path, seed):
    rng = np.random.default_rng(seed)
    n, p = [(12, 3000), (60, 400), (300, 20)][seed % 3]
    returns = (rng.normal(size=(n, p)) + rng.normal(size=(n, 1))) / np.sqrt(rng.chisquare(3, (n, 1)))
    counts = rng.negative_binomial(0.3, 1 / (1 + rng.lognormal(1, 2, p) * rng.lognormal(0, 0.5, (n, 1))))
    for values in (returns, counts):
        assert write_and_read(tmp_path, pd.DataFrame(values).add_prefix("v").to_csv(index=False)).shape == (
            n,
            p,
        )


def test_duplicate_labels_are_accepted_in_a_wide_table(tmp_path):
    assert_table_equal(write_and_read(tmp_path, PRICES.set_axis(["liver", "lung"] * 20).to_csv()), PRICES)
    visits = PRICES.set_axis(DAYS[::2].repeat(2)).assign(sample=[f"s{index}" for index in range(40)])
    with pytest.warns(dcq.DataWarning, match="sample"):
        assert_table_equal(write_and_read(tmp_path, visits.to_csv()), PRICES)
    hours = PRICES.set_axis(
        pd.MultiIndex.from_product([DAYS[:20], ["06:00", "18:00"]], names=["Date", "Time"])
    )
    with pytest.warns(dcq.DataWarning, match="Time"):
        assert_table_equal(write_and_read(tmp_path, hours.to_csv()), PRICES)


def test_unselected_columns_are_not_validated(tmp_path):
    text = PRICES.assign(G=["<0.1", *range(39)], H=[-9999, *range(39)]).to_csv()
    assert_table_equal(write_and_read(tmp_path, text, columns="F,A"), PRICES[["F", "A"]])


def test_variable_selects_a_merged_heading_in_a_workbook(tmp_path):
    pd.concat({"Close": PRICES, "Open": PRICES + 1}, axis=1).to_excel(tmp_path / "t.xlsx")
    assert_table_equal(dcq.read(tmp_path / "t.xlsx", variable="Close"), PRICES)
    with pytest.raises(dcq.InputError, match="no sheet or heading"):
        write_and_read(tmp_path, "".join(LINES), variable="Close")


def test_geo_metadata_and_gct_annotations_are_skipped(tmp_path):
    notes = "".join(f"!Sample_{index}" + "\t7" * 9 + "\n" for index in range(20))
    series = notes + "!series_matrix_table_begin\n" + GENES.to_csv(sep="\t") + "!series_matrix_table_end\n"
    assert_table_equal(write_and_read(tmp_path, series, "t.txt.gz", transpose=True), COUNTS)
    head, *rows = (
        pd.concat([GENES.iloc[:, :0].assign(mass=GENE_LENGTHS), GENES], axis=1)
        .to_csv(sep="\t")
        .splitlines(True)
    )
    gct = "".join(["#1.3\n14\t9\t1\t1\n", head, "dose\tna" + "\t2" * 9 + "\n", *rows])
    with pytest.warns(dcq.DataWarning, match="mass"):
        assert_table_equal(write_and_read(tmp_path, gct, "t.gct", transpose=True), COUNTS)


def test_numeric_header_levels_and_date_components_are_parsed(tmp_path):
    levels = pd.MultiIndex.from_arrays([[1, 1, 2, 2, 2, 2], [1, 1, 1, 1, 2, 2], list("LRLRLR")])
    actual = write_and_read(tmp_path, PRICES.reset_index(drop=True).set_axis(levels, axis=1).to_csv())
    assert_table_equal(
        actual, PRICES.set_axis([" ".join(map(str, level_names)) for level_names in levels], axis=1)
    )
    parts = pd.DataFrame({"Yr": DAYS.year % 100, "Mo": DAYS.month, "Dy": DAYS.day}, DAYS)
    actual = write_and_read(tmp_path, parts.join(PRICES).to_csv(sep=" ", index=False), "t.1D")
    assert_table_equal(actual, PRICES)
    assert list(actual.index) == list(DAYS)
    assert "Mo" in write_and_read(tmp_path, parts[["Mo"]].join(PRICES).to_csv())


@pytest.mark.parametrize("take_triangle", [np.tril, np.triu])
def test_one_triangle_is_mirrored(tmp_path, take_triangle):
    PRICES.corr().where(take_triangle(np.ones((6, 6), bool))).to_csv(tmp_path / "r.csv")
    assert dcq.fit(covariance=tmp_path / "r.csv", alpha=0.1).objective == pytest.approx(
        dcq.fit(PRICES, 0.1).objective
    )


@pytest.mark.parametrize(
    ("dtype", "attributes", "invalid_value"),
    [
        ("f4", {"missing_value": np.float32(-999)}, netCDF4.default_fillvals["f4"]),
        ("i2", {"scale_factor": 0.5, "add_offset": 3.0}, netCDF4.default_fillvals["i2"]),
        ("u1", {"scale_factor": np.float32(0.1), "valid_range": np.array([0, 100], "u1")}, 101),
        ("i1", {"_Unsigned": "true", "scale_factor": 0.1, "valid_range": np.array([0, -56], "i1")}, -2),
    ],
)
def test_values_are_masked_as_netcdf4_masks_them(rng, tmp_path, dtype, attributes, invalid_value):
    values = rng.integers(0, 101, (12, 4)).astype(dtype)
    values[0, 0] = 100
    values[3] = invalid_value
    with netCDF4.Dataset(tmp_path / "f.nc", "w") as file:
        file.createDimension("time", 12)
        file.createDimension("station", 4)
        variable = file.createVariable(
            "v", dtype, ("time", "station"), fill_value=-1 if dtype == "i1" else None
        )
        variable.setncatts(attributes)
        variable.set_auto_maskandscale(False)
        variable[:] = values
    with netCDF4.Dataset(tmp_path / "f.nc") as file:
        expected = file["v"][:].astype(float).filled(np.nan)
    assert np.isnan(expected).sum() == 4
    np.testing.assert_allclose(dcq.read(tmp_path / "f.nc"), expected, rtol=1e-6)


def test_month_is_dated_by_its_midpoint_and_versions_are_merged(rng, tmp_path):
    edges = pd.date_range("2001-01", periods=25, freq="MS")
    expected = xr.DataArray(
        rng.normal(size=(24, 2, 3)), {"time": edges[1:], "lat": [0, 1], "lon": [0, 1, 2]}, name="t"
    )
    is_preliminary = expected.time > edges[-3]
    dataset = xr.concat(
        [expected.where(~is_preliminary), expected.where(is_preliminary)], pd.Index([1, 5], name="expver")
    ).to_dataset()
    dataset["time_bnds"] = ("time", "nb"), np.c_[edges[:-1], edges[1:]]
    dataset.time.attrs["bounds"] = "time_bnds"
    dataset.time.encoding["units"] = "days since 2001-01-01"
    dataset.to_netcdf(tmp_path / "f.nc")
    for source in (tmp_path / "f.nc", dataset):
        assert np.array_equal(dcq.read(source, months=[12]), expected[[11, 23]])


def test_geographic_coordinates_follow_units_and_standard_names():
    def make_field(units, standard_names):
        coordinates = zip(
            ("lat", "lon"), (np.zeros(6), np.radians(10 * np.arange(6))), standard_names, strict=True
        )
        axes = {
            name: ("cell", values, {"units": units, "standard_name": standard_name})
            for name, values, standard_name in coordinates
        }
        return xr.DataArray(dcq.datasets.chain(300, 6), axes, ("time", "cell"))

    assert dcq.fit(
        make_field("radian", ("latitude", "longitude")), 0.5
    ).edges().length_km.round().unique() == [1112]
    assert not dcq.fit(make_field("degrees", ("grid_latitude", "grid_longitude")), 0.5).variables.geographic


def test_open_netcdf_file_with_strings_is_read_without_crashing(rng, tmp_path):
    fields = {name: (("time", "station"), rng.normal(size=(9, 2))) for name in ("temp", "rain")}
    xr.Dataset(fields, {"station": ["north", "south"]}).to_netcdf(tmp_path / "f.nc")
    script = """import dcq_dask as dcq, xarray
for is_open in (False, True):
    dataset = is_open and xarray.open_dataset('f.nc')
    try:
        dcq.read('f.nc')
    except dcq.InputError as error:
        retained_error = error
    for name in ('temp', 'rain', 'temp'):
        assert list(dcq.read('f.nc', variable=name).station) == ['north', 'south']
dataset.load()"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


@pytest.mark.filterwarnings("ignore::dcq_dask.DataWarning")
def test_reference_data_passes_the_input_checks(reference, tmp_path):
    for file in sorted((SHARED_DIRECTORY / "data").glob("*.n[cp]*")):
        data = dcq.read(file, variable="X" if file.suffix == ".npz" else None)
        subset = np.asarray(data).reshape(len(data), -1)[:300, :1500]
        assert (
            write_and_read(tmp_path, pd.DataFrame(subset).add_prefix("v").to_csv(index=False)).shape
            == subset.shape
        )
