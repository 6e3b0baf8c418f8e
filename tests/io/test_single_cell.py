"""10x's layouts, feature types, and the forms of an AnnData."""

import gzip

import anndata
import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import io, sparse

import dcq_dask as dcq
from tests.io.commands import assert_commands_succeed

COUNTS = np.random.default_rng(0).poisson(np.exp(1 + 0.7 * dcq.datasets.chain(60, 10)))
NAMES = ["CD3", *(f"GENE{index}" for index in range(8)), "CD4"]
TYPES = ["Antibody Capture", *["Gene Expression"] * 8, "Antibody Capture"]
BARCODES = [f"AAAC{index}-1" for index in range(60)]


def write_matrix_group(group, counts):
    matrix = sparse.csc_array(counts.T)
    for name in ("data", "indices", "indptr", "shape"):
        group[name] = getattr(matrix, name)
    group["barcodes"] = np.array(BARCODES, "S")


def write_10x_hdf5(path):
    with h5py.File(path, "w") as root:
        write_matrix_group(root.create_group("matrix"), COUNTS)
        root["matrix/features/name"] = np.array(NAMES, "S")
        root["matrix/features/feature_type"] = np.array(TYPES, "S")


def write_10x_directory(path):
    path.mkdir()
    with gzip.open(path / "matrix.mtx.gz", "wb") as stream:
        io.mmwrite(stream, sparse.coo_array(COUNTS.T))
    for stem, columns in [("features", [range(10), NAMES, TYPES]), ("barcodes", [BARCODES])]:
        pd.DataFrame(columns).T.to_csv(path / f"{stem}.tsv.gz", sep="\t", header=False, index=False)


def make_anndata(convert=sparse.csr_matrix):
    features = pd.DataFrame({"feature_types": TYPES}, NAMES)
    return anndata.AnnData(convert(COUNTS), pd.DataFrame({"batch": ["a", "b"] * 30}, BARCODES), features)


WRITERS = {
    "cells.h5": write_10x_hdf5,
    "filtered_feature_bc_matrix": write_10x_directory,
    "cells.h5ad": lambda path: make_anndata().write_h5ad(path),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_only_gene_expression_is_read_by_default(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    expected = pd.DataFrame(COUNTS, BARCODES, NAMES)
    for options, columns in [
        ({}, NAMES[1:-1]),
        ({"variable": "all"}, NAMES),
        ({"variable": "Antibody Capture"}, ["CD3", "CD4"]),
        ({"columns": ["CD4", "GENE0"]}, ["CD4", "GENE0"]),
    ]:
        pd.testing.assert_frame_equal(dcq.read(path, **options).to_df(), expected[columns])
    result = assert_commands_succeed(path, COUNTS[:, 1:-1], tmp_path, normalization="depth")
    assert "2 features of type Antibody Capture (CD3, CD4)" in result.summary()["Set aside"]


def test_10x_version_2_has_a_group_for_each_genome(tmp_path):
    path = tmp_path / "cells.h5"
    for offset, genome in enumerate(["hg19", "mm10"]):
        with h5py.File(path, "a") as root:
            write_matrix_group(root.create_group(genome), COUNTS + offset)
            root[genome]["gene_names"] = np.array(NAMES, "S")
        table = dcq.read(path, variable=genome if offset else None).to_df()
        pd.testing.assert_frame_equal(table, pd.DataFrame(COUNTS + offset, BARCODES, NAMES))
    with pytest.raises(dcq.InputError, match="genomes are hg19, mm10"):
        dcq.read(path)


def test_layer_named_raw_precedes_the_raw_attribute():
    cells = anndata.AnnData(COUNTS + 1.0, layers={"raw": COUNTS})
    np.testing.assert_array_equal(dcq.read(cells, layer="raw"), COUNTS)
    cells.raw = anndata.AnnData(COUNTS[:, :7] + 2.0)
    np.testing.assert_array_equal(dcq.read(cells, layer="raw"), COUNTS)
    np.testing.assert_array_equal(dcq.read(cells, layer=".raw"), COUNTS[:, :7] + 2)
    del cells.layers["raw"]
    np.testing.assert_array_equal(dcq.read(cells, layer="raw"), COUNTS[:, :7] + 2)


@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csc_matrix, np.asarray])
@pytest.mark.parametrize("form", ["lazy", "backed", "url"])
def test_lazy_backed_and_remote_anndata_match_in_memory_fit(tmp_path, convert, form):
    path = tmp_path / "cells.h5ad"
    make_anndata(convert).write_h5ad(path)
    if form == "url":
        source = f"memory://{tmp_path.name}.h5ad"
        fsspec.filesystem("memory").pipe_file(source, path.read_bytes())
    else:
        source = anndata.experimental.read_lazy(path) if form == "lazy" else anndata.read_h5ad(path, "r")
    options = {"log1p": True, "most_variable": 6, "confounds": "batch"}
    result = dcq.fit(source, 0.2, **options)
    expected = dcq.fit(make_anndata(), 0.2, **options)
    np.testing.assert_allclose(result.precision.toarray(), expected.precision.toarray(), atol=1e-9)
    assert result.validate(source).gain == pytest.approx(expected.validate(make_anndata()).gain)
