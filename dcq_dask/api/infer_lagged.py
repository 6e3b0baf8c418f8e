"""`infer_lagged`: directed links from the past to the present, with confidence intervals and tests."""

from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd
from scipy import sparse, stats

from dcq_dask.api.execution_context import open_pipeline
from dcq_dask.api.job_builder import make_job
from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError
from dcq_dask.core.option_schema import expand_signature
from dcq_dask.core.options import QueryOptions
from dcq_dask.core.resources import LOCAL_CAPACITY
from dcq_dask.core.variables import LAG, Variables
from dcq_dask.covariance.registry import get_estimator
from dcq_dask.execution.executor import Executor
from dcq_dask.inference.debiasing_tasks import fit_initial_estimate
from dcq_dask.inference.lagged_regression import LaggedCoefficients, regress_on_past
from dcq_dask.io.edges import read_pairs
from dcq_dask.pipeline.covariance_tasks import EstimateTasks
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.results.graphs.network import make_endpoint_columns
from dcq_dask.results.result import Result
from dcq_dask.store.reader import ResultSource, resolve_result

MIN_SAMPLES = 20
BYTES_PER_VALUE = 8 * 8  # Of the samples, and of the table of coefficients.


def _remove_lags(variables: Variables) -> tuple[Variables, Indices]:
    """Return the variables without the coordinate `lag`, and each lagged variable's index among them."""
    lags = variables.coordinates[LAG]
    base_indices = np.empty(variables.count, int)
    for lag in np.unique(lags):
        base_indices[lags == lag] = np.arange(np.count_nonzero(lags == lag))
    coordinates = {name: values[lags == 0] for name, values in variables.coordinates.items() if name != LAG}
    count = int(base_indices.max()) + 1
    grid = {} if list(coordinates) == ["name"] else {"variable": count}
    return Variables(count, coordinates, grid, variables.geographic), base_indices


def _fit_past_precision(executor: Executor, past: Floats) -> sparse.csr_array:
    job = make_job(past, 1.0, {"normalization": "none"})
    return fit_initial_estimate(FitPipeline.from_job(job, executor, assess=False)).precision


def _estimate_coefficients(
    result: Result, data: Any, options: QueryOptions, past: Indices, present: Indices
) -> LaggedCoefficients:
    """Return the regression of the `present` variables on the `past` ones, over the complete samples."""
    job = make_job(data, 1.0, {**options, "n_effective": None}, reference_result=result)
    required_bytes = BYTES_PER_VALUE * (job.values.size + len(past) * len(present))
    LOCAL_CAPACITY.require_memory(required_bytes, "infer_lagged", "fit fewer variables")
    job = replace(job, label="lagged links")
    with open_pipeline(job, options.get("client"), options.get("progress"), assess=False) as pipeline:
        executor = pipeline.executor
        samples = EstimateTasks.from_job(job, executor.context).preprocess_samples(job.metadata, job.values)
        weights = job.get_sample_weights(np.arange(len(samples)))
        is_used = (weights > 0) & np.isfinite(samples[:, np.append(past, present)]).all(axis=1)
        removed_rank = pipeline.summary.time_rank
        if is_used.sum() < MIN_SAMPLES + removed_rank:
            raise InputError(
                f"infer_lagged needs {MIN_SAMPLES + removed_rank} samples without missing values, but data "
                f"has {is_used.sum()}. Remove the variables with the most missing values."
            )
        samples = samples[is_used]
        fit_precision = partial(_fit_past_precision, executor)
        return regress_on_past(
            samples[:, past], samples[:, present], weights[is_used], removed_rank, fit_precision
        )


def _compute_q_values(p_values: Floats, is_self_link: Indices) -> Floats:
    """Return Benjamini-Hochberg q-values. Self-links, which are nearly always real, are a separate family."""
    q_values = np.ones(p_values.shape)
    for is_member in (is_self_link, ~is_self_link):
        if is_member.any():
            q_values[is_member] = stats.false_discovery_control(p_values[is_member])
    return q_values


