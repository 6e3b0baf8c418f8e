"""Read single-cell matrices: AnnData, 10x HDF5, and Matrix Market with 10x's feature and barcode lists."""

import os
import tempfile
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import io, sparse

from dcq_dask.core import limits
from dcq_dask.core.arrays import is_lazy
from dcq_dask.core.errors import InputError, choose_name, format_list, import_optional
from dcq_dask.core.options import ReadingSettings
from dcq_dask.io.annotated_matrix import AnnotatedMatrix
from dcq_dask.io.request import ReadRequest

GENE_EXPRESSION = "Gene Expression"
RAW_ATTRIBUTE = ".raw"  # The value of `layer` that always selects AnnData.raw.


def _select_features(
    table: AnnotatedMatrix, feature_types: Any, reading: ReadingSettings, request: ReadRequest
) -> AnnotatedMatrix:
    """Keep the feature type that `variable` names: by default gene expression, unless `columns` is given."""
    table = replace(table, is_single_cell=True)
    if feature_types is None:
        if reading.variable and not request.model_variables:
            raise InputError("variable selects a feature type, and the input has none. Pass --columns.")
        return table
    feature_types = np.asarray(feature_types, str)
    type_names = list(dict.fromkeys(feature_types.tolist()))
    if not reading.variable and (reading.columns or len(type_names) == 1):
        return table
    default = GENE_EXPRESSION if GENE_EXPRESSION in type_names else None
    selected = choose_name(reading.variable or default, [*type_names, "all"], "feature types", "variable")
    if selected == "all":
        return table
    assert table.columns is not None
    for type_name in type_names:
        if type_name != selected:
            names = table.columns[feature_types == type_name]
            request.exclusions.append(
                f"{len(names):,} features of type {type_name} ({format_list(names, 3)})"
            )
    indices = np.flatnonzero(feature_types == selected)
    return table.take_columns(indices, table.columns[indices])


def _read_sibling_rows(file: str, *stems: str) -> list[list[str]] | None:
    """Read a list such as features.tsv.gz in the directory of matrix.mtx.gz, if there is one."""
    from dcq_dask.io.tabular.cells import read_rows

    prefix, separator, _ = file.rpartition("matrix.mtx")
    siblings = [f"{prefix}{stem}.tsv{suffix}" for stem in stems for suffix in ("", ".gz") if separator]
    sibling = next(filter(os.path.exists, siblings), None)
    return read_rows(sibling, "The list of names") if sibling else None


def read_market(file: str, reading: ReadingSettings, request: ReadRequest) -> Any:
    """Read a Matrix Market file, with its 10x lists of features and barcodes if they exist.

    If the directory has a feature list (id, symbol, type), the file's rows are the features, and the result
    is an `AnnotatedMatrix` of cells by features. Otherwise it is an unlabelled matrix.
    """
    *shape, n_entries = io.mminfo(file)[:3]
    limits.AXIS.check_size(max(shape), "The matrix")
    limits.DENSE_VALUES.check_size(n_entries, "The matrix")
    matrix = io.mmread(file, spmatrix=False)
    features = _read_sibling_rows(file, "features", "genes")
    if features is None:
        if reading.variable and not request.model_variables:
            raise InputError("variable cannot be used with Matrix Market that has no features.tsv.")
        return matrix.T if reading.transpose else matrix
    barcodes = _read_sibling_rows(file, "barcodes")
    if [len(features), shape[1] if barcodes is None else len(barcodes)] != shape:
        raise ValueError(
            f"its shape, {shape[0]:,} x {shape[1]:,}, does not match its lists of genes and barcodes."
        )
    labels = barcodes and np.array([row[:2][-1] for row in barcodes])
    table = AnnotatedMatrix.from_matrix(matrix.T, labels, np.array([row[:2][-1] for row in features]))
    # Other pipelines use the third column for other data, such as the chromosome.
    feature_types = [row[2] if len(row) > 2 else "" for row in features]
    has_types = GENE_EXPRESSION in feature_types or reading.variable in feature_types
    return _select_features(table, feature_types if has_types else None, reading, request)


