"""Convert the `data` and `groups` arguments of `fit_joint` and `compare` to one `Job` per group."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dcq_dask.api.job_builder import make_job
from dcq_dask.core.arrays import Indices
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.options import Settings
from dcq_dask.core.validation import reject_misspelled_labels
from dcq_dask.covariance.registry import is_sample_product
from dcq_dask.io.alignment import match_variables
from dcq_dask.io.containers import get_row_index, is_default_index
from dcq_dask.io.dates import parse_sample_dates
from dcq_dask.io.read import resolve_files
from dcq_dask.io.request import ReadRequest
from dcq_dask.io.row_alignment import align_labels
from dcq_dask.io.samples import read_source
from dcq_dask.pipeline.job import Job
from dcq_dask.preprocessing.pipeline import count_dropped_rows

SEASONS = np.array(["DJF", "MAM", "JJA", "SON"])
MIN_GROUP_SAMPLES = 3
# Captures the length and the unit: "y" for years, "m" for months, or "" for samples.
_WINDOW_PATTERN = re.compile(r"window[:=] *([1-9]\d*) *(y|m|)[a-z]*", re.IGNORECASE)


class GroupedJobs(NamedTuple):
    """The job of each group, and the position of its samples in the input."""

    jobs: dict[Any, Job]  # By group label. Log returns, if requested, have already been computed.
    row_indices: list[Indices]  # For each group, the indices of its rows among all samples.
    uses_log_returns: bool
    columns: dict[str, Indices]  # The values of the requested extra columns, by name.
    sample_labels: Any  # An array or a table with one row for each input row, and its label if it has one.


def _normalize_label(value: Any) -> Any:
    """Convert a group label to an int, float or str, so that a store can serialize it."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int | float | str) else str(value)


def _make_categorical(labels: Any, ordered_names: Any) -> Any:
    """Return `labels` as a Categorical whose categories are the `ordered_names` that occur, in that order."""
    used_names = ordered_names[np.isin(ordered_names, labels)]
    return pd.Categorical(labels, pd.unique(used_names))


def _label_by_window(data: Any, sample_count: int, length: int, unit: str) -> Any:
    """Label each sample "first:last" by its window of `length` years ("y"), months ("m") or samples ("").

    A last window with fewer than half the samples of the previous window is merged into it.
    """
    if unit:
        dates = parse_sample_dates(data, "groups")
        years = np.asarray(dates.year)
        times = years if unit == "y" else 12 * years + np.asarray(dates.month)
        time_names = np.asarray(dates.strftime("%Y" if unit == "y" else "%Y-%m"), str)
    else:
        times = np.arange(sample_count)
        time_names = times.astype(str)
    order = np.argsort(times, kind="stable")
    window_indices = (times[order] - times.min()) // length
    window_sizes = np.bincount(window_indices)
    if len(window_sizes) > 1 and 2 * window_sizes[-1] < window_sizes[-2]:
        window_indices = np.minimum(window_indices, len(window_sizes) - 2)
    first_rows = order[np.searchsorted(window_indices, window_indices, "left")]
    last_rows = order[np.searchsorted(window_indices, window_indices, "right") - 1]
    sorted_labels = np.char.add(np.char.add(time_names[first_rows], ":"), time_names[last_rows])
    return _make_categorical(sorted_labels[np.argsort(order)], sorted_labels)


