"""Reading and subsetting NetCDF and Zarr fields."""

import warnings

import dask.base
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dcq_dask as dcq
from dcq_dask import datasets
from tests.conftest import SHARED_DIRECTORY, run_command


@pytest.fixture
def field(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    axes = {
        "time": pd.date_range("2000", periods=48, freq="MS"),
        "level": [850, 500],
        "lat": [30.0, 10, -10],
        "lon": np.arange(0, 360, 60.0),
    }
    return xr.DataArray(datasets.smooth_field(48, 36).reshape(48, 2, 3, 6), axes, name="u")


def assert_values_close(actual, expected, tolerance=1e-12):
    np.testing.assert_allclose(actual.values, np.asarray(expected), atol=tolerance)


def test_selection_errors_list_the_valid_values(field):
    xr.Dataset({"u": field, "v": -field}).to_netcdf("f.nc")
    for options, message in [
        ({}, "variables are u, v"),
        ({"variable": "w"}, "no 'w'"),
        ({"variable": "u"}, "2 values of level: 850, 500"),
        ({"variable": "u", "select": {"level": 200}}, "Its values are 850, 500"),
        ({"variable": "u", "select": {"plev": 500}}, "time, level, lat, lon"),
        ({"variable": "u", "select": {"level": 500}, "period": "1980"}, "The dates run from 2000-01-01"),
    ]:
        with pytest.raises(dcq.InputError, match=message):
            dcq.read("f.nc", **options)
    assert_values_close(dcq.read("f.nc", variable="v", select={"level": "all"}), -field)


@pytest.mark.parametrize("file", ["f.nc", "f.zarr"])
def test_period_region_and_months_select_a_subset(field, file):
    if file == "f.nc":
        field.to_netcdf(file)
    else:
        field.to_zarr(file, consolidated=False)
    options = [
        "--select",
        "level=500",
        "--period",
        "2001:2003-11",
        "--months",
        "12,1,2",
        "--region",
        "0,40,-70,60",
    ]
    assert run_command("fit", file, *options, "--alpha", 0.3, "--out", "s").exit_code == 0
    subset = field.sel(level=500, time=slice("2001", "2003-11"), lat=[30, 10], lon=[0, 60, 300])
    expected = dcq.fit(subset[subset.time.dt.season == "DJF"].values.reshape(8, 6), 0.3)
    np.testing.assert_allclose(dcq.open_result("s").precision.toarray(), expected.precision.toarray())
    assert run_command("check", "s", file).exit_code == 0
    assert "replace the input" in run_command("fit", file, *options, "--out", file, "--overwrite").stderr


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
def test_files_are_concatenated_in_any_order_and_calendar(field, calendar):
    field = field.isel(level=0).assign_coords(
        time=xr.date_range("2000", periods=48, freq="MS", calendar=calendar)
    )
    for name, (_, year) in zip("dbca", field.groupby("time.year"), strict=True):
        packing = {
            "dtype": "int16",
            "scale_factor": 1e-3,
            "add_offset": ord(name) / 100,
            "_FillValue": -1 << 15,
        }
        year.transpose("lon", "time", "lat").to_netcdf(f"{name}.nc", encoding={"u": packing})
    actual = dcq.read("*.nc", months=[2, 3]).transpose(*field.dims)
    assert_values_close(actual, field[field.time.dt.month.isin([2, 3])], 1e-3)
    with pytest.raises(dcq.InputError, match="overlap"):
        dcq.read(["a.nc", "b.nc", "a.nc"])
    field[:2].assign_coords(lat=[1.0, 2, 3]).to_netcdf("e.nc")
    with pytest.raises(dcq.InputError, match="one grid"):
        dcq.read(["a.nc", "e.nc"])


def test_unwritten_and_invalid_values_are_missing(field):
    with netCDF4.Dataset("f.nc", "w") as file:
        for name, size in (("record", 5), ("station", 4)):
            file.createDimension(name, size)
        values = file.createVariable("u", "f4", ("record", "station"))
        values[:4] = np.arange(16).reshape(4, 4)
        values.valid_max = 14
    with pytest.raises(dcq.InputError, match="time-dimension"):
        dcq.read("f.nc")
    assert np.flatnonzero(dcq.read("f.nc", time_dimension="record").isnull()).tolist() == [15, 16, 17, 18, 19]


def test_region_masks_a_curvilinear_grid(field):
    y, x = np.mgrid[:6, :6]
    coordinates = {
        "TLAT": (("j", "i"), 5.0 * y + x, {"units": "degrees_north"}),
        "TLONG": (("j", "i"), 5.0 * x - y, {"units": "degrees_east"}),
    }
    xr.Dataset({"u": (("time", "j", "i"), field.values.reshape(48, 6, 6)), **coordinates}).to_netcdf("f.nc")
    inside = (5 * y + x <= 20) & (5 * x - y >= 3)
    with pytest.warns(dcq.DataWarning, match="wholly missing"):
        result = dcq.fit("f.nc", 0.3, region=(0, 20, 3, 90))
    assert result.objective == pytest.approx(
        dcq.fit(field.values.reshape(48, 6, 6)[:, inside], 0.3).objective
    )
    maps = result.to_xarray()
    assert (maps.TLAT.dims, int(maps.degree.count())) == (("j", "i"), inside.sum())


@pytest.mark.parametrize("workers_can_access", [True, False])
def test_large_file_is_streamed(field, client, monkeypatch, workers_can_access):
    monkeypatch.setattr("dcq_dask.io.formats.netcdf.MAX_EAGER_BYTES", 0)
    monkeypatch.setattr("dcq_dask.io.formats.netcdf.CHUNK_ENTRIES", 100)
    monkeypatch.setattr("dcq_dask.pipeline.covariance_tasks.CHUNK_ENTRIES", 200)
    if not workers_can_access:
        monkeypatch.setattr("dcq_dask.execution.cluster.can_workers_access", lambda _, files: not files)
    field = field.isel(level=0).where(lambda values: values < 3)
    field.to_netcdf("f.nc")
    options = {"alpha": 0.2, "anomalies": "monthly", "detrend": True, "missing": "drop"}
    assert dcq.read("f.nc").chunks
    streamed = dcq.fit("f.nc", **options, client=client, store="a")
    in_memory = dcq.fit(field, **options, store="b")
    assert streamed.n_samples == in_memory.n_samples < 48
    assert streamed.fingerprint == in_memory.fingerprint
    assert streamed.objective == pytest.approx(in_memory.objective, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "variable", "select", "subset"),
    [
        ("air_2022_day5.nc", "air", {"level": 500, "lat": "20:50"}, np.s_[:, 5, 16:29]),
        (
            "eraint_uvz.nc",
            "u",
            {"level": 500, "latitude": "40:45", "longitude": "0:9"},
            np.s_[:, 1, 60:67, 240:253],
        ),
        ("hgt.nc", "HGT", {"lat": "0:30"}, np.s_[:, 36:49]),
        ("hgt_djf.nc", "z", {}, np.s_[:]),
        ("sst_ndjfm_anom.nc", "sst", {}, np.s_[:]),
        ("A1B_north_america.nc", "air_temperature", {}, np.s_[:]),
    ],
)
def test_fit_of_published_field_matches_fit_of_array(reference, file, variable, select, subset):
    path = SHARED_DIRECTORY / "data" / "as_published" / file
    with warnings.catch_warnings(action="ignore"), netCDF4.Dataset(path) as raw:
        values = raw[variable][subset]
        result = dcq.fit(path, 0.8, select=select, variable=variable if "eraint" in file else None)
        distinct = np.delete(np.arange(result.variables.count), result.merged[:, 0])
        expected = dcq.fit(values.reshape(len(values), -1)[:, distinct], 0.8)
    assert result.converged
    assert result.n_edges > 0
    assert np.array_equal(np.intersect1d(result.excluded, distinct), distinct[expected.excluded])
    assert result.objective == pytest.approx(expected.objective, abs=1e-6 * result.variables.count)


