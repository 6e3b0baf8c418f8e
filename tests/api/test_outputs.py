"""Tests of querying a result as a Gaussian model, and of `export`."""

import csv
import subprocess
import sys

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import io, sparse, stats

import dcq_dask as dcq
from dcq_dask import datasets
from tests.conftest import run_command

UNSAFE_NAMES = [
    "=1+1",
    "<script>window.ran=1</script>",
    "<img src=x onerror='window.ran=1'>",
    "$$x^2$$",
    "@é",
]


@pytest.fixture
def named_result():
    return dcq.fit(pd.DataFrame(datasets.chain(200, 5), columns=UNSAFE_NAMES), 0.3)


@pytest.fixture
def gridded_fit():
    axes = {"time": range(60), "lat": np.arange(70, -10, -10.0), "lon": np.arange(0, 160, 10.0)}
    field = xr.DataArray(datasets.smooth_field(60, 128).reshape(60, 8, 16), axes)
    field[:, 0, 0] = np.nan
    with pytest.warns(dcq.DataWarning):
        return dcq.fit(field, 0.4, levels=1), field


def test_queries_on_sparse_factor_match_dense_gaussian():
    samples = 5 + datasets.smooth_field(100, 1500) * np.linspace(1, 3, 1500)
    result = dcq.fit(samples, 0.6)
    covariance = np.linalg.inv(result.precision.toarray())
    np.testing.assert_allclose(result.solve(samples[:3].T), covariance @ samples[:3].T, atol=1e-8)
    np.testing.assert_allclose(result.solve(samples[0]), covariance @ samples[0], atol=1e-8)
    expected = stats.multivariate_normal(samples.mean(axis=0), covariance).logpdf(samples[:4])
    np.testing.assert_allclose(result.log_likelihood(samples[:4]), expected)
    draws = result.sample(4000, random_state=0)
    assert np.abs(np.cov(draws.T) - covariance)[:100].max() < 0.12 * np.sqrt(covariance[99, 99] * 9 * 2)
    assert result.log_likelihood(draws).mean() == pytest.approx(
        -stats.multivariate_normal(cov=covariance).entropy(), abs=2
    )


def test_new_samples_are_aligned_by_name_or_coordinates(named_result, gridded_fit):
    table = named_result.sample(3, 0)
    assert np.array_equal(
        named_result.log_likelihood(table.iloc[:, ::-1]), named_result.log_likelihood(table.values)
    )
    result, field = gridded_fit
    expected = result.log_likelihood(field.values.reshape(60, -1))
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(
        result.log_likelihood(field.sortby("lat").transpose("lon", "time", "lat")), expected
    )
    with pytest.raises(dcq.InputError, match="128 values"):
        result.log_likelihood(np.ones((3, 127)))


