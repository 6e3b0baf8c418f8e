"""The graph that the report shows, with one interface for single and joint fits."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.variables import FIELD, VOXEL
from dcq_dask.linalg.sparse import compute_support_union
from dcq_dask.results.graphs.communities import find_communities
from dcq_dask.results.joint import Joint
from dcq_dask.results.result import Result

MAX_EDGE_BYTES = 5.5e6  # The size budget of the page's edges, after compression and before base64 encoding.
MAX_PATTERN_VALUE_COUNT = 300_000  # The page's budget of entries of the factors' patterns.


class EdgeList(NamedTuple):
    """The edges of a graph, each listed once, with source < target."""

    sources: Indices
    targets: Indices
    values: Floats  # Partial correlations, of shape (n_edges, n_groups). 0 where a group lacks the edge.


class ReportGraph:
    """The union of the graphs of all groups in `fit`. A single fit is one group with an empty label."""

    def __init__(self, fit: Result | Joint) -> None:
        self.fit = fit
        self.is_joint = isinstance(fit, Joint)
        self.results: dict[str, Result] = (
            {str(label): result for label, result in fit.items()} if isinstance(fit, Joint) else {"": fit}
        )
        self.first_result = next(iter(self.results.values()))
        self.variables = self.first_result.variables
        self.is_modeled = np.any([result.labels >= 0 for result in self.results.values()], axis=0)

    @cached_property
    def edges(self) -> EdgeList:
        correlations = [result.partial_correlation() for result in self.results.values()]
        rows, columns, values = compute_support_union(correlations)
        is_upper = rows < columns
        return EdgeList(rows[is_upper], columns[is_upper], values[is_upper])

    @cached_property
    def strengths(self) -> Floats:
        """The largest absolute partial correlation of each edge, over all groups."""
        return np.abs(self.edges.values).max(axis=1, initial=0)

    @cached_property
    def adjacency(self) -> sparse.csr_array:
        """The symmetric adjacency matrix, weighted by `strengths`."""
        shape = (self.variables.count, self.variables.count)
        upper = sparse.csr_array((self.strengths, (self.edges.sources, self.edges.targets)), shape)
        return sparse.csr_array(upper + upper.T)

    def compute_degrees(self, edge_weights: Floats | None = None) -> Floats:
        """Return the number of edges of each variable or, with `edge_weights`, the sum of their weights."""
        as_source = np.bincount(self.edges.sources, edge_weights, self.variables.count)
        as_target = np.bincount(self.edges.targets, edge_weights, self.variables.count)
        return np.add(as_source, as_target)

    @cached_property
    def community_labels(self) -> Indices:
        if not self.is_joint:
            return self.first_result.community_labels
        return find_communities(self.adjacency, self.is_modeled, self.first_result.settings.random_state)

    @cached_property
    def differential_degrees(self) -> Floats:
        """For each variable, the number of its edges that some group lacks or has with the opposite sign."""
        is_differential = np.abs(np.sign(self.edges.values).sum(axis=1)) < len(self.results)
        return self.compute_degrees(1.0 * is_differential)

    @cached_property
    def embedded_edge_indices(self) -> Indices:
        """The sorted indices of the edges that are embedded in the page, within `MAX_EDGE_BYTES`.

        The strongest edge of every variable is included first, then the second strongest, and so on.
        """
        edge_count = len(self.strengths)
        bytes_per_edge = 3 + 3.7 * len(self.results)
        max_edge_count = int(MAX_EDGE_BYTES / bytes_per_edge)
        if edge_count <= max_edge_count:
            return np.arange(edge_count)
        endpoints = np.concatenate([self.edges.sources, self.edges.targets])
        order = np.lexsort((-np.tile(self.strengths, 2), endpoints))
        ranks = np.empty(2 * edge_count, int)  # Of each edge by strength, among the edges of each endpoint.
        ranks[order] = np.arange(2 * edge_count) - np.searchsorted(endpoints[order], endpoints[order])
        best_ranks = ranks.reshape(2, -1).min(axis=0)
        return np.sort(np.lexsort((-self.strengths, best_ranks))[:max_edge_count])

    def get_embedded_edges(self) -> EdgeList:
        """Return the edges that are embedded in the page."""
        return EdgeList(*(array[self.embedded_edge_indices] for array in self.edges))

    @property
    def embedded_factor_count(self) -> int:
        """The number of latent factors whose patterns are embedded in the page."""
        return min(self.first_result.rank, max(MAX_PATTERN_VALUE_COUNT // self.variables.count, 1))

    def format_label(self, index: int) -> str:
        """Return the name of variable `index` or its coordinates, such as "level 850, 50°N 5°E"."""
        variables = self.variables
        if not variables.grid:
            return variables.format_caption(index)
        coordinates = variables.coordinates
        names = list(coordinates)
        if variables.fields:
            variables = variables.fields[str(coordinates[FIELD][index])]
            names = [FIELD, *variables.coordinates]
        geographic_names = variables.geographic or ()
        parts = [
            format_coordinate(name, coordinates[name][index])
            for name in names
            if name not in geographic_names and not (name == VOXEL and variables.image)
        ]
        if geographic_names:
            latitude, longitude = (float(coordinates[name][index]) for name in geographic_names)
            parts.append(_format_position(latitude, longitude))
        return ", ".join(parts)


def _format_position(latitude: float, longitude: float) -> str:
    longitude = 180 - (180 - longitude) % 360
    north_south = "S" if latitude < 0 else "N"
    east_west = "W" if longitude < 0 else "E"
    return f"{abs(latitude):.5g}°{north_south} {abs(longitude):.6g}°{east_west}"


def format_coordinate(name: str, value: Any) -> str:
    """Return a numeric coordinate with its name, such as "level 850", and a label without it."""
    if isinstance(value, str) or name == "name":
        return str(value)
    return f"{name} {value:.7g}"
