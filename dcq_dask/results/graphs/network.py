"""Conversion of a result's graph to edge and node tables, xarray Datasets and NetworkX graphs."""

from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.variables import EARTH_RADIUS_KM, Variables, convert_chord_to_angle, count_overlaps
from dcq_dask.linalg.sparse import get_row_indices
from dcq_dask.results.model import Model
from dcq_dask.results.queries.labels import make_grid_coordinates

# The CF attributes of each node measure, in the order of the output columns.
_MEASURE_ATTRIBUTES = {
    "degree": {"long_name": "number of edges"},
    "strength": {"long_name": "sum of the absolute partial correlations of the edges"},
    "expected_influence": {"long_name": "sum of the signed partial correlations of the edges"},
    "community": {"long_name": "community by the Louvain method, weighted by strength; 0 is the largest"},
    "area_weighted_degree": {"long_name": "fraction of the modeled area that is connected to this cell"},
    "mean_edge_length": {"long_name": "mean great-circle length of the edges", "units": "km"},
    "weighted_edge_length": {
        "long_name": "mean great-circle length of the edges, weighted by absolute partial correlation",
        "units": "km",
    },
    "block": {"long_name": "block of the solver's partition, which is not a community"},
}
_FACTOR_ATTRIBUTES = {
    "loadings": {"long_name": "U, in the precision A - U U'"},
    "patterns": {"long_name": "B, in the covariance inv(A) + B B'"},
}


def compute_edge_lengths(variables: Variables, sources: Indices, targets: Indices) -> Floats:
    """Return the great-circle distance, in km, between each source and its target."""
    points = variables.compute_unit_vectors()
    chords = np.linalg.norm(points[sources] - points[targets], axis=1)
    return EARTH_RADIUS_KM * convert_chord_to_angle(chords)


def make_endpoint_columns(variables: Variables, sources: Indices, targets: Indices) -> dict[str, Any]:
    """Return the columns `source` and `target`, then each endpoint's coordinates, such as `source_lat`."""
    columns = {"source": sources, "target": targets}
    for endpoint, indices in (("source", sources), ("target", targets)):
        for name, values in variables.coordinates.items():
            columns[f"{endpoint}_{name}"] = values[indices]
    return columns


def make_edge_table(result: Model, source: int | None = None) -> Any:
    """Return a DataFrame of all edges, or of those of the variable `source`, strongest first."""
    import pandas as pd

    precision = result.precision
    variables = result.variables
    rows = get_row_indices(precision)
    columns = precision.indices
    partial_correlations = result.partial_correlation().data
    if source is None:
        entry_indices = np.flatnonzero(rows < columns)
    else:
        entry_indices = np.flatnonzero((rows == source) & (columns != source))
    entry_indices = entry_indices[np.argsort(-np.abs(partial_correlations[entry_indices]), kind="stable")]
    sources = rows[entry_indices]
    targets = columns[entry_indices]

    table = make_endpoint_columns(variables, sources, targets)
    table["precision"] = precision.data[entry_indices]
    table["partial_correlation"] = partial_correlations[entry_indices]
    if variables.geographic:
        table["length_km"] = compute_edge_lengths(variables, sources, targets)
    if result.observed is not None:
        table["overlap"] = count_overlaps(result.observed, sources, targets)
    if result.selection and result.selection.frequencies is not None:
        table["frequency"] = result.selection.frequencies[sources, targets] if len(sources) else np.empty(0)
    return pd.DataFrame(table)


def _compute_cell_areas(variables: Variables) -> Floats:
    """Return the relative area of each cell of a latitude-longitude grid, or ones for scattered points.

    The area is that of the parallelogram spanned by the steps to the adjacent cells along the two grid axes,
    times the cosine of the latitude. A step is the complex number Δlongitude + i Δlatitude, in degrees.
    """
    assert variables.geographic
    if variables.fields:
        return np.concatenate([_compute_cell_areas(field) for field in variables.fields.values()])
    shape = tuple(variables.grid.values())
    latitude_name, longitude_name = variables.geographic
    latitudes = variables.coordinates[latitude_name].astype(float).reshape(shape)
    longitudes = variables.coordinates[longitude_name].astype(float).reshape(shape)
    steps_by_axis = []
    for axis in np.flatnonzero(np.array(shape) > 1):
        steps = np.diff(latitudes, axis=axis) * 1j + (np.diff(longitudes, axis=axis) + 180) % 360 - 180
        backward = np.concatenate([steps.take([0], axis), steps], axis)
        forward = np.concatenate([steps, steps.take([-1], axis)], axis)
        if np.nansum(np.abs(steps)):
            # Use the shorter step, because the other may span a discontinuity in a region's longitudes.
            steps_by_axis.append(np.where(np.abs(backward) < np.abs(forward), backward, forward))
    if len(steps_by_axis) != 2:
        return np.ones(variables.count)
    cross_products = (steps_by_axis[0] * steps_by_axis[1].conj()).imag
    return np.nan_to_num(np.abs(cross_products) * np.cos(np.radians(latitudes))).ravel()


def _compute_row_means(rows: Indices, values: Floats, weights: Floats, row_count: int) -> Floats:
    """Return the weighted mean of the `values` in each row, or NaN for a row with no weight."""
    total_weights = np.bincount(rows, weights, row_count)
    weighted_sums = np.bincount(rows, weights * values, row_count)
    return np.divide(weighted_sums, total_weights, out=np.full(row_count, np.nan), where=total_weights > 0)