def test_exported_files_match_result(gridded_fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, field = gridded_fit
    for suffix in ("csv", "parquet", "graphml", "mtx", "npz", "nc"):
        dcq.export(result, f"out.{suffix}")
    theta = result.precision.toarray()
    assert np.array_equal(io.mmread("out.mtx").toarray(), theta)
    assert np.array_equal(sparse.load_npz("out.npz").toarray(), theta)
    edges = pd.read_csv("out.csv")
    pd.testing.assert_frame_equal(edges, pd.read_parquet("out.parquet"), check_dtype=False)
    i, j = edges.source, edges.target
    np.testing.assert_allclose(edges.partial_correlation, -theta[i, j] / np.sqrt(theta[i, i] * theta[j, j]))
    assert np.array_equal(edges.target_lon, field.lon[j.values % 16])
    graph = nx.read_graphml("out.graphml", node_type=int)
    assert (len(graph), graph.number_of_edges(), graph.nodes[17]["lat"]) == (127, result.n_edges, 60)

    maps = xr.load_dataset("out.nc")
    adjacency = (theta != 0) & ~np.eye(128, dtype=bool)
    areas = np.cos(np.radians(field.lat.values)).repeat(16)
    assert np.isnan(maps.to_array()[:, 0, 0]).all()
    assert np.array_equal(maps.lat, field.lat)
    assert np.array_equal(maps.degree.values.ravel()[1:], adjacency.sum(axis=1)[1:])
    np.testing.assert_allclose(
        maps.area_weighted_degree.values.ravel()[1:], (adjacency @ areas)[1:] / areas[1:].sum()
    )
    assert maps.mean_edge_length[1, 1] == pytest.approx(edges.length_km[(i == 17) | (j == 17)].mean())


def test_export_replaces_file_only_with_overwrite(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dcq.fit(samples, 0.3, store="s")
    (tmp_path / "data.csv").write_text("years of work")
    for command in (
        ["export", "s", "data.csv"],
        ["report", "s", "--out", "data.csv"],
        ["export", "s", "x.doc"],
        ["export", "s", "no/x.csv"],
    ):
        assert run_command(*command).exit_code == 2
    assert (tmp_path / "data.csv").read_text() == "years of work"
    assert run_command("export", "s", "data.csv", "--overwrite").exit_code == 0
    assert len(pd.read_csv("data.csv")) == dcq.open_result("s").n_edges


def test_formula_names_are_escaped_and_round_trip(named_result, tmp_path):
    dcq.export(named_result, tmp_path / "e.csv")
    with (tmp_path / "e.csv").open(encoding="utf-8-sig") as file:
        names = {row[column] for row in csv.DictReader(file) for column in ("source_name", "target_name")}
    assert names == {"'=1+1", "'@é", *UNSAFE_NAMES[1:4]}
    table = pd.DataFrame(datasets.chain(200, 5), columns=UNSAFE_NAMES).iloc[:, ::-1]
    assert dcq.fit(table, np.inf, prior=tmp_path / "e.csv").n_edges == named_result.n_edges
    assert list(named_result.to_networkx()) == list(named_result.to_xarray().name) == UNSAFE_NAMES


@pytest.mark.parametrize("suffix", ["csv", "tsv.gz", "parquet"])
@pytest.mark.parametrize("name", ["+A1", " +A1", "-1", "\tA", "a\rb", "\rA", "a\nb", "a\x01b", "NA", "a;b"])
def test_exported_name_round_trips_as_prior(name, suffix, tmp_path):
    table = pd.DataFrame(datasets.chain(200, 3), columns=["x", name, "y"])
    result = dcq.fit(table, 0.3)
    file = tmp_path / f"e.{suffix}"
    dcq.export(result, file)
    assert dcq.fit(table.iloc[:, ::-1], np.inf, prior=file).n_edges == result.n_edges == 2
    if suffix == "csv":
        assert len(pd.read_csv(file)) == 2


def test_graphml_escapes_control_characters(tmp_path):
    table = pd.DataFrame(datasets.chain(200, 3), columns=["a\x01", "a\x1b", "é\t<"])
    dcq.export(dcq.fit(table, 0.3), tmp_path / "g.graphml")
    assert list(nx.read_graphml(tmp_path / "g.graphml")) == [r"a\x01", r"a\x1b", "é\t<"]


@pytest.mark.slow
@pytest.mark.parametrize("max_file_bytes", [0, 2000])
def test_export_to_full_disk_reports_error_and_leaves_no_file(samples, tmp_path, max_file_bytes):
    dcq.fit(samples, 0.3, store=tmp_path / "s")
    script = (
        f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({max_file_bytes}, {max_file_bytes})); "
    )
    script += "from dcq_dask.cli.commands import main; main()"
    command = [sys.executable, "-B", "-c", script, "export", tmp_path / "s", tmp_path / "maps.nc"]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert completed.returncode == 2, completed.stderr
    assert "the disk may be full" in completed.stderr
    assert "Traceback" not in completed.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["s"]
