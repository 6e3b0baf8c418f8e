"""CF conventions, meshes, ensembles and the grids of several files."""

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dcq_dask as dcq
from dcq_dask import datasets

SIGMA = np.array([-0.125, -0.5, -0.875])


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_field(**coordinates):
    coordinates = {"time": pd.date_range("2001", periods=24, freq="MS"), **coordinates}
    shape = [len(values) for values in coordinates.values()]
    values = datasets.chain(24, int(np.prod(shape[1:]))).reshape(shape)
    return xr.DataArray(values, coordinates, list(coordinates), name="tas")


def write_variables(variables):
    """Write f.nc from {name: (dimensions, values, attributes)}, with no conversion by xarray or netCDF4."""
    with netCDF4.Dataset("f.nc", "w") as dataset:
        for dimensions, values, _ in variables.values():
            for dimension, size in zip(dimensions, np.shape(values), strict=True):
                if dimension not in dataset.dimensions:
                    dataset.createDimension(dimension, size)
        for name, (dimensions, values, attributes) in variables.items():
            variable = dataset.createVariable(name, np.asarray(values).dtype, dimensions)
            variable[:] = values
            variable.setncatts(attributes)


def write_mesh(sigma, **extra_variables):
    temperature = datasets.chain(24, 12).reshape(24, 3, 4)
    attributes = {"formula_terms": "sigma: siglay eta: zeta"} if extra_variables else {}
    write_variables(
        {
            "time": (["time"], np.arange(24.0), {"units": "days since 2001-01-01"}),
            "lat": (["node"], np.linspace(50, 51, 4), {}),
            "lon": (["node"], np.linspace(3, 4, 4), {}),
            "siglay": (["siglay", "node"][: sigma.ndim], sigma, attributes),
            "temp": (["time", "siglay", "node"], temperature, {"coordinates": "siglay lat lon"}),
            **extra_variables,
        }
    )
    return temperature


def test_field_referenced_by_formula_terms_is_readable():
    elevation = datasets.chain(24, 4, seed=1)
    temperature = write_mesh(SIGMA, zeta=(["time", "node"], elevation, {}))
    np.testing.assert_array_equal(dcq.read("f.nc", variable="zeta"), elevation)
    np.testing.assert_array_equal(dcq.read({"zeta": "f.nc"})["zeta"], elevation)
    np.testing.assert_array_equal(dcq.read("f.nc", select={"siglay": -0.5}), temperature[:, 1])
    with pytest.raises(dcq.InputError, match=r"variables are temp, zeta\."):
        dcq.read("f.nc", variable="salinity")


@pytest.mark.parametrize(
    ("node_scales", "listed", "choice"),
    [([1, 1, 1, 1], "-0.125, -0.5, -0.875", -0.5), ([1, 0.9, 0.8, 0.7], "0, 1, 2", 1)],
)
def test_two_dimensional_layer_coordinate_is_selectable(node_scales, listed, choice):
    temperature = write_mesh(np.outer(SIGMA, node_scales))
    with pytest.raises(dcq.InputError, match=rf"3 values of siglay: {listed}\. Choose"):
        dcq.read("f.nc")
    for selection, expected in [(choice, temperature[:, 1]), ("all", temperature.reshape(24, -1))]:
        result = dcq.fit("f.nc", 0.3, select={"siglay": selection})
        assert result.objective == pytest.approx(dcq.fit(expected, 0.3).objective)
        np.testing.assert_allclose(np.ravel(result.transform("f.nc")), np.ravel(result.transform(expected)))


@pytest.fixture
def global_field():
    return make_field(lat=np.array([10, 11, 12]) + 1 / 3, lon=np.arange(4) * 90 + 1 / 7)


def read_halves(field, convert_second):
    field[:12].to_netcdf("a.nc")
    convert_second(field[12:]).to_netcdf("b.nc")
    return dcq.read(["b.nc", "a.nc"])


