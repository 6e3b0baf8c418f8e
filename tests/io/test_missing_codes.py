"""An undeclared missing-value code is rejected in every container, as it is in a CSV file."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import io, sparse

import dcq_dask as dcq
from tests.conftest import NO_REFERENCE, SHARED_DIRECTORY

VALUES = dcq.datasets.chain(60, 12).astype("f4")
IS_MISSING = np.eye(60, 12, dtype=bool)


def make_field(values):
    coordinates = {"time": pd.date_range("2000", periods=len(values)), "lat": [0, 5, 10], "lon": range(4)}
    return xr.DataArray(values.reshape(-1, 3, 4), coordinates, ("time", "lat", "lon"), "t")


IN_MEMORY = {
    "DataFrame": pd.DataFrame,
    "DataArray": make_field,
    "Dataset": lambda values: make_field(values).to_dataset(),
    "chunked": lambda values: make_field(values).chunk(time=20, lat=2),
}
WRITERS = {
    "csv": lambda path, values: pd.DataFrame(values).add_prefix("v").to_csv(path, index=False),
    "nc": lambda path, values: make_field(values).to_netcdf(path),
    "zarr": lambda path, values: make_field(values).to_zarr(path, consolidated=False),
    "npy": np.save,
    "npz": lambda path, values: sparse.save_npz(path, sparse.csr_array(values)),
    "mat": lambda path, values: io.savemat(path, {"values": values}),
}


def make_source(form, values, directory):
    if form in IN_MEMORY:
        return IN_MEMORY[form](values)
    path = directory / f"data.{form}"
    WRITERS[form](path, values)
    return path


@pytest.mark.parametrize("code", ["-9999", "-999.9", "-1e+34"])
@pytest.mark.parametrize("form", [*IN_MEMORY, *WRITERS])
def test_code_is_rejected_masked_or_accepted(tmp_path, form, code):
    values = np.where(IS_MISSING, np.float32(code), VALUES)
    source = make_source(form, values, tmp_path)
    with pytest.raises(dcq.InputError, match="far from its other values") as error:
        dcq.fit(source, 0.2)
    assert f"--na-value={code} " in str(error.value)
    for na_values, expected in [(code, np.where(IS_MISSING, np.nan, VALUES)), ("NA", values)]:
        np.testing.assert_allclose(
            np.reshape(np.asarray(dcq.read(source, na_values=na_values)), (60, 12)), expected, 1e-6
        )


def test_na_values_passes_through_a_store_to_a_query(tmp_path):
    path = make_source("nc", np.where(IS_MISSING, -9999, VALUES), tmp_path)
    masked = make_field(np.where(IS_MISSING, np.nan, VALUES))
    dcq.fit(path, 0.2, na_values=-9999, missing="mean", store=tmp_path / "fit.zarr")
    expected = dcq.fit(masked, 0.2, missing="mean")
    np.testing.assert_allclose(
        dcq.open_result(tmp_path / "fit.zarr").transform(path), expected.transform(masked)
    )
    with pytest.raises(dcq.InputError, match=r"The cell \(lat=0, lon=0\) has -9999"):
        expected.validate(path)


def test_code_is_detected_in_a_table_of_labels_and_integers(rng):
    answers = pd.DataFrame(rng.integers(1, 6, (60, 12))).mask(IS_MISSING, 99).astype({0: "Int64"})
    table = answers.assign(site=["a", "b"] * 30)
    with pytest.raises(dcq.InputError, match="The column '0' has 99"):
        dcq.fit(table, 0.2, confounds="site")
    assert (dcq.read(table, na_values=99).isna().to_numpy()[:, :12] == IS_MISSING).all()
    assert table.iloc[1, 1] == 99


def test_code_in_a_single_sample_is_rejected():
    with pytest.raises(dcq.InputError, match="The column '0' has -9999"):
        dcq.read(pd.DataFrame(np.where(IS_MISSING, -9999, VALUES)[:1]))


@pytest.mark.parametrize(("row_count", "row"), [(3, 1), (2000, 500), (2000, 1999)])
def test_one_code_is_found_in_short_and_long_tables(rng, row_count, row):
    values = rng.normal(size=(row_count, 12))
    values[row, 7] = -9999
    with pytest.raises(dcq.InputError, match="The column '7' has -9999"):
        dcq.read(pd.DataFrame(values))


def test_only_three_chunks_of_a_lazy_field_are_read():
    blocks_read = []

    def read_block(block_id=None):
        blocks_read.append(block_id[0])
        return VALUES

    dcq.read(make_field(da.map_blocks(read_block, chunks=((60,) * 99, (12,)), meta=VALUES[:0, :0])))
    assert blocks_read == [0, 49, 98]


@pytest.mark.skipif(not (SHARED_DIRECTORY / "data").is_dir(), reason=NO_REFERENCE)
def test_reference_data_has_no_false_positives():
    paths = sorted((SHARED_DIRECTORY / "data").glob("*.npz"))
    arrays = [array for path in paths for array in np.load(path).values() if array.ndim == 2]
    assert arrays
    for values in arrays:
        for rows in (values, values[:1], values[:2], values[:5], values[:10]):
            assert dcq.read(pd.DataFrame(rows)).shape == rows.shape
