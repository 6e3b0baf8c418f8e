"""No user file is lost, an old result stays until its replacement is complete, and format 1 opens."""

import json
import os
import shutil
import socket
import threading
import time
import zipfile
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from scipy import sparse

import dcq_dask as dcq
from dcq_dask import datasets
from dcq_dask.core.location import Location
from dcq_dask.pipeline.checkpoints import SolveRecord, find_record
from tests import oracle
from tests.store.test_faults import get_solved_blocks, interrupt_fit
from tests.store.test_store import assert_same


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.zarr"


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "store", ["~/data/f.zarr", "file://{}/data/f.zarr/", "data", "data/f.zarr/fit", "link"]
)
@pytest.mark.parametrize("open_input", [str, xr.open_zarr], ids=["path", "dataset"])
@pytest.mark.filterwarnings("ignore:Consolidated")
def test_a_store_never_overlaps_its_input(samples, tmp_path, monkeypatch, store, open_input):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    dcq.fit(samples, 0.5, store="data")
    xr.DataArray(samples, dims=("time", "x"), name="t").to_zarr("data/f.zarr")
    os.symlink("data/f.zarr", "link")
    before = read_files(tmp_path)
    with pytest.raises(dcq.InputError, match="the input"):
        dcq.fit(open_input("data/f.zarr"), 0.3, store=store.format(tmp_path), overwrite=True)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({}, "not even overwrite"),
        ({"format": "dcq-dask", "version": 99, "stage": "polishing"}, "Upgrade"),
        ({"format": "dcq-dask", "stage": "started"}, "damaged"),
    ],
)
def test_unrecognized_store_is_never_replaced(samples, path, overwrite, attributes, message):
    zarr.create_group(path, attributes=attributes).create_array("precision", data=samples)
    before = read_files(path)
    with pytest.raises(dcq.InputError, match=message) as caught:
        dcq.fit(samples, 0.3, store=path, overwrite=overwrite)
    assert "overwrite=True" not in str(caught.value)
    assert read_files(path) == before


@pytest.mark.parametrize(
    "write_first", [dcq.path, lambda x, **options: dcq.fit(x, "degree:3", latent=1, **options)]
)
def test_overwrite_preserves_user_files_in_store(samples, path, tmp_path, write_first):
    write_first(samples[:, :8], store=path)
    user_files = [
        path / name for name in ("notes.txt", "job/log.txt", "precision/why.md", "points/0/edges.csv")
    ]
    for user_file in user_files:
        user_file.parent.mkdir(exist_ok=True, parents=True)
        user_file.write_text("mine")
    zarr.open_group(path).create_array("my_scores", data=samples)
    result = dcq.fit(samples, 0.4, store=path, overwrite=True)
    assert_same(result, dcq.open_result(path))
    assert np.array_equal(zarr.open_array(path / "my_scores"), samples)

    dcq.fit(samples, 0.4, store=tmp_path / "fresh")
    remaining_files = {file for file in read_files(path) if "my_scores" not in file.parts}
    assert remaining_files == {
        *user_files,
        *(path / file.relative_to(tmp_path / "fresh") for file in read_files(tmp_path / "fresh")),
    }
    zarr.open_group(path).create_array("loadings", data=samples)
    with pytest.raises(dcq.InputError, match="did not write, at loadings"):
        dcq.fit(samples, 0.4, store=path, overwrite=True)


@pytest.mark.slow
def test_kill_at_any_write_leaves_old_or_new_result(tmp_path, monkeypatch):
    """A snapshot before every seventh write or removal is the state that SIGKILL would leave."""
    samples = datasets.chain(60, 12)
    path = tmp_path / "run"
    old = dcq.fit(samples, 0.5, store=path)
    snapshots = []
    call_counter = iter(range(10_000))

    def wrap_with_snapshot(operation):
        def run_operation(*arguments):
            if next(call_counter) % 7 == 0:
                snapshots.append(shutil.copytree(path, tmp_path / str(len(snapshots))))
            return operation(*arguments)

        return run_operation

    with monkeypatch.context() as patch:
        for name in ("write", "remove"):
            patch.setattr(Location, name, wrap_with_snapshot(getattr(Location, name)))
        new = dcq.fit(samples, 0.2, levels=1, store=path, overwrite=True)
    alphas = [dcq.open_result(snapshot).alpha for snapshot in snapshots]
    assert alphas == sorted(alphas, reverse=True)
    assert set(alphas) == {0.5, 0.2}
    for snapshot, alpha in zip(snapshots, alphas, strict=True):
        assert_same(old if alpha == 0.5 else new, dcq.open_result(snapshot))
    for snapshot in snapshots[1::9]:
        for claim in snapshot.glob("job/claim-*"):
            claim.unlink()
        dcq.fit(samples, 0.3, store=snapshot, overwrite=True)
        assert {file.relative_to(snapshot) for file in read_files(snapshot)} == {
            file.relative_to(path) for file in read_files(path)
        }


