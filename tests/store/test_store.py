"""Writing results to a store and reading them back."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from scipy import sparse

import dcq_dask as dcq
from dcq_dask.store import Store


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.zarr"


def assert_same(expected, actual):
    """Assert that every field of two results is exactly equal."""
    for field in dataclasses.fields(expected):
        values = [getattr(result, field.name) for result in (expected, actual)]
        if sparse.issparse(values[0]):
            values = [value.toarray() for value in values]
        elif field.name == "variables":
            values = [vars(value) for value in values]
        np.testing.assert_equal(*values, field.name)


@pytest.mark.parametrize(
    "wrap",
    [
        np.asarray,
        lambda values: pd.DataFrame(values, columns=[f"gène/{i}" for i in range(40)]),
        lambda values: xr.DataArray(values.reshape(60, 4, 10), dims=("time", "y", "x")),
    ],
)
@pytest.mark.parametrize("alpha", [0.3, np.inf, np.full((40, 40), 0.3)])
def test_stored_result_equals_returned_result(samples, path, wrap, alpha):
    result = dcq.fit(wrap(samples), alpha, levels=1, store=path)
    assert_same(result, dcq.open_result(path))
    assert np.array_equal(result.precision.data, dcq.fit(wrap(samples), alpha, levels=1).precision.data)
    json.loads((path / "zarr.json").read_text(), parse_constant=pytest.fail)


def test_unconverged_fit_round_trips_through_url(samples):
    with pytest.warns(dcq.ConvergenceWarning):
        result = dcq.fit(samples, 0.3, time_limit=0, store="memory://unconverged.zarr")
    assert_same(result, dcq.open_result("memory://unconverged.zarr"))


def test_documented_zarr_snippet_reads_precision(samples, path, monkeypatch):
    result = dcq.fit(samples, 0.3, store=path)
    page = (Path(__file__).parents[2] / "docs" / "store.md").read_text()
    monkeypatch.chdir(path.parent)
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    assert (namespace["precision"] != result.precision).nnz == 0


def test_the_refinement_starts_from_the_store(samples, path, monkeypatch):
    optimum = dcq.fit(samples, 0.1).precision
    write = Store.write_blocks
    monkeypatch.setattr(Store, "write_blocks", lambda store, _, labels: write(store, optimum, labels))
    with pytest.warns(dcq.ConvergenceWarning):  # With no time to refine, the initial estimate is returned.
        result = dcq.fit(samples, 0.1, levels=1, time_limit=0, store=path)
    np.testing.assert_allclose(result.precision.toarray(), optimum.toarray())


def test_fingerprint_depends_only_on_values(samples, tmp_path):
    lazy = xr.DataArray(samples, dims=("time", "x")).chunk(time=7)
    inputs = [samples, lazy, np.asfortranarray(samples), samples[::-1]]
    fingerprints = [
        dcq.fit(x, 0.5, store=tmp_path / str(index)).fingerprint for index, x in enumerate(inputs)
    ]
    assert fingerprints[0] == fingerprints[1] == fingerprints[2] != fingerprints[3]


def test_an_unfinished_store_does_not_open(samples, path):
    def interrupt_refinement(event):
        if event.stage == "refine":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dcq.fit(samples, 0.3, levels=1, store=path, progress=interrupt_refinement)
    with pytest.raises(ValueError, match=r"unfinished.*'blocks'"):
        dcq.open_result(path)


def test_missing_chunk_fails_checksum(samples, path):
    dcq.fit(samples, 0.3, store=path)
    shutil.rmtree(path / "precision" / "data" / "c")
    with pytest.raises(ValueError, match="damaged"):
        dcq.open_result(path)


def test_absent_foreign_and_newer_stores_are_rejected(samples, path):
    with pytest.raises(ValueError, match="no result"):
        dcq.open_result(path)
    zarr.create_group(path)
    with pytest.raises(ValueError, match="not a store that"):
        dcq.open_result(path)
    shutil.rmtree(path)
    dcq.fit(samples, 0.3, store=path)
    zarr.open_group(path).attrs["version"] = 99
    with pytest.raises(ValueError, match="Upgrade"):
        dcq.open_result(path)


def test_replacement_requires_overwrite_and_valid_input(samples, path):
    dcq.fit(samples, 0.3, store=path)
    with pytest.raises(ValueError, match="overwrite"):
        dcq.fit(samples, 0.4, store=path)
    with pytest.raises(ValueError, match="infinite"):
        dcq.fit(np.where(samples > 1, np.inf, samples), 0.4, store=path, overwrite=True)
    assert dcq.open_result(path).alpha == 0.3
    dcq.fit(samples, 0.4, store=path, overwrite=True)
    assert dcq.open_result(path).alpha == 0.4


@pytest.mark.parametrize("overwrite", [False, True])
def test_other_files_are_never_replaced(samples, tmp_path, overwrite):
    user_file = tmp_path / "thesis.tex"
    user_file.write_text("years of work")
    for target in (tmp_path, user_file, user_file / "inside"):
        with pytest.raises(ValueError, match="store"):
            dcq.fit(samples, 0.3, store=target, overwrite=overwrite)
    assert list(tmp_path.iterdir()) == [user_file]
    assert user_file.read_text() == "years of work"
