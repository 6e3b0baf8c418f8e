"""Labels that look like positions, differ from the model's, or cover only some of its variables."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dcq_dask as dcq
from tests.alignment.test_relabeling import DATES, FIELD, NAMES, STATIONS, TABLE, VALUES, mask_values
from tests.conftest import parse_summary, run_command


@pytest.fixture(scope="module")
def field_result():
    return dcq.fit(FIELD.assign_coords(level=500), 0.3)


@pytest.fixture(scope="module")
def table_result():
    return dcq.fit(TABLE, 0.3)


def test_longitudes_from_zero_are_labels():
    values = dcq.datasets.smooth_field(30, 720).reshape(30, 2, 360)
    field = xr.DataArray(values, {"time": DATES[:30], "lat": [0, 1], "lon": np.arange(-180, 180)})
    result = dcq.fit(field, 0.8)
    query = field.assign_coords(lon=field.lon % 360).sortby("lon")
    np.testing.assert_allclose(result.log_likelihood(query), result.log_likelihood(field))


def test_cyclic_longitude_is_imputed_at_both_copies(field_result):
    query = mask_values(FIELD)
    cyclic = xr.concat([query, query[..., :1].assign_coords(lon=query.lon[:1] + 360)], "lon")
    expected = field_result.impute(query).mean
    np.testing.assert_allclose(field_result.impute(cyclic).mean, expected[..., [0, 1, 2, 3, 0]])


def test_other_region_is_rejected_by_coordinate(field_result):
    shifted = FIELD.assign_coords(lat=FIELD.lat + 10).rename(lat="latitude", lon="longitude")
    for query in (field_result.validate, field_result.impute):
        with pytest.raises(dcq.InputError, match=r"coordinate lat, it lacks -9\.66.*unexpected 20\.33"):
            query(shifted)


def test_other_level_is_rejected_also_from_store(tmp_path):
    file = tmp_path / "z.nc"
    xr.concat([FIELD, FIELD + 50], pd.Index([500, 850], name="level")).to_netcdf(file)
    dcq.fit(file, 0.3, select={"level": 500}, store=tmp_path / "run.zarr")
    result = dcq.open_result(tmp_path / "run.zarr")
    expected = result.validate(FIELD)
    assert result.validate(xr.load_dataarray(file)) == pytest.approx(expected)
    assert result.validate(FIELD.assign_coords(pressure_level=500.0, number=7)) == pytest.approx(expected)
    with pytest.raises(dcq.InputError, match="coordinate level, it lacks 500, and has the unexpected 850"):
        result.validate(file, select={"level": 850})
    for query in (FIELD.assign_coords(plev=850), FIELD.expand_dims(level=[850]).drop_vars(["lat", "lon"])):
        with pytest.raises(dcq.InputError, match="level"):
            result.log_likelihood(query)


@pytest.mark.parametrize("shift", [2, 5, 1000])
def test_samples_with_other_means_never_score_well(shift):
    values = np.random.default_rng(0).normal(size=(400, 30)) / 4 + np.random.default_rng(1).normal(
        size=(400, 1)
    )
    result = dcq.fit(values[:200], 0.05)
    with pytest.warns(dcq.ModelWarning, match="does not describe them"):
        gain = result.validate(values[200:] + shift).gain
    assert gain < min(result.validate(values[200:]).gain - 0.5, 0.5)


def test_stations_at_one_position_cannot_be_reordered():
    stations = STATIONS.assign_coords(lon=STATIONS.lon.where(STATIONS.station > 1, 5))
    result = dcq.fit(stations, 0.3)
    assert result.validate(stations).gain > 0
    with pytest.raises(dcq.InputError, match="labels of data differ"):
        result.validate(stations[:, ::-1])


def test_table_of_stations_is_matched_by_identifier():
    result = dcq.fit(STATIONS.assign_coords(station=NAMES), 0.3)
    np.testing.assert_allclose(result.log_likelihood(TABLE.iloc[:, ::-1]), result.log_likelihood(VALUES))


def test_stacked_map_is_matched_by_its_levels(field_result):
    weights = FIELD[0].to_series().sort_values()
    assert field_result.variance_of(weights) == pytest.approx(field_result.variance_of(VALUES[0]))


def test_variance_of_counts_merged_cells():
    field = FIELD.assign_coords(lat=[70.0, 80.0, 90.0]).copy()
    field[:, 2] = field[:, 2, 0]
    with pytest.warns(dcq.DataWarning, match="repeat another"):
        result = dcq.fit(field, 0.3)
    weights = field[0]
    expected = weights.values.ravel() @ result.covariance().values @ weights.values.ravel()
    assert result.variance_of(weights) == pytest.approx(expected, rel=1e-6)


def test_variance_of_gives_omitted_variables_no_weight(table_result, field_result):
    covariance = table_result.covariance()
    expected = covariance.v1.v1 + 4 * covariance.v7.v7 + 4 * covariance.v1.v7
    assert table_result.variance_of({"v7": 2, "v1": 1}) == pytest.approx(expected, rel=1e-6)
    with pytest.raises(dcq.InputError, match="unexpected 'w'"):
        table_result.variance_of(pd.Series({"v7": 2, "w": 1}))
    box = FIELD[0].where(FIELD.lat > 0)
    expected = field_result.variance_of(box.fillna(0).values.ravel())
    assert field_result.variance_of(box) == field_result.variance_of(box.dropna("lat")) == expected


def test_absent_column_is_named_or_imputed(table_result):
    with pytest.raises(dcq.InputError, match="lacks 'v4'"):
        table_result.validate(TABLE.drop(columns="v4"))
    expected = table_result.impute(TABLE.assign(v4=np.nan))
    for actual_part, expected_part in zip(
        table_result.impute(TABLE.drop(columns="v4")), expected, strict=True
    ):
        pd.testing.assert_frame_equal(actual_part, expected_part)
    row = table_result.impute(TABLE.iloc[3].drop("v4")).mean
    pd.testing.assert_series_equal(row, expected.mean.iloc[3])


def test_subregion_is_imputed_on_the_full_grid():
    result = dcq.fit(FIELD, 0.3, anomalies="monthly")
    subregion = FIELD.isel(lat=[2, 1]).rename(lat="latitude")
    expected = result.impute(FIELD.where(FIELD.lat > 0), noise=0.1).mean
    xr.testing.assert_allclose(result.impute(subregion, noise=0.1 + 0 * subregion[0]).mean, expected)
    xr.testing.assert_allclose(result.impute(subregion[5], noise=0.1).mean, expected[5])


def test_absent_field_is_imputed():
    result = dcq.fit({"grid": FIELD[:, :2], "index": TABLE[NAMES[8:]]}, 0.3)
    expected = result.impute({"grid": FIELD[:, :2] * np.nan, "index": TABLE[NAMES[8:]]}).mean["grid"]
    xr.testing.assert_allclose(result.impute({"index": TABLE[NAMES[:7:-1]]}).mean["grid"], expected)


def test_stacked_members_are_samples():
    members = xr.concat([FIELD, FIELD[::-1].assign_coords(time=DATES)], pd.Index([1, 2], name="member"))
    stacked = members.stack(run=("member", "time"))
    result = dcq.fit(stacked, 0.3, anomalies="monthly", detrend=True)
    concatenated = xr.concat([member.drop_vars("member") for member in members], "time")
    assert result.objective == pytest.approx(
        dcq.fit(concatenated, 0.3, anomalies="monthly", detrend=True).objective
    )
    np.testing.assert_allclose(result.log_likelihood(stacked), result.log_likelihood(concatenated))
    with pytest.raises(dcq.InputError, match="Stack those"):
        result.validate(members)


def test_impute_command_keeps_unmodeled_columns(tmp_path):
    query = mask_values(TABLE)
    query.to_csv(tmp_path / "query.csv")
    result = dcq.fit(TABLE, 0.3, most_variable=5, store=tmp_path / "run.zarr")
    outcome = run_command(
        "impute", tmp_path / "run.zarr", tmp_path / "query.csv", "--out", tmp_path / "out.csv"
    )
    written = pd.read_csv(tmp_path / "out.csv", index_col=0)
    modeled = list(result.variables.coordinates["name"])
    assert list(written) == NAMES
    np.testing.assert_allclose(written.drop(columns=modeled), query.drop(columns=modeled))
    np.testing.assert_allclose(written[modeled], result.impute(query[modeled]).mean)
    counts = query[modeled].isna().sum().sum(), query.isna().sum().sum()
    assert parse_summary(outcome.stdout)["Filled"].startswith("{} of {} missing values".format(*counts))


def test_impute_command_never_replaces_its_confounds(tmp_path):
    confounds = pd.DataFrame({"age": np.arange(72.0) % 7})
    file = tmp_path / "confounds.csv"
    confounds.to_csv(file, index=False)
    mask_values(TABLE).to_csv(tmp_path / "query.csv")
    dcq.fit(TABLE, 0.3, confounds=confounds, store=tmp_path / "run.zarr")
    arguments = (
        tmp_path / "run.zarr",
        tmp_path / "query.csv",
        "--confounds",
        file,
        "--out",
        file,
        "--overwrite",
    )
    assert run_command("impute", *arguments).exit_code == 2
    pd.testing.assert_frame_equal(pd.read_csv(file), confounds)
