"""Matching the variables of a labelled argument to those of a model, by the meaning of their labels.

`match_variables` is the single implementation, used for tables, fields, weights, matrices and groups.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.variables import Variables

NAME_COORDINATE = "name"  # The coordinate of a table's columns.
RELATIVE_TOLERANCE = 1e-6  # Coordinates are often saved as float32.
DEGREE_TOLERANCE = 1e-4  # Latitudes and longitudes are often rounded to a few decimals.
_SYNONYMS = {
    "latitude": ("lat", "nav_lat"),
    "longitude": ("lon", "nav_lon"),
    "level": ("lev", "levels", "plev", "pressure", "pressure_level", "isobaricinhpa", "air_pressure"),
}


class VariableMatch(NamedTuple):
    """The index mapping between source and target variables, with -1 where a variable has no counterpart."""

    source_indices: Indices  # The source index of each target variable.
    target_indices: Indices  # The target index of each source variable.

    @property
    def is_identity(self) -> bool:
        return np.array_equal(self.source_indices, np.arange(len(self.target_indices)))


class _CoordinatePair(NamedTuple):
    """One coordinate, with its value for each source and each target variable."""

    name: str  # The coordinate's name in the target.
    source_values: Indices
    target_values: Indices
    canonical_name: str = ""


def get_canonical_name(name: str, standard_name: str | None = None) -> str:
    """Return a name that is equal for coordinates of the same quantity, such as "latitude" for "lat"."""
    key = (standard_name or name).lower()
    return next((canonical for canonical, synonyms in _SYNONYMS.items() if key in synonyms), key)


def get_canonical_names(variables: Variables) -> dict[str, str]:
    """Return the canonical name of each coordinate, including scalar coordinates."""
    names = [*variables.coordinates, *variables.scalars]
    canonical_names = {name: get_canonical_name(name, variables.standard_names.get(name)) for name in names}
    return canonical_names | dict(zip(variables.geographic or (), ("latitude", "longitude"), strict=False))


def _get_values(variables: Variables, name: str) -> Indices:
    """Return the value of coordinate `name` for each variable. A scalar coordinate is broadcast."""
    if name in variables.coordinates:
        return variables.coordinates[name]
    return np.full(variables.count, variables.scalars[name])


def _get_positions(variables: Variables, dimension: str) -> Indices:
    """Return each variable's index along one dimension of its grid."""
    indices = np.unravel_index(np.arange(variables.count), tuple(variables.grid.values()))
    return indices[list(variables.grid).index(dimension)]


def _has_common_identifiers(source: Variables, source_name: str, target: Variables, name: str) -> bool:
    """Return whether two coordinates, such as `name` and `station`, hold the same identifiers."""
    source_values, target_values = _get_values(source, source_name), _get_values(target, name)
    are_text = source_values.dtype.kind == target_values.dtype.kind == "U"
    if source_name in source.unlabelled or not (are_text or NAME_COORDINATE in (source_name, name)):
        return False
    return bool(np.isin(source_values.astype(str), target_values.astype(str)).mean() >= 0.5)


def _match_coordinate_names(source: Variables, target: Variables) -> dict[str, str]:
    """Map each target coordinate that has a counterpart to its name in the source. Earlier rules win."""
    source_canonical = get_canonical_names(source)
    target_canonical = get_canonical_names(target)
    rules = (
        lambda source_name, name: source_name == name and source_canonical[name] == target_canonical[name],
        lambda source_name, name: source_canonical[source_name] == target_canonical[name],
        lambda source_name, name: source_name == name,
        lambda source_name, name: _has_common_identifiers(source, source_name, target, name),
    )
    names: dict[str, str] = {}
    for rule in rules:
        for name in target_canonical:
            if name in names:
                continue
            unpaired = (candidate for candidate in source_canonical if candidate not in names.values())
            source_name = next((candidate for candidate in unpaired if rule(candidate, name)), None)
            if source_name:
                names[name] = source_name
    return names


