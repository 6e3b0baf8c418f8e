"""AnnData, sparse matrices, NIfTI, MATLAB and Stata, against fits of their plain arrays."""

import struct
import sys
import tracemalloc

import anndata
import nibabel
import numpy as np
import pandas as pd
import pytest
from scipy import io, sparse

import dcq_dask as dcq
from tests.conftest import run_command

COUNTS = np.floor(np.exp(dcq.datasets.chain(120, 30) * np.linspace(0.5, 1.5, 30))).astype(np.float32)
GENES = [f"g{index}" for index in range(30)]
AFFINE = np.array([[-2, 0, 0, 40], [0, 3, 0.5, -10], [0, 0, 4, 5], [0, 0, 0, 1.0]])


def assert_same_fit(result, expected):
    np.testing.assert_allclose(result.precision.toarray(), expected.precision.toarray(), atol=1e-9)


@pytest.fixture
def cells():
    obs = pd.DataFrame(
        {"batch": pd.Categorical(["a", "b", "c"] * 40)}, [f"cell{index}" for index in range(120)]
    )
    layers = {"counts": sparse.csc_matrix(COUNTS)}
    return anndata.AnnData(sparse.csr_matrix(2 * COUNTS), obs, pd.DataFrame(index=GENES), layers=layers)


@pytest.mark.parametrize("form", ["object", "h5ad", "zarr"])
def test_anndata_fit_matches_fit_of_preprocessed_array(cells, tmp_path, form):
    source = cells if form == "object" else tmp_path / f"cells.{form}"
    if form != "object":
        getattr(cells, f"write_{form}")(source)
    result = dcq.fit(
        source, 0.2, layer="counts", normalization="none", log1p=True, most_variable=10, confounds="batch"
    )
    logs = pd.DataFrame(np.log1p(COUNTS.astype(float)), cells.obs_names, GENES)
    logs = logs[logs.columns[np.sort(np.argsort(-logs.var().to_numpy())[:10])]]
    residuals = logs - logs.groupby(cells.obs.batch, observed=True).transform("mean")
    assert_same_fit(result, dcq.fit(residuals, 0.2))
    pd.testing.assert_frame_equal(
        result.transform(source), residuals / residuals.std(ddof=0), check_column_type=False
    )
    assert dcq.check(result, source).proven
    assert "cell0, cell1" in result.summary()["Samples"]


def test_groups_come_from_obs(cells):
    assert list(dcq.fit_joint(cells, "batch", 0.3, 0.1, log1p=True)) == ["a", "b", "c"]


def test_missing_anndata_library_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "anndata", None)
    (tmp_path / "c.h5ad").touch()
    with pytest.raises(dcq.InputError, match=r"dcq-dask\[anndata\]"):
        dcq.read(tmp_path / "c.h5ad")


