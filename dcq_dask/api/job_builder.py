"""Validate the arguments of `fit`, read its input, and combine them into a `Job`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.api.matrix_arguments import read_alpha, read_init
from dcq_dask.core.arrays import as_floats, is_instance, is_lazy
from dcq_dask.core.errors import DataWarning, InputError, ModelWarning, emit_warning, format_list
from dcq_dask.core.location import Location
from dcq_dask.core.option_schema import get_declared_options
from dcq_dask.core.options import PreparationOptions, ReadingSettings, Settings
from dcq_dask.core.validation import check_count
from dcq_dask.core.variables import AsRead, Variables
from dcq_dask.covariance.ordinal import encode_ordinal_variables
from dcq_dask.covariance.registry import get_estimator, is_sample_product
from dcq_dask.execution.factory import choose_client
from dcq_dask.io.aligned_data import align_square
from dcq_dask.io.alignment import match_variables
from dcq_dask.io.annotated_matrix import AnnotatedMatrix
from dcq_dask.io.containers import fill_missing_triangle, unwrap_samples
from dcq_dask.io.counts import resolve_normalization
from dcq_dask.io.edges import read_edge_weights
from dcq_dask.io.read import load_source, resolve_files
from dcq_dask.io.request import ReadRequest
from dcq_dask.io.sample_metadata import make_training_metadata
from dcq_dask.io.samples import METADATA_OPTIONS, LoadedSamples, is_file, read_source
from dcq_dask.pipeline.job import Job
from dcq_dask.pipeline.selection_settings import SelectionSettings
from dcq_dask.pipeline.weighting_settings import UNIFORM, check_weighting_options, fill_weighting_defaults
from dcq_dask.preprocessing.autocorrelation import is_price_like
from dcq_dask.preprocessing.pipeline import count_dropped_rows
from dcq_dask.results.result import Result
from dcq_dask.solvers.registry import check_solver_name

DEFAULT_MIN_OVERLAP = 30  # Or a third of the samples, if that is less.
# The options that a job does not inherit from a reference result. None selects the default.
_RESET_OPTIONS = {
    "n_clusters": None,
    "time_limit": None,
    "n_threads": None,
    "max_iter": None,
    "adaptive": None,
    "levels": 0,
}
# The preprocessing options that are not rejected merely because the input is a covariance matrix.
_COVARIANCE_OPTIONS = {"min_overlap", "n_effective", "standardize"}


def _check_penalty_options(alpha: Any, edge_weights: Any, variables: Variables, settings: Settings) -> None:
    """Reject penalty options that conflict with `alpha` or need coordinates that `variables` lacks."""
    if np.ndim(alpha) and (edge_weights or settings.distance_scale or settings.is_weighted):
        raise InputError("prior, forbidden, distance_scale and weighting need a scalar alpha, not a matrix.")
    if settings.distance_scale and not variables.geographic:
        raise InputError("distance_scale needs a field with latitudes and longitudes.")
    if settings.max_distance and variables.compute_positions() is None:
        raise InputError(
            "max_distance needs the coordinates of the variables. Pass a field or stations (a DataArray or "
            "a NetCDF file) with latitudes and longitudes, or with numeric coordinates along each dimension."
        )


def _check_n_effective(n_effective: float | str | None, n_samples: int | None, is_covariance: bool) -> None:
    if n_effective == "auto" and is_covariance:
        raise InputError("n_effective='auto' needs the samples. With covariance=, pass a number.")
    if isinstance(n_effective, float) and not 2 <= n_effective <= (n_samples or np.inf):
        raise InputError(f"n_effective must be between 2 and the number of samples, not {n_effective:g}.")


def _supports_em(settings: Settings, search: SelectionSettings | None) -> bool:
    """Return whether `missing="em"` can be combined with these settings and this selection rule."""
    has_supported_rule = not search or search.rule == "default"
    return settings.correlation == "pearson" and not settings.adaptive and has_supported_rule


def _check_em(settings: Settings, search: SelectionSettings | None) -> None:
    if settings.missing == "em" and not _supports_em(settings, search):
        raise InputError(
            "missing='em' needs correlation='pearson', and a number or the default for alpha. For rank "
            "correlations, other selection rules or an adaptive fit, use missing='pairwise'."
        )


def _resolve_min_overlap(settings: Settings, sample_count: int) -> Settings:
    """Validate `min_overlap`, and return the settings with its default filled in if `missing="pairwise"`."""
    min_overlap = settings.min_overlap
    if settings.missing != "pairwise":
        if min_overlap is not None:
            raise InputError("min_overlap has an effect only with missing='pairwise'.")
        return settings
    if min_overlap is None:
        min_overlap = min(DEFAULT_MIN_OVERLAP, max(sample_count // 3, 2))
    elif min_overlap > sample_count:
        raise InputError(f"min_overlap is {min_overlap}, but there are only {sample_count} samples.")
    return settings.with_options(min_overlap=min_overlap)


def _warn_if_prices(values: Any, settings: Settings) -> None:
    """Warn if untransformed samples look like prices, judging by at most 2,000 rows and 16 columns."""
    is_transformed = settings.log1p or settings.log_returns or settings.anomalies or settings.detrend
    if is_transformed or is_lazy(values):
        return
    column_step = -(-values.shape[1] // 16)
    if is_price_like(as_floats(values[:2000, ::column_step])):
        message = (
            "The variables hardly change from one sample to the next, as prices do, so unrelated variables "
            "can seem correlated. For prices, pass log_returns=True (--log-returns). For a seasonal cycle or "
            "a trend, pass anomalies= or detrend=True."
        )
        emit_warning(message, ModelWarning)


def _record_ordinal_columns(as_read: AsRead, values: Any, variables: Variables, settings: Settings) -> AsRead:
    """Return `as_read` with the few-level columns of a table in memory, unless those are counts."""
    if variables.grid or is_lazy(values) or settings.log1p or settings.is_normalized:
        return as_read
    is_ordinal = encode_ordinal_variables(values)[0].is_ordinal
    return as_read._replace(ordinal=tuple(np.flatnonzero(is_ordinal).tolist()))


def _check_not_covariance(values: Any, is_group: bool) -> None:
    """Warn about samples that look like a covariance matrix, and reject a group that does."""
    if values.shape[0] != values.shape[1]:
        return
    first_rows = np.asarray(values[:4], float)
    first_columns = np.asarray(values[:, :4], float)
    if not np.allclose(first_rows, first_columns.T, rtol=1e-4, atol=0, equal_nan=True):
        return
    if is_group:
        raise InputError(
            "fit_joint and compare need samples, but an input is a square symmetric matrix, such as a "
            "correlation matrix. Pass each group's samples, with one row per sample."
        )
    message = (
        "data is square and symmetric, and its rows are being treated as samples. If it is a covariance or "
        "correlation matrix, pass it to fit as covariance= (--covariance)."
    )
    emit_warning(message, DataWarning)


def _list_missing_options(
    settings: Settings, search: SelectionSettings | None, is_weighted: bool, is_group: bool
) -> tuple[str, ...]:
    """Return the values of `missing` that can be combined with the job's other options."""
    if is_weighted or is_group:
        return "mean", "drop"
    if get_estimator(settings).uses_ordinal_scores:
        return "pairwise", "drop"
    if _supports_em(settings, search):
        return "em", "pairwise", "mean", "drop"
    return "pairwise", "mean", "drop"