def _encode_numbers(values: Floats, target_values: Floats, is_angle: bool, wraps: bool) -> Indices:
    """Return an integer for each value, which is the same for values that differ only by rounding."""
    finite = np.unique(target_values[np.isfinite(target_values)])
    tolerance = DEGREE_TOLERANCE if is_angle else RELATIVE_TOLERANCE * np.abs(finite).max(initial=0)
    if len(finite) > 1:
        tolerance = min(tolerance, np.median(np.diff(finite)) / 4)
    distinct, inverse = np.unique((values + tolerance) % 360 if wraps else values, return_inverse=True)
    return np.append(0, np.cumsum(~(np.diff(distinct) <= tolerance)))[inverse]


def _encode_pair(pair: _CoordinatePair, wraps_longitude: bool) -> Indices:
    """Return an integer for each source value and then each target value, which is equal where they are."""
    parts = pair.source_values, pair.target_values
    kinds = {part.dtype.kind for part in parts}
    if "U" in kinds:
        return np.unique(np.concatenate([part.astype(str) for part in parts]), return_inverse=True)[1]
    is_angle = pair.canonical_name in ("latitude", "longitude")
    if "f" not in kinds and not is_angle:
        return np.unique(np.concatenate(parts), return_inverse=True)[1]
    wraps = wraps_longitude and pair.canonical_name == "longitude"
    return _encode_numbers(np.concatenate(parts, dtype=float), parts[1].astype(float), is_angle, wraps)


def _compute_keys(pairs: Sequence[_CoordinatePair], counts: tuple[int, int], wraps: bool) -> list[Indices]:
    """Return integer keys for the source and for the target variables, equal where all labels are."""
    keys = np.zeros(sum(counts), np.int64)
    for pair in pairs:
        codes = _encode_pair(pair, wraps)
        keys = np.unique(keys * (codes.max() + 1) + codes, return_inverse=True)[1]
    return np.split(keys, counts[:1])


def _is_unique(keys: Indices) -> bool:
    return bool(np.bincount(keys).max() == 1)


def _find_key_indices(keys: Indices, table: Indices) -> Indices:
    """Return the first index of each of `keys` in `table`, or -1 if it is absent."""
    indices = np.full(max(keys.max(), table.max()) + 1, -1)
    indices[table[::-1]] = np.arange(len(table))[::-1]
    return indices[keys]


def _match_keys(source_keys: Indices, target_keys: Indices) -> VariableMatch:
    """Match each variable to the first one on the other side that has the same key."""
    return VariableMatch(
        _find_key_indices(target_keys, source_keys), _find_key_indices(source_keys, target_keys)
    )


def _match_by_position(source: Variables, target: Variables, argument: str) -> VariableMatch:
    """Return the identity match. Raise `InputError` if the variable counts or the grid shapes differ."""
    if source.count != target.count:
        raise InputError(f"{argument} must have {target.count:,} variables, but has {source.count:,}.")
    shapes = [tuple(size for size in variables.grid.values() if size > 1) for variables in (source, target)]
    if min(map(len, shapes)) > 1 and shapes[0] != shapes[1]:
        raise InputError(f"{argument} has a grid of shape {shapes[0]}, but {shapes[1]} is expected.")
    return VariableMatch(np.arange(target.count), np.arange(target.count))


