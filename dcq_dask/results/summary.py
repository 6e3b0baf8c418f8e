"""The summary rows and the warnings that describe a result, for a terminal, a notebook or a report."""

import html

import numpy as np

from dcq_dask.core.errors import format_list
from dcq_dask.core.variables import Variables
from dcq_dask.covariance.ordinal import MAX_LEVELS
from dcq_dask.results.model import Model
from dcq_dask.results.quality import Quality
from dcq_dask.results.selection import Selection

# The leading mode of a table is reported as a common factor if it exceeds this fraction of the total variance
# after the subtraction of sampling noise, and the table has at least this many variables.
COMMON_FACTOR_MIN_FRACTION = 1 / 3
COMMON_FACTOR_MIN_VARIABLES = 50
_EMPTY_GRAPH_HINTS = {
    "ebic": "No edges improve the likelihood by as much as EBIC charges for them, which is common with few "
    "samples. Use a smaller ebic_gamma, or omit alpha.",
    "cv": "No graph predicted held-out samples better than independent variables do.",
    "stars": "Every graph with edges varied too much between subsamples. Allow a larger instability, or omit "
    "alpha.",
}


def _get_selection_rule(result: Model) -> str | None:
    return result.selection.rule if result.selection else None


def _describe_quality(result: Model, quality: Quality) -> str:
    """Return the "Model" row: the explained variance of the leading mode, and whether edges are false."""
    if quality.leading_noise > 0.8:
        text = "the data's leading mode is no stronger than that of noise"
    else:
        text = f"explains {quality.leading_variance:.0%} of the variance of the data's leading mode"
    if quality.has_mostly_false_edges:
        text += "; most of the edges are false"
    return text


def is_tuned_for_prediction(result: Model) -> bool:
    """Return whether `result` has edges that were selected for their likelihood, and not pruned since."""
    return (
        bool(result.n_edges)
        and _get_selection_rule(result) in ("default", "cv")
        and not (result.edge_weights and result.edge_weights.forbids_unlisted)
    )


def make_weighting_row(selection: Selection | None) -> dict[str, str]:
    """Return the summary row for the weighting, or no row if it is uniform and was not selected."""
    if not selection or (selection.weighting == "uniform" and not selection.weighting_curve):
        return {}
    text = "uniform"
    if selection.weighting != "uniform":
        text = "by correlation"
        if selection.weighting_distance:
            text += f" and distance (weighting_distance {selection.weighting_distance:g})"
        text += f", with min_weight {selection.min_weight:g}"
    if selection.weighting_curve:
        text += ", selected by held-out likelihood"
    return {"Weighting": text}


def _explain_empty_graph(selection: Selection, rank: int) -> str:
    """Return the warning for a selection rule that chose no edges, in a model with `rank` hidden factors."""
    if rank:
        return (
            f"The graph has no edges, because hidden factors (rank {rank}) explain the correlations. For "
            "fewer factors and more edges, pass a larger number as latent."
        )
    message = f"The graph has no edges: alpha {selection.alpha:.4g} is {selection.reason}."
    return " ".join(filter(None, [message, _EMPTY_GRAPH_HINTS.get(selection.rule)]))


def _get_leading_mode_hint(result: Model) -> str:
    """Return the advice for a model that understates the variance of the leading mode."""
    rule = _get_selection_rule(result)
    if result.from_covariance and not result.n_samples:
        return "Give n_samples (--n-samples) and omit alpha, or use a smaller alpha."
    if result.settings.adaptive:
        return "adaptive=True prunes the weak edges that carry this mode. Omit it if the covariance matters."
    if rule == "joint":
        return "Use a smaller alpha and beta."
    if rule == "default":
        return "Model it as a hidden factor, with latent='auto' (--latent auto), or use a smaller alpha."
    return "Omit alpha to select it automatically, or use a smaller alpha."


def _format_false_edge_warning(result: Model) -> str:
    """Return the warning for a model in which most edges are estimated to be false."""
    sample_count = result.n_effective or result.n_samples or 0
    if sample_count < 10:
        return f"Most of the edges are false: {sample_count:.0f} samples are too few for a graph."
    rule = _get_selection_rule(result)
    sentences = ["Most of the edges are false: sampling noise alone would give nearly as many."]
    if rule == "joint":
        sentences.append("Use a larger alpha.")
        return " ".join(sentences)
    if rule != "default":
        sentences.append("Omit alpha to select it automatically, or use a larger alpha.")
    sentences.append("adaptive=True (--adaptive) prunes weak edges, and `infer` tests each edge.")
    return " ".join(sentences)