def _list_backing_files(argument: Any) -> list[str]:
    """Return the files that `argument` names, or that back it if it is an open data set or mapped array."""
    if is_instance(argument, "xarray", "Dataset") or is_instance(argument, "xarray", "DataArray"):
        arrays = [argument, *getattr(argument, "data_vars", {}).values(), *argument.coords.values()]
        sources = [array.encoding.get("source") for array in arrays]
        return list(dict.fromkeys(source for source in sources if isinstance(source, str)))
    if isinstance(argument, dict):
        return [file for value in argument.values() for file in _list_backing_files(value)]
    if isinstance(argument, np.memmap) and argument.filename:
        return [str(argument.filename)]
    if is_instance(argument, "nibabel.filebasedimages", "FileBasedImage"):
        return [holder.filename for holder in argument.file_map.values() if holder.filename]
    if is_instance(argument, "anndata", "AnnData"):
        return [str(argument.filename)] if argument.isbacked else []
    return resolve_files(argument)


def _list_unread_files(source: Any, values: Any, loaded: LoadedSamples | None) -> tuple[str, ...]:
    """Return the local files in `source` that the workers must read in order to compute the lazy `values`."""
    if not is_lazy(values) or (loaded and isinstance(loaded.data, AnnotatedMatrix)):
        return ()
    sources = source.values() if isinstance(source, dict) else [source]
    return tuple(file for item in sources for file in resolve_files(item) if "://" not in file)


