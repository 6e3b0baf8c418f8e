"""Identify a file's format from its signature and suffix, and reject the formats that have no reader."""

import bz2
import gzip
import lzma
import os
import re
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

from dcq_dask.core.errors import format_list, import_optional

HEADER_BYTES = 2048


class FileFormat(NamedTuple):
    """A file format, with the patterns that identify it and the kind of input that it is read as."""

    name: str
    suffix: str  # A regular expression, without the leading dot.
    signature: bytes = b""  # A regular expression for the first bytes, after decompression.
    kind: str = ""  # The kind of input that it is read as. Empty if the format has no reader.
    conversion: str = ""  # How to convert a format that has no reader.

    def matches_suffix(self, file_name: str) -> bool:
        return bool(self.suffix and re.search(rf"\.({self.suffix})$", file_name))

    def matches_signature(self, header: bytes) -> bool:
        return bool(self.signature and re.match(self.signature, header, re.DOTALL))


_HDF5_SIGNATURE = rb"\x89HDF\r\n"
_CIFTI_SIGNATURE = rb".{4}n\+2\0.{496}[\xb8-\xff]\x0b\0\0"  # NIfTI-2 with an intent code from 3000.
_ZIP_SIGNATURE = b"PK\x03\x04"
_EXPORT_CSV = "Export its table of numbers as CSV."

TEXT = FileFormat("a text table", "csv|tsv|tab|txt|dat|gct", kind="text")
ZARR = FileFormat("a Zarr store", "zarr", kind="field")
NETCDF = FileFormat("NetCDF", "nc[34]?|cdf|netcdf", rb"CDF[\x01\x02\x05]|" + _HDF5_SIGNATURE, "field")
# A bulletin header may precede the first message.
GRIB = FileFormat("GRIB", "gri?b[12]?", rb".{0,256}?GRIB...[\x01\x02]", "field")
ANNDATA = FileFormat("an AnnData file", "h5ad", _HDF5_SIGNATURE, "anndata")
TENX_HDF5 = FileFormat("10x HDF5", "", kind="10x")
MARKET = FileFormat("Matrix Market", "mtx", rb"%%MatrixMarket", "market")
NUMPY = FileFormat("a NumPy file", "np[yz]", rb"\x93NUMPY", "numpy")
WORKBOOK = FileFormat("a workbook", "xls[xmb]?|ods", rb"\xd0\xcf\x11\xe0", "sheet")
MINC = FileFormat("a MINC image", "mnc", rb"CDF\x01|" + _HDF5_SIGNATURE, "image")
HDF5 = FileFormat(
    "HDF5 that is not NetCDF, AnnData or 10x",
    "h5|hdf5?|he5",
    _HDF5_SIGNATURE,
    conversion="Save one dataset with numpy.save('data.npy', h5py.File(path)[name][:]), or a pandas table "
    "with pandas.read_hdf(path).to_parquet('data.parquet').",
)
LOOM = FileFormat(
    "a Loom file", "loom", conversion="Convert it with anndata.io.read_loom(path).write_h5ad('data.h5ad')."
)
BIOM = FileFormat(
    "a BIOM table",
    "biom",
    rb"\s*\{.*Biological Observation Matrix",
    conversion="Convert it with `biom convert --to-tsv -i table.biom -o table.tsv`, and pass --transpose.",
)
MUDATA = FileFormat(
    "a MuData file",
    "h5mu",
    rb"MuData \(format",
    conversion="Save one modality with mudata.read_h5mu(path)['rna'].write_h5ad('data.h5ad').",
)

