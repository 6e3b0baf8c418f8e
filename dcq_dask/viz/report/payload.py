"""Build and encode the data from which the report's scripts draw its figures. page/data.js decodes it."""

import base64
import gzip
import json
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree, reverse_cuthill_mckee

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.events import sum_component_gaps
from dcq_dask.linalg.sparse import get_row_indices
from dcq_dask.results.graphs import network
from dcq_dask.results.result import Result
from dcq_dask.viz.report.graph import ReportGraph
from dcq_dask.viz.report.layout import compute_layout
from dcq_dask.viz.report.maps import build_map_specs

OVERVIEW_EDGE_COUNT = 4000  # The overview draws this many edges, unless its spanning forest has more.
MAX_OVERVIEW_EDGE_COUNT = 25_000
LONG_EDGE_RATIO = 5  # An edge is long if it exceeds this multiple of the median length.
MAX_LONG_EDGE_COUNT = 150
MAX_MATRIX_PIXELS = 400  # Along each side of a matrix image.


def _compute_measures(graph: ReportGraph) -> dict[str, Floats]:
    """Return the per-variable values that a map can show, by display name. NaN marks unmodeled variables."""
    result = graph.first_result
    measures = {
        "Edges": graph.compute_degrees(),
        "Total strength": graph.compute_degrees(graph.strengths),
        "Community": graph.community_labels,
    }
    if graph.is_joint:
        measures["Edges not in all groups"] = graph.differential_degrees
        for label, group_values in zip(graph.results, graph.edges.values.T, strict=True):
            measures[f"Edges in {label}"] = graph.compute_degrees(1.0 * (group_values != 0))
    elif graph.variables.geographic:
        node_measures = network.compute_node_measures(result, False)
        measures["Edge length, weighted by strength (km)"] = node_measures["weighted_edge_length"]
    for factor in range(graph.embedded_factor_count):
        measures[f"Factor {factor + 1}"] = result.patterns[:, factor] / result.scales
    measures["The solver's block"] = result.labels
    return {
        name: np.where(graph.is_modeled, values, np.nan)[result.representatives]
        for name, values in measures.items()
    }


def _build_overview(graph: ReportGraph) -> dict[str, Any]:
    """Return the layout of the network, and the indices of the embedded edges to draw.

    A maximum spanning forest is selected first, so that connected components look connected. The strongest
    remaining edges follow.
    """
    sources, targets, _ = graph.get_embedded_edges()
    order = np.argsort(-graph.strengths[graph.embedded_edge_indices], kind="stable")
    ranks = np.arange(1.0, len(order) + 1)
    rank_matrix = sparse.csr_array((ranks, (sources[order], targets[order])), graph.adjacency.shape)
    rank_matrix.indices = rank_matrix.indices.astype(np.int32)
    rank_matrix.indptr = rank_matrix.indptr.astype(np.int32)
    forest_ranks = np.sort(minimum_spanning_tree(rank_matrix).data.astype(int) - 1)
    other_ranks = np.delete(np.arange(len(order)), forest_ranks)
    other_count = max(OVERVIEW_EDGE_COUNT - len(forest_ranks), 0)
    drawn_ranks = np.concatenate([forest_ranks[:MAX_OVERVIEW_EDGE_COUNT], other_ranks[:other_count]])
    positions = compute_layout(graph.adjacency, graph.community_labels)
    return {
        "x": positions.real,
        "y": positions.imag,
        "drawnEdges": order[drawn_ranks],
        "hasSpanningForest": len(forest_ranks) <= MAX_OVERVIEW_EDGE_COUNT,
    }


def _select_long_edges(graph: ReportGraph) -> dict[str, Any] | None:
    """Return the strongest long edges, or None if there are no edges or no geographic coordinates."""
    if not (graph.variables.geographic and len(graph.embedded_edge_indices)):
        return None
    sources, targets, _ = graph.get_embedded_edges()
    lengths = network.compute_edge_lengths(graph.variables, sources, targets)
    min_length = LONG_EDGE_RATIO * np.nanmedian(lengths)
    long_edges = np.flatnonzero(lengths > min_length)
    order = np.argsort(-graph.strengths[graph.embedded_edge_indices][long_edges])
    return {
        "minLength": min_length,
        "count": len(long_edges),
        "drawnEdges": long_edges[order[:MAX_LONG_EDGE_COUNT]],
    }


def _get_search_coordinates(graph: ReportGraph) -> list[Floats]:
    """Return the coordinates that can be searched: (latitude, longitude), (x, y, z), (x, y) or none."""
    variables = graph.variables
    if variables.geographic:
        names = list(variables.geographic)
    elif variables.image:
        names = ["x", "y", "z"]
    else:
        names = list(variables.get_map_axes() or ())
    return [variables.coordinates[name].astype(float) for name in names]


def _compute_voxel_radius(graph: ReportGraph) -> float | None:
    """Return half the diagonal of a voxel in mm, or None if the variables are not voxels."""
    image = graph.variables.image
    return float(np.linalg.norm(np.array(image.affine)[:3, :3]) / 2) if image else None