@pytest.mark.parametrize(
    "convert",
    [
        lambda field: field.assign_coords(lat=field.lat.round(5)),
        lambda field: field.assign_coords(lat=field.lat.round(2), lon=field.lon.round(3)),
        lambda field: field.assign_coords(lat=field.lat.astype("f4"), lon=field.lon.astype("f4")),
        lambda field: field.assign_coords(lat=field.lat.round(4))[:, ::-1],
        lambda field: field.assign_coords(lon=((field.lon + 180) % 360 - 180).round(4)).sortby("lon"),
        lambda field: field[:, [1, 2, 0]].transpose("lon", "time", "lat"),
        lambda field: field.rename(time="valid_time"),
    ],
)
def test_equivalent_grids_are_aligned(global_field, convert):
    joined = read_halves(global_field, convert)
    np.testing.assert_array_equal(joined, global_field)
    np.testing.assert_array_equal(joined.lat, global_field.lat)
    np.testing.assert_array_equal(joined.lon, global_field.lon)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda field: field.assign_coords(lat=field.lat + 0.001), "coordinate lat has 10.333"),
        (lambda field: field.assign_coords(lat=field.lat.round()), "coordinate lat"),
        (lambda field: field.assign_coords(lon=field.lon + 0.25), "coordinate lon"),
        (lambda field: field.assign_coords(height=10.0), "height has 2.0 in one and 10.0"),
        (lambda field: field[:, :2], "lat has 3 values in one and 2"),
        (lambda field: field.drop_vars("lat"), "only some of them have the coordinate lat"),
        (lambda field: field.rename(lat="latitude"), "time, latitude, lon"),
    ],
)
def test_different_grids_are_rejected(global_field, convert, message):
    with pytest.raises(dcq.InputError, match=message):
        read_halves(global_field.assign_coords(height=2.0), convert)


def test_stations_are_not_joined_by_position():
    stations = make_field(station=["a", "b", "c"]).assign_coords(
        lat=("station", [1 / 3, 5, 9]), lon=("station", [3.0, 350, 7])
    )
    np.testing.assert_array_equal(read_halves(stations, lambda field: field[:, [2, 0, 1]]), stations)
    unnamed = stations.drop_vars("station")
    rounded = read_halves(unnamed, lambda field: field.assign_coords(lat=field.lat.round(4)))
    np.testing.assert_array_equal(rounded, stations)
    with pytest.raises(dcq.InputError, match="coordinate lat"):
        read_halves(unnamed, lambda field: field[:, [2, 0, 1]])


@pytest.mark.parametrize("stamp_index", [0, 1])
@pytest.mark.parametrize(
    "bounds_attributes",
    [
        {},
        {"units": "days since 2001-01-01"},
        {"units": "days since 2001-01-20"},
        {"units": "hours since 1900-01-01"},
        {"units": "days since 0001-01-01", "calendar": "proleptic_gregorian"},
        {"calendar": "360_day"},
    ],
)
def test_time_bounds_are_decoded_with_their_attributes(bounds_attributes, stamp_index):
    time_attributes = {"units": "days since 2001-02-01", "calendar": "standard"}
    encoding = time_attributes | bounds_attributes
    edges = pd.date_range("2001", periods=25, freq="MS").to_pydatetime()
    intervals = np.column_stack([edges[:-1], edges[1:]])
    bounds = netCDF4.date2num(intervals, **encoding).astype(float)
    stamps = netCDF4.date2num(intervals[:, stamp_index], **time_attributes).astype(float)
    values = datasets.chain(24, 3)
    write_variables(
        {
            "time": (["time"], stamps, time_attributes | {"bounds": "intervals"}),
            "intervals": (["time", "side"], bounds, bounds_attributes),
            "tas": (["time", "station"], values, {}),
        }
    )
    expected = [date.isoformat() for date in netCDF4.num2date(bounds.mean(axis=1), **encoding)]
    assert [date.isoformat() for date in dcq.read("f.nc").indexes["time"]] == expected
    np.testing.assert_array_equal(dcq.read("f.nc", months=[1]), values[[0, 12]])


def read_with_netcdf4(values, attributes):
    write_variables({"tas": (["time", "station"], values, attributes)})
    with netCDF4.Dataset("f.nc") as dataset:
        return dataset["tas"][:].astype(float).filled(np.nan)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "f4"])
