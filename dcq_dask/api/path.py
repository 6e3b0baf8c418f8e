"""`path`: fit a regularization path, with one result per alpha."""

from dataclasses import replace
from numbers import Integral
from typing import Any, Unpack

from dcq_dask.api.execution_context import lock_store, open_pipeline
from dcq_dask.api.job_builder import make_job
from dcq_dask.api.result_warnings import warn_about_variables, warn_if_unconverged
from dcq_dask.core.errors import ConvergenceWarning, InputError, emit_warning, format_list
from dcq_dask.core.option_schema import expand_signature
from dcq_dask.core.options import PathOptions
from dcq_dask.core.validation import check_alphas, check_count
from dcq_dask.drivers.path import PathDriver
from dcq_dask.drivers.run import run_driver
from dcq_dask.pipeline.selection_settings import SelectionSettings
from dcq_dask.results.path import AlphaPath


def _warn_about_path(alpha_path: AlphaPath) -> None:
    """Warn about excluded variables, the first unconverged result, and the alphas that failed."""
    if alpha_path.results:
        warn_about_variables(alpha_path[0])
        unconverged_results = (result for result in alpha_path if not result.converged)
        warn_if_unconverged(next(unconverged_results, alpha_path[0]))
    if alpha_path.failures:
        failed_alphas = format_list(f"{alpha:g}" for alpha in alpha_path.failures)
        first_error = next(iter(alpha_path.failures.values()))
        emit_warning(f"Alpha {failed_alphas} failed. {first_error}", ConvergenceWarning)


@expand_signature
def path(
    data: Any = None, alphas: Any = 10, *, max_degree: float | None = None, **options: Unpack[PathOptions]
) -> AlphaPath:
    """Fit a sequence of alphas in descending order, warm-starting each fit from the previous one.

    With a `store`, each result is written as soon as it is finished, and repeating the call resumes the path.

    Parameters
    ----------
    data : array-like of shape (n, p), DataFrame, DataArray or path-like, optional
        The samples, as for `fit`.
    alphas : int or sequence of float, default 10
        The alphas to fit, or the number of alphas to space geometrically from just below the largest
        off-diagonal covariance to the noise floor sqrt(log p / n). That grid is extended below the noise
        floor for as long as the held-out likelihood improves.
    max_degree : float, optional
        The path stops before the first graph whose mean degree exceeds this. The default is 100.

    Returns
    -------
    AlphaPath
        A sequence of `Result` objects, largest alpha first. Its `failures` are the alphas that had no
        solution or did not fit in memory.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> alpha_path = dcq.path(dcq.datasets.chain(500, 20), alphas=[0.6, 0.9])
    >>> [(result.alpha, result.n_edges) for result in alpha_path]
    [(0.9, 0), (0.6, 19)]
    """
    count_or_alphas = (
        check_count("alphas", alphas, 1) if isinstance(alphas, Integral) else check_alphas("alphas", alphas)
    )
    degree_limit = SelectionSettings(max_degree=max_degree).max_degree
    job = replace(make_job(data, 1.0, options), label="a path of alphas")
    if job.search or job.settings.adaptive:
        raise InputError("path does not support latent='auto' or adaptive=True.")
    if job.settings.missing == "em":
        raise InputError(
            "path uses one covariance for all alphas, but missing='em' estimates one for each alpha. Use "
            "missing='pairwise'."
        )
    job = replace(job, missing_options=tuple(name for name in job.missing_options if name != "em"))
    with (
        lock_store(options) as store,
        open_pipeline(job, options.get("client"), options.get("progress"), store) as pipeline,
    ):
        alpha_path = run_driver(PathDriver(pipeline, count_or_alphas, degree_limit))
    _warn_about_path(alpha_path)
    return alpha_path
