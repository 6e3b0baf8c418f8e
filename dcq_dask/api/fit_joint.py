"""`fit_joint`: estimate the networks of several groups of samples jointly."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

from dcq_dask.api.execution_context import lock_store, open_monitored_executor
from dcq_dask.api.group_jobs import make_group_jobs
from dcq_dask.api.result_warnings import warn_about_joint
from dcq_dask.core.arrays import is_instance
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.option_schema import expand_signature
from dcq_dask.core.options import GroupsOptions
from dcq_dask.core.validation import check_choice, check_positive, make_positive_check
from dcq_dask.drivers.joint import JointFitDriver
from dcq_dask.drivers.run import run_driver
from dcq_dask.io.containers import is_default_index
from dcq_dask.pipeline.stages import FitPipeline
from dcq_dask.pipeline.weighting_settings import check_weighting_options
from dcq_dask.results.joint import Joint, Terms

_check_nonnegative = make_positive_check(0.0)


def _align_group_weights(weights: Any, labels: list[Any]) -> tuple[float, ...]:
    """Return the group weights in the order of `labels`. A mapping or Series is aligned by label."""
    if weights is None:
        return (1.0,) * len(labels)
    if is_instance(weights, "xarray", "DataArray"):
        weights = weights.to_series()
    label_strings = set(map(str, labels))
    labels_are_positions = label_strings == set(map(str, range(len(labels))))
    is_positional = is_default_index(getattr(weights, "index", None)) and not labels_are_positions
    if isinstance(weights, Mapping) or (is_instance(weights, "pandas", "Series") and not is_positional):
        weights_by_label = {str(label): weight for label, weight in weights.items()}
        if len(weights_by_label) != len(weights) or weights_by_label.keys() != label_strings:
            raise InputError(
                f"weights must have one number for each of the groups {format_list(labels)}, but its labels "
                f"are {format_list(weights_by_label)}."
            )
        weights = [weights_by_label[str(label)] for label in labels]
    weights = list(weights)
    if len(weights) != len(labels):
        raise InputError(f"weights must have one number for each of the groups {format_list(labels)}.")
    return tuple(check_positive("Each of the weights", weight) for weight in weights)


def fit_joint_without_warnings(
    data: Any, groups: Any, alpha: Any, beta: Any, penalty: str, weights: Any, options: GroupsOptions
) -> Joint:
    """Run `fit_joint` without warning about the result."""
    check_choice("penalty", penalty, ("group", "fused"))
    if alpha is not None:
        alpha = _check_nonnegative("alpha", alpha)
    if beta is not None:
        beta = _check_nonnegative("beta", beta)
    if options.get("solver") == "quic" or options.get("refine") in ("divided", "spread"):
        raise InputError(
            "A joint fit is refined by sweeps, in a single task for each component. It does not support "
            "solver='quic', refine='divided' or refine='spread'."
        )
    grouped = make_group_jobs(data, groups, options)
    jobs = grouped.jobs
    # The driver replaces the zero penalties with `alpha` and `beta`, or with the values that it selects.
    terms = Terms(0.0, 0.0, penalty, _align_group_weights(weights, list(jobs)))
    first_job = next(iter(jobs.values()))
    check_weighting_options(first_job.settings, first_job.variables, is_selected=alpha is None)
    combined_job = replace(
        first_job,
        label=f"a joint fit of {len(jobs)} groups",
        n_samples=sum(len(job.values) for job in jobs.values()),
        is_multi_group=True,
    )
    with (
        lock_store(options) as store,
        open_monitored_executor(
            combined_job, options.get("client"), options.get("progress"), store, ends_with_solve=True
        ) as executor,
    ):
        pipelines = {label: FitPipeline.from_job(job, executor, store) for label, job in jobs.items()}
        return run_driver(JointFitDriver(pipelines, terms, alpha, beta, grouped.uses_log_returns))


@expand_signature
def fit_joint(
    data: Any,
    groups: Any = None,
    alpha: float | None = None,
    beta: float | None = None,
    *,
    penalty: str = "group",
    weights: Any = None,
    **options: Unpack[GroupsOptions],
) -> Joint:
    """Estimate one sparse precision matrix per group of samples, with a penalty that couples the groups.

    The estimates Θ_k minimize

        Σ_k w_k (-log det Θ_k + tr S_kΘ_k) + alpha Σ_k Σ_{i≠j} |Θ_k,ij| + beta P,

    where S_k is the covariance of group k. Each group is preprocessed and standardized separately.

    Parameters
    ----------
    data : array-like of shape (n, p), DataFrame, DataArray, path-like, dict or list
        The samples, in any form that `fit` accepts. Without `groups`, a dict or a list of data sets or files,
        one per group, whose variables are aligned by label.
    groups : array-like of shape (n,) or str, optional
        The group label of each sample, or the name of a column of labels. For dated samples, also "season",
        "month", "year", or windows of years or months such as "window:5y" and "window:6m". "window:100" makes
        windows of 100 samples.
    alpha : float, optional
        The penalty on each off-diagonal entry. By default it is selected by held-out likelihood.
    beta : float, optional
        The weight of the coupling penalty P; 0 gives separate fits. By default it is selected by held-out
        likelihood.
    penalty : {"group", "fused"}, default "group"
        With "group", P = Σ_{i≠j} sqrt(Σ_k Θ_k,ij²), which favors the same edges in all groups. With "fused",
        P = Σ_k Σ_{i≠j} |Θ_k+1,ij - Θ_k,ij|, which favors the same values in consecutive groups.
    weights : array-like of shape (n_groups,), mapping or Series, optional
        The positive weights w_k, in the order of the groups or by label. By default all are 1.

    Returns
    -------
    Joint
        A mapping from each group label to its `Result`, with the joint `objective`, `gap` and `converged`.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> joint = dcq.fit_joint(dcq.datasets.chain(600, 20), "window:300", alpha=0.45, beta=0.2)
    >>> list(joint), joint.converged, int(joint.edges().shared.sum())
    (['0:299', '300:599'], True, 19)
    """
    return warn_about_joint(fit_joint_without_warnings(data, groups, alpha, beta, penalty, weights, options))
