"""Reading a query's samples with the fit's reading options, and aligning them to the model's variables."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats, as_floats, is_instance, is_lazy
from dcq_dask.core.errors import InputError
from dcq_dask.core.fingerprint import combine_digests
from dcq_dask.core.options import ReadingSettings
from dcq_dask.core.variables import LAG
from dcq_dask.io.aligned_data import AlignedData, align_data
from dcq_dask.io.annotated_matrix import AnnotatedMatrix
from dcq_dask.io.containers import find_geographic_names, find_time_dimension, get_sample_labels
from dcq_dask.io.counts import summarize_unselected
from dcq_dask.io.read import FIELD_OPTIONS, apply_na_values, detect_input_kind, load_source
from dcq_dask.io.request import ReadRequest
from dcq_dask.io.sample_metadata import make_time_metadata
from dcq_dask.io.samples import LoadedSamples, add_metadata_columns, split_sample_metadata
from dcq_dask.preprocessing.confounds import build_design_matrix
from dcq_dask.preprocessing.logarithms import compute_sample_digests
from dcq_dask.preprocessing.metadata import SampleBatch
from dcq_dask.preprocessing.pipeline import count_dropped_rows
from dcq_dask.results.model import Model
from dcq_dask.results.queries.chunks import map_chunks
from dcq_dask.results.queries.labels import expand_to_all_variables


def _select_field_options(model: Model, field: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that apply to a DataArray, which may be a single map or already cropped."""
    if field.ndim <= len(model.variables.spatial_grid):
        return {}
    names = ["months"]
    if options.get("time_dimension") in field.dims:
        names.append("time_dimension")
    grid = model.variables.grid if LAG in field.dims else model.variables.spatial_grid
    is_cropped = grid and field.ndim <= len(grid) + 1 and grid.items() <= dict(field.sizes).items()
    if is_cropped:
        return {name: options[name] for name in names if name in options}
    if find_geographic_names(field):
        names.append("region")
    field_options = {name: options[name] for name in names if name in options}
    select = {
        name: choice
        for name, choice in options.get("select", {}).items()
        if name in (*field.dims, *field.coords)
    }
    if select:
        field_options["select"] = select
    return field_options


def _get_fit_options(model: Model, source: Any) -> dict[str, Any]:
    """Return the fit's reading options that apply to this source. The option `period` never applies."""
    options = {name: value for name, value in model.reading.items() if name != "period"}
    if is_instance(source, "xarray", "DataArray"):
        return _select_field_options(model, source, options)
    names: Any = options
    if isinstance(source, dict):
        if all(detect_input_kind(field) == "memory" or hasattr(field, "dims") for field in source.values()):
            names = ["months"]
    elif model.from_covariance or detect_input_kind(source) == "memory":
        is_long_table = "pivot" in options and options["pivot"][2] in getattr(source, "columns", ())
        if is_long_table:
            names = ["pivot", "months"]
        elif get_sample_labels(source) is not None:
            names = ["months"]
        else:
            names = []
    elif detect_input_kind(source) == "field":
        names = FIELD_OPTIONS
    return {name: options[name] for name in names if name in options}


def _to_dense_table(data: Any) -> Any:
    """Return sparse or annotated data as an array or a DataFrame, since a query's output is dense."""
    if not isinstance(data, AnnotatedMatrix):
        return data
    return np.asarray(data) if data.columns is None else data.to_df()


def _read_query(model: Model, source: Any, options: dict[str, Any]) -> LoadedSamples:
    """Load the samples and their confounds with the fit's reading options, overridden by `options`."""
    confounds = options.get("confounds")
    if options.get("sample_weight") is not None:
        raise InputError("sample_weight applies only to a fit, not to a query.")
    if confounds is not None and not model.confounding:
        raise InputError("confounds was passed, but the model was fitted without confounds.")
    if confounds is None and model.confounding:
        confounds = model.confounding.names
    metadata_options = {"confounds": confounds}
    weight_columns = [model.as_read.weights] if model.as_read.weights else []
    request = ReadRequest(model.settings, model_variables=model.variables)
    request = add_metadata_columns(request, metadata_options, weight_columns)
    fit_options = {"na_values": model.reading.get("na_values")} | _get_fit_options(model, source)
    reading = ReadingSettings(**(fit_options | options))

    kind = None if isinstance(source, dict) else detect_input_kind(source)
    is_loaded = kind == "memory" or is_instance(source, "xarray", "DataArray")
    if is_loaded and reading.get_non_defaults().keys() <= {"na_values"}:
        # `load_source` would require a time dimension, which a single map lacks.
        data = apply_na_values(source, source, str(kind), reading)
    else:
        data = load_source(source, reading, request)
    samples = split_sample_metadata(data, model.reading | metadata_options, request)
    return samples._replace(data=_to_dense_table(samples.data))