def compute_node_measures(result: Model, with_communities: bool = True) -> dict[str, Floats]:
    """Return each node measure as an array of shape (p,), with NaN for constant or missing variables."""
    variables = result.variables
    count = variables.count
    is_modeled = result.labels >= 0
    rows = get_row_indices(result.precision)
    is_edge = rows != result.precision.indices
    rows = rows[is_edge]
    columns = result.precision.indices[is_edge]
    partial_correlations = result.partial_correlation().data[is_edge]
    strengths = np.abs(partial_correlations)
    measures = {
        "degree": np.bincount(rows, minlength=count),
        "strength": np.bincount(rows, strengths, count),
        "expected_influence": np.bincount(rows, partial_correlations, count),
        "block": result.labels,
    }
    if with_communities:
        measures["community"] = result.community_labels
    if variables.geographic:
        areas = np.bincount(result.representatives, _compute_cell_areas(variables), count)
        lengths = compute_edge_lengths(variables, rows, columns)
        measures["area_weighted_degree"] = np.bincount(rows, areas[columns], count) / areas[is_modeled].sum()
        measures["mean_edge_length"] = _compute_row_means(rows, lengths, np.ones(len(rows)), count)
        measures["weighted_edge_length"] = _compute_row_means(rows, lengths, strengths, count)
    return {
        name: np.where(is_modeled, measures[name], np.nan)[result.representatives]
        for name in _MEASURE_ATTRIBUTES
        if name in measures
    }


def make_node_table(result: Model) -> Any:
    """Return a DataFrame with one row for each modeled or merged variable, indexed by its position."""
    import pandas as pd

    table = pd.DataFrame(
        result.variables.coordinates | compute_node_measures(result) | make_factor_columns(result)
    )
    is_node = result.labels[result.representatives] >= 0
    integer_dtypes = dict.fromkeys(("degree", "community", "block"), int)
    return table[is_node].astype(integer_dtypes).rename_axis("position")


def _get_factor_matrices(result: Model) -> dict[str, Floats]:
    """Return any "loadings" and "patterns" with shape (rank, p), NaN for constant or missing variables."""
    if not result.rank:
        return {}
    matrices = {"loadings": result.loadings, "patterns": result.patterns}
    return {
        name: np.where(result.labels >= 0, matrix.T, np.nan)[:, result.representatives]
        for name, matrix in matrices.items()
    }


def make_factor_columns(result: Model) -> dict[str, Floats]:
    """Return the columns `loading_K` and `pattern_K`, of shape (p,), for each hidden factor K from 1."""
    return {
        f"{name.removesuffix('s')}_{number}": column
        for name, matrix in _get_factor_matrices(result).items()
        for number, column in enumerate(matrix, start=1)
    }


def _build_dataset(variables: Variables, arrays: dict[str, Floats], attributes: dict[str, Any]) -> Any:
    """Return a Dataset of `arrays`, of shape (p,) or (rank, p), reshaped to the grid of `variables`."""
    import xarray as xr

    grid = variables.grid or {"variable": variables.count}
    attributes_by_name = _MEASURE_ATTRIBUTES | _FACTOR_ATTRIBUTES
    data_variables = {}
    for name, values in arrays.items():
        dimensions = ("factor", *grid) if values.ndim > 1 else tuple(grid)
        gridded = values.reshape(*values.shape[:-1], *grid.values())
        data_variables[name] = (dimensions, gridded, attributes_by_name[name])
    return xr.Dataset(data_variables, make_grid_coordinates(variables), attributes)


def to_xarray(result: Model) -> Any:
    """Return the node measures and factors as a Dataset, or as one Dataset for each of several fields."""
    variables = result.variables
    arrays = compute_node_measures(result) | _get_factor_matrices(result)
    attributes: dict[str, Any] = {"objective": result.objective, "gap": result.gap, "status": result.status}
    if not np.ndim(result.alpha):
        attributes["alpha"] = result.alpha
    if not variables.fields:
        return _build_dataset(variables, arrays, attributes)
    datasets = {}
    for field_name, field_variables, indices in variables.split_by_field(np.arange(variables.count)):
        field_arrays = {name: values[..., indices] for name, values in arrays.items()}
        datasets[field_name] = _build_dataset(field_variables, field_arrays, attributes)
    return datasets


def build_networkx_graph(variables: Variables, nodes: Any, edges: Any) -> Any:
    """Return a graph from a DataFrame of `nodes`, indexed by position, and a DataFrame of `edges`.

    Nodes are keyed by name if the names are unique, and otherwise by position. Columns become attributes,
    except for the edges' endpoint and `precision` columns.
    """
    import networkx as nx

    names = variables.coordinates.get("name", np.empty(0)).tolist()
    has_unique_names = not variables.grid and len(set(names)) == variables.count
    keys = names if has_unique_names else list(range(variables.count))
    graph: Any = nx.Graph()
    graph.add_nodes_from((keys[index], attributes) for index, attributes in nodes.to_dict("index").items())
    attribute_names = [name for name in edges if not name.startswith(("source", "target", "precision"))]
    columns = [edges[name].tolist() for name in ("source", "target", *attribute_names)]
    graph.add_edges_from(
        (keys[source], keys[target], dict(zip(attribute_names, values, strict=True)))
        for source, target, *values in zip(*columns, strict=True)
    )
    return graph


def to_networkx(result: Model) -> Any:
    """Return the graph of the modeled variables, with absolute partial correlations as edge weights."""
    nodes = make_node_table(result)
    edges = make_edge_table(result)
    edges["weight"] = edges["partial_correlation"].abs()  # Layouts and community detection need weights > 0.
    is_modeled = result.labels[nodes.index] >= 0
    return build_networkx_graph(result.variables, nodes[is_modeled], edges)
