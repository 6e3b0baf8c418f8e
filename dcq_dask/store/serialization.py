"""Serialization of a `Result` to and from a Zarr group."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask import __version__
from dcq_dask.core.arrays import Indices
from dcq_dask.core.events import HISTORY_FIELDS, Event
from dcq_dask.core.options import Settings
from dcq_dask.core.variables import AsRead, EdgeWeights, Image, Variables
from dcq_dask.preprocessing.pipeline import list_stored_arrays
from dcq_dask.preprocessing.step import State
from dcq_dask.results.quality import Cut, Quality
from dcq_dask.results.result import Result
from dcq_dask.results.selection import Selection
from dcq_dask.store import migrations
from dcq_dask.store.layout import read_array, read_matrix, write_array, write_matrix

BLOCK_ENTRIES = ("block_precision", "labels")  # The entries that are written before the refinement.
_OPTIONAL_ARRAYS = ("observed", "copies", "inflation_terms")


def _encode_float(value: float) -> float | str:
    return value if math.isfinite(value) else "inf"  # JSON has no infinity.


def write_blocks(root: Any, block_precision: sparse.csr_array, labels: Indices) -> None:
    """Write the block-diagonal initial estimate Θ̄, and each variable's block."""
    write_matrix(root, "block_precision", block_precision)
    write_array(root, "labels", labels)


def _write_group(root: Any, name: str, arrays: dict[str, Any], **attributes: Any) -> Any:
    """Create and return the group `name`, with these arrays and attributes."""
    group = root.create_group(name, attributes=attributes)
    for array_name, values in arrays.items():
        write_array(group, array_name, values)
    return group


def write_selection(root: Any, selection: Selection) -> None:
    """Write the group "selection". Its attributes are written last, and mark it as complete."""
    attributes = selection._asdict()
    frequencies = attributes.pop("frequencies")
    group = _write_group(root, "selection", selection.columns)
    if frequencies is not None:
        write_matrix(group, "frequencies", frequencies)
    attributes["columns"] = list(selection.columns)
    attributes["alpha"] = _encode_float(selection.alpha)
    group.update_attributes(attributes)


def read_selection(root: Any) -> Selection | None:
    """Return the stored selection, or None if it is absent or incomplete."""
    if "selection" not in root:
        return None
    group = root["selection"]
    attributes = dict(group.attrs)
    if not attributes:
        return None
    attributes["columns"] = {name: read_array(group, name) for name in attributes["columns"]}
    attributes["alpha"] = float(attributes["alpha"])
    frequencies = read_matrix(group, "frequencies") if "frequencies" in group else None
    return Selection(**attributes, frequencies=frequencies)


def _write_variables(root: Any, name: str, variables: Variables) -> dict[str, Any]:
    """Write the coordinates to the group `name`, and return the attributes that `_read_variables` needs.

    Arrays and fields are stored by index, because their names need not be valid paths.
    """
    arrays = {str(index): values for index, values in enumerate(variables.coordinates.values())}
    _write_group(root, name, arrays)
    fields = [
        [field_name, _write_variables(root, f"{name}/field-{index}", field_variables)]
        for index, (field_name, field_variables) in enumerate(variables.fields.items())
    ]
    return {
        "coordinates": list(variables.coordinates),
        "grid": list(variables.grid.items()),
        "geographic": variables.geographic,
        "image": variables.image and variables.image._asdict(),
        "fields": fields,
        "scalars": variables.scalars,
        "standard_names": variables.standard_names,
        "unlabelled": variables.unlabelled,
    }


def _read_variables(root: Any, name: str, attributes: dict[str, Any], count: int) -> Variables:
    """Return the `count` variables that `_write_variables` wrote to the group `name`."""
    coordinates = {
        coordinate_name: read_array(root, f"{name}/{index}")
        for index, coordinate_name in enumerate(attributes["coordinates"])
    }
    fields = {}
    for index, (field_name, field_attributes) in enumerate(attributes.get("fields", ())):
        cell_count = math.prod(dict(field_attributes["grid"]).values())
        fields[field_name] = _read_variables(root, f"{name}/field-{index}", field_attributes, cell_count)
    geographic = attributes.get("geographic")
    image = attributes.get("image")
    return Variables(
        count,
        coordinates,
        dict(attributes["grid"]),
        geographic and tuple(geographic),
        image and Image(**image),
        fields,
        migrations.get_scalar_coordinates(attributes),
        attributes.get("standard_names", {}),
        tuple(attributes.get("unlabelled", ())),
    )


def _write_preprocessing(root: Any, state: State) -> dict[str, bool]:
    """Write the pipeline's state, and return the attributes that say which of its entries exist."""
    for path, value in sorted(state.items()):
        if isinstance(value, dict):
            root.create_group(path, attributes=value)
        else:
            write_array(root, path, value)
    names = (path.partition("/")[0] for path in list_stored_arrays())
    return {f"has_{name}": name in state for name in names}