@pytest.mark.parametrize("attributes", [{}, {"scale_factor": 0.5}])
def test_default_fill_value_matches_netcdf4(dtype, attributes):
    values = np.array([[1, 2], [3, netCDF4.default_fillvals[dtype]], [5, 4]], dtype)
    expected = read_with_netcdf4(values, attributes)
    assert np.isnan(expected).any() == (values.itemsize > 1)
    np.testing.assert_array_equal(dcq.read("f.nc"), expected)


@pytest.mark.filterwarnings("ignore:WARNING. .* cannot be safely cast", "ignore:WARNING. .* not used since")
@pytest.mark.parametrize("packing", [{}, {"scale_factor": np.float32(0.3), "add_offset": np.float32(1.7)}])
@pytest.mark.parametrize(
    "limits", [{"valid_max": 0.8}, {"valid_min": 0.7}, {"valid_range": [0.7, 0.8]}, {"missing_value": 0.9}]
)
def test_float64_limits_are_rounded_to_float32_data(limits, packing):
    values = np.array([[0.7, 0.8], [0.75, 0.7], [0.8, 0.72], [0.6, 0.9]], "f4")
    # netCDF4 ignores a limit that float32 cannot represent, so it masks only with the rounded limit.
    expected = read_with_netcdf4(
        values, {name: np.float32(value) for name, value in limits.items()} | packing
    )
    assert np.isnan(expected[3]).any()
    unmasked = read_with_netcdf4(values, limits | packing)
    actual = dcq.read("f.nc")
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    np.testing.assert_allclose(actual[:3], unmasked[:3], rtol=1e-6, equal_nan=False)


@pytest.mark.parametrize("grid", [{"lat": [0.0, 5], "lon": [0.0, 5]}, {"station": list("abc")}])
@pytest.mark.parametrize(
    "name", ["member", "number", "realization", "ensemble", "member_id", "run", "ens", "Ensemble_Member", "r"]
)
def test_ensemble_in_memory_is_rejected_like_its_file(name, grid):
    field = make_field(**{name: [1, 2, 3]}, **grid)
    if name == "r":
        field[name].attrs["standard_name"] = "realization"
    field.to_netcdf("f.nc")
    messages = set()
    for source in (field, field.chunk(), {"tas": field}, "f.nc"):
        with pytest.raises(dcq.InputError, match=f"3 values of {name}: 1, 2, 3") as error:
            dcq.fit(source, 0.5)
        messages.add(str(error.value))
    assert len(messages) == 1
    assert f'.stack(sample=("{name}", "time"))' in messages.pop()
    np.testing.assert_array_equal(dcq.read(field, select={name: 2}).squeeze(), field[:, 1])


@pytest.mark.parametrize("options", [{}, {"months": list(range(1, 11))}])
def test_model_of_all_members_accepts_queries(options):
    field = make_field(member=[1, 2, 3], lat=[0.0, 5], lon=[0.0, 5])
    field.to_netcdf("f.nc")
    samples = field[field.time.dt.month.isin(options.get("months", range(13)))].values.reshape(-1, 12)
    expected = dcq.fit(samples, 0.5).log_likelihood(samples)
    dcq.fit(field, 0.5, select={"member": "all"}, store="store", **options)
    for query in (field, "f.nc"):
        np.testing.assert_allclose(dcq.open_result("store").log_likelihood(query), expected)
    named = dcq.fit({"tas": field}, 0.5, select={"member": "all"}, **options)
    np.testing.assert_allclose(named.log_likelihood({"tas": field}), expected)


@pytest.mark.parametrize(
    "coordinates",
    [
        {"level": [850, 500], "lat": [0.0, 5], "lon": [0.0, 5]},
        {"band": [1, 2], "runway": [1, 2, 3]},
        {"member": [1], "lat": [0.0, 5], "lon": [0.0, 5]},
        {"member": [1, 2, 3]},
    ],
)
def test_other_dimensions_in_memory_remain_variables(coordinates):
    field = make_field(**coordinates)
    assert dcq.fit(field, 0.5).objective == pytest.approx(
        dcq.fit(field.values.reshape(24, -1), 0.5).objective
    )