def _has_unmodeled_common_factor(result: Model, quality: Quality) -> bool:
    """Return whether a table has a dominant leading mode that `latent` could model but does not."""
    if result.settings.latent or _get_selection_rule(result) == "joint":
        return False
    is_wide_table = not result.variables.grid and result.variables.count >= COMMON_FACTOR_MIN_VARIABLES
    signal_fraction = quality.leading_fraction * (1 - quality.leading_noise)
    return is_wide_table and signal_fraction > COMMON_FACTOR_MIN_FRACTION


def list_model_warnings(result: Model) -> list[str]:
    """Return one message, with advice, for each way in which a converged model could mislead its user."""
    quality = result.quality
    selection = result.selection
    if not quality or not result.converged or result.n_modelled < 2:
        return []
    if selection and selection.rule not in ("given", "joint") and not result.n_edges:
        return [_explain_empty_graph(selection, result.rank)]
    messages = []
    if quality.has_mostly_false_edges:
        messages.append(_format_false_edge_warning(result))
    if quality.understates_leading_mode:
        messages.append(
            f"The model explains {quality.leading_variance:.0%} of the variance of the data's leading mode, "
            f"so it understates the covariances. {_get_leading_mode_hint(result)}"
        )
    if _has_unmodeled_common_factor(result, quality):
        messages.append(
            f"One common factor, such as a market or a batch, explains {quality.leading_fraction:.0%} of the "
            "variance, and induces many of the edges. For the edges that are conditional on this factor, "
            "pass latent='auto' (--latent auto)."
        )
    return messages


def describe_stop_reason(result: Model) -> str:
    """Return a clause that explains the `status` of a fit that did not converge."""
    if result.status == "stalled" and result.settings.missing == "em" and np.isfinite(result.gap):
        return (
            "further EM steps would inflate the variance of a variable that has few observed values. Remove "
            "such variables, or use a larger tol"
        )
    has_fixed_graph = result.edge_weights and result.edge_weights.forbids_unlisted
    if result.status == "stalled" and has_fixed_graph and not result.alpha:
        return (
            "without a penalty, some variables are so nearly collinear with their neighbors that the optimum "
            "cannot be found in float64. `adaptive` removes most of the shrinkage and avoids this"
        )
    return {
        "max_iter": f"it reached max_iter={result.settings.max_iter}",
        "time_limit": f"it reached time_limit={result.settings.time_limit}",
        "memory_limit": "it outgrew the memory of the remaining workers; add workers or memory",
        "stalled": "it stopped making progress, which a larger tol or alpha may avoid",
    }[result.status]


def _describe_alpha(result: Model) -> str:
    """Return the "Alpha" row: the penalty, why it was selected, and any adaptive second stage."""
    if np.ndim(result.alpha):
        return "a matrix"
    selection = result.selection
    text = f"{result.alpha:g}"
    if selection and selection.reason != "as given":
        text += f", {selection.reason}"
    if selection and selection.second_alpha:
        text += f"; then adaptive, at {selection.second_alpha:.3g}"
    return text


def _describe_samples(result: Model) -> str:
    """Return the "Samples" row: their number, some of their labels, and the effective sample size."""
    if not result.n_samples:
        return "not given"
    text = f"{result.n_samples:,}"
    if result.as_read.samples:
        text += f" ({result.as_read.samples})"
    if result.n_effective:
        text += f", effective sample size {result.n_effective:,.0f}"
    return text


def describe_variables(variables: Variables) -> str:
    """Return the number of variables, with the shape of their grid or their first few names."""
    text = f"{variables.count:,}"
    if variables.fields:
        descriptions = (f"{name}, {describe_variables(field)}" for name, field in variables.fields.items())
        return f"{text}: {'; '.join(descriptions)}"
    if variables.image:
        text += " in a volume of " + " x ".join(map(str, variables.image.shape))
    elif variables.grid:
        text += " on a grid of " + " x ".join(map(str, variables.grid.values()))
    names = variables.coordinates.get("name", np.empty(0))
    if len(names):
        first_names = ", ".join(map(str, names[:3].tolist()))
        ellipsis = ", ..." if len(names) > 3 else ""
        return f"{text} ({first_names}{ellipsis})"
    return f"{text}, from {variables.format_label(0)}" if variables.grid else text


def _describe_exclusions(result: Model) -> str:
    """Return the "Set aside" row: what the reader dropped, and the excluded variables by cause."""
    is_missing = np.isnan(result.means[result.excluded])
    is_merged = np.isin(result.excluded, result.merged[:, 0])
    masks_by_cause = {"constant": ~is_missing & ~is_merged, "repeated cells": is_merged}
    if not result.settings.most_variable:
        masks_by_cause["wholly missing"] = is_missing
    descriptions = list(result.as_read.set_aside)
    for cause, mask in masks_by_cause.items():
        indices = result.excluded[mask]
        if len(indices):
            example = result.variables.format_label(indices[0])
            descriptions.append(f"{len(indices):,} {cause}, such as {example}")
    return "; ".join(descriptions)


