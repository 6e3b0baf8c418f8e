"""Read NIfTI, AFNI and MINC scans as voxel time series, and convert voxel values back to an image."""

import math
import os
from typing import Any

import numpy as np

from dcq_dask.core import limits
from dcq_dask.core.arrays import Floats, Indices, is_instance
from dcq_dask.core.errors import InputError, import_optional
from dcq_dask.core.variables import VOXEL, Image, Variables
from dcq_dask.io.request import ReadRequest

GRID_TOLERANCE = 0.01  # In mm, or as a fraction of a voxel that is smaller than 1 mm.
_MILLIMETERS_PER_UNIT = {"meter": 1000.0, "micron": 0.001}


def open_image(source: Any) -> Any:
    """Open a path with nibabel. Any other `source` is returned unchanged."""
    if not isinstance(source, str | os.PathLike):
        return source
    return import_optional("nibabel", "nifti").load(os.path.expanduser(source))


def _get_unit(image: Any) -> str:
    return str(image.header.get_xyzt_units()[0]) if hasattr(image.header, "get_xyzt_units") else "unknown"


def _get_affine(image: Any, default_unit: str = "mm") -> Floats:
    """Return the affine in mm. `default_unit` applies if the header states no unit."""
    unit = default_unit if _get_unit(image) == "unknown" else _get_unit(image)
    scale = _MILLIMETERS_PER_UNIT.get(unit, 1.0)
    return np.diag([scale, scale, scale, 1]) @ image.affine


def _get_voxel_size(affine: Floats) -> float:
    """Return the length of a voxel's shortest side, or 1 for a degenerate affine."""
    return float(np.linalg.norm(affine[:3, :3], axis=0).min()) or 1.0


def _get_time_axis(scan: Any) -> int:
    """Return the index of the time axis: the one named "time" in MINC (usually 0), and otherwise 3."""
    minc_file = getattr(scan.dataobj, "minc_file", None)
    names = list(minc_file._dim_names) if minc_file else []  # nibabel has no public accessor.
    return names.index("time") if "time" in names else 3


def _get_volume_shape(scan: Any) -> tuple[int, ...]:
    return tuple(np.delete(scan.shape, _get_time_axis(scan)).tolist())


def _is_on_grid(shape: Any, affine: Any, scan: Any) -> bool:
    scan_affine = _get_affine(scan)
    tolerance = GRID_TOLERANCE * min(_get_voxel_size(scan_affine), 1)
    return tuple(shape) == _get_volume_shape(scan) and np.allclose(affine, scan_affine, 0, tolerance)


def _require_grid(shape: Any, affines: list[Any], scan: Any, subject: str) -> None:
    """Raise `InputError` unless `shape` and one of `affines` match the grid of `scan`."""
    if not any(_is_on_grid(shape, affine, scan) for affine in affines):
        raise InputError(
            f"{subject} is not on the scan's grid: its shape, {tuple(shape)}, or its affine differs. "
            "Resample one to the other, as with nilearn.image.resample_to_img."
        )


def _find_mask_voxels(mask: Any, scan: Any) -> Indices:
    """Return the C-order flat indices of the nonzero voxels of `mask`, which is a path, image or array."""
    mask = open_image(mask)
    is_image = hasattr(mask, "dataobj")
    shape = np.shape(mask)
    # A mask that was saved with the scan's affine often lacks the scan's unit.
    affines = [_get_affine(mask if is_image else scan, unit) for unit in ("mm", _get_unit(scan))]
    _require_grid(shape[:3] if shape[3:] == (1,) else shape, affines, scan, "The mask")
    mask_values = np.nan_to_num(np.asarray(mask.dataobj if is_image else mask))
    if (mask_values % 1 != 0).any() and len(np.unique(mask_values)) > 2:
        raise InputError(
            "The mask holds probabilities or intensities. Threshold it, so that it is 0 outside."
        )
    return np.flatnonzero(mask_values)


