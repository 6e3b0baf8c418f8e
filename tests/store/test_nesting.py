"""No store is written inside another store, and no output replaces an input."""

import uuid

import fsspec
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import io, sparse

import dcq_dask as dcq
from dcq_dask.core.location import Location
from tests.conftest import run_command

SAMPLES = dcq.datasets.chain(60, 5)
WRITERS = [
    lambda **options: dcq.fit(SAMPLES, 0.3, **options),
    lambda **options: dcq.path(SAMPLES, [0.5, 0.3], **options),
    lambda **options: dcq.fit_joint([SAMPLES[:30], SAMPLES[30:]], alpha=0.3, beta=0.1, **options),
    lambda **options: dcq.submit(SAMPLES, 0.3, **options),
]


def read_files(directory):
    file_system, path = fsspec.url_to_fs(str(directory))
    return {name: file_system.cat_file(name) for name in file_system.find(path)}


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    return tmp_path if request.param == "local" else f"memory://{uuid.uuid4().hex}"


@pytest.mark.parametrize("write_outer", WRITERS[:3])
def test_a_store_inside_a_store_is_rejected(root, write_outer):
    write_outer(store=f"{root}/outer.zarr")
    before = read_files(root)
    for inner in ("points/1", "points/7", "job/next", "job", "precision", "other/new.zarr"):
        for write in WRITERS:
            with pytest.raises(dcq.InputError, match=r"inside the dcq-dask store .*outer\.zarr,"):
                write(store=f"{root}/outer.zarr/{inner}", overwrite=True)
    assert read_files(root) == before


def test_other_spellings_of_a_nested_path_are_rejected(tmp_path):
    WRITERS[2](store=tmp_path / "joint.zarr")
    point = tmp_path / "joint.zarr/points/1"
    (tmp_path / "link").symlink_to(point)
    for store in (tmp_path / "link", f"file://{point}", f"{point}/../1/", f"simplecache::file://{point}"):
        with pytest.raises(dcq.InputError, match="inside the dcq-dask store"):
            dcq.fit(SAMPLES, 0.3, store=store, overwrite=True)


def test_a_store_inside_a_queued_job_is_rejected(root):
    Location(f"{root}/outer.zarr").write("job/claim-1.json", b"{}")
    with pytest.raises(dcq.InputError, match="inside the dcq-dask store"):
        dcq.fit(SAMPLES, 0.3, store=f"{root}/outer.zarr/job/next")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_store_may_be_in_a_zarr_group_but_not_in_an_array(root, zarr_format):
    group = zarr.open_group(f"{root}/user.zarr", mode="w", zarr_format=zarr_format)
    group.create_array("values", shape=(3,), dtype=float)[:] = [1, 2, 3]
    with pytest.raises(dcq.InputError, match="inside the Zarr array"):
        dcq.fit(SAMPLES, 0.3, store=f"{root}/user.zarr/values/c/result")
    expected = dcq.fit(SAMPLES, 0.3, store=f"{root}/user.zarr/result")
    assert (dcq.open_result(f"{root}/user.zarr/result").precision != expected.precision).nnz == 0
    assert group["values"][:].tolist() == [1, 2, 3]


def test_the_parents_of_a_url_keep_its_query():
    parents = Location("s3://bucket/a/b.zarr?token=x/y").list_parents()
    assert [parent.url for parent in parents] == ["s3://bucket/a?token=x/y", "s3://bucket?token=x/y"]


@pytest.fixture
def inputs(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(SAMPLES).add_prefix("v")
    for name in ("a.csv", "b.nodes.csv"):
        table.to_csv(name, index=False)
    (tmp_path / "parts.parquet").mkdir()
    table.to_parquet("parts.parquet/0.parquet")
    for name in ("confounds.csv", "weights.csv"):
        pd.DataFrame({"value": rng.uniform(1, 2, 60)}).to_csv(name, index=False)
    (tmp_path / "prior.csv").write_text("v1,v2\n")
    (tmp_path / "forbidden.csv").write_text("v0,v3\n")
    dcq.fit(table, 0.4, store="init.zarr")
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        ("a.csv b.nodes.csv", "a.csv"),
        ("a.csv b.nodes.csv", "b.csv"),
        ("first=a.csv second=b.nodes.csv", "b.nodes.csv"),
        ("*.csv", "a.csv"),
        ("a.csv parts.parquet", "parts.parquet/0.parquet"),
        ("a.csv --groups window:30 --confounds confounds.csv", "confounds.csv"),
        ("a.csv --groups window:30 --sample-weight weights.csv", "weights.csv"),
        ("a.csv b.nodes.csv", "init.zarr/edges.csv"),
    ],
)
def test_compare_rejects_unsafe_output_before_computing(inputs, monkeypatch, arguments, output):
    monkeypatch.setattr("dcq_dask.cli.runner.run_on_cluster", lambda *_, **__: pytest.fail("It computed."))
    before = read_files(inputs)
    outcome = run_command("compare", *arguments.split(), "--out", output, "--overwrite")
    assert outcome.exit_code == 2
    assert "an input of this fit" in outcome.output or "inside the Zarr store" in outcome.output
    assert read_files(inputs) == before


def test_export_and_report_replace_no_input(inputs):
    files = {name: f"{name}.csv" for name in ("confounds", "prior", "forbidden")}
    files["sample_weight"] = "weights.csv"
    dcq.fit("parts.parquet", 0.3, init=dcq.open_result("init.zarr"), store="run.zarr", **files)
    before = read_files(inputs)
    for target in (*files.values(), "parts.parquet/0.parquet", "init.zarr/zarr.json.csv"):
        for write in (dcq.export, dcq.report):
            with pytest.raises(dcq.InputError, match=r"an input of this fit|inside the Zarr store"):
                write("run.zarr", target, overwrite=True)
    assert read_files(inputs) == before


def test_export_does_not_replace_the_gene_names_of_a_matrix(tmp_path):
    io.mmwrite(tmp_path / "matrix.mtx", sparse.coo_array(SAMPLES.T))
    (tmp_path / "features.tsv").write_text("".join(f"id{index}\tgene{index}\n" for index in range(5)))
    with pytest.raises(dcq.InputError, match="an input of this fit"):
        dcq.export(dcq.fit(tmp_path / "matrix.mtx", 0.3), tmp_path / "features.tsv", overwrite=True)


def test_export_does_not_replace_a_mask(tmp_path):
    import nibabel

    nibabel.Nifti1Image(SAMPLES.T[:4].reshape(2, 2, 1, 60), np.eye(4)).to_filename(tmp_path / "scan.nii")
    nibabel.Nifti1Image(np.ones((2, 2, 1)), np.eye(4)).to_filename(tmp_path / "mask.nii")
    result = dcq.fit(tmp_path / "scan.nii", 0.3, mask=tmp_path / "mask.nii")
    with pytest.raises(dcq.InputError, match="an input of this fit"):
        dcq.export(result, tmp_path / "mask.nii", overwrite=True)
