"""Smoke tests of the workflows on small inputs. No test asserts a run time."""

import json
import sys
from dataclasses import replace

import pytest
from click.testing import CliRunner

from workflows import climate
from workflows.benchmark import __main__ as benchmark
from workflows.paper import __main__ as paper
from workflows.paper.partitions import plot_sparsity_patterns


@pytest.mark.slow
def test_benchmark_compares_solvers_on_a_small_case(tmp_path, monkeypatch):
    peer = benchmark.PEERS["scikit-learn"]
    local_peer = replace(peer, command=(sys.executable, *peer.command[1:]), thread_counts=(1,))
    monkeypatch.setitem(benchmark.PEERS, peer.name, local_peer)
    monkeypatch.setattr(benchmark, "install_solver", lambda name: name == peer.name)
    options = ["--out", str(tmp_path), "--only", "chain/50/0.25", "--peers", "scikit-learn,glassoFast"]
    assert CliRunner().invoke(benchmark.main, options, catch_exceptions=False).exit_code == 0

    timings = json.loads((tmp_path / "results.json").read_text())["cases"]["chain/50/0.25"]["timings"]
    assert timings["glassoFast"]["outcome"] == "missing"
    for solver in ("dcq-dask", "scikit-learn"):
        assert timings[solver]["outcome"] == "ok"
        assert -1e-8 < timings[solver]["error"] <= 1e-6
    assert "| chain/0.25 |" in (tmp_path / "tables.md").read_text()
    assert (tmp_path / "error-against-time.png").stat().st_size > 1000


@pytest.mark.slow
def test_paper_experiments_run_on_a_small_synthetic_set(tmp_path):
    options = ["--out", str(tmp_path), "--only", "synthetic", "--size", "800", "--baseline-cap", "0"]
    assert CliRunner().invoke(paper.main, options, catch_exceptions=False).exit_code == 0
    row = next(line for line in (tmp_path / "tables.md").read_text().splitlines() if "synthetic/0.3 " in line)
    random, spectral, oracle = map(float, row.strip("| ").split("|")[1:])
    assert random < 0.3 < 0.95 < min(spectral, oracle)
    plot_sparsity_patterns(paper.generate_synthetic_samples(400), 0.35, tmp_path / "patterns.png")
    assert {file.name for file in tmp_path.glob("*.png")} == {"paper-curves.png", "patterns.png"}


def test_climate_workflow_writes_all_outputs(tmp_path):
    invocation = CliRunner().invoke(
        climate.main, ["--out", tmp_path, "--region", "-20,20,150,250"], catch_exceptions=False
    )
    assert "status=converged" in invocation.output
    assert {file.name for file in tmp_path.iterdir()} == {
        "network.zarr",
        "maps.nc",
        "edges.parquet",
        "report.html",
    }