def _list_pairs(source: Variables, target: Variables, argument: str) -> list[_CoordinatePair] | None:
    """Return the coordinates that identify the variables, or None if the source has no labels.

    A dimension without labels is paired by position, and only if the labelled coordinates do not suffice.
    """
    names = _match_coordinate_names(source, target)
    canonical_names = get_canonical_names(target)
    pairs: list[_CoordinatePair] = []
    positional_pairs: list[_CoordinatePair] = []
    for name, source_name in names.items():
        pair = _CoordinatePair(
            name, _get_values(source, source_name), _get_values(target, name), canonical_names[name]
        )
        if source_name not in source.unlabelled:
            (positional_pairs if name in target.unlabelled else pairs).append(pair)
        elif name in target.grid:
            positional_pairs.append(_CoordinatePair(name, pair.source_values, _get_positions(target, name)))
    counts = source.count, target.count
    if _is_unique(_compute_keys(pairs, counts, wraps=False)[1]):
        return pairs
    for name, _, _, _ in positional_pairs:
        if names[name] in source.unlabelled and source.grid[names[name]] != target.grid[name]:
            raise InputError(
                f"{argument} has {source.grid[names[name]]} unlabelled values along {name}, but "
                f"{target.grid[name]} are expected. Give it the coordinate {name}."
            )
    unpaired = [name for name in target.coordinates if name not in names]
    unused_labels = source.coordinates.keys() - {*names.values(), *source.unlabelled}
    # Labels that could not be paired on either side may disagree, so positions are no substitute for them.
    if not (unpaired and unused_labels):
        pairs += positional_pairs
    if not unpaired or _is_unique(_compute_keys(pairs, counts, wraps=False)[1]):
        return pairs
    if source.coordinates.keys() <= set(source.unlabelled) and not positional_pairs:
        _require_equal_scalars(pairs, argument)
        return None
    raise InputError(
        f"{argument} lacks the coordinate {format_list(unpaired)}, so its variables cannot be matched. Its "
        f"labels are {format_list(source.coordinates)}, such as {source.format_label(0)}, "
        f"where {target.format_label(0)} is expected."
    )


def _describe_difference(pairs: Sequence[_CoordinatePair]) -> str:
    """Name the values of each coordinate that only the source or only the target has."""
    sentences = []
    for pair in pairs:
        source_codes, target_codes = np.split(_encode_pair(pair, True), [len(pair.source_values)])
        absent = dict.fromkeys(pair.target_values[~np.isin(target_codes, source_codes)].tolist())
        extra = dict.fromkeys(pair.source_values[~np.isin(source_codes, target_codes)].tolist())
        clauses = [f"lacks {format_list(map(repr, absent), 5)}"] if absent else []
        clauses += [f"has the unexpected {format_list(map(repr, extra), 5)}"] if extra else []
        if clauses:
            subject = (
                "Among its names, it"
                if pair.name == NAME_COORDINATE
                else f"In the coordinate {pair.name}, it"
            )
            sentences.append(f"{subject} {', and '.join(clauses)}.")
    return " ".join(sentences)


def _require_equal_scalars(pairs: Sequence[_CoordinatePair], argument: str) -> None:
    """Raise `InputError` if the source and the target differ in any coordinate of `pairs`."""
    if difference := _describe_difference(pairs):
        raise InputError(f"The labels of {argument} differ from those of the variables. {difference}")


def _has_same_labels(source: Variables, target: Variables) -> bool:
    return (
        source.count == target.count
        and source.scalars == target.scalars
        and source.coordinates.keys() == target.coordinates.keys()
        and all(
            np.array_equal(values, source.coordinates[name]) for name, values in target.coordinates.items()
        )
    )


def _resolve_integer_labels(source: Variables, target: Variables) -> tuple[Variables, Variables]:
    """Resolve the integer labels of a table, which may be names or positions.

    An unlabelled target's positions count as its names. The columns 0, 1, 2, ... of a DataFrame count as no
    labels, unless the target has those names.
    """
    names = source.coordinates.get(NAME_COORDINATE, np.empty(0))
    if names.dtype.kind not in "iu":
        return source, target
    if not (source.grid or target.coordinates) and 0 <= names.min() <= names.max() < target.count:
        return source, replace(target, coordinates={NAME_COORDINATE: np.arange(target.count)})
    positions = (
        _get_positions(source, NAME_COORDINATE) if NAME_COORDINATE in source.grid else np.arange(source.count)
    )
    identifiers = [
        values
        for name, values in target.coordinates.items()
        if name == NAME_COORDINATE or [name] == list(target.grid)
    ]
    is_named = any(np.isin(names.astype(str), values.astype(str)).all() for values in identifiers)
    if is_named or not np.array_equal(names, positions):
        return source, target
    if source.grid:
        return replace(source, unlabelled=(*source.unlabelled, NAME_COORDINATE)), target
    return Variables(source.count), target