# Of several formats with one signature, the first is assumed unless the suffix names another.
FORMATS = (
    HDF5,
    NETCDF,
    ZARR,
    GRIB,
    ANNDATA,
    MARKET,
    NUMPY,
    WORKBOOK,
    MINC,
    FileFormat("CIFTI", r"[dp](tseries|scalar|label|conn)\.nii", _CIFTI_SIGNATURE, "surface"),
    FileFormat("GIFTI", "gii", rb"\s*<.*<GIFTI\b", "surface"),
    FileFormat(
        "a NIfTI image", "nii|hdr", rb"(?!%b)(.{344}n[+i]1\0|.{4}n[+i]2\0)" % _CIFTI_SIGNATURE, "image"
    ),
    FileFormat("an AFNI image", "head", rb"\s*type\s*=\s*\w+-attribute", "image"),
    FileFormat("the voxels of an Analyze or AFNI image", "img|brik", kind="image"),
    FileFormat("a FreeSurfer image", "mgh|mgz", kind="image"),
    FileFormat("a MATLAB file", "mat", rb"MATLAB \d\.\d MAT-file", "matlab"),
    FileFormat("Parquet", "parquet|pq", rb"PAR1\x15", "parquet"),
    FileFormat("a Stata file", "dta", rb"<stata_dta>|[\x71-\x73][\x01\x02]\x01\0", "stata"),
    LOOM,
    BIOM,
    MUDATA,
    FileFormat(
        "an R data file",
        "rds|rda|rdata",
        rb"RD[ABX][23]\n|X\n\0\0\0[\x02\x03]|A\n[23]\n\d{6}\n\d{6}\n",
        conversion="In R, load it with readRDS() or load(), and save the matrix with write.csv().",
    ),
    FileFormat(
        "an h5Seurat file", "h5seurat", conversion="In R, run SeuratDisk::Convert(path, dest = 'h5ad')."
    ),
    FileFormat(
        "an SPSS file",
        "z?sav|por",
        rb"\$FL[23]@\(#\)",
        conversion="Convert it with pyreadstat.read_sav(path)[0].to_csv('data.csv', index=False), or export "
        "CSV from SPSS.",
    ),
    FileFormat(
        "a SAS file",
        "sas7bdat|xpt",
        rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}",
        conversion="Convert it with pandas.read_sas(path).to_csv('data.csv', index=False).",
    ),
    FileFormat(
        "a Feather (Arrow) file",
        "feather|ftr|arrow",
        rb"ARROW1\0|FEA1\0",
        conversion="Convert it with pandas.read_feather(path).to_parquet('data.parquet').",
    ),
    FileFormat(
        "a Python pickle",
        "pkl|pickle|joblib",
        rb"\x80[\x02-\x05]",
        conversion="Loading one can run code. If you trust it, convert it with "
        "pandas.read_pickle(path).to_parquet('data.parquet').",
    ),
    FileFormat(
        "JSON",
        "json|jsonl|ndjson|geojson",
        rb'(\xef\xbb\xbf)?\s*((\[\s*)?\{\s*"[^"\n]*"\s*:|\[\s*\[\s*[-\d"])',
        conversion="Convert it with pandas.read_json(path).to_csv('data.csv').",
    ),
    FileFormat(
        "DICOM",
        "dcm|dicom|ima",
        rb".{128}DICM\x02\0",
        conversion="Convert the series to NIfTI with dcm2niix.",
    ),
    FileFormat("HDF4", "hdf4|h4|he4", rb"\x0e\x03\x13\x01", conversion="Convert it to NetCDF with h4tonccf."),
    FileFormat(
        "a TIFF image",
        "tiff?",
        rb"II[*+]\0|MM\0[*+]",
        conversion="Convert it to NetCDF with `gdal_translate -of netCDF in.tif out.nc`.",
    ),
    FileFormat(
        "a VCF or PLINK genotype file",
        "vcf|bcf|pgen|bgen",
        rb"##fileformat=VCF|BCF\x02|\x6c\x1b[\0\x01\x10]",
        conversion="Write a table of allele counts with `plink2 --export A`.",
    ),
    FileFormat(
        "an EEG or MEG recording",
        "edf|bdf|fif|vhdr",
        conversion="Convert it with mne.io.read_raw(path).to_data_frame().to_parquet('data.parquet').",
    ),
    FileFormat("an SQLite database", "sqlite3?", rb"SQLite format 3\0", conversion=_EXPORT_CSV),
    FileFormat("XML or HTML", "xml|html?", rb"(?i)\s*<(\?xml|!doctype|html)", conversion=_EXPORT_CSV),
    FileFormat("a PDF document", "pdf", rb"%PDF-\d", conversion=_EXPORT_CSV),
    FileFormat(
        "an archive",
        "tar|tgz|7z|rar|qza",
        rb".{257}ustar[\0 ]|7z\xbc\xaf|Rar!\x1a",
        conversion="Extract it, and pass the data file or directory.",
    ),
    TEXT,
)
_ZIPPED_ZARR = FileFormat("a zipped Zarr store", "", conversion="Extract it, and pass the directory.")

