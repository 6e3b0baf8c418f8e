"""Specifications of the report's maps: one for each gridded field, or three orthogonal views of a scan.

A map has one or more layers, such as vertical levels, lags or slices, of which it shows one at a time.
"""

from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.variables import LAG, VOXEL, Variables
from dcq_dask.viz.coastlines import load_coastlines
from dcq_dask.viz.raster import Raster
from dcq_dask.viz.report.graph import format_coordinate

MapSpec = dict[str, Any]  # The data of one `MapView` in page/maps.js.
# The horizontal, vertical and slicing axis of each view.
_SCAN_VIEWS = {"Axial": (0, 1, 2), "Coronal": (0, 2, 1), "Sagittal": (1, 2, 0)}


def _build_map_spec(
    title: str,
    axis_labels: tuple[str, str],
    raster: Raster,
    variable_points: Indices,
    variable_layers: Indices,
    layer_names: list[str],
) -> MapSpec:
    """Return a map whose variable i is at point `variable_points[i]` in layer `variable_layers[i]`."""
    left, bottom, width, height = raster.bounds
    coastlines = None
    if raster.is_geographic:
        coastlines = load_coastlines(left, left + width, bottom, bottom + height)
    return {
        "title": title,
        "axisLabels": axis_labels,
        "isGeographic": raster.is_geographic,
        "bounds": raster.bounds,
        "aspectRatio": raster.aspect_ratio,
        "shape": raster.point_indices.shape,
        "pixelPoints": raster.point_indices,
        "x": raster.x,
        "y": raster.y,
        "variablePoints": variable_points,
        "variableLayers": variable_layers,
        "layerNames": layer_names,
        "coastlines": coastlines,
    }


def _build_field_maps(title: str, variables: Variables) -> list[MapSpec]:
    """Return the map of a gridded field, or an empty list if it has no map coordinates.

    The grid dimensions along which the map position is constant become the layers.
    """
    axis_labels = variables.get_map_axes()
    coordinates = variables.get_map_coordinates() if axis_labels else None
    if not (axis_labels and coordinates):
        return []
    x, y = coordinates
    shape = tuple(variables.grid.values())
    positions = np.nan_to_num(x + 1j * y).reshape(shape)
    is_layer_axis = [not np.diff(positions, axis=axis).any() for axis in range(len(shape))]

    # The variables of the first layer are the points of the raster. A variable's layer is identified by its
    # offset from the variable at the same point in the first layer.
    indices = np.arange(variables.count)
    first_layer = indices.reshape(shape)[tuple(slice(1 if flag else None) for flag in is_layer_axis)]
    variable_points = np.broadcast_to(np.arange(first_layer.size).reshape(first_layer.shape), shape).ravel()
    # Stations are listed along one dimension, which is not a map axis as that of a transect is.
    is_scattered = first_layer.squeeze().ndim == 1 and variables.grid.keys().isdisjoint(axis_labels)
    first_layer = first_layer.ravel()
    layer_offsets = indices - first_layer[variable_points]
    _, layer_starts, variable_layers = np.unique(layer_offsets, return_index=True, return_inverse=True)

    layer_dimensions = [
        name
        for name, flag in zip(variables.grid, is_layer_axis, strict=True)
        if flag and name in variables.coordinates
    ]
    layer_names = [
        ", ".join(format_coordinate(name, variables.coordinates[name][index]) for name in layer_dimensions)
        for index in layer_starts
    ]
    raster = Raster(x[first_layer], y[first_layer], bool(variables.geographic))
    spec = _build_map_spec(title, axis_labels, raster, variable_points, variable_layers, layer_names)
    return [spec | {"isScattered": is_scattered}]


def _compute_aligned_coordinates(variables: Variables) -> list[Floats]:
    """Return the x, y and z coordinates of the voxels in mm, on an axis-aligned grid.

    An oblique scan is drawn upright. Its coordinates are exact along the axes through the voxels' centroid.
    """
    assert variables.image
    voxel_indices = np.array(np.unravel_index(variables.coordinates[VOXEL], variables.image.shape))
    affine = np.array(variables.image.affine)
    centroid = voxel_indices.mean(axis=1)
    world_centroid = affine[:3, :3] @ centroid + affine[:3, 3]
    voxel_axes = linear_sum_assignment(-np.abs(affine[:3, :3]))[1]  # The closest to each world axis.
    coordinates = []
    for world_axis, voxel_axis in enumerate(voxel_axes):
        offsets = affine[world_axis, voxel_axis] * (voxel_indices[voxel_axis] - centroid[voxel_axis])
        coordinates.append((world_centroid[world_axis] + offsets).round(3))
    return coordinates


def _build_scan_maps(title: str, variables: Variables) -> list[MapSpec]:
    """Return the axial, coronal and sagittal maps of a scan, with one layer for each lag and slice."""
    coordinates = _compute_aligned_coordinates(variables)
    lags = variables.coordinates.get(LAG, np.zeros(variables.count))
    maps = []
    for view, (horizontal_axis, vertical_axis, slice_axis) in _SCAN_VIEWS.items():
        x, columns = np.unique(coordinates[horizontal_axis], return_inverse=True)
        y, rows = np.unique(coordinates[vertical_axis], return_inverse=True)
        raster = Raster(np.tile(x, len(y)), y.repeat(len(x)), is_geographic=False)
        layers, variable_layers = np.unique(lags + 1j * coordinates[slice_axis], return_inverse=True)
        layer_names = []
        for layer in layers:
            prefix = f"lag {layer.real:g}, " if LAG in variables.grid else ""
            layer_names.append(f"{prefix}{'xyz'[slice_axis]} = {layer.imag:.4g} mm")
        axis_labels = f"{'xyz'[horizontal_axis]} (mm)", f"{'xyz'[vertical_axis]} (mm)"
        view_title = f"{title} {view}".strip()
        variable_points = rows * len(x) + columns
        spec = _build_map_spec(view_title, axis_labels, raster, variable_points, variable_layers, layer_names)
        maps.append(spec | {"isScan": True})
    return maps


def build_map_specs(variables: Variables) -> list[MapSpec]:
    """Return the maps of all fields. "firstVariable" is the index at which a map's field starts."""
    all_indices = np.arange(variables.count)
    fields = variables.split_by_field(all_indices) or [("", variables, all_indices)]
    maps = []
    for title, field, indices in fields:
        build_maps = _build_scan_maps if field.image else _build_field_maps
        maps += [spec | {"firstVariable": int(indices[0])} for spec in build_maps(title, field)]
    return maps
