"""The argument `noise` of `impute` and `sample`: the standard deviation of each observation's error."""

from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats, as_floats, is_lazy
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.io.aligned_data import align_data
from dcq_dask.io.containers import get_sample_labels
from dcq_dask.results.model import Model
from dcq_dask.results.queries.query import Query


def _match_samples(stds: Any, noise: Any, data: Any) -> Any:
    """Return the rows of `stds` in the order of the samples of `data`, by their labels if both have any."""
    noise_labels, data_labels = get_sample_labels(noise), get_sample_labels(data)
    if noise_labels is None or data_labels is None or noise_labels.equals(data_labels):
        return stds
    import pandas as pd

    from dcq_dask.io.dates import format_sample_labels

    noise_keys = pd.Index(format_sample_labels(noise, list(range(len(noise_labels)))))
    data_keys = pd.Index(format_sample_labels(data, list(range(len(data_labels)))))
    if noise_keys.has_duplicates or len(noise_keys) != len(stds):
        raise InputError("The sample labels of noise must equal those of the data, or else be distinct.")
    rows = noise_keys.get_indexer(data_keys)
    if (rows < 0).any():
        raise InputError(f"noise lacks these samples of the data: {format_list(data_keys[rows < 0])}.")
    return stds[rows]


def align_noise(query: Query, noise: Any) -> Any:
    """Return the standard deviations with shape (1, p), or (n, p) if they vary by sample.

    Variables that labeled `noise` omits get NaN.
    """
    variables = query.model.variables
    row_count = len(query.batch.values)
    if np.ndim(noise) == 0 and not isinstance(noise, dict):
        return np.full((1, variables.count), as_floats(noise))
    if isinstance(noise, np.ndarray) and noise.shape == (row_count, 1):
        noise = np.broadcast_to(noise, (row_count, variables.count))
    stds = align_data(noise, variables, "noise", optional=True, keep_lazy=is_lazy(query.batch.values)).values
    if len(stds) == 1:
        return as_floats(stds)
    stds = _match_samples(stds, noise, query.data)
    if len(stds) != row_count:
        raise InputError(
            f"noise must have one sample or {row_count:,}, as the data has, but has {len(stds):,}."
        )
    return stds


def compute_noise_variances(model: Model, observed: Floats, stds: Floats) -> Floats:
    """Return the variance of the error of each value in `observed`: inf if it is missing, 0 if it is exact.

    `stds` is ignored where a value is missing, and for the variables that the model excludes.
    """
    is_used = ~np.isnan(observed) & (model.labels[model.representatives] >= 0)
    model.variables.raise_if_any(
        np.asarray((is_used & ~(np.isfinite(stds) & (stds >= 0))).any(axis=0)),
        "noise must be a finite standard deviation of 0 or more for every observed value, but is not",
        "It may be NaN or omitted only where the data is missing.",
    )
    if not model.preprocessing.is_translation and (is_used & (stds > 0)).any():
        raise InputError(
            "noise must be 0 for a model of ranks or logarithms, because noise in the data's units is not "
            "additive on that scale."
        )
    return np.where(is_used, stds**2, np.where(np.isnan(observed), np.inf, 0))
