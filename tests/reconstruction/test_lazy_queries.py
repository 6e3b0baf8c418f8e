"""Queries on Dask-backed data give lazy output that equals the output in memory."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dcq_dask as dcq
from tests.conftest import parse_summary, run_command
from tests.reconstruction.test_aggregates import make_polar_field

pytestmark = pytest.mark.filterwarnings("ignore::dcq_dask.DataWarning", "ignore::dcq_dask.ModelWarning")
FIELD = make_polar_field(120, np.random.default_rng(0)).rename("sst")
HIDDEN = FIELD.where(np.random.default_rng(1).random(FIELD.shape) > 0.4)
WEIGHTS = FIELD[0].drop_vars("time").notnull() / 11


@pytest.fixture(scope="module")
def result():
    return dcq.fit(FIELD, 0.15, anomalies="monthly", detrend=True)


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch):
    monkeypatch.setattr("dcq_dask.io.aligned_data.QUERY_CHUNK_ENTRIES", 300)


def assert_lazy_and_close(lazy, expected):
    assert dask.is_dask_collection(lazy)
    xr.testing.assert_allclose(lazy.compute(), expected)


@pytest.mark.parametrize(
    "rearrange",
    [lambda field: field, lambda field: field.isel(lat=slice(None, None, -1)).T, lambda field: field[:, 1:]],
    ids=["same layout", "other layout", "subregion"],
)
def test_lazy_imputation_equals_the_one_in_memory(result, rearrange):
    query = rearrange(HIDDEN)
    noise = 0.02 * query
    expected = result.impute(query, noise, aggregates={"mean": WEIGHTS})
    filled = result.impute(query.chunk(time=50, lon=2), noise.chunk(time=7), aggregates={"mean": WEIGHTS})
    assert_lazy_and_close(filled.mean, expected.mean)
    assert_lazy_and_close(filled.std, expected.std)
    assert_lazy_and_close(filled.aggregate_mean["mean"], expected.aggregate_mean["mean"])
    assert_lazy_and_close(filled.aggregate_std["mean"], expected.aggregate_std["mean"])


def test_other_lazy_queries_equal_those_in_memory(result):
    lazy = HIDDEN.chunk(time=50)
    assert_lazy_and_close(result.transform(lazy), result.transform(HIDDEN))
    assert_lazy_and_close(result.inverse_transform(result.transform(lazy)), HIDDEN)
    np.testing.assert_allclose(result.log_likelihood(lazy).compute(), result.log_likelihood(HIDDEN))
    np.testing.assert_allclose(result.validate(lazy), result.validate(HIDDEN))


def test_dask_array_is_not_computed_until_asked(samples):
    def raise_error(block):
        raise ZeroDivisionError

    lazy = da.from_array(samples, (20, -1)).map_blocks(raise_error, meta=np.empty((0, 0)))
    result = dcq.fit(samples, 0.3)
    for output in (
        result.impute(lazy).std,
        result.transform(lazy),
        result.log_likelihood(lazy, prepared=True),
    ):
        with pytest.raises(ZeroDivisionError):
            output.compute()


def test_model_is_one_node_of_the_graph_on_a_cluster(result, client):
    filled = result.impute(HIDDEN.chunk(time=30))
    assert sum(str(key).startswith("model-") for key in filled.mean.data.dask) == 1
    xr.testing.assert_allclose(filled.mean.compute(scheduler=client), result.impute(HIDDEN).mean)


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
@pytest.mark.parametrize("mode", ["in memory", "streamed", "cluster"])
def test_command_writes_several_fields_and_aggregates(suffix, mode, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    wind = (FIELD[:, 1:] + np.random.default_rng(2).normal(size=(120, 3, 3))).rename("wind")
    result = dcq.fit({"sst": FIELD, "wind": wind}, 0.15, store="s.zarr")
    HIDDEN.to_netcdf("sst.nc")
    wind.to_netcdf("wind.nc")
    WEIGHTS.rename("sst").to_netcdf("weights.nc")
    if mode != "in memory":
        monkeypatch.setattr("dcq_dask.io.formats.netcdf.MAX_EAGER_BYTES", 0)
        monkeypatch.setattr("dcq_dask.io.formats.netcdf.CHUNK_ENTRIES", 500)
    flags = ["--scheduler", request.getfixturevalue("client").scheduler.address] if mode == "cluster" else []
    flags += ["--noise", 0.1, "--aggregate", "mean=sst=weights.nc", "--out", f"out{suffix}"]
    invocation = run_command("impute", "s.zarr", "sst=sst.nc", "wind=wind.nc", *flags)
    assert invocation.exit_code == 0, invocation.output
    assert parse_summary(invocation.stdout)["Filled"].startswith(
        f"{int((HIDDEN.isnull() & FIELD.notnull()).sum())} of"
    )

    expected = result.impute({"sst": HIDDEN, "wind": wind}, 0.1, aggregates={"mean": {"sst": WEIGHTS}})
    with xr.open_datatree(f"out{suffix}", engine="zarr" if suffix == ".zarr" else "netcdf4") as tree:
        np.testing.assert_allclose(tree["sst/sst"], expected.mean["sst"])
        np.testing.assert_allclose(tree["wind/wind_std"], expected.std["wind"])
        np.testing.assert_allclose(tree["mean_std"], expected.aggregate_std["mean"])


def test_command_reads_weights_and_noise_from_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(dcq.datasets.chain(50, 3), columns=["a", "b", "c"])
    result = dcq.fit(table, 0.1, store="s.zarr")
    table.assign(b=np.nan).to_csv("data.csv", index=False)
    (tmp_path / "weights.csv").write_text("name,weight\nb,2\na,1\n")
    (tmp_path / "noise.csv").write_text("c,a\n0.5,0.1\n")
    flags = "--noise", "noise.csv", "--aggregate", "sum=weights.csv", "--out"
    assert run_command("impute", "s.zarr", "data.csv", *flags, "weights.csv", "--overwrite").exit_code == 2
    assert run_command("impute", "s.zarr", "data.csv", *flags, "out.csv").exit_code == 0
    expected = result.impute(table.assign(b=np.nan), [0.1, 0, 0.5], aggregates={"sum": [1, 2, 0]})
    np.testing.assert_allclose(pd.read_csv("out.aggregates.csv")["sum_std"], expected.aggregate_std["sum"])
