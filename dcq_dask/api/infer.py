"""`infer`: confidence intervals and hypothesis tests for the entries of the precision matrix.

A pair of variables (i, j) with i < j is identified by the integer key i * p + j.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from dcq_dask.api.execution_context import open_pipeline
from dcq_dask.api.job_builder import make_job
from dcq_dask.api.refit import require_no_factors
from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError, ModelWarning, emit_warning
from dcq_dask.core.option_schema import expand_signature
from dcq_dask.core.options import DataOptions
from dcq_dask.covariance.registry import get_estimator
from dcq_dask.inference.debiased import (
    PairEstimates,
    PairRequest,
)
from dcq_dask.inference.debiasing_tasks import debias_pairs
from dcq_dask.io.edges import read_pairs
from dcq_dask.linalg.sparse import get_row_indices
from dcq_dask.pipeline.job import Job
from dcq_dask.results.graphs.network import make_endpoint_columns
from dcq_dask.results.result import Result
from dcq_dask.store.reader import ResultSource, resolve_result

# Only the pairs with the largest z-scores are ranked, and only ranked pairs can be discoveries.
RANKED_PAIRS_PER_VARIABLE = 200
MAX_RANKED_PAIRS = 2_000_000  # In total, unless that leaves fewer than the next limit per variable.
MIN_RANKED_PAIRS_PER_VARIABLE = 20
MAX_OUTPUT_PAIRS = 20_000_000  # The limit for pairs="all".
MAX_FISHER_CORRELATION = 0.999  # Fisher's transform of ±1 is infinite, and would give an interval of width 0.
# The initial estimate uses these options instead of the result's. None selects the default.
_INITIAL_FIT_OPTIONS = {
    "standardize": True,
    "weighting": "uniform",
    "penalize_diagonal": False,
    "distance_scale": None,
    "max_distance": None,
    "levels": None,
    "refine": None,
}


def _compute_ranking_limit(variable_count: int) -> int:
    """Return the number of pairs to rank by z-score."""
    total_limit = max(MAX_RANKED_PAIRS, MIN_RANKED_PAIRS_PER_VARIABLE * variable_count)
    return min(int(RANKED_PAIRS_PER_VARIABLE * variable_count), total_limit)


def _make_pair_keys(result: Result, pairs: Any) -> Indices:
    """Return the sorted keys of the modeled pairs that `pairs` selects: None (the edges), "all" or a list."""
    variable_count = np.int64(result.variables.count)
    is_modeled = result.labels >= 0
    if isinstance(pairs, str) and pairs == "all":
        if variable_count**2 > 2 * MAX_OUTPUT_PAIRS:
            raise InputError(
                f"pairs='all' would be over {MAX_OUTPUT_PAIRS:,} rows. List the pairs that you need."
            )
        rows, columns = np.triu_indices(len(is_modeled), 1)
    elif pairs is None:
        rows = get_row_indices(result.precision)
        columns = result.precision.indices
    else:
        rows, columns = read_pairs(pairs, result.variables).T
    is_selected = (rows < columns) & is_modeled[rows] & is_modeled[columns]
    return np.unique((rows * variable_count + columns)[is_selected])


def make_inference_job(result: Result, data: Any, options: Mapping[str, Any]) -> Job:
    """Return the job of the initial fit, on the samples as `result` read and preprocessed them.

    Its S must be unbiased, with errors that are linear in the samples. So missing values are treated pairwise
    instead of being filled, and normal scores replace the other rank correlations.
    """
    unsupported_options = options.keys() & {"standardize", "prior", "forbidden", "init", "store"}
    if unsupported_options:
        raise InputError(f"infer computes its own initial fit, so it takes no {min(unsupported_options)}.")
    settings = result.settings.with_options(options)
    job_options: dict[str, Any] = {**_INITIAL_FIT_OPTIONS, **options}
    if not (result.from_covariance or options.get("covariance") is not None):
        job_options["n_effective"] = settings.n_effective or "auto"
    if get_estimator(settings).uses_normal_scores:
        job_options["correlation"] = "normal-scores"
    if settings.missing in ("mean", "em"):
        if settings.halflife or result.as_read.weights is not None:
            raise InputError(
                "With sample_weight or halflife, infer needs complete rows. Pass missing='drop'."
            )
        job_options["missing"] = "pairwise"
    elif settings.missing != "pairwise":
        job_options.setdefault("min_overlap", None)
    job = make_job(data, 1.0, job_options, reference_result=result)
    if not job.n_samples and not job.settings.n_effective:
        raise InputError("With covariance=, infer needs n_samples.")
    return replace(job, init=None, missing_options=("pairwise", "drop"))


def _compute_p_values(pairs: PairEstimates) -> Floats:
    """Return the two-sided normal p-values of the pairs' absolute z-scores."""
    return 2 * ndtr(-pairs.z_scores)