def test_sparse_counts_are_not_made_dense():
    counts = sparse.random_array((4000, 50_000), density=2e-3, format="csr", rng=0)
    tracemalloc.start()
    result = dcq.fit(counts, 0.5, log1p=True, most_variable=50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.n_modelled == 50
    assert peak < 4000 * 50_000


def test_chunked_sparse_fit_matches_dense_fit(monkeypatch):
    monkeypatch.setattr("dcq_dask.io.annotated_matrix.CHUNK_ENTRIES", 500)
    assert_same_fit(dcq.fit(sparse.coo_array(COUNTS), 0.2, log1p=True), dcq.fit(COUNTS, 0.2, log1p=True))


def test_matlab_stata_npz_and_matrix_market_are_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    io.savemat("t.mat", {"ts": COUNTS, "tr": 2.0})
    pd.DataFrame(COUNTS, columns=GENES).to_stata("t.dta", write_index=False)
    sparse.save_npz("t.npz", sparse.csr_array(COUNTS))
    for name in ("t.mtx", "matrix.mtx"):
        io.mmwrite(name, sparse.coo_array(COUNTS.T))
    pd.DataFrame({"id": range(30), "symbol": GENES}).to_csv(
        "features.tsv.gz", sep="\t", header=False, index=False
    )
    for name in ("t.mat", "t.dta", "t.npz", "matrix.mtx"):
        assert np.array_equal(dcq.read(name), COUNTS)
    assert list(dcq.read("matrix.mtx").columns) == GENES
    assert np.array_equal(dcq.read("t.mtx", transpose=True), COUNTS)
    with pytest.warns(dcq.DataWarning, match="--transpose"):
        dcq.read("t.mtx")


def pack_matlab_element(data_type, content):
    return struct.pack("<II", data_type, len(content)) + content + bytes(-len(content) % 8)


@pytest.mark.parametrize("class_name", [b"string", b"table", b"datetime"])
def test_matlab_objects_are_skipped(tmp_path, class_name):
    path = tmp_path / "t.mat"
    io.savemat(path, {"ts": COUNTS})
    content = path.read_bytes()
    # An object has array class 17 and no dimensions. Three strings and a matrix follow its flags.
    flags = pack_matlab_element(6, struct.pack("<II", 17, 0))
    strings = b"".join(pack_matlab_element(1, text) for text in (b"label", b"MCOS", class_name))
    matlab_object = pack_matlab_element(14, flags + strings + content[128:])
    path.write_bytes(content[:128] + matlab_object + content[128:] + matlab_object)
    np.testing.assert_array_equal(dcq.read(path), COUNTS)
    path.write_bytes(content[:128] + matlab_object)
    with pytest.raises(dcq.InputError, match="table2array"):
        dcq.read(path)


@pytest.fixture
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    volumes = dcq.datasets.chain(80, 60).T.reshape(5, 4, 3, 80)
    mask = np.random.default_rng(0).random((5, 4, 3)) < 0.7
    nibabel.Nifti1Image(volumes, AFFINE).to_filename("bold.nii.gz")
    nibabel.Nifti1Image(mask.astype("u1"), AFFINE).to_filename("mask.nii")
    return volumes, mask


def test_nifti_scan_is_fitted_and_exported_as_maps(scan):
    volumes, mask = scan
    assert (
        run_command("fit", "bold.nii.gz", "--mask", "mask.nii", "--alpha", 0.4, "--out", "s").exit_code == 0
    )
    result = dcq.open_result("s")
    expected = dcq.fit(volumes[mask].T, 0.4)
    assert result.objective == pytest.approx(expected.objective, abs=1e-4)
    positions = nibabel.affines.apply_affine(AFFINE, np.argwhere(mask))
    np.testing.assert_allclose(result.nodes()[["x", "y", "z"]], positions)
    assert run_command("export", "s", "maps.strength.nii.gz").exit_code == 0
    image = nibabel.load("maps.strength.nii.gz")
    np.testing.assert_allclose(image.affine, AFFINE)
    np.testing.assert_allclose(image.get_fdata()[mask], result.nodes().strength, rtol=1e-6)
    assert not image.get_fdata()[~mask].any()
    seed = result.to_nifti(result.correlation(dict(zip("xyz", positions[7] + 0.4, strict=True)))).get_fdata()
    assert seed[mask][7] == pytest.approx(1)
    assert result.validate("bold.nii.gz").gain > 0
    assert dcq.fit(nibabel.load("bold.nii.gz"), 0.1, mask=mask, max_distance=4.2).n_edges < 3 * mask.sum()


def test_mask_on_another_grid_and_3d_image_are_rejected(scan):
    with pytest.raises(dcq.InputError, match="not on the scan's grid"):
        dcq.read("bold.nii.gz", mask=nibabel.Nifti1Image(scan[1].astype("u1"), np.eye(4)))
    with pytest.raises(dcq.InputError, match="one of time"):
        dcq.read("mask.nii")