def _read_unscaled(scan: Any) -> tuple[Any, Any, float]:
    """Return the stored values with a row for each volume, and the slope and intercept that scale them."""
    proxy = scan.dataobj
    if is_instance(proxy, "nibabel.arrayproxy", "ArrayProxy"):
        stored, slope, intercept = proxy.get_unscaled(), proxy.slope, proxy.inter
        if getattr(proxy, "scaling", None) is not None:  # AFNI has a slope for each volume.
            slope = proxy.scaling[:, None]
    else:
        stored, slope, intercept = np.asanyarray(proxy), 1.0, 0.0
    volumes = np.moveaxis(stored, _get_time_axis(scan), 3).T  # The file has the first axis fastest.
    return volumes.reshape(len(volumes), -1), slope, intercept


def _scale_values(stored: Any, slope: Any, intercept: float) -> Any:
    if np.all(slope == 1) and intercept == 0:
        return stored
    limits.LOADED_BYTES.check_size(stored.size * (stored.itemsize + 8), "The scaled image")
    values = np.multiply(stored, slope, dtype=float)
    values += intercept
    return values


def read_image(scan: Any, mask: Any, request: ReadRequest) -> Any:
    """Return a 4-D scan as a DataArray with dimensions (time, voxel) and coordinates x, y and z in mm.

    A query uses the model's voxels. Otherwise the voxels are those in `mask` or, if it is None, those that
    vary over time.
    """
    import xarray as xr

    if len(scan.shape) != 4:
        raise InputError(
            f"The image must have three dimensions of space and then one of time, not {scan.shape}."
        )
    shape = _get_volume_shape(scan)
    model_variables = request.model_variables
    limits.LOADED_BYTES.check_size(math.prod(scan.shape) * scan.get_data_dtype().itemsize, "The image")
    voxels = None if mask is None else _find_mask_voxels(mask, scan)
    if model_variables and model_variables.image:
        _require_grid(model_variables.image.shape, [model_variables.image.affine], scan, "The model")
        voxels = np.unique(model_variables.coordinates[VOXEL])
    volumes, slope, intercept = _read_unscaled(scan)
    if voxels is None:
        is_varying = np.fmax.reduce(volumes) > np.fmin.reduce(volumes)
        if np.ptp(slope):
            is_varying |= volumes[0] != 0
        voxels = np.flatnonzero(is_varying.reshape(shape, order="F"))
    excluded_count = math.prod(shape) - len(voxels)
    if excluded_count:
        reason = "that are constant" if mask is None else "outside the mask"
        request.exclusions.append(f"{excluded_count:,} voxels {reason}")
    grid_indices = np.unravel_index(voxels, shape)
    affine = _get_affine(scan)
    decimals = max(3, math.ceil(-math.log10(_get_voxel_size(affine))) + 1)
    positions = (affine[:3, :3] @ grid_indices + affine[:3, 3:]).round(decimals)
    coordinates = {VOXEL: voxels} | {
        name: (VOXEL, position, {"units": "mm"}) for name, position in zip("xyz", positions, strict=True)
    }
    is_nifti = hasattr(scan.header, "get_sform")
    space = int(scan.header["sform_code"] or scan.header["qform_code"]) if is_nifti else 0
    attributes = {"image": Image(list(map(int, shape)), affine.tolist(), space)}
    values = volumes.take(np.ravel_multi_index(grid_indices, shape, order="F"), axis=1)
    del volumes  # Frees a decompressed image before the scaled values are allocated.
    return xr.DataArray(
        _scale_values(values, slope, intercept), coordinates, ("time", VOXEL), attrs=attributes
    )


def to_image(variables: Variables, rows: Floats) -> Any:
    """Return a NIfTI image with a volume for each of `rows` and each lag.

    Voxels outside the mask, and NaN values, are 0.
    """
    image = variables.image
    if not image:
        raise InputError("Only a fit to one NIfTI image has maps that can be written as NIfTI.")
    rows = np.nan_to_num(rows).reshape(-1, variables.grid[VOXEL])
    volumes = np.zeros((math.prod(image.shape), len(rows)), np.float32)
    volumes[variables.coordinates[VOXEL][: rows.shape[1]]] = rows.T
    volumes = volumes.reshape(image.shape if len(rows) == 1 else (*image.shape, len(rows)))
    nifti_image = import_optional("nibabel", "nifti").Nifti1Image(volumes, np.array(image.affine))
    nifti_image.set_sform(nifti_image.affine, image.space or "aligned")
    nifti_image.header.set_xyzt_units("mm")
    return nifti_image
