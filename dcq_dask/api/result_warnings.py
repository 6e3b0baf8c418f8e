"""Warnings about finished fits. Each is attributed to the line of user code that called the library."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dcq_dask.core.errors import ConvergenceWarning, DataWarning, ModelWarning, emit_warning, format_list
from dcq_dask.results.joint import Joint
from dcq_dask.results.result import Result
from dcq_dask.results.summary import describe_stop_reason, list_model_warnings


def warn_about_result(result: Result) -> Result:
    """Warn about the variables, convergence, alpha selection and model quality of `result`, and return it."""
    warn_about_variables(result)
    warn_if_unconverged(result)
    warn_if_at_limit(result)
    for message in list_model_warnings(result):
        emit_warning(message, ModelWarning)
    return result


def warn_about_joint(joint: Joint, check_quality: bool = True) -> Joint:
    """Warn about the variables of each group and about convergence, and return `joint`.

    With `check_quality`, also say why selected graphs are empty, or emit the first group's model warning.
    """
    for label, result in joint.items():
        warn_about_variables(result, f"In the group {label}: ")
    warn_if_unconverged(joint.first_result, joint.target)
    if (
        check_quality
        and joint.selection.rule != "given"
        and not any(result.n_edges for result in joint.values())
    ):
        emit_warning(f"The graphs have no edges: alpha and beta are {joint.selection.reason}.", ModelWarning)
    elif check_quality:
        for label, result in joint.items():
            messages = list_model_warnings(result)
            if messages:
                emit_warning(f"In the group {label}: {messages[0]}", ModelWarning)
                break
    return joint


def warn_about_outcomes(outcomes: Mapping[Any, Result | Exception]) -> None:
    """Emit one warning per kind of problem in the outcomes of `fit_many`, listing the affected keys."""
    results = {key: outcome for key, outcome in outcomes.items() if isinstance(outcome, Result)}
    failed_keys = [key for key in outcomes if key not in results]
    if failed_keys:
        first_error = outcomes[failed_keys[0]]
        emit_warning(f"These fits failed: {format_list(failed_keys)}. The first: {first_error}", DataWarning)
    unconverged_keys = [key for key, result in results.items() if not result.converged]
    if unconverged_keys:
        reason = describe_stop_reason(results[unconverged_keys[0]])
        message = f"These fits did not converge: {format_list(unconverged_keys)}. The first: {reason}."
        emit_warning(message, ConvergenceWarning)
    exclusion_keys = [key for key, result in results.items() if len(result.excluded)]
    if exclusion_keys:
        emit_warning(f"These fits have excluded variables: {format_list(exclusion_keys)}.", DataWarning)
    low_quality_keys = [key for key, result in results.items() if list_model_warnings(result)]
    if low_quality_keys:
        first_warning = list_model_warnings(results[low_quality_keys[0]])[0]
        message = f"These models could mislead: {format_list(low_quality_keys)}. The first: {first_warning}"
        emit_warning(message, ModelWarning)


def warn_if_at_limit(result: Result) -> None:
    """Warn if a bound or an unconverged candidate limited the selection of alpha."""
    selection = result.selection
    if selection and selection.at_limit:
        emit_warning(f"Alpha {selection.alpha:.4g} is {selection.reason}.", DataWarning)


def _describe_excluded_variables(result: Result) -> list[str]:
    """Return one sentence for each reason that variables were excluded: constant, missing or merged."""
    variables = result.variables
    merged = result.merged[:, 0]
    excluded = np.setdiff1d(result.excluded, merged) if len(merged) else result.excluded
    if result.settings.most_variable:  # On a grid, the cells that were not selected count as missing.
        excluded = excluded[~np.isnan(result.means[excluded])]
    is_missing = np.isnan(result.means[excluded])
    sentences = []
    for reason, indices in (("constant", excluded[~is_missing]), ("wholly missing", excluded[is_missing])):
        if len(indices):
            sentences.append(
                f"Excluded {len(indices):,} {reason} variables: {variables.format_labels(indices)}."
            )
    if len(merged):
        sentences.append(
            f"{len(merged):,} cells repeat another cell at the same location, as along a pole's row, and are "
            f"merged with it: {variables.format_labels(merged)}."
        )
    return sentences


def _describe_duplicate_variables(result: Result) -> list[str]:
    """Return sentences about the variables that duplicate another variable and were not merged with it."""
    if result.copies is None:
        return []
    duplicates = result.copies[~np.isin(result.copies[:, 0], result.merged[:, 0])]
    if not len(duplicates):
        return []
    format_label = result.variables.format_label
    pairs = (f"{format_label(duplicate)} of {format_label(original)}" for duplicate, original in duplicates)
    return [
        f"{len(duplicates):,} variables are copies of others, up to sign and scale: {format_list(pairs, 4)}.",
        "With two samples, every variable is a copy."
        if result.n_samples == 2
        else "Their edges are uninformative.",
    ]


def warn_about_variables(result: Result, prefix: str = "") -> None:
    """Emit one `DataWarning`, starting with `prefix`, that names any excluded or duplicate variables."""
    sentences = _describe_excluded_variables(result) + _describe_duplicate_variables(result)
    if sentences:
        emit_warning(prefix + " ".join(sentences), DataWarning)


def warn_if_unconverged(result: Result, target: float | None = None) -> None:
    """Warn if `result` did not converge. `target` overrides its target gap, as a joint fit requires."""
    if result.converged:
        return
    target = target or result.target
    reason = describe_stop_reason(result)
    if result.gap > target:
        message = (
            f"The fit did not converge: {reason}. The duality gap reached is {result.gap:.3g}, and the "
            f"target was {target:.3g}."
        )
    else:
        message = f"The last fit is certified, but the job stopped early: {reason}."
    emit_warning(message, ConvergenceWarning)
