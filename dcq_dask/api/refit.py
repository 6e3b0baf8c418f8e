"""`refit` and `adaptive`: second fits on the graph of a result, unpenalized or with adaptive penalties."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from dcq_dask.api.fit import execute_job
from dcq_dask.api.job_builder import make_job
from dcq_dask.api.result_warnings import warn_about_result
from dcq_dask.core.errors import InputError
from dcq_dask.core.option_schema import expand_signature, get_declared_options
from dcq_dask.core.options import DataOptions, FitOptions, SelectionOptions
from dcq_dask.core.variables import EdgeWeights
from dcq_dask.model_selection.adaptive import compute_inverse_magnitude_weights, extract_edge_magnitudes
from dcq_dask.pipeline.job import Job
from dcq_dask.results.result import Result
from dcq_dask.results.selection import Selection
from dcq_dask.store.reader import ResultSource, resolve_result


def require_no_factors(result: Result, function_name: str) -> Result:
    """Return `result`, or raise an `InputError` that names `function_name` if it was fitted with `latent`."""
    if result.settings.latent:
        raise InputError(f"{function_name} is not defined for a fit with latent factors.")
    return result


def _merge_edge_weights(result: Result, job: Job) -> EdgeWeights | None:
    """Return the `prior` and `forbidden` pairs of `job`, merged with those that `result` was fitted with."""
    previous_weights = result.edge_weights
    if previous_weights and not previous_weights.forbids_unlisted:
        return previous_weights.merge_with(job.edge_weights)
    return job.edge_weights


def _fit_with_uniform_weights(result: Result, data: Any, options: Mapping[str, Any]) -> Result:
    """Return the fit at the alpha of the weighted `result`, with the same options but a uniform penalty."""
    excluded_names = {"store", "overwrite", "init", *get_declared_options(SelectionOptions)}
    fit_options: Any = {name: value for name, value in options.items() if name not in excluded_names}
    job = make_job(data, result.alpha, fit_options | {"weighting": "uniform"}, reference_result=result)
    selection = result.selection and result.selection._replace(weighting_curve=None)
    job = replace(job, edge_weights=_merge_edge_weights(result, job), selection=selection, init=None)
    return execute_job(job, fit_options)


def _compute_median_variance(result: Result) -> float:
    """Return the median variance of the modeled variables on the scale of the solve: 1 if standardized."""
    if result.settings.standardize:
        return 1.0
    return float(np.median(result.compute_model_variances()[result.labels >= 0]))


@expand_signature
def refit(result: ResultSource, data: Any = None, **options: Unpack[DataOptions]) -> Result:
    """Compute the maximum-likelihood precision matrix on the graph of a result, without a penalty.

    This removes the shrinkage of the selected edges. The option `prior` adds edges to the graph, and
    `forbidden` removes edges from it.

    Parameters
    ----------
    result : Result, str or path-like
        A result without latent factors, or the path or URL of its store.
    data : array-like of shape (n, p), DataFrame, DataArray or path-like, optional
        The samples. They are read and preprocessed as they were for `result`.

    Returns
    -------
    Result
        A result with `alpha` 0, whose precision matrix is zero outside the graph.

    Raises
    ------
    NoSolutionError
        If the estimate does not exist, as when there are too few samples for the size of the graph's cliques.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> samples = dcq.datasets.chain(500, 20)
    >>> penalized = dcq.fit(samples, alpha=0.6)
    >>> unpenalized = dcq.refit(penalized, samples)
    >>> unpenalized.n_edges
    19
    >>> print(abs(unpenalized.precision[4, 5]) > abs(penalized.precision[4, 5]))
    True
    """
    result = require_no_factors(resolve_result(result), "refit")
    reset_options = dict.fromkeys(("penalize_diagonal", "distance_scale", "max_distance", "solver", "refine"))
    job = make_job(data, 0.0, reset_options | {"weighting": "uniform", **options}, reference_result=result)
    edges = extract_edge_magnitudes(result.precision, result.scales)[0]
    edge_weights = EdgeWeights(edges, np.zeros(len(edges)), forbids_unlisted=True).merge_with(
        job.edge_weights
    )
    selection = Selection.from_fixed_alpha(0.0)._replace(reason="as this is a refit on another fit's graph")
    job = replace(job, edge_weights=edge_weights, selection=selection)
    return warn_about_result(execute_job(job, options))


@expand_signature
def adaptive(
    result: ResultSource, data: Any = None, *, alpha: Any = None, **options: Unpack[FitOptions]
) -> Result:
    """Fit the adaptive lasso on the edges of a result, penalizing weak edges more and strong edges less.

    Pairs that are not edges of `result` stay zero. A result with a `weighting` is first replaced by the fit
    with uniform weights at the same alpha.

    Parameters
    ----------
    result : Result, str or path-like
        A result with a positive scalar alpha and no latent factors, or the path or URL of its store.
    data : array-like of shape (n, p), DataFrame, DataArray or path-like, optional
        The samples. They are read and preprocessed as they were for `result`.
    alpha : float or str, optional
        By default, this function runs the second fit of `fit(adaptive=True)`, which selects its own alpha. A
        number or a selection rule gives the standard adaptive lasso, with the penalties
        `alpha * result.alpha / |Θ_ij|`. If the result was not standardized, those are also divided by the
        square of the median variance.

    Returns
    -------
    Result
        The second fit, which usually has fewer edges.

    Notes
    -----
    With the first alpha a and the second alpha b, the default penalty of an edge is

        a b / |Θ_ij| + a (1 - b / a)⁴.

    b is halved, starting from a, until the model retains 98% of the first fit's held-out gain and 80% of its
    leading variance. The returned `alpha` is a, and `selection.second_alpha` is b.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> samples = dcq.datasets.chain(500, 20)
    >>> first = dcq.fit(samples, alpha=0.2)
    >>> second = dcq.adaptive(first, samples, alpha=0.2)
    >>> first.n_edges > 19, second.n_edges
    (True, 19)
    """
    result = require_no_factors(resolve_result(result), "adaptive")
    if np.ndim(result.alpha) or not 0 < result.alpha < np.inf:
        raise InputError("adaptive needs a result with a positive, scalar alpha.")
    if result.settings.is_weighted:
        result = _fit_with_uniform_weights(result, data, options)
    job_options = {"distance_scale": None, **options, "adaptive": alpha is None}
    job = make_job(data, result.alpha if alpha is None else alpha, job_options, reference_result=result)
    user_weights = _merge_edge_weights(result, job)
    if alpha is None:
        job = replace(job, first_fit=result.precision, edge_weights=user_weights, selection=result.selection)
    else:
        adaptive_weights = compute_inverse_magnitude_weights(
            result.precision, float(result.alpha), result.scales, _compute_median_variance(result)
        )
        job = replace(job, edge_weights=adaptive_weights.merge_with(user_weights))
    return warn_about_result(execute_job(job, options))