def _downsample_matrix(precision: sparse.csr_array, pixel_indices: Indices) -> Floats:
    """Return a square image of the largest absolute partial correlation in each pixel.

    Entry (i, j) of `precision` belongs to pixel (`pixel_indices[i]`, `pixel_indices[j]`).
    """
    rows = get_row_indices(precision)
    columns = precision.indices
    scales = np.sqrt(precision.diagonal())
    strengths = np.abs(precision.data) / (scales[rows] * scales[columns])
    image = np.zeros((pixel_indices.max() + 1,) * 2, np.float32)
    np.maximum.at(image, (pixel_indices[rows], pixel_indices[columns]), strengths)
    return image.round(3)


def _build_matrix_images(result: Result) -> dict[str, Floats]:
    """Return images of the block-diagonal warm start Θ̄, if its edge count differs, and of the solution Θ.

    Variables are sorted by block, and by reverse Cuthill-McKee order within a block.
    """
    order = reverse_cuthill_mckee(result.block_precision, symmetric_mode=True)
    order = order[result.labels[order] >= 0]
    order = order[np.argsort(result.labels[order], kind="stable")]
    pixel_indices = np.zeros(result.variables.count, int)
    pixel_indices[order] = np.arange(len(order)) * min(MAX_MATRIX_PIXELS, len(order)) // len(order)
    images = {}
    if result.block_precision.nnz != result.precision.nnz:
        images["The start, in blocks"] = _downsample_matrix(result.block_precision, pixel_indices)
    images["The solution"] = _downsample_matrix(result.precision, pixel_indices)
    return images


def _build_selection_curves(graph: ReportGraph) -> list[dict[str, Any]]:
    """Return the (penalty, score) points of the searches for alpha and mu that selected a finite value."""
    selection = graph.fit.selection
    if not selection:
        return []
    curves: list[dict[str, Any]] = []
    alphas = selection.columns.get("alpha", ())
    if len(alphas) > 1:
        points = np.column_stack([alphas, selection.columns["score"]])
        curves.append(
            {"name": "Alpha", "measure": selection.measure, "points": points, "selected": selection.alpha}
        )
    if selection.latent_curve:
        points = np.array(selection.latent_curve)
        measure = selection.latent_measure
        curves.append({"name": "Mu", "measure": measure, "points": points, "selected": selection.latent})
    return [curve for curve in curves if np.isfinite(curve["selected"])]


def _build_convergence_history(graph: ReportGraph) -> dict[str, Any]:
    """Return the estimated and the certified duality gaps, as (seconds, gap) points, and the target gap."""
    result = graph.first_result
    estimates = [(event.seconds, event.gap) for event in sum_component_gaps(result.history)]
    return {
        "estimates": np.array(estimates, float),
        "certificate": [result.history[-1].seconds, result.gap] if 0 < result.gap < np.inf else None,
        "targetGap": graph.fit.target,
    }


def build_payload(graph: ReportGraph) -> dict[str, Any]:
    """Return all the data that the page's scripts read, as JSON values and NumPy arrays."""
    result = graph.first_result
    maps = build_map_specs(graph.variables)
    sources, targets, values = graph.get_embedded_edges()
    is_fully_mapped = sum(len(spec["variablePoints"]) for spec in maps) >= graph.variables.count
    return {
        "labels": [graph.format_label(index) for index in range(graph.variables.count)],
        "representatives": result.representatives,
        "excludedVariables": np.flatnonzero(np.isnan(result.means)),
        "groups": list(graph.results) if graph.is_joint else [],
        "edges": {
            "sources": sources,
            "targets": targets,
            "values": list(values.T),
            "totalCount": len(graph.strengths),
        },
        "measures": _compute_measures(graph),
        "scales": result.scales[result.representatives] if result.rank else None,
        "coordinates": _get_search_coordinates(graph),
        "voxelRadius": _compute_voxel_radius(graph),
        "isGeographic": bool(graph.variables.geographic),
        "maps": maps,
        "longEdges": _select_long_edges(graph),
        "overview": None if is_fully_mapped or not len(sources) else _build_overview(graph),
        "curves": _build_selection_curves(graph),
        "convergence": _build_convergence_history(graph),
        "matrices": _build_matrix_images(result),
    }


def encode_payload(payload: dict[str, Any]) -> str:
    """Serialize `payload`, compress it with gzip, and return it as base64 text.

    The uncompressed bytes are little-endian::

        | uint32 length of the JSON | JSON, padded to a multiple of 4 bytes | arrays |

    Each array is flattened to float32 or int32. The JSON refers to it as {"dtype", "offset", "length"}.
    """
    array_buffer = bytearray()

    def encode_array(values: Any) -> Any:
        if np.ndim(values) == 0:
            return values.item()
        flat = np.asarray(values, "<f4" if values.dtype.kind == "f" else "<i4").ravel()
        descriptor = {"dtype": flat.dtype.kind, "offset": len(array_buffer), "length": len(flat)}
        array_buffer.extend(flat.tobytes())
        return descriptor

    header = json.dumps(payload, default=encode_array, allow_nan=False).encode()
    header += b" " * (-len(header) % 4)
    compressed = gzip.compress(len(header).to_bytes(4, "little") + header + array_buffer, 4, mtime=0)
    return base64.b64encode(compressed).decode()
