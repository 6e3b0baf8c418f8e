"""Metadata of the input's variables: names, coordinates, positions and edge weights."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError, format_list

EARTH_RADIUS_KM = 6371.0088

# The names of coordinates that the readers add.
FIELD = "field"
LAG = "lag"
VOXEL = "voxel"


def convert_chord_to_angle(chords: Floats) -> Floats:
    """Return the central angles, in radians, for Euclidean distances between points on the unit sphere."""
    return 2 * np.arcsin(np.minimum(chords / 2, 1))


def count_overlaps(observed: Indices, rows: Indices, columns: Indices) -> Indices:
    """Return the number of samples in which both variables of each pair (rows[k], columns[k]) are observed.

    `observed` has one row of packed bits per variable, with one bit per sample.
    """
    counts = np.zeros(len(rows), np.int64)
    for start in range(0, observed.shape[1], 64):
        chunk = observed[:, start : start + 64]
        counts += np.bitwise_count(chunk[rows] & chunk[columns]).sum(axis=1, dtype=np.int64)
    return counts


def select_merged_duplicates(duplicate_pairs: Indices | None, excluded: Indices) -> Indices:
    """Return the (duplicate, original) rows whose duplicate is excluded, and so modeled by its original."""
    if duplicate_pairs is None:
        return np.empty((0, 2), int)
    return duplicate_pairs[np.isin(duplicate_pairs[:, 0], excluded)]


class EdgeWeights(NamedTuple):
    """Multipliers of alpha for individual pairs of variables, as in `Result.edge_weights`.

    Attributes
    ----------
    pairs : ndarray of int, shape (n_pairs, 2)
        The indices of each pair's variables, the lower one first.
    multipliers : ndarray, shape (n_pairs,)
        The factor on alpha for each pair. 0 leaves the edge unpenalized, and infinity forbids it.
    forbids_unlisted : bool
        Whether all edges that are not in `pairs` are forbidden.

    Examples
    --------
    >>> prior = EdgeWeights(np.array([[0, 1], [1, 2]]), np.array([0.0, 0.5]))
    >>> forbidden = EdgeWeights(np.array([[1, 2]]), np.array([np.inf]))
    >>> prior.merge_with(forbidden).multipliers.tolist()
    [0.0, inf]
    """

    pairs: Indices
    multipliers: Floats
    forbids_unlisted: bool = False

    def merge_with(self, other: "EdgeWeights | None") -> "EdgeWeights":
        """Return the union of both lists of pairs. For a pair in both, the multiplier of `other` is used."""
        if not other:
            return self
        all_pairs = np.concatenate([other.pairs, self.pairs])
        pairs, first_indices = np.unique(all_pairs, axis=0, return_index=True)
        multipliers = np.concatenate([other.multipliers, self.multipliers])[first_indices]
        return EdgeWeights(pairs, multipliers, self.forbids_unlisted)


class Positions(NamedTuple):
    """The variables as points whose Euclidean distance increases with their true distance."""

    points: Floats  # Shape (p, n_dimensions).
    is_geographic: bool  # If true, the points are on the unit sphere, and distances are great-circle km.

    def to_euclidean_radius(self, distance: float) -> float:
        """Convert a true distance to the Euclidean distance between `points`."""
        if not self.is_geographic:
            return distance
        angle = min(distance / EARTH_RADIUS_KM, np.pi)
        return 2 * float(np.sin(angle / 2))

    def to_distance(self, radius: float) -> float:
        """Convert a Euclidean distance between `points` to the true distance."""
        if not self.is_geographic:
            return radius
        return float(EARTH_RADIUS_KM * convert_chord_to_angle(np.array(radius)))

    def take(self, variables: Indices) -> "Positions":
        """Return the positions of the variables with these indices."""
        return Positions(self.points[variables], self.is_geographic)


class Image(NamedTuple):
    """The geometry of a neuroimaging volume. The coordinate `voxel` is the C-order flat index into it.

    Attributes
    ----------
    shape : list of int
        The number of voxels along each axis.
    affine : list of list of float
        The 4 x 4 transform from voxel indices to millimeters.
    space : int
        The NIfTI code of the reference space, such as scanner or MNI coordinates.
    """

    shape: list[int]
    affine: list[list[float]]
    space: int


class AsRead(NamedTuple):
    """How the input was read, as in `Result.as_read`. The summary of a fit reports it.

    Attributes
    ----------
    samples : str
        The labels of the first few samples and of the last one.
    set_aside : tuple of str
        Descriptions of the rows and columns that were dropped.
    weights : str or None
        The name of the column of sample weights. It is "" if the weights were passed in another form, and
        None if there are no weights.
    ordinal : tuple of int
        The indices of a table's columns that have 2 to 10 distinct values, unless they are counts.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> dcq.fit(dcq.datasets.chain(200, 5), 0.2).as_read.set_aside
    ()
    """

    samples: str = ""
    set_aside: tuple[str, ...] = ()
    weights: str | None = None
    ordinal: tuple[int, ...] = ()


@dataclass(frozen=True)
class Variables:
    """The labels and geometry of the input's variables, as in `Result.variables`.

    Attributes
    ----------
    count : int
        The number of variables, p.
    coordinates : dict of str to ndarray of shape (p,)
        The labels of each variable: "name" for a table, or coordinates such as "lat" and "lon" for a field.
    grid : dict of str to int
        The length of each dimension of a field, whose cells are the variables in C order. Empty for a table.
    geographic : tuple of (str, str) or None
        The names of the latitude and longitude coordinates.
    image : Image or None
        The volume that contains the variables, if they are voxels.
    fields : dict of str to Variables
        If the input has several fields, the variables of each one, in the order of concatenation.
    scalars : dict of str to float or str
        Scalar coordinates, such as {"level": 500.0}.
    standard_names : dict of str to str
        The CF attribute `standard_name` of each coordinate that has one.
    unlabelled : tuple of str
        The dimensions that had no labels in the input, whose `coordinates` are indices.

    Examples
    --------
    >>> import pandas as pd
    >>> import dcq_dask as dcq
    >>> table = pd.DataFrame(dcq.datasets.chain(200, 3), columns=["a", "b", "c"])
    >>> variables = dcq.fit(table, 0.2).variables
    >>> variables.count, variables.coordinates["name"].tolist()
    (3, ['a', 'b', 'c'])
    >>> variables.format_caption(1)
    'b'
    """

    count: int
    coordinates: dict[str, Indices] = field(default_factory=dict)
    grid: dict[str, int] = field(default_factory=dict)
    geographic: tuple[str, str] | None = None
    image: Image | None = None
    fields: dict[str, "Variables"] = field(default_factory=dict)
    scalars: dict[str, float | str] = field(default_factory=dict)
    standard_names: dict[str, str] = field(default_factory=dict)
    unlabelled: tuple[str, ...] = ()

    @staticmethod
    def from_fields(fields: dict[str, "Variables"]) -> "Variables":
        """Concatenate the variables of several fields. A coordinate that a field lacks is NaN or "" in it."""
        members = list(fields.values())
        coordinates = {FIELD: np.repeat(list(fields), [member.count for member in members])}
        dtypes = {name: values.dtype for member in members for name, values in member.coordinates.items()}
        for name, dtype in dtypes.items():
            fill_value = "" if dtype.kind == "U" else np.nan
            coordinates[name] = np.concatenate(
                [member.coordinates.get(name, np.full(member.count, fill_value)) for member in members]
            )
        count = len(coordinates[FIELD])
        geographic_names = {member.geographic for member in members}
        geographic = geographic_names.pop() if len(geographic_names) == 1 else None
        return Variables(count, coordinates, {"variable": count}, geographic, fields=fields)

    def split_by_field(self, values: Any) -> list[tuple[str, "Variables", Any]]:
        """Split `values` along the last axis. Return (name, variables, values) for each field."""
        splits = []
        start = 0
        for name, variables in self.fields.items():
            stop = start + variables.count
            splits.append((name, variables, values[..., start:stop]))
            start = stop
        return splits

    @property
    def spatial_grid(self) -> dict[str, int]:
        """`grid` without the dimension `lag`."""
        return {name: size for name, size in self.grid.items() if name != LAG}

    def get_map_axes(self) -> tuple[str, str] | None:
        """Return the names of a map's horizontal and vertical coordinates, or None if there is no map."""
        if self.geographic:
            latitude_name, longitude_name = self.geographic
            return longitude_name, latitude_name
        if self.fields or self.image:
            return None
        numeric_names = {
            name.lower(): name for name, values in self.coordinates.items() if values.dtype.kind in "iuf"
        }
        if {"x", "y"} <= numeric_names.keys():
            return numeric_names["x"], numeric_names["y"]
        dimensions = [name for name, size in self.spatial_grid.items() if size > 1]
        if len(dimensions) > 1 and set(dimensions[-2:]) <= set(numeric_names.values()):
            return dimensions[-1], dimensions[-2]
        return None

    def get_map_coordinates(self) -> tuple[Floats, Floats] | None:
        """Return the horizontal and vertical map coordinate of each variable, or None if there is no map."""
        axes = self.get_map_axes()
        if not axes:
            return None
        return self.coordinates[axes[0]].astype(float), self.coordinates[axes[1]].astype(float)

    def compute_unit_vectors(self) -> Floats:
        """Return the variables as points on the unit sphere, of shape (p, 3). Requires `geographic`."""
        assert self.geographic
        latitude, longitude = (np.radians(self.coordinates[name].astype(float)) for name in self.geographic)
        radii = np.cos(latitude)
        return np.column_stack([radii * np.cos(longitude), radii * np.sin(longitude), np.sin(latitude)])

    def compute_positions(self) -> Positions | None:
        """Return the positions that distances are measured between, or None without numeric coordinates.

        They come from latitude and longitude if present. Otherwise, stations along one dimension use the
        coordinates x, y and z, and a grid uses its dimensions.
        """
        if self.geographic:
            return Positions(self.compute_unit_vectors(), True)
        axis_names = [name for name in self.coordinates if name.lower() in ("x", "y", "z")]
        if not axis_names or len(self.spatial_grid) != 1:
            axis_names = list(self.spatial_grid)
        axes = [self.coordinates.get(name) for name in axis_names]
        if not axes or any(axis is None or axis.dtype.kind not in "iuf" for axis in axes):
            return None
        return Positions(np.array(axes, float).T, False)

    def format_label(self, index: int) -> str:
        """Return the label of one variable for a message, such as `3`, `'AAPL'` or `(lat=10, lon=20)`."""
        if not self.coordinates:
            return str(index)
        if not self.grid:
            return repr(str(self.coordinates["name"][index]))
        names = list(self.coordinates)
        if self.fields:
            field_name = str(self.coordinates[FIELD][index])
            names = [FIELD, *self.fields[field_name].coordinates]
        assignments = (f"{name}={self.coordinates[name][index]!s}" for name in names)
        return f"({', '.join(assignments)})"

    def format_caption(self, index: int) -> str:
        """Return the label of one variable without quotes or parentheses, for a table or a figure."""
        if self.grid:
            return self.format_label(index)[1:-1]
        return str(self.coordinates["name"][index] if self.coordinates else index)

    def format_labels(self, indices: Indices) -> str:
        """Return the labels of the variables at `indices` as a truncated list, for a message."""
        return format_list(map(self.format_label, indices.tolist()))

    def raise_if_any(self, is_invalid: Indices, description: str, hint: str) -> None:
        """Raise an `InputError` that lists the variables flagged in the boolean mask `is_invalid`, if any."""
        if is_invalid.any():
            labels = self.format_labels(np.flatnonzero(is_invalid))
            raise InputError(f"{description} in {is_invalid.sum():,} of the variables: {labels}. {hint}")