# By suffix: the signature of the compressed file, and the function that opens it.
_COMPRESSIONS: dict[str, tuple[bytes, Callable[[str], Any]]] = {
    "gz": (rb"\x1f\x8b", gzip.open),
    "bz2": (rb"BZh\d1AY&SY", bz2.open),
    "xz": (rb"\xfd7zXZ", lzma.open),
}
# By kind of input: the compressions that its reader undoes, given the suffix.
_READABLE_COMPRESSIONS = {
    "text": ("gz", "bz2", "xz", "zip"),
    "market": ("gz", "bz2"),
    "image": ("gz", "bz2"),
    "surface": ("gz", "bz2"),
}
_REMOTE_KINDS = ("text", "sheet", "parquet", "stata", "anndata")


def _identify_hdf5(file: str) -> FileFormat:
    """Identify a format that is stored in HDF5, by its root groups and attributes."""
    with import_optional("h5py", "hdf5").File(file, "r") as root:
        nodes = [node for node in root.values() if node is not None]
        if "row_attrs" in root:
            return LOOM
        if "observation/matrix" in root:
            return BIOM
        if "minc-2.0" in root:
            return MINC
        if "obs" in root and "var" in root:
            return MUDATA if "mod" in root else ANNDATA
        if any(f"{node.name}/barcodes" in root and f"{node.name}/indptr" in root for node in nodes):
            return TENX_HDF5
        has_dimensions = any("DIMENSION_LIST" in node.attrs for node in nodes)
        return NETCDF if has_dimensions or "_NCProperties" in root.attrs else HDF5


def _identify_by_header(header: bytes, by_suffix: FileFormat | None) -> FileFormat:
    """Identify a format by signature, unless the suffix names a format with no reader or no signature."""
    if by_suffix and by_suffix not in (TEXT, HDF5):
        is_decisive = not by_suffix.kind or not by_suffix.signature
        if is_decisive or by_suffix.matches_signature(header):
            return by_suffix
    return next(
        (candidate for candidate in FORMATS if candidate.matches_signature(header)), by_suffix or TEXT
    )


def _identify_zip(file: str, by_suffix: FileFormat | None) -> tuple[FileFormat, str]:
    """Return the format of a ZIP file, and "zip" if it is a compressed file and not a ZIP-based format."""
    with zipfile.ZipFile(file) as archive:
        members = archive.namelist()
        if by_suffix is NUMPY or all(member.endswith(".npy") for member in members):
            return NUMPY, ""
        if any(member.startswith("xl/") or member == "content.xml" for member in members):
            return WORKBOOK, ""
        if any(member.endswith(("zarr.json", ".zgroup")) for member in members):
            return _ZIPPED_ZARR, ""
        with archive.open(members[0]) as stream:
            return _identify_by_header(stream.read(HEADER_BYTES), by_suffix), "zip"