def _compute_q_values(ranked: PairEstimates, variable_count: int) -> Any:
    """Return the Benjamini-Hochberg q-values over all pairs of variables, as a Series indexed by pair key.

    The values are conservative: including the pairs that are not in `ranked` could only lower them.
    """
    ranked = ranked.take(np.argsort(-ranked.z_scores))
    test_count = variable_count * (variable_count - 1) / 2
    ranks = np.arange(1, len(ranked.keys) + 1)
    adjusted = _compute_p_values(ranked) * test_count / ranks
    monotone = np.minimum.accumulate(adjusted[::-1])[::-1]
    return pd.Series(monotone.clip(max=1), ranked.keys)


def _check_sparsity(discoveries: PairEstimates, ranking_limit: int, variable_count: int) -> None:
    """Raise if every ranked pair is a discovery. Warn if the discoveries' mean degree exceeds n / log p.

    A variable cannot be regressed on more variables than there are samples, nor reliably on half as many.
    """
    discovery_count = len(discoveries.keys)
    effective_size = float(np.median(discoveries.effective_sample_sizes)) if discovery_count else 1
    mean_degree = 2 * discovery_count / variable_count
    is_at_limit = discovery_count == ranking_limit
    qualifier = "over " if is_at_limit else ""
    cause = (
        f"infer finds {qualifier}{mean_degree:.0f} discoveries for each variable, from an effective sample "
        f"size of {effective_size:.0f}. The tests need a graph that is sparse relative to the sample size, "
        "which smooth fields and common factors seldom give."
    )
    if is_at_limit:
        raise InputError(f"{cause} Use fewer variables, such as a coarser grid, or more samples.")
    if mean_degree > effective_size / np.log(max(variable_count, 3)):
        emit_warning(f"{cause} Many of the discoveries may be false.", ModelWarning)


def _make_table(
    result: Result, pairs: PairEstimates, diagonal: Floats, q_values_by_key: Any, level: float, fdr: float
) -> pd.DataFrame:
    """Return the table that `infer` documents for `pairs`. `diagonal` holds the debiased Θ_ii."""
    pairs = pairs.take(np.argsort(-pairs.z_scores, kind="stable"))
    rows, columns = np.divmod(pairs.keys, result.variables.count)
    quantile = ndtri((1 + level) / 2)
    margins = quantile * pairs.standard_errors
    with np.errstate(divide="ignore", invalid="ignore"):
        partial_correlations = (-pairs.estimates / np.sqrt(diagonal[rows] * diagonal[columns])).clip(-1, 1)
        fisher_scores = np.arctanh(partial_correlations.clip(-MAX_FISHER_CORRELATION, MAX_FISHER_CORRELATION))
        fisher_margins = quantile / np.sqrt(pairs.effective_sample_sizes)
    q_values = q_values_by_key.reindex(pairs.keys, fill_value=1.0).to_numpy()
    return pd.DataFrame(
        make_endpoint_columns(result.variables, rows, columns)
        | {
            "precision": result.precision[rows, columns] if len(rows) else np.empty(0),
            "estimate": pairs.estimates,
            "standard_error": pairs.standard_errors,
            "lower": pairs.estimates - margins,
            "upper": pairs.estimates + margins,
            "p_value": _compute_p_values(pairs),
            "q_value": q_values,
            "discovery": q_values <= fdr,
            "n_effective": pairs.effective_sample_sizes,
            "partial_correlation": partial_correlations,
            "partial_lower": np.nan_to_num(np.tanh(fisher_scores - fisher_margins), nan=-1),
            "partial_upper": np.nan_to_num(np.tanh(fisher_scores + fisher_margins), nan=1),
        }
    )


