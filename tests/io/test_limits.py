"""An oversized input is rejected before it is read. workflows/oversized.py measures that at full size."""

import gzip
import re
import zipfile

import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse

import dcq_dask as dcq
from dcq_dask.core import limits, resources
from dcq_dask.io.tabular import text
from workflows import oversized


@pytest.fixture
def low_memory_limit(monkeypatch):
    monkeypatch.setattr(limits, "MIN_MEMORY_BYTES", 0)
    for module in (resources, oversized):
        monkeypatch.setattr(module, "get_memory_limit", lambda: 4e8)


@pytest.mark.parametrize("name", oversized.CASES)
def test_oversized_input_of_each_format_is_rejected(name, tmp_path, low_memory_limit):
    write_input, load_input = oversized.CASES[name]
    write_input(tmp_path / name)
    with pytest.raises(dcq.TooLargeError, match=r"with 0.4 GB of memory the limit is [\d,]+. Provide more"):
        load_input(tmp_path / name)


@pytest.mark.parametrize("name", ["grid.nc", "grid.zarr"])
def test_region_of_an_oversized_grid_is_read(name, tmp_path, low_memory_limit):
    oversized.CASES[name][0](tmp_path / name)
    assert dcq.read(tmp_path / name, region=(0, 0.1, 10, 10.095)).shape == (100, 10, 10)


def test_oversized_dimension_without_a_coordinate_is_rejected():
    field = xr.DataArray(dask.array.zeros((10**12, 4), chunks=-1), dims=("time", "x"))
    with pytest.raises(dcq.TooLargeError, match="The dimension time"):
        dcq.fit(field, 0.5)
    with pytest.raises(dcq.TooLargeError, match="samples"):
        dcq.fit(dask.array.zeros((10**14, 4), chunks=-1), 0.5)


def test_short_rows_count_at_the_full_table_width(tmp_path, low_memory_limit):
    (tmp_path / "t.csv").write_text(("1.5," * 9999 + "2\n") * 10 + "\n" * 1000)
    with pytest.raises(dcq.TooLargeError, match="cells"):
        dcq.read(tmp_path / "t.csv")


def test_oversized_sheet_without_a_declared_range_is_rejected(tmp_path):
    oversized.write_excel(tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx") as workbook, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as copy:
        for name in workbook.namelist():
            copy.writestr(name, re.sub(rb"<dimension [^>]*>", b"", workbook.read(name)))
    with pytest.raises(dcq.TooLargeError, match="17,179,869,184 cells"):
        dcq.read(tmp_path / "b.xlsx")


def test_trailing_empty_cells_do_not_count_toward_the_limit(tmp_path):
    oversized.write_ods(tmp_path / "t.ods", 9, 3)
    assert dcq.read(tmp_path / "t.ods", header_row=0).shape == (9, 3)


@pytest.mark.parametrize("line_ending", ["\n", "\r", "\r\n"])
def test_text_larger_than_the_cache_is_reread(line_ending, tmp_path, monkeypatch, low_memory_limit):
    monkeypatch.setattr(text, "MAX_CACHED_BYTES", 100)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(("a,b" + f"{line_ending}1.5,2.5" * 400_000).encode()))
    assert dcq.read(tmp_path / "t.csv.gz").sum().to_dict() == {"a": 600_000, "b": 1_000_000}


def test_small_input_does_not_query_the_memory_limit(tmp_path, monkeypatch, samples):
    monkeypatch.delattr(resources, "get_memory_limit")
    pd.DataFrame(samples).add_prefix("x").to_csv(tmp_path / "t.csv", index=False)
    assert dcq.fit(tmp_path / "t.csv", 0.5).converged


def test_million_variables_are_allowed_with_8_gb(monkeypatch):
    monkeypatch.setattr(resources, "get_memory_limit", lambda: 8e9)
    assert limits.VARIABLES.is_allowed(10**6)
    assert limits.LINE_BYTES.is_allowed(25 * 10**6)


def test_estimators_do_not_densify_an_oversized_sparse_matrix():
    with pytest.raises(dcq.TooLargeError, match="With its zeros"):
        dcq.GraphicalLasso().fit(sparse.eye_array(10**6, format="csr"))


class Annotated:
    """A container that, like AnnData, has a length but is not an array. Indexing it fails the test."""

    shape = (1000, 1000)

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        pytest.fail("An item was fetched.")


@pytest.mark.parametrize(
    "load_input",
    [
        dcq.fit,
        lambda data: dcq.fit([data, data]),
        lambda data: dcq.fit(data, transpose=True),
        lambda data: dcq.fit(covariance=data, alpha=0.5),
        lambda data: dcq.fit(covariance=np.eye(2), alpha=0.5, init=data),
        lambda data: dcq.GraphicalLasso().fit(data),
    ],
)
def test_error_names_the_type_of_an_unsupported_object(load_input):
    with pytest.raises(dcq.InputError, match="not Annotated"):
        load_input(Annotated())