def _describe_preprocessing(result: Model) -> str:
    """Return the "Prepared" row: the enabled preprocessing steps, in the order in which they apply."""
    settings = result.settings
    steps = {
        f"lags {format_list(settings.lags or ())}": settings.lags,
        "each sample's depth removed (normalization='depth')": settings.normalization == "depth",
        "centered log-ratios (normalization='clr')": settings.normalization == "clr",
        "log(1 + x)": settings.log1p and not settings.is_normalized,
        "log returns": settings.log_returns,
        f"{settings.anomalies} anomalies": settings.anomalies,
        "linear trend removed": settings.detrend,
        f"effects of {result.confounding} removed": result.confounding,
        f"missing={settings.missing!r}": settings.missing != "error",
        f"weighted by {result.as_read.weights or 'sample_weight'}": result.as_read.weights is not None,
        f"weights with a half-life of {settings.halflife or 0:g} samples": settings.halflife,
        f"{settings.correlation} correlations": settings.correlation != "pearson",
    }
    return "; ".join(description for description, is_enabled in steps.items() if is_enabled)


def _describe_ordinal_columns(result: Model) -> str:
    """Return the "Ordinal" row: the columns with few levels, and how they were correlated."""
    indices = np.array(result.as_read.ordinal, int)
    text = f"{len(indices):,} of the variables have at most {MAX_LEVELS} levels: "
    text += result.variables.format_labels(indices)
    if result.settings.correlation == "polychoric":
        return f"{text}. They are modeled by latent normal variables"
    return (
        f"{text}. If they are ordered categories, their edges are understated and some others are false: "
        "pass correlation='polychoric' (--correlation polychoric)"
    )


def make_gap_row(gap: float, target: float) -> dict[str, str]:
    """Return the summary row for a duality gap, which is infinite if the solver has no certificate."""
    if np.isinf(gap):
        return {"Gap": f"no bound was reached (target {target:.2e})"}
    return {"Proven gap": f"{gap:.2e} (target {target:.2e})"}


def summarize_result(result: Model) -> dict[str, str]:
    """Return the text of each summary row by its label, in display order.

    The objective is omitted if it would need a Cholesky factorization.
    """
    rows = {"Variables": describe_variables(result.variables)}
    if len(result.excluded):
        rows["Variables"] += f", of which {len(result.excluded):,} are excluded"
    rows["Samples"] = _describe_samples(result)
    if exclusions := _describe_exclusions(result):
        rows["Set aside"] = exclusions
    if preprocessing := _describe_preprocessing(result):
        rows["Prepared"] = preprocessing
    if result.as_read.ordinal:
        rows["Ordinal"] = _describe_ordinal_columns(result)
    if result.quantiles is not None:
        rows["Scale"] = (
            "precision is that of the normal scores; apply_precision and variance_of use the data's units"
        )
    rows["Alpha"] = _describe_alpha(result)
    rows |= make_weighting_row(result.selection)
    if result.settings.latent:
        rows["Factors"] = f"{result.rank}, at mu {result.settings.latent:g}"
    if result.selection and result.selection.latent:
        rows["Factors"] += f", chosen by {result.selection.latent_measure}"
    rows["Blocks"] = f"{result.labels.max() + 1:,}"
    rows["Edges"] = f"{result.n_edges:,} (mean degree {result.mean_degree:.1f})"
    if is_tuned_for_prediction(result):
        rows["Graph"] = (
            "tuned for prediction, so many edges may be false; for the graph, use adaptive=True or infer"
        )
    if result.settings.lags:
        rows["Lags"] = (
            "a lagged edge does not show that one variable leads another; for that, use infer_lagged"
        )
    if result.quality:
        rows["Model"] = _describe_quality(result, result.quality)
    if not len(result.unfactored):
        rows["Objective"] = f"{result.objective:.6f}"
    rows |= make_gap_row(result.gap, result.target)
    rows["Converged"] = "yes" if result.converged else f"no ({result.status})"
    rows["Time"] = f"{result.history[-1].seconds:.1f} s"
    return rows


def format_text_table(rows: dict[str, str]) -> str:
    """Return summary rows as plain text, with the labels in a column of 11 characters."""
    return "\n".join(f"{name:<11} {value}" for name, value in rows.items())


def format_html_table(rows: dict[str, str]) -> str:
    """Return summary rows as an HTML table. The values are escaped, as they can contain the user's labels."""
    cell_style = "text-align:left;vertical-align:top;padding:2px 16px 2px 0"
    html_rows = (
        f'<tr><th style="{cell_style};white-space:nowrap">{name}</th>'
        f'<td style="{cell_style}">{html.escape(value)}</td></tr>'
        for name, value in rows.items()
    )
    return f"<table>{''.join(html_rows)}</table>"