def _read_strings(dataset: Any) -> Any:
    return dataset.asstr("utf-8")[:].astype(str)


def read_10x_hdf5(file: str, reading: ReadingSettings, request: ReadRequest) -> AnnotatedMatrix:
    """Read a Cell Ranger HDF5 file as a table of cells by features.

    Cell Ranger 3 and later write one group, `matrix`. Version 2 writes a group for each genome.
    """
    with import_optional("h5py", "hdf5").File(file, "r") as root:
        groups = [name for name in root if f"{name}/barcodes" in root]
        group = root[
            choose_name(reading.variable if len(groups) > 1 else None, groups, "genomes", "variable")
        ]
        feature_count, cell_count = map(int, group["shape"])
        limits.AXIS.check_size(max(feature_count, cell_count), "The matrix")
        limits.DENSE_VALUES.check_size(group["data"].size, "The matrix")
        arrays = tuple(group[name][:] for name in ("data", "indices", "indptr"))
        matrix = sparse.csr_array(arrays, (cell_count, feature_count))
        matrix.check_format()
        names = _read_strings(group["features/name" if "features" in group else "gene_names"])
        table = AnnotatedMatrix.from_matrix(matrix, _read_strings(group["barcodes"]), names)
        if "features/feature_type" not in group:
            return replace(table, is_single_cell=True)
        return _select_features(table, _read_strings(group["features/feature_type"]), reading, request)


def open_anndata(file: str) -> Any:
    """Read an .h5ad file or a Zarr store. A remote .h5ad is downloaded, as HDF5 needs random access."""
    anndata = import_optional("anndata", "anndata")
    if os.path.isfile(file):
        return anndata.read_h5ad(file)
    if "://" not in file or not file.partition("?")[0].lower().endswith(".h5ad"):
        return anndata.read_zarr(file)
    from fsspec import url_to_fs

    file_system, remote_path = url_to_fs(file)
    with tempfile.TemporaryDirectory() as directory:
        local_path = os.path.join(directory, "download.h5ad")
        file_system.get_file(remote_path, local_path)
        return anndata.read_h5ad(local_path)


def _load_matrix(matrix: Any) -> Any:
    """Load a backed or lazy matrix. A dense Dask array stays lazy."""
    if is_lazy(matrix):
        return matrix.compute() if sparse.issparse(matrix._meta) else matrix
    if hasattr(matrix, "to_memory"):
        return matrix.to_memory()
    return matrix if sparse.issparse(matrix) or isinstance(matrix, np.ndarray) else matrix[...]


def from_anndata(annotated_data: Any, reading: ReadingSettings, request: ReadRequest) -> AnnotatedMatrix:
    """Return the layer of an AnnData that `reading.layer` names, by default X.

    `layer="raw"` selects `layers["raw"]` if that exists, and otherwise `.raw`.
    """
    layers = {"X": annotated_data.X} | dict(annotated_data.layers)
    if annotated_data.raw is not None:
        layers[RAW_ATTRIBUTE] = annotated_data.raw.X
    available = [name for name, layer in layers.items() if name and layer is not None]
    requested = reading.layer or ("X" if "X" in available else None)
    if requested == "raw" and "raw" not in available and RAW_ATTRIBUTE in available:
        requested = RAW_ATTRIBUTE
    selected = choose_name(requested, available, "layers", "layer")
    if unused_layers := [name for name in available if name != selected]:
        request.exclusions.append(f"the layers {', '.join(unused_layers)}, as {selected} is read")
    owner = annotated_data.raw if selected == RAW_ATTRIBUTE else annotated_data
    obs = annotated_data.obs.to_memory() if hasattr(annotated_data.obs, "to_memory") else annotated_data.obs
    table = AnnotatedMatrix(_load_matrix(layers[selected]), obs, owner.var_names.to_numpy(str))
    feature_types = owner.var["feature_types"] if "feature_types" in owner.var.columns else None
    return _select_features(table, feature_types, reading, request)
