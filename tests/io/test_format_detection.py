"""A known suffix or signature selects the reader, or an error that names the format."""

import bz2
import gzip
import pickle
import sys
import zipfile

import h5py
import nibabel
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import io

import dcq_dask as dcq

VALUES = dcq.datasets.chain(20, 6)
TABLE = pd.DataFrame(VALUES, columns=list("abcdef"))
FIELD = xr.DataArray(VALUES, dims=("time", "station"), name="t")
UNSUPPORTED = {
    "rds": (b"X\n\0\0\0\3\0\4\3\0", "R data file.*write.csv"),
    "RData": (b"RDX3\nX\n\0\0\0\3", "R data file.*write.csv"),
    "biom": (b'{\n"id":null,\n"format":"Biological Observation Matrix 1.0.0"}', "biom convert --to-tsv"),
    "json": (TABLE.to_json(orient="records").encode(), "JSON.*read_json"),
    "sav": (b"$FL2@(#) IBM SPSS", "SPSS.*read_sav"),
    "sas7bdat": (bytes(12) + b"\xc2\xea\x81\x60", "SAS.*read_sas"),
    "feather": (b"ARROW1\0\0", "Feather.*read_feather"),
    "pkl": (pickle.dumps(TABLE), "pickle.*read_pickle"),
    "dcm": (bytes(128) + b"DICM\2\0\0\0", "DICOM.*dcm2niix"),
    "vcf": (b"##fileformat=VCFv4.2\n", "VCF.*plink2"),
}
WRITERS = {
    "nc": FIELD.to_netcdf,
    "nc3": lambda path: FIELD.to_netcdf(path, format="NETCDF3_CLASSIC"),
    "npy": lambda path: np.save(path, VALUES),
    "npz": lambda path: np.savez(path, values=VALUES),
    "mat": lambda path: io.savemat(path, {"values": VALUES}),
    "parquet": TABLE.to_parquet,
    "dta": lambda path: TABLE.to_stata(path, write_index=False),
    "xlsx": lambda path: TABLE.to_excel(path, index=False),
}


@pytest.mark.parametrize("suffix", UNSUPPORTED)
@pytest.mark.parametrize("name", ["data.{}", "data", "data.csv", "data.txt.gz", "data.{}.gz"])
def test_unsupported_format_is_named_with_a_conversion(tmp_path, suffix, name):
    content, message = UNSUPPORTED[suffix]
    path = tmp_path / name.format(suffix)
    for compress in (bytes, gzip.compress, bz2.compress):
        path.write_bytes(compress(content))
        with pytest.raises(dcq.InputError, match=message):
            dcq.read(path)


@pytest.mark.parametrize(
    ("member", "message"),
    [("row_attrs/Gene", "Loom"), ("observation/matrix/data", "BIOM"), ("values", "HDF5.*numpy.save")],
)
def test_hdf5_is_identified_by_its_groups(tmp_path, member, message):
    with h5py.File(tmp_path / "data.h5", "w") as root:
        root[member] = VALUES
    with pytest.raises(dcq.InputError, match=message):
        dcq.read(tmp_path / "data.h5")


@pytest.mark.parametrize("suffix", WRITERS)
def test_signature_overrides_a_wrong_suffix(tmp_path, suffix):
    original = tmp_path / f"original.{suffix}"
    WRITERS[suffix](original)
    for name in ("data", "data.csv", "data.h5"):
        (tmp_path / name).write_bytes(original.read_bytes())
        np.testing.assert_allclose(dcq.read(tmp_path / name), VALUES)


@pytest.mark.parametrize("suffix", ["nc", "npy", "mat", "parquet"])
def test_compressed_binary_file_is_rejected(tmp_path, suffix):
    original = tmp_path / f"original.{suffix}"
    WRITERS[suffix](original)
    (tmp_path / f"data.{suffix}.gz").write_bytes(gzip.compress(original.read_bytes()))
    with pytest.raises(dcq.InputError, match="Decompress it first"):
        dcq.read(tmp_path / f"data.{suffix}.gz")


def test_required_suffix_is_named(tmp_path):
    image = nibabel.Nifti1Image(VALUES.reshape(1, 2, 3, 20), np.eye(4))
    for content, suffix in [(image.to_bytes(), ".nii.gz"), (TABLE.to_csv().encode(), ".gz")]:
        (tmp_path / "data").write_bytes(gzip.compress(content))
        with pytest.raises(dcq.InputError, match=f"ename it to end in {suffix}"):
            dcq.read(tmp_path / "data")


@pytest.mark.parametrize("first_name", ["PAR1", "GRIB", "CDF", "BZh9", "PK", "X", "[mg]", "<5"])
def test_text_that_resembles_a_signature_is_text(tmp_path, first_name):
    text = TABLE.rename(columns={"a": first_name}).to_csv(index=False)
    (tmp_path / "table.out").write_text(text)
    with zipfile.ZipFile(tmp_path / "table.zip", "w") as archive:
        archive.writestr("table.csv", text)
    for name in ("table.out", "table.zip"):
        np.testing.assert_allclose(dcq.read(tmp_path / name), VALUES)


def test_unknown_directory_lists_its_entries(tmp_path):
    (tmp_path / "filtered_feature_bc_matrix").mkdir()
    with pytest.raises(dcq.InputError, match=r"neither a Zarr store nor.*filtered_feature_bc_matrix"):
        dcq.read(tmp_path)


@pytest.mark.parametrize("suffix", ["grib", "h5", "nii.gz", "npy", "mat"])
def test_local_format_at_a_url_is_rejected(suffix):
    with pytest.raises(dcq.InputError, match="local files only"):
        dcq.read(f"memory://data.{suffix}")


@pytest.mark.parametrize(
    ("name", "content", "module", "extra"),
    [
        ("data.grib", b"", "cfgrib", "grib"),
        ("data.h5", b"\x89HDF\r\n", "h5py", "hdf5"),
        ("data.func.gii", b"", "nibabel", "nifti"),
    ],
)
def test_missing_library_names_its_extra(tmp_path, monkeypatch, name, content, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(dcq.InputError, match=rf"dcq-dask\[{extra}\]"):
        dcq.read(tmp_path / name)