def test_fit_of_published_table_matches_fit_of_array(reference):
    path = SHARED_DIRECTORY / "data" / "as_published" / "fmri_timeseries.csv"
    result = dcq.fit(path, 0.2)
    assert result.objective == pytest.approx(
        dcq.fit(np.loadtxt(path, delimiter=",", skiprows=1), 0.2).objective
    )
    assert result.variables.coordinates["name"][:2].tolist() == ["WM", "Vent"]


@pytest.mark.slow
def test_sea_surface_temperature_fit_is_optimal_and_exports_maps(reference, tmp_path):
    path = SHARED_DIRECTORY / "data" / "climate_ersst.nc"
    with pytest.warns(dcq.DataWarning, match=r"Excluded 194 constant variables: \(lat=88.0, lon="):
        result = dcq.fit(path, 0.5, anomalies="monthly")
    assert -1e-8 <= result.objective - reference("cases").OPTIMA["sst", 0.5] <= result.gap <= 10_794e-6
    dcq.export(result, tmp_path / "maps.nc")
    sst = xr.load_dataarray(path)
    maps = xr.load_dataset(tmp_path / "maps.nc")
    assert (maps.degree.notnull() == (sst.max("time") > sst.min("time"))).all()
    assert maps.degree.sel(lat=0, lon=200) > 0


@pytest.fixture
def levels():
    axes = {"time": range(9), "level": [976.32487654, 992.5561], "lat": [0.0, 5.0], "lon": [0.0, 5.0]}
    return xr.DataArray(np.random.default_rng(0).normal(size=(9, 2, 2, 2)), axes, name="air").to_dataset()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_level_is_selected_by_its_listed_or_rounded_value(levels, dtype):
    levels["level"] = levels.level.astype(dtype)
    with pytest.raises(dcq.InputError, match="No cell has level") as error:
        dcq.read(levels, select={"level": 976.3})
    listed = str(error.value).partition("are ")[2].partition(",")[0]
    for level in (listed, 976.325):
        assert np.array_equal(dcq.read(levels, select={"level": level}), levels.air[:, 0])


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_urls_are_read_except_for_remote_netcdf(levels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    levels.to_netcdf("x.nc")
    levels.to_zarr("memory://fields/air", mode="w")
    for url in ("memory://fields/air", "memory://fields/air/", "file://x.nc", f"file://{tmp_path}/x.nc"):
        assert np.array_equal(dcq.read(url, select={"level": "all"}), levels.air)
    with pytest.raises(dcq.InputError, match="local files only"):
        dcq.read("memory://fields/x.nc")


def test_reading_does_not_use_the_dask_thread_pool(field, monkeypatch):
    field[:12].to_netcdf("a.nc")
    field[12:].to_netcdf("b.nc")
    monkeypatch.setitem(dask.base.named_schedulers, "threads", None)
    assert dcq.read(["a.nc", "b.nc"], select={"level": "all"}).shape == field.shape