def _identify_file(file: str, by_suffix: FileFormat | None) -> tuple[FileFormat, str]:
    """Return the format of a local file, and the suffix of its compression, or ""."""
    with open(file, "rb") as stream:
        header = stream.read(HEADER_BYTES)
    if header.startswith(_ZIP_SIGNATURE):
        return _identify_zip(file, by_suffix)
    for compression, (signature, open_compressed) in _COMPRESSIONS.items():
        if re.match(signature, header):
            with open_compressed(file) as stream:
                return _identify_by_header(stream.read(HEADER_BYTES), by_suffix), compression
    file_format = _identify_by_header(header, by_suffix)
    if file_format is HDF5 and HDF5.matches_signature(header):
        return _identify_hdf5(file), ""
    return file_format, ""


def find_market_file(path: str) -> str:
    """Return the path of the matrix in a 10x directory, or `path` itself if it is a file."""
    if not os.path.isdir(path):
        return path
    entries = sorted(os.listdir(path))
    matrices = [entry for entry in entries if re.search(r"matrix\.mtx(\.gz)?$", entry)]
    if len({entry.removesuffix(".gz") for entry in matrices}) != 1:
        raise ValueError(
            "the directory is neither a Zarr store nor a 10x directory with one matrix.mtx. Pass one of its "
            f"entries: {format_list(matrices or entries) or 'it has none'}."
        )
    return os.path.join(path, matrices[0])


def _identify_store(path: str) -> FileFormat:
    """Identify a directory, or a URL with no known suffix."""
    if "://" not in path and not {"zarr.json", ".zgroup", ".zarray"} & set(os.listdir(path)):
        find_market_file(path)
        return MARKET
    import zarr

    return ANNDATA if zarr.open_group(path, mode="r").attrs.get("encoding-type") == "anndata" else ZARR


def _require_readable_name(file_format: FileFormat, file_name: str, compression: str) -> None:
    """Raise ValueError if the reader cannot decompress the file, or needs a suffix that `file_name` lacks."""
    if compression and compression not in _READABLE_COMPRESSIONS.get(file_format.kind, ()):
        raise ValueError(f"it is {file_format.name}, compressed as .{compression}. Decompress it first.")
    ending = f".{compression}" if compression else ""
    if file_format.kind in ("image", "surface"):  # nibabel chooses its parser by the suffix.
        suffix = "nii" if "nii" in file_format.suffix else file_format.suffix.partition("|")[0]
        stem = file_name.removesuffix(ending)
        if not (file_format.matches_suffix(stem) or stem.endswith(f".{suffix}")):
            raise ValueError(f"it is {file_format.name}. Rename it to end in .{suffix}{ending}.")
    elif not file_name.endswith(ending):
        raise ValueError(f"it is compressed. Decompress it, or rename it to end in {ending}.")


def detect_format(file: str) -> FileFormat:
    """Return the format of a file, directory or URL. Raise ValueError, with a hint, if it has no reader.

    A URL is identified by its suffix alone. A local file with no known suffix or signature is text.
    """
    is_url = "://" in file
    file_name = os.path.basename(file.partition("?")[0].rstrip("/") if is_url else file).lower()
    stem = re.sub(r"\.(gz|bz2|xz|zip)$", "", file_name)
    by_suffix = next((candidate for candidate in FORMATS if candidate.matches_suffix(stem)), None)
    compression = ""
    if os.path.isfile(file):
        file_format, compression = _identify_file(file, by_suffix)
    elif is_url and by_suffix not in (None, ZARR):
        file_format = by_suffix
    elif is_url or os.path.isdir(file):
        file_format = by_suffix if by_suffix and by_suffix.kind == "parquet" else _identify_store(file)
    else:  # A pipe, whose first bytes cannot be read twice.
        file_format = by_suffix or TEXT
    if not file_format.kind and not (is_url and file_format is HDF5):
        raise ValueError(f"it is {file_format.name}, which is not supported. {file_format.conversion}")
    if is_url and file_format is not ZARR and file_format.kind not in _REMOTE_KINDS:
        name = "HDF5" if file_format is HDF5 else file_format.name
        raise ValueError(
            f"{name} is read from local files only. Download it, or give the URL of a Zarr store."
        )
    if os.path.isfile(file):
        _require_readable_name(file_format, file_name, compression)
    return file_format
