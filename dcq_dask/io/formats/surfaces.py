"""Read CIFTI and GIFTI images as tables with a column for each vertex, voxel or parcel."""

import math
from typing import Any

import numpy as np

from dcq_dask.core import limits
from dcq_dask.core.arrays import is_instance
from dcq_dask.core.errors import InputError

_GEOMETRY_INTENTS = {1002, 1008, 1009, 2002}  # NIfTI's codes: labels, points, triangles and node indices.


def is_surface(image: Any) -> bool:
    """Return whether `image` is a nibabel CIFTI-2 or GIFTI image."""
    return is_instance(image, "nibabel.cifti2", "Cifti2Image") or is_instance(
        image, "nibabel.gifti", "GiftiImage"
    )


def _make_grayordinate_names(axis: Any) -> list[str]:
    """Name a vertex as in CORTEX_LEFT_12, and a voxel as in THALAMUS_LEFT_40_52_31."""
    structures = [name.removeprefix("CIFTI_STRUCTURE_") for name in axis.name.tolist()]
    return [
        "_".join(map(str, [structure, *([vertex] if vertex >= 0 else voxel)]))
        for structure, vertex, voxel in zip(
            structures, axis.vertex.tolist(), axis.voxel.tolist(), strict=True
        )
    ]


def _read_cifti(image: Any) -> tuple[Any, list[str]]:
    """Return the values, with shape (n_samples, n_variables), and the grayordinate or parcel names."""
    from nibabel import cifti2

    axes = [image.header.get_axis(index) for index in range(image.ndim)]
    if (
        len(axes) != 2
        or not isinstance(axes[0], cifti2.SeriesAxis | cifti2.ScalarAxis)
        or not isinstance(axes[1], cifti2.BrainModelAxis | cifti2.ParcelsAxis)
    ):
        raise InputError(
            f"The CIFTI image has the axes {' x '.join(type(axis).__name__ for axis in axes)}, so it holds "
            "no samples. Pass a dtseries, ptseries, dscalar or pscalar file."
        )
    limits.DENSE_VALUES.check_size(math.prod(image.shape), "The CIFTI image")
    is_parcellated = isinstance(axes[1], cifti2.ParcelsAxis)
    names = axes[1].name.tolist() if is_parcellated else _make_grayordinate_names(axes[1])
    return np.asarray(image.dataobj), names


def _read_gifti(image: Any) -> tuple[Any, Any]:
    """Return the values, with shape (n_samples, n_vertices), and the vertex indices.

    Each data array has a row for each vertex, and holds either one sample or a column for each sample.
    """
    arrays = [array.data for array in image.darrays if array.intent not in _GEOMETRY_INTENTS]
    if not arrays or len({len(array) for array in arrays}) > 1:
        raise InputError(
            "The GIFTI image holds a mesh or labels, and no series of values on one set of vertices. Pass a "
            "functional file, such as a .func.gii."
        )
    indices = [array.data.ravel() for array in image.get_arrays_from_intent("NIFTI_INTENT_NODE_INDEX")]
    return np.column_stack(arrays).T, indices[0] if indices else np.arange(len(arrays[0]))


def read_surface(image: Any) -> Any:
    """Return a DataFrame with a row for each time point or map."""
    import pandas as pd

    if not is_surface(image):
        raise InputError("nibabel cannot open the file as CIFTI. If it is compressed, decompress it.")
    values, names = _read_gifti(image) if hasattr(image, "darrays") else _read_cifti(image)
    return pd.DataFrame(values.astype(values.dtype.newbyteorder("="), copy=False), columns=names, copy=False)