def _with_time_axis(data: Any) -> Any:
    """Return a single row or map with its label or date as an axis of length 1, and other data unchanged."""
    if is_instance(data, "pandas", "Series"):
        return data.to_frame().T
    if is_instance(data, "xarray", "DataArray") and get_sample_labels(data) is None:
        scalars = [name for name, axis in data.coords.items() if not axis.dims]
        with suppress(InputError):
            time_dimension = find_time_dimension(data.expand_dims(scalars))
            if time_dimension in scalars:
                return data.expand_dims(time_dimension)
    return data


def _drop_leading_rows(data: Any, count: int) -> Any:
    """Return an array, a table, a field or a dict of fields without its first `count` samples."""
    if isinstance(data, dict):
        return {name: _drop_leading_rows(field, count) for name, field in data.items()}
    if hasattr(data, "isel"):
        return data.isel({find_time_dimension(data): slice(count, None)})
    return data[count:]


def _is_fit_input(model: Model, values: Floats) -> bool:
    """Return whether the fingerprint locates these samples on a trend whose store has no `TrendAnchor`."""
    is_undated = model.settings.detrend and model.climatology and np.isnan(model.climatology.origin)
    is_group = model.selection and model.selection.rule == "joint"  # Its rows were numbered among all groups.
    if not is_undated or is_group or "trend_anchor" in model.preprocessing_state:
        return False
    return model.fingerprint == combine_digests(compute_sample_digests(values, model.settings))


def _supports_chunks(model: Model) -> bool:
    """Return whether each chunk of samples can be preprocessed alone.

    A log return needs the previous row, and a trend without dates may need the values of all rows.
    """
    has_undated_trend = model.settings.detrend and not (
        model.climatology and np.isfinite(model.climatology.origin)
    )
    return not (count_dropped_rows(model.settings) or has_undated_trend)


@dataclass(frozen=True)
class Query:
    """The samples that a query applies a model to, aligned to the model's variable order."""

    model: Model
    data: Any  # The labeled input, whose form the output takes.
    aligned: AlignedData
    batch: SampleBatch
    full_table: Any = None  # The table with all its columns, if the model has only some of them.

    @staticmethod
    def from_raw(model: Model, source: Any, options: dict[str, Any], allow_absent: bool = False) -> "Query":
        """Read raw samples. With `allow_absent`, variables that they lack are added as missing values."""
        samples = _read_query(model, source, options)
        data = samples.data
        is_unobserved = np.isnan(model.means)
        keep_lazy = _supports_chunks(model)
        aligned = align_data(data, model.variables, "data", is_unobserved | allow_absent, keep_lazy)
        if (aligned.is_absent & ~is_unobserved).any():
            data = expand_to_all_variables(aligned, model.variables)
            aligned = align_data(data, model.variables, "data", keep_lazy=keep_lazy)
        values = aligned.values
        metadata = None
        unselected = summarize_unselected(samples.unselected) if model.settings.is_normalized else None
        if model.climatology or unselected:
            is_fit_input = _is_fit_input(model, values)
            metadata = make_time_metadata(_with_time_axis(data), len(values), model.settings, is_fit_input)
            metadata = metadata._replace(unselected=unselected)
            if model.confounding:
                design = build_design_matrix(samples.confounds, model.confounding.terms)
                metadata = metadata._replace(design=design)
        return Query(model, data, aligned, SampleBatch(values, metadata, model.variables), samples.full_table)

    @staticmethod
    def from_transformed(model: Model, data: Any) -> "Query":
        """Align samples that are on the scale that `Result.transform` returns."""
        aligned = align_data(data, model.variables, "values", np.isnan(model.means), _supports_chunks(model))
        metadata = None
        if model.climatology:
            settings = model.settings.with_options(log_returns=False)
            metadata = make_time_metadata(_with_time_axis(data), len(aligned.values), settings, False)
        return Query(model, data, aligned, SampleBatch(aligned.values, metadata, model.variables))

    def load_batch(self) -> SampleBatch:
        """Return `batch` with its values in memory."""
        return self.batch.with_values(as_floats(self.batch.values))

    def map_samples(self, name: str, function: Callable[[Model, SampleBatch], Floats], width: int) -> Any:
        """Return `function(model, batch)`, which has `width` columns. It is lazy if the samples are."""
        if not is_lazy(self.batch.values):
            return function(self.model, self.batch)
        return map_chunks(name, partial(function, self.model.without_caches()), self.batch, width)

    def label_preprocessed(self, rows: Floats) -> Any:
        """Label `rows`, one for each preprocessed sample, like `data` without the rows that were dropped."""
        dropped_count = count_dropped_rows(self.model.settings)
        if not dropped_count:
            return self.aligned.unflatten(rows)
        data = _drop_leading_rows(self.data, dropped_count)
        return align_data(data, self.model.variables, "data", optional=True).unflatten(rows)