def _match_fields(source: Variables, target: Variables, argument: str, optional: Indices) -> VariableMatch:
    """Match the variables of each target field to those of the source field with the same name."""
    source_parts = {
        name: (part, indices) for name, part, indices in source.split_by_field(np.arange(source.count))
    }
    match = VariableMatch(np.full(target.count, -1), np.full(source.count, -1))
    for name, part, indices in target.split_by_field(np.arange(target.count)):
        if name in source_parts and source_parts.keys() <= target.fields.keys():
            source_part, source_indices = source_parts[name]
            field_match = match_variables(
                source_part, part, f"the field {name} of {argument}", optional[indices]
            )
            match.source_indices[indices] = np.append(source_indices, -1)[field_match.source_indices]
            match.target_indices[source_indices] = indices[field_match.target_indices]
        elif not (optional[indices].all() and source_parts.keys() <= target.fields.keys()):
            raise InputError(
                f"{argument} has the fields {format_list(source.fields)}, but the expected ones are "
                f"{format_list(target.fields)}."
            )
    return match


def match_variables(
    source: Variables,
    target: Variables,
    argument: str,
    optional: Indices | bool = False,
    allow_extra: bool = False,
) -> VariableMatch:
    """Match the variables of an argument to the target's, or raise an `InputError` that names the difference.

    Coordinates correspond by name or CF standard name. Their values may be in any order, and longitudes are
    compared modulo 360. Variables are matched by position only where there are no labels.

    Parameters
    ----------
    source, target
        The argument's variables, and those that it must have.
    argument
        The argument's name, for error messages.
    optional
        For all target variables or for each, whether the source may lack it.
    allow_extra
        Whether the source may have variables that the target lacks.
    """
    if _has_same_labels(source, target):
        return _match_by_position(source, target, argument)
    is_optional = np.broadcast_to(optional, target.count)
    if source.fields and target.fields:
        return _match_fields(source, target, argument, is_optional)
    source, target = _resolve_integer_labels(source, target)
    is_labelled = source.coordinates or source.grid
    pairs = _list_pairs(source, target, argument) if is_labelled and target.coordinates else None
    if pairs is None:
        return _match_by_position(source, target, argument)

    counts = source.count, target.count
    source_keys, target_keys = _compute_keys(pairs, counts, wraps=False)
    if np.array_equal(source_keys, target_keys):
        return VariableMatch(np.arange(target.count), np.arange(target.count))
    is_ambiguous = not (_is_unique(source_keys) and _is_unique(target_keys))
    match = _match_keys(source_keys, target_keys)
    if min(match.source_indices.min(), match.target_indices.min()) < 0:
        match = _match_keys(*_compute_keys(pairs, counts, wraps=True))

    absent = np.flatnonzero((match.source_indices < 0) & ~is_optional)
    extra = np.flatnonzero((match.target_indices < 0) & (not allow_extra))
    if len(absent) or len(extra):
        difference = _describe_difference(pairs) or (
            f"It lacks {target.format_labels(absent)}."
            if len(absent)
            else f"It also has {source.format_labels(extra)}."
        )
        raise InputError(f"The labels of {argument} differ from those of the variables. {difference}")
    if is_ambiguous:
        raise InputError(
            f"{argument} cannot be matched to the variables: several have the same "
            f"{format_list(pair.name for pair in pairs) or 'labels'}. Make the labels unique, or keep "
            "the order."
        )
    return match