@expand_signature
def infer(
    result: ResultSource,
    data: Any = None,
    *,
    pairs: Any = None,
    level: float = 0.95,
    fdr: float = 0.05,
    **options: Unpack[DataOptions],
) -> pd.DataFrame:
    """Compute debiased estimates of the precision entries Θ_ij, with confidence intervals and p-values.

    The estimates are 2Θ - ΘSΘ, where Θ is a new adaptive-lasso fit, so they do not depend on the result's
    alpha. The method assumes a graph that is sparse relative to the sample size.

    The standard errors allow for heavy tails, sparse counts, common volatility, duplicate rows and values
    that are missing at random. They also allow for autocorrelation, unless `n_effective` is a number. With
    `halflife` or `sample_weight`, they always allow for both the weights and the autocorrelation, and a
    numeric `n_effective` is an upper bound. With `covariance=`, they assume Gaussian samples.

    Parameters
    ----------
    result : Result, str or path-like
        A result without latent factors, or the path or URL of its store.
    data : array-like of shape (n, p), DataFrame, DataArray or path-like, optional
        The samples. They are read and preprocessed as they were for `result`.
    pairs : "all" or list of pairs, optional
        The pairs of variables to report, by name or index. The default is the result's edges and every
        discovery.
    level : float, default 0.95
        The confidence level of the intervals.
    fdr : float, default 0.05
        The false discovery rate, which is controlled over all pairs, regardless of `pairs`.

    Returns
    -------
    DataFrame
        One row per pair, the most significant first. The columns are:

        - `source` and `target`, with any names or coordinates: the two variables.
        - `precision`: the entry of `result.precision`.
        - `estimate`, `standard_error`, `lower` and `upper`: the debiased estimate and its confidence
          interval, in the units of `precision`.
        - `p_value` and `q_value`: for the hypothesis Θ_ij = 0, before and after the Benjamini-Hochberg
          adjustment.
        - `discovery`: whether `q_value` is at most `fdr`.
        - `n_effective`: the number of independent Gaussian samples that would give this standard error.
        - `partial_correlation`, `partial_lower` and `partial_upper`: the debiased partial correlation and its
          confidence interval.

    Notes
    -----
    After `missing="em"` or "mean", the estimates use pairwise correlations, and a pair with too few common
    samples is not tested. After Spearman or Kendall correlations, they use normal scores.

    The function warns above n / log p discoveries per variable. It raises an error at 400 per variable, or
    fewer beyond 10,000 variables.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> samples = dcq.datasets.chain(500, 20)
    >>> table = dcq.infer(dcq.fit(samples, alpha=0.6), samples, pairs=[(0, 1), (0, 10)])
    >>> table[["source", "target", "discovery"]]
       source  target  discovery
    0       0       1       True
    1       0      10      False
    """
    result = require_no_factors(resolve_result(result), "infer")
    if not (0 < level < 1 and 0 < fdr < 1):
        raise InputError(f"level and fdr must be between 0 and 1, not {level} and {fdr}.")
    job = make_inference_job(result, data, options)
    requested_keys = _make_pair_keys(result, pairs)
    ranking_limit = _compute_ranking_limit(result.variables.count)
    diagonal_keys = np.arange(result.variables.count, dtype=np.int64) * (result.variables.count + 1)
    request = PairRequest(np.union1d(requested_keys, diagonal_keys), ranking_limit)
    with open_pipeline(job, options.get("client"), options.get("progress"), assess=False) as pipeline:
        reported, ranked = debias_pairs(pipeline, request)

    is_diagonal = np.isin(reported.keys, diagonal_keys)
    diagonal = reported.estimates[is_diagonal][np.argsort(reported.keys[is_diagonal])]
    reported = reported.take(~is_diagonal)
    modeled_count = pipeline.summary.size
    q_values = _compute_q_values(ranked, modeled_count)
    discoveries = ranked.take(np.isin(ranked.keys, q_values.index[q_values <= fdr]))
    _check_sparsity(discoveries, ranking_limit, modeled_count)
    if pairs is None:
        other_discoveries = discoveries.take(~np.isin(discoveries.keys, requested_keys))
        reported = PairEstimates.concatenate([reported, other_discoveries])
    return _make_table(result, reported, diagonal, q_values, level, fdr)