def _label_by_rule(data: Any, sample_count: int, rule: str) -> Any:
    """Label the samples by "season", "month", "year" or "window:...". Other rules give None."""
    if rule == "season":
        months = np.asarray(parse_sample_dates(data, "groups").month)
        return _make_categorical(SEASONS[months % 12 // 3], SEASONS)
    if rule in ("month", "year"):
        return np.asarray(getattr(parse_sample_dates(data, "groups"), rule))
    match = _WINDOW_PATTERN.fullmatch(rule)
    if not match:
        return None
    return _label_by_window(data, sample_count, int(match[1]), match[2].lower())


def _categorize_labels(labels: Any) -> Any:
    """Convert a Series of group labels to a Categorical, and reject blank or misspelled labels.

    Existing categories keep their order. Otherwise numbers and dates are sorted, and strings are ordered by
    first occurrence.
    """
    is_blank = (labels.isna() | (labels.astype(str) == "")).to_numpy()
    if is_blank.any():
        raise InputError(
            f"These samples have no group: {format_list(np.flatnonzero(is_blank))}. Label them in groups, or "
            "remove them."
        )
    reject_misspelled_labels(labels, "groups")
    if labels.dtype == "category":
        return labels.cat.remove_unused_categories().array
    return pd.Categorical(labels, None if labels.dtype.kind in "biufM" else labels.unique())


def _align_variables(job: Job, first_job: Job, label: Any) -> Job:
    """Return `job` with its variables in the order of `first_job`'s. Scalar coordinates may differ."""
    variables = replace(first_job.variables, scalars=job.variables.scalars)
    match = match_variables(job.variables, variables, f"the group {label}")
    values = job.values if match.is_identity else job.values[:, match.source_indices]
    return replace(job, values=values, variables=variables)


def _label_datasets(data: Any) -> Mapping[Any, Any]:
    """Return the data sets by group label: a dict key, a file stem (or path, if not unique) or an index."""
    if isinstance(data, Mapping):
        return data
    files = resolve_files(data)
    if files:
        stems = [Path(file).name.partition(".")[0] for file in files]
        labels = stems if len(set(stems)) == len(files) else files
        return dict(zip(labels, files, strict=True))
    if isinstance(data, list | tuple) and all(np.ndim(dataset) > 1 for dataset in data):
        return dict(enumerate(data))
    raise InputError("Pass the group of each sample as groups=, or pass a dict of data sets as data.")


def _make_jobs_from_datasets(data: Any, options: Mapping[str, Any]) -> GroupedJobs:
    """Make one job for each data set in `data`, with the variables aligned to those of the first."""
    jobs = {}
    row_labels = []  # For each data set, its pandas Index, or None if its rows have no labels.
    for label, source in _label_datasets(data).items():
        settings = Settings(**options)
        loaded = read_source(source, options, ReadRequest(settings))
        job = make_job(source, 1.0, options, loaded=loaded, is_group=True)
        jobs[_normalize_label(label)] = job.apply_log_returns()
        index = get_row_index(loaded.data)
        is_labeled = index is not None and not is_default_index(index)
        row_labels.append(index[count_dropped_rows(settings) :] if is_labeled else None)
    if jobs:
        first_job = next(iter(jobs.values()))
        sources = tuple(source for job in jobs.values() for source in job.sources)
        jobs = {
            label: replace(_align_variables(job, first_job, label), sources=sources)
            for label, job in jobs.items()
        }
    stops = np.cumsum([len(job.values) for job in jobs.values()], dtype=int)
    row_count = stops.max(initial=0)
    row_indices = np.split(np.arange(row_count), stops[:-1])
    sample_labels = np.empty((row_count, 0))
    if row_labels and all(index is not None for index in row_labels):
        sample_labels = pd.concat([pd.DataFrame(index=index) for index in row_labels])
    return GroupedJobs(jobs, row_indices, bool(options.get("log_returns")), {}, sample_labels)


def _make_jobs_from_labels(
    source: Any, groups: Any, options: Mapping[str, Any], extra_columns: list[str]
) -> GroupedJobs:
    """Split one data set by `groups`: labels, a column name or a rule. A column overrides a rule."""
    name = groups if isinstance(groups, str) else None
    is_rule = name is not None and (name in ("season", "month", "year") or _WINDOW_PATTERN.fullmatch(name))
    required_columns = [name, *extra_columns] if name and not is_rule else extra_columns
    optional_columns = [name] if name else []
    request = ReadRequest(Settings(**options))
    loaded = read_source(source, options, request, required_columns, optional_columns)
    job = make_job(source, 1.0, options, loaded=loaded, is_group=True)
    input_row_count = len(job.values)
    if name is None:
        labels = groups
    elif name in loaded.columns:
        labels = loaded.columns[name]
    else:
        labels = _label_by_rule(loaded.data, input_row_count, name)
    labels = align_labels(labels, loaded.data, "groups", count_dropped_rows(job.settings))
    categorical = _categorize_labels(labels)

    job = job.apply_log_returns()
    dropped_row_count = input_row_count - len(job.values)
    row_indices = [np.flatnonzero(categorical.codes == code) for code in range(len(categorical.categories))]
    jobs = {
        _normalize_label(label): job.select_rows(rows)
        for label, rows in zip(categorical.categories, row_indices, strict=True)
    }
    columns = {column: np.asarray(loaded.columns[column])[dropped_row_count:] for column in extra_columns}
    return GroupedJobs(jobs, row_indices, dropped_row_count > 0, columns, loaded.data)


def make_group_jobs(
    data: Any, groups: Any, options: Mapping[str, Any], extra_columns: list[str] | None = None
) -> GroupedJobs:
    """Validate the arguments of `fit_joint` or `compare`, read the input, and return one job per group.

    `extra_columns` names columns of the input that are returned in `GroupedJobs.columns` and not modeled.
    """
    if options.get("missing") == "em" or not is_sample_product(Settings(**options)):
        raise InputError(
            "With groups, missing must be 'error', 'mean' or 'drop', and correlation must be 'pearson' or "
            "'normal-scores'."
        )
    if groups is None and options.get("most_variable"):
        raise InputError(
            "most_variable would select different variables in each data set. Pass a single data set and "
            "groups=."
        )
    if groups is None and extra_columns:
        raise InputError(f"The column name {format_list(extra_columns)} needs a single data set and groups=.")
    if groups is None:
        grouped = _make_jobs_from_datasets(data, options)
    else:
        grouped = _make_jobs_from_labels(data, groups, options, extra_columns or [])
    if len(grouped.jobs) < 2:
        raise InputError(
            f"There must be two groups or more, but the groups are: {format_list(grouped.jobs) or 'none'}."
        )
    normalizations = {label: job.settings.normalization for label, job in grouped.jobs.items()}
    if len(set(normalizations.values())) > 1:
        raise InputError(
            f"normalization='auto' differs between the groups: {normalizations}. Pass one for all of them."
        )
    small_groups = [label for label, job in grouped.jobs.items() if len(job.values) < MIN_GROUP_SAMPLES]
    if small_groups:
        raise InputError(
            f"Each group needs {MIN_GROUP_SAMPLES} samples or more, but these groups have fewer: "
            f"{format_list(small_groups)}."
        )
    return grouped