@expand_signature
def infer_lagged(
    result: ResultSource,
    data: Any,
    *,
    pairs: Any = None,
    level: float = 0.95,
    fdr: float = 0.05,
    **options: Unpack[QueryOptions],
) -> pd.DataFrame:
    """Estimate how much each variable's past predicts each variable's present, given the rest of the past.

    These are the coefficients of a vector autoregression. Unlike the lagged edges of `result`, they are not
    affected by correlation within one time step. They show prediction (Granger causality), which a driver
    that is not among the variables can also produce.

    For n samples and up to 2.5 √n past variables, the method is least squares. Otherwise it is a debiased
    sparse regression, which assumes that each variable depends on few others.

    Parameters
    ----------
    result : Result, str or path-like
        A fit whose `lags` include 0, or the path or URL of its store. It supplies the lags and the
        preprocessing; the estimates do not depend on its alpha.
    data : array-like of shape (n, p), DataFrame, DataArray, dict or path-like
        The samples, without lags. Time steps with a missing value are not used.
    pairs : "all" or list of pairs, optional
        The pairs of variables, by name or index, whose links are reported in both directions and at all lags.
        "all" includes each variable's own past. The default is every discovery between two different
        variables, and the lagged edges of `result` between such variables.
    level : float, default 0.95
        The confidence level of the intervals.
    fdr : float, default 0.05
        The false discovery rate, which is controlled over all links, regardless of `pairs`.

    Returns
    -------
    DataFrame
        One row per link, the most significant first. The columns are:

        - `source` and `target`, with any names or coordinates: the past and the present variable, as indices
          among the variables without lags.
        - `lag`: the number of samples by which the source precedes the target.
        - `estimate`, `standard_error`, `lower` and `upper`: the change of the target per unit of the source.
        - `p_value`, `q_value` and `discovery`, as for `infer`.

    Examples
    --------
    >>> import numpy as np
    >>> import dcq_dask as dcq
    >>> series = np.random.default_rng(0).normal(size=(500, 3))
    >>> series[1:, 2] += 0.5 * series[:-1, 0]
    >>> links = dcq.infer_lagged(dcq.fit(series, 0.3, lags=[0, 1]), series)
    >>> links[["source", "target", "lag", "discovery"]]
       source  target  lag  discovery
    0       0       2    1       True
    """
    result = resolve_result(result)
    if not (0 < level < 1 and 0 < fdr < 1):
        raise InputError(f"level and fdr must be between 0 and 1, not {level} and {fdr}.")
    if get_estimator(result.settings).uses_ordinal_scores:
        raise InputError("infer_lagged is not defined for correlation='polychoric'.")
    lags = result.variables.coordinates[LAG] if result.settings.lags else np.zeros(result.variables.count)
    past = np.flatnonzero((lags > 0) & (result.labels >= 0))
    present = np.flatnonzero((lags == 0) & (result.labels >= 0))
    if not (len(past) and len(present)):
        raise InputError(
            "infer_lagged needs a fit whose lags include 0 and a later one, such as lags=[0, 1]."
        )
    variables, base_indices = _remove_lags(result.variables)
    sources = base_indices[past, None]
    targets = base_indices[present]
    is_self_link = sources == targets
    estimates, standard_errors, degrees_of_freedom = _estimate_coefficients(
        result, data, options, past, present
    )
    t_scores = np.abs(estimates) / standard_errors.clip(1e-300)
    p_values = 2 * stats.t.sf(t_scores, degrees_of_freedom)
    q_values = _compute_q_values(p_values, is_self_link)

    if pairs is None:
        is_reported = ~is_self_link & (
            (q_values <= fdr) | (result.precision[past][:, present].toarray() != 0)
        )
    elif isinstance(pairs, str) and pairs == "all":
        is_reported = np.ones(estimates.shape, bool)
    else:
        keys = np.minimum(sources, targets) * variables.count + np.maximum(sources, targets)
        is_reported = np.isin(keys, read_pairs(pairs, variables) @ [variables.count, 1])
    rows, columns = np.argwhere(is_reported)[np.argsort(-t_scores[is_reported], kind="stable")].T
    quantiles = np.broadcast_to(stats.t.ppf((1 + level) / 2, degrees_of_freedom), len(present))
    margins = quantiles[columns] * standard_errors[rows, columns]
    return pd.DataFrame(
        make_endpoint_columns(variables, sources[rows, 0], targets[columns])
        | {
            "lag": lags[past[rows]].astype(int),
            "estimate": estimates[rows, columns],
            "standard_error": standard_errors[rows, columns],
            "lower": estimates[rows, columns] - margins,
            "upper": estimates[rows, columns] + margins,
            "p_value": p_values[rows, columns],
            "q_value": q_values[rows, columns],
            "discovery": q_values[rows, columns] <= fdr,
        }
    )