def test_an_interrupted_replacement_leaves_the_old_result_and_resumes(samples, path):
    old = dcq.fit(samples, 0.6, store=path)
    interrupt_fit(samples, path, overwrite=True)
    assert_same(old, dcq.open_result(path))
    assert dcq.job_status(path)[::3] == ("interrupted", True)
    with pytest.raises(dcq.InputError, match="exists"):
        dcq.fit(samples, 0.3, levels=1, store=path)
    assert get_solved_blocks(dcq.fit(samples, 0.3, levels=1, store=path, overwrite=True)) == {"0"}
    assert not (path / "job").exists()


def test_outputs_replace_neither_an_input_nor_part_of_a_store(samples, path, tmp_path):
    table = tmp_path / "x.csv"
    pd.DataFrame(samples).add_prefix("v").to_csv(table, index=False)
    prior = tmp_path / "prior.csv"
    prior.write_text("v1,v2\n")
    os.link(table, tmp_path / "alias.csv")
    dcq.fit(table, 0.3, prior=prior, store=path)
    before = read_files(tmp_path)
    for write in (dcq.export, dcq.report):
        for target in (table, prior, tmp_path / "alias.csv", path / "precision" / "edges.csv"):
            with pytest.raises(dcq.InputError, match=r"an input of this fit|inside the Zarr store"):
                write(path, target, overwrite=True)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("name", ["run[1].zarr", "run*.zarr"])
@pytest.mark.parametrize("url_prefix", ["memory://patterns", None])
def test_store_name_is_not_expanded_as_glob(samples, tmp_path, url_prefix, name):
    directory = f"{url_prefix or ''}{tmp_path}"
    sibling = dcq.fit(samples, 0.5, store=f"{directory}/run1.zarr")
    for alpha in (0.3, np.inf):
        result = dcq.fit(samples, alpha, store=f"{directory}/{name}", overwrite=True)
    assert_same(sibling, dcq.open_result(f"{directory}/run1.zarr"))
    assert_same(result, dcq.open_result(f"{directory}/{name}"))
    file_system, root = fsspec.url_to_fs(directory)
    assert not [file for file in file_system.find(root) if "/job/" in file]


def test_heartbeat_continues_during_long_write(samples, path, monkeypatch):
    monkeypatch.setattr("dcq_dask.store.claims.HEARTBEAT_TIMEOUT", 0.6)
    monkeypatch.setattr("dcq_dask.store.lease.HEARTBEAT_INTERVAL", 0.05)
    write = dcq.store.serialization.write_final_entries

    def write_slowly(*arguments):
        time.sleep(1)
        with pytest.raises(dcq.InputError, match="Another job"):
            dcq.fit(samples, 0.5, store=path, overwrite=True)
        return write(*arguments)

    monkeypatch.setattr("dcq_dask.store.serialization.write_final_entries", write_slowly)
    assert dcq.fit(samples, 0.3, store=path).converged


def test_clock_skew_does_not_expire_remote_claim(samples, path):
    interrupt_fit(samples, path)
    claim = path / "job" / "claim-1.json"
    stop = threading.Event()
    fields = json.loads(claim.read_text()) | {
        "state": "running",
        "process": [f"not-{socket.gethostname()}", 1, 0],
    }

    def write_heartbeat():
        Location(path).write("job/claim-1.json", json.dumps(fields | {"beat": time.time() - 3600}).encode())

    def run_heartbeat():
        while not stop.wait(0.1):
            write_heartbeat()

    write_heartbeat()
    threading.Thread(target=run_heartbeat).start()
    try:
        assert dcq.job_status(path).state == "running"
        with pytest.raises(dcq.InputError, match="Another job"):
            dcq.fit(samples, 0.3, levels=1, store=path)
    finally:
        stop.set()


def test_blocks_of_another_alpha_are_not_reused(samples, path):
    interrupt_fit(samples, path, alpha="degree:5")
    zarr.open_group(path / "selection").attrs["alpha"] = 0.3
    result = dcq.fit(samples, "degree:5", levels=1, store=path)
    assert len(get_solved_blocks(result)) > 1
    oracle.assert_optimal(result, oracle.compute_covariance(samples), oracle.make_weights(0.3, 40))


