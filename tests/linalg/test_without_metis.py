"""The SciPy fallback that orders and partitions graphs on platforms without a pymetis wheel."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

import dcq_dask as dcq
from dcq_dask import datasets
from dcq_dask.linalg import graph_partition
from dcq_dask.linalg.cholesky import analyze_sparsity, factorize_sparse
from tests.linalg.test_linalg import GRAPHS, make_laplacian
from tests.solvers.test_divided import assert_matches_dense_reference, make_field_with_long_edges
from workflows import wheels


@pytest.fixture(autouse=True)
def _hide_metis(monkeypatch):
    monkeypatch.setattr(graph_partition, "HAS_METIS", False)


def make_shuffled_laplacian(name):
    order = np.random.default_rng(0).permutation(GRAPHS[name].shape[0])
    return make_laplacian(GRAPHS[name], 0.1)[order][:, order]


def test_package_imports_and_fits_without_pymetis():
    script = "import sys; sys.modules['pymetis'] = None; import dcq_dask as dcq; "
    script += "assert dcq.fit(dcq.datasets.chain(100, 20), 0.3).converged"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_pymetis_is_required_only_on_platforms_with_wheels():
    required = [name for name in wheels.PLATFORMS if "pymetis" in str(wheels.list_requirements(name, "3.13"))]
    assert required == ["linux-x86", "macos-x86", "macos-arm"]


@pytest.mark.parametrize("name", GRAPHS)
def test_cholesky_agrees_with_lapack(name, monkeypatch):
    monkeypatch.setattr("dcq_dask.linalg.cholesky.ORDERING_COST", 0.0)
    matrix = make_shuffled_laplacian(name)
    factor = factorize_sparse(matrix)
    rhs = np.arange(matrix.shape[0], dtype=float)[:, None]
    assert factor.log_det == pytest.approx(np.linalg.slogdet(matrix.toarray())[1])
    np.testing.assert_allclose(matrix @ factor.solve(rhs), rhs, atol=1e-8)


def test_minimum_degree_order_keeps_factor_sparse(monkeypatch):
    monkeypatch.setattr("dcq_dask.linalg.cholesky.ORDERING_COST", 0.0)
    analysis = analyze_sparsity(make_shuffled_laplacian("grid"))
    assert analysis.entry_count < 2000 * 40 / 2  # Half the entries of a banded factor.


@pytest.mark.parametrize("part_count", [2, 5, 40])
@pytest.mark.parametrize("name", GRAPHS)
def test_partition_has_balanced_parts(name, part_count):
    graph = sparse.csr_array(GRAPHS[name] + GRAPHS[name].T)
    sizes = np.bincount(graph_partition.partition_graph(graph, np.ones(graph.nnz, np.int64), part_count, 0))
    assert len(sizes) <= part_count
    assert sizes.max() <= 1.5 * np.ceil(graph.shape[0] / part_count)


def test_cut_is_small_and_avoids_edges_with_large_weights():
    graph = sparse.csr_array(GRAPHS["grid"] + GRAPHS["grid"].T)
    rows, columns = graph.nonzero()
    is_heavy = abs(rows + columns - 2000) < 60
    labels = graph_partition.partition_graph(graph, 1 + 30 * is_heavy, 2, 0)
    is_cut = labels[rows] != labels[columns]
    assert 0 < is_cut.sum() / 2 <= 50
    assert not (is_cut & is_heavy).any()


@pytest.mark.parametrize("make_samples", [make_field_with_long_edges, lambda size: datasets.chain(200, size)])
def test_a_divided_fit_converges(make_samples):
    samples = make_samples(600)
    result = dcq.fit(samples, 0.4, refine="divided", tol=1e-8)
    assert_matches_dense_reference(result, samples, 0.4, 1e-8)