def _collect_input_files(source: Any, options: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the local files that the job reads. Raise `InputError` if its store overlaps any input."""
    inputs = [source, options.get("prior"), options.get("forbidden"), options.get("mask")]
    inputs += [options[name] for name in METADATA_OPTIONS if is_file(options.get(name))]
    locations = [Location(file) for argument in inputs for file in _list_backing_files(argument)]
    if options.get("store"):
        store = Location(options["store"])
        for location in locations:
            if store.overlaps(location):
                raise InputError(
                    f"The store would replace the input {location}, or lie within it. Choose another path."
                )
    return tuple(location.url for location in locations if location.is_local)


def _reject_sample_options(settings: Settings, options: Mapping[str, Any]) -> None:
    """Raise `InputError` if an option that needs samples was passed with a covariance matrix."""
    sample_options = get_declared_options(PreparationOptions).keys() - _COVARIANCE_OPTIONS
    if not settings.is_normalized:
        sample_options.remove("normalization")
    names = list(settings.get_non_defaults().keys() & sample_options)
    names += [name for name in METADATA_OPTIONS if options.get(name) is not None]
    if names:
        raise InputError(f"Options such as {format_list(sorted(names))} need samples, not covariance=.")


def _make_settings(
    options: Mapping[str, Any], has_samples: bool, reference_result: Result | None
) -> Settings:
    """Return the validated settings. Any `reference_result` supplies those that `options` omits.

    `latent="auto"` becomes None, because the job's `SelectionSettings` record that it is to be selected.
    """
    if reference_result:
        settings = reference_result.settings.with_options(_RESET_OPTIONS)
        if options.get("weighting"):  # The parameters of the result's weighting may not suit another one.
            settings = UNIFORM.apply_to(settings)
        settings = settings.with_options(options)
    else:
        settings = Settings(**options)
    check_solver_name(settings.solver)
    get_estimator(settings)  # Rejects an unknown `correlation` before the input is read.
    if settings.standardize is None:
        settings.standardize = has_samples
    if settings.latent and (
        settings.levels or settings.n_clusters or settings.solver == "quic" or settings.needs_many_tasks
    ):
        raise InputError(
            "Latent factors couple all variables, so latent= is solved by sweeps in one task. It cannot be "
            "combined with levels, n_clusters, solver='quic', refine='divided' or refine='spread'."
        )
    if not has_samples:
        _reject_sample_options(settings, options)
        settings = settings.with_options(normalization="none")
    return settings.with_options(latent=None) if settings.latent == "auto" else settings


def _check_preprocessing_options(settings: Settings, options: Mapping[str, Any]) -> None:
    """Reject preprocessing options that cannot be combined."""
    is_weighted = settings.halflife or options.get("sample_weight") is not None
    if is_weighted and (not is_sample_product(settings) or settings.missing == "em"):
        raise InputError(
            "With weights (sample_weight or halflife), missing must be 'error', 'mean' or 'drop', and "
            "correlation must be 'pearson' or 'normal-scores'."
        )
    changes_categories = settings.anomalies or settings.detrend or settings.log_returns
    if get_estimator(settings).uses_ordinal_scores and (
        changes_categories or settings.missing == "mean" or options.get("confounds") is not None
    ):
        raise InputError(
            "correlation='polychoric' needs the original categories, so it cannot be used with anomalies, "
            "detrend, log_returns, confounds or missing='mean'. Include confounds as variables, and use "
            "missing='pairwise' for missing values."
        )
    if settings.log1p and settings.log_returns:
        raise InputError("log1p is for counts and log_returns for prices. Pass one of them.")
    if settings.lags and options.get("confounds") is not None:
        raise InputError(
            "lags cannot be used with confounds. Fit with confounds only, and then fit the output of "
            "result.transform with lags."
        )


def _inherit_input_options(result: Result, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options`, with the reading options, confounds and weights of `result` as defaults."""
    # The name of the weight column is empty if the weights were not a column of the data.
    if result.as_read.weights == "" and options.get("sample_weight") is None:
        raise InputError("The result was fitted with sample_weight, so pass that again.")
    inherited = result.reading | {
        "confounds": result.confounding and result.confounding.names,
        "sample_weight": result.as_read.weights,
    }
    return inherited | {name: value for name, value in options.items() if value is not None}


def _align_to_result(values: Any, variables: Variables, result: Result) -> Any:
    """Align the samples to the variables of `result`. Grid cells that `most_variable` omitted become NaN."""
    match = match_variables(variables, result.variables, "data")
    if not match.is_identity:
        values = values[:, match.source_indices]
    if result.settings.most_variable and variables.grid:
        return np.where(np.isnan(result.means), np.nan, values)
    return values


def _get_stored_reading_options(reading: ReadingSettings) -> dict[str, Any]:
    """Return the reading options to record in the result. Its variables already identify a mask's voxels."""
    return {name: value for name, value in reading.get_non_defaults().items() if name != "mask"}


def make_job(
    data: Any,
    alpha: Any,
    options: Mapping[str, Any],
    reference_result: Result | None = None,
    loaded: LoadedSamples | None = None,
    is_group: bool = False,
) -> Job:
    """Validate `data`, `alpha` and `options`, which are the arguments of `fit`, and return their job.

    With `reference_result`, the input is read and preprocessed as it was for that result, and the job is
    warm-started from its precision matrix. `loaded` holds the samples of `data` if the caller has already
    read them. `is_group` marks the job as input to `fit_joint` or `compare`.
    """
    covariance = options.get("covariance")
    n_samples = options.get("n_samples")
    if (data is None) == (covariance is None):
        raise InputError("Pass either the samples, as the first argument, or covariance=.")
    source = covariance if data is None else data
    is_covariance = data is None or bool(reference_result and reference_result.from_covariance)
    settings = _make_settings(options, not is_covariance, reference_result)
    input_options = _inherit_input_options(reference_result, options) if reference_result else options
    _check_preprocessing_options(settings, input_options)
    reading = ReadingSettings(**input_options)
    model_variables = reference_result.variables if reference_result else None
    request = ReadRequest(settings, is_covariance=is_covariance, model_variables=model_variables)
    if n_samples is not None:
        n_samples = check_count("n_samples", n_samples, 1)

    metadata = None
    if is_covariance:
        values, variables = align_square(load_source(source, reading, request), "covariance")
        values = fill_missing_triangle(values)
        if reference_result:
            n_samples = n_samples or reference_result.n_samples
            match = match_variables(variables, reference_result.variables, "covariance")
            if not match.is_identity:
                values = values[match.source_indices][:, match.source_indices]
    else:
        loaded = loaded or read_source(source, input_options, request)
        values, variables = unwrap_samples(loaded.data)
        if reference_result:
            values = _align_to_result(values, variables, reference_result)
        if n_samples not in (None, len(values)):
            raise InputError(f"n_samples is {n_samples}, but data has {len(values)} rows.")
        n_samples = len(values)
        is_single_cell = isinstance(loaded.data, AnnotatedMatrix) and loaded.data.is_single_cell
        settings, unselected = resolve_normalization(
            settings,
            values,
            variables,
            loaded.unselected,
            is_single_cell,
            choose_client(options.get("client")),
        )
        metadata = make_training_metadata(loaded._replace(unselected=unselected), n_samples, settings)
        _check_not_covariance(values, is_group)
        _warn_if_prices(values, settings)
    if reference_result:
        variables = reference_result.variables

    row_count = len(values) - count_dropped_rows(settings)
    search = SelectionSettings.from_options(alpha, options, row_count, metadata)
    if search and search.rule in ("cv", "stars") and is_covariance:
        raise InputError(f"alpha={search.rule!r} needs the samples, not covariance=.")
    _check_em(settings, search)
    _check_n_effective(settings.n_effective, n_samples, is_covariance)
    alpha = 1.0 if search else read_alpha(alpha, variables)  # The search replaces the placeholder 1.0.
    edge_weights = read_edge_weights(options.get("prior"), options.get("forbidden"), variables)
    _check_penalty_options(alpha, edge_weights, variables, settings)
    selects_weighting = is_group or (search is not None and search.rule == "default")
    check_weighting_options(settings, variables, selects_weighting)
    if not selects_weighting:
        settings = fill_weighting_defaults(settings, variables)
    if settings.adaptive and (options.get("latent") or np.ndim(alpha) or not 0 < alpha < np.inf):
        raise InputError("adaptive needs a rule or a positive number for alpha, and no latent factors.")

    is_weighted = metadata is not None and metadata.weights is not None
    job = Job(
        values=values,
        is_covariance=is_covariance,
        n_samples=n_samples,
        variables=variables,
        alpha=alpha,
        init=reference_result.precision if reference_result else None,
        settings=_resolve_min_overlap(settings, row_count),
        metadata=metadata,
        edge_weights=edge_weights,
        reading=_get_stored_reading_options(reading),
        as_read=_record_ordinal_columns(loaded.as_read, values, variables, settings)
        if loaded
        else AsRead(set_aside=tuple(request.exclusions)),
        files=_list_unread_files(source, values, loaded),
        search=search,
        sources=_collect_input_files(source, options),
        missing_options=_list_missing_options(settings, search, is_weighted, is_group),
        is_sparse=not is_group and bool(loaded and sparse.issparse(getattr(loaded.data, "matrix", None))),
        merge_duplicates=not reference_result or bool(len(reference_result.merged)),
    )
    return job.with_warm_start(read_init(options.get("init"), variables))