def test_a_disk_that_filled_at_the_first_write_leaves_a_usable_store(samples, path):
    (path / "job").mkdir(parents=True)
    for name in ("zarr.json.partial", "job/claim-1.json.partial"):
        (path / name).touch()
    assert dcq.fit(samples, 0.3, store=path).converged
    assert not list(path.rglob("*.partial"))


@pytest.fixture
def released(tmp_path):
    """Return a directory of format 1 stores and their inputs, and the values that the release read."""
    with zipfile.ZipFile(Path(__file__).parent / "format-1.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path, json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("name", ["plain", "chosen", "latent", "covariance", "pairwise", "path/points/1"])
def test_format_1_result_opens_with_all_fields(released, name):
    directory, expected = released
    result = dcq.open_result(directory / name)
    fields = expected[name]
    for key in ("alpha", "objective", "gap", "status", "n_samples", "rank"):
        assert getattr(result, key) == fields[key]
    assert np.array_equal(result.precision.toarray(), fields["precision"])
    assert np.array_equal(result.loadings, fields["loadings"])
    assert (result.selection and result.selection.reason) == fields["reason"]
    assert len(result.history) == fields["events"]
    assert result.edges().source_name.tolist() == fields["names"]
    assert dcq.check(result, directory / fields["input"]).proven
    assert result.validate(directory / "table.csv").gain > 0
    dcq.report(result, directory / "report.html")


def test_a_path_of_format_1_opens_and_is_replaced(released):
    directory, _ = released
    assert dcq.open_path(directory / "path").alphas.tolist() == [0.5, 0.3]
    dcq.fit(directory / "table.csv", 0.4, store=directory / "path", overwrite=True)
    assert not (directory / "path" / "points").exists()


@pytest.mark.parametrize(("name", "alpha"), [("unfinished", 0.3), ("unfinished-rule", None)])
def test_an_unfinished_fit_of_format_1_resumes(released, name, alpha):
    directory, _ = released
    result = dcq.fit(directory / "table.csv", alpha, levels=1, store=directory / name)
    assert get_solved_blocks(result) <= {"0"}
    assert any(event.stage == "resume" and event.size for event in result.history)
    covariance = pd.read_csv(directory / "table.csv").corr().to_numpy()
    oracle.assert_optimal(result, covariance, oracle.make_weights(result.alpha, len(covariance)))


def test_format_1_result_reports_missing_preprocessing_state(released):
    directory, _ = released
    result = dcq.open_result(directory / "plain")
    table = pd.read_csv(directory / "table.csv")
    assert result.impute(table.mask(table > 1)).mean.notna().all(axis=None)
    for change in ({"detrend": True}, {"correlation": "spearman"}):
        incomplete = replace(result, settings=result.settings.with_options(change))
        with pytest.raises(dcq.InputError, match="format 1, which lacks"):
            incomplete.log_likelihood(table)
        assert np.isfinite(incomplete.log_likelihood(table, prepared=True)).all()


def test_export_never_replaces_the_file_of_an_open_mask(tmp_path, rng):
    import nibabel

    file = tmp_path / "mask.nii"
    nibabel.Nifti1Image(np.ones((2, 2, 2), "u1"), np.eye(4)).to_filename(file)
    scan = nibabel.Nifti1Image(rng.normal(size=(2, 2, 2, 30)), np.eye(4))
    result = dcq.fit(scan, 0.3, mask=nibabel.load(file))
    with pytest.raises(dcq.InputError, match="an input"):
        dcq.export(result, file, overwrite=True)


def test_checkpoint_in_another_variable_order_is_permuted(rng):
    variables = np.array([7, 2, 9, 4])
    precision = rng.normal(size=(4, 4))
    extra_arrays = {"variables": variables, "loadings": variables[:, None], "watched": np.array([[0, 3]])}
    records = dict([SolveRecord.from_precision("a", sparse.csr_array(precision), **extra_arrays)])
    order = [2, 0, 3, 1]
    record = find_record(records, "a", variables[order])
    assert np.array_equal(record.precision.toarray(), precision[np.ix_(order, order)])
    assert np.array_equal(record.arrays["loadings"][:, 0], variables[order])
    assert variables[order][record.arrays["watched"]].tolist() == [[7, 4]]
    assert find_record(records, "a", np.array([7, 2, 9, 5])) is None
