"""Read matrices from NumPy and MATLAB files."""

import os
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import io, sparse

from dcq_dask.core import limits
from dcq_dask.core.errors import choose_name
from dcq_dask.core.options import ReadingSettings


def read_numpy(file: str, reading: ReadingSettings) -> Any:
    """Read an .npy file as a memory map, or one dense or sparse matrix from an .npz archive.

    If the archive has an array `names` of matching length, the result is a DataFrame with those variable
    names.
    """
    content = np.load(file, mmap_mode="r")
    if isinstance(content, np.ndarray):
        return content
    import pandas as pd

    from dcq_dask.io.tabular.size_limits import check_array_size, read_npz_shapes

    with content:
        shapes = read_npz_shapes(content.zip)
        if {"format", "shape", "data"} <= shapes.keys():
            check_array_size(content.zip, "data", shapes["data"])
            return sparse.load_npz(file)
        matrix_names = [name for name, shape in shapes.items() if len(shape) == 2]
        selected = choose_name(reading.variable, matrix_names, "two-dimensional arrays", "variable")
        n_variables = shapes[selected][0 if reading.transpose else 1]
        limits.VARIABLES.check_size(n_variables, f"The array {selected}")
        check_array_size(content.zip, selected, shapes[selected])
        if shapes.get("names") != (n_variables,):
            return content[selected]
        check_array_size(content.zip, "names", shapes["names"])
        axis = "index" if reading.transpose else "columns"
        return pd.DataFrame(content[selected], **{axis: content["names"]})


def _list_matlab_variables(file: str) -> list[tuple[str, tuple[int, ...], str]]:
    """Return each variable's name, shape and class, except for objects such as string, table and datetime."""
    with suppress(TypeError):  # SciPy raises this for an object, whose header has no shape.
        return list(io.whosmat(file))
    limits.LOADED_BYTES.check_size(os.path.getsize(file), "The MATLAB file")
    variables = []
    with open(file, "rb") as stream:
        for _, variable_stream in io.matlab.varmats_from_mat(stream):
            with suppress(TypeError):
                variables += io.whosmat(variable_stream)
    return variables


def read_matlab(file: str, reading: ReadingSettings) -> Any:
    """Read the numeric matrix that `reading.variable` names, or the only one, from a MATLAB file."""
    if io.matlab.matfile_version(file)[0] > 1:
        raise ValueError("it is in MATLAB's format 7.3. Save it with save(..., '-v7').")
    dense_sizes = {
        name: 0 if matlab_class == "sparse" else shape[0] * shape[1]
        for name, shape, matlab_class in _list_matlab_variables(file)
        if len(shape) == 2 and min(shape) > 1 and matlab_class not in ("char", "cell", "struct", "object")
    }
    if not dense_sizes:
        raise ValueError("it holds no numeric matrix. In MATLAB, convert a table with table2array first.")
    selected = choose_name(reading.variable, list(dense_sizes), "matrices", "variable")
    limits.DENSE_VALUES.check_size(dense_sizes[selected], f"The matrix {selected}")
    return io.loadmat(file, variable_names=[selected])[selected]