def _read_preprocessing(root: Any, attributes: dict[str, Any]) -> State:
    """Return the pipeline state that `_write_preprocessing` wrote."""
    state: State = {}
    for path in list_stored_arrays():
        name = path.partition("/")[0]
        if attributes.get(f"has_{name}"):
            state[path] = read_array(root, path)
            if name not in state:
                state[name] = dict(root[name].attrs)
    return state


def write_final_entries(root: Any, result: Result) -> dict[str, Any]:
    """Write all arrays except `BLOCK_ENTRIES`. Return the root attributes, which the caller writes last."""
    write_matrix(root, "precision", result.precision)
    arrays = {
        name: getattr(result, name)
        for name in ("excluded", "means", "scales", "variances", *_OPTIONAL_ARRAYS)
    }
    arrays["loadings"] = result.loadings if result.rank else None
    arrays["unfactored"] = result.unfactored if len(result.unfactored) else None
    arrays["alpha"] = result.alpha if np.ndim(result.alpha) else None
    for name, values in arrays.items():
        if values is not None:
            write_array(root, name, values)
    if result.selection:
        write_selection(root, result.selection)
    preprocessing_attributes = _write_preprocessing(root, result.preprocessing_state)
    edge_weights = result.edge_weights
    if edge_weights:
        edge_arrays = {"pairs": edge_weights.pairs, "shares": edge_weights.multipliers}
        _write_group(root, "edge_weights", edge_arrays, only=edge_weights.forbids_unlisted)
    history_columns = zip(*result.history, strict=True)
    _write_group(root, "history", dict(zip(HISTORY_FIELDS, history_columns, strict=False)))
    return {
        "stage": "finished",
        "software": __version__,
        "objective": None if len(result.unfactored) else result.objective,
        "known_objective": result.known_objective,
        "gap": _encode_float(result.gap),
        "cut": result.cut._asdict(),
        "status": result.status,
        "alpha": _encode_float(result.alpha) if isinstance(result.alpha, float) else None,
        "n_samples": result.n_samples,
        **_write_variables(root, "coordinates", result.variables),
        "settings": vars(result.settings),
        "fingerprint": result.fingerprint,
        "as_read": result.as_read._asdict(),
        "reading": result.reading,
        "from_covariance": result.from_covariance,
        "history": HISTORY_FIELDS,
        "rank": result.rank,
        "n_effective": result.n_effective,
        "quality": result.quality and result.quality._asdict(),
        **preprocessing_attributes,
        **{f"has_{name}": getattr(result, name) is not None for name in _OPTIONAL_ARRAYS},
        "sources": result.sources,
        "has_selection": result.selection is not None,
        "has_edge_weights": result.edge_weights is not None,
    }


def _read_edge_weights(group: Any) -> EdgeWeights:
    return EdgeWeights(read_array(group, "pairs"), read_array(group, "shares"), group.attrs["only"])


def read_result(root: Any, attributes: dict[str, Any]) -> Result:
    """Return the result in the group `root`, whose root attributes are `attributes`.

    The attributes list the optional entries that were written, so a lost entry raises `KeyError`.
    """
    arrays = {name: read_array(root, name) for name in ("labels", "excluded", "means", "scales")}
    arrays |= {
        name: read_array(root, name) if attributes.get(f"has_{name}") else None for name in _OPTIONAL_ARRAYS
    }
    count = len(arrays["labels"])
    as_read = AsRead(**attributes.get("as_read", {}))
    settings = Settings(**migrations.migrate_settings(attributes))
    history = [read_array(root, f"history/{name}").tolist() for name in attributes["history"]]
    selection = read_selection(root)
    if not selection and attributes.get("has_selection"):
        raise KeyError("selection")
    is_objective_deferred = attributes["objective"] is None
    return Result(
        precision=read_matrix(root, "precision"),
        loadings=read_array(root, "loadings") if attributes.get("rank") else np.empty((count, 0)),
        block_precision=read_matrix(root, "block_precision"),
        cut=Cut(**attributes["cut"]),
        known_objective=attributes["known_objective" if is_objective_deferred else "objective"],
        unfactored=read_array(root, "unfactored") if is_objective_deferred else np.empty(0, np.intp),
        gap=float(attributes["gap"]),
        status=attributes["status"],
        alpha=read_array(root, "alpha") if attributes["alpha"] is None else float(attributes["alpha"]),
        selection=selection,
        variables=_read_variables(root, "coordinates", attributes, count),
        n_samples=attributes["n_samples"],
        settings=settings,
        variances=read_array(root, "variances") if attributes["version"] > 1 else None,
        n_effective=attributes.get("n_effective", settings.n_effective),
        quality=Quality(**attributes["quality"]) if attributes.get("quality") else None,
        preprocessing_state=_read_preprocessing(root, attributes),
        as_read=as_read._replace(set_aside=tuple(as_read.set_aside), ordinal=tuple(as_read.ordinal)),
        sources=tuple(attributes.get("sources", ())),
        fingerprint=attributes["fingerprint"],
        history=tuple(map(Event, *history)),
        reading=attributes["reading"],
        from_covariance=attributes["from_covariance"],
        edge_weights=_read_edge_weights(root["edge_weights"]) if attributes.get("has_edge_weights") else None,
        **arrays,
    )
