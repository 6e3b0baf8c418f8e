"""Render the report's prose and tables as HTML: the input, the findings, and the solver's summary."""

from html import escape
from pathlib import PurePath

import numpy as np
from scipy.sparse.csgraph import connected_components

from dcq_dask import __version__
from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import format_list
from dcq_dask.results.summary import describe_stop_reason, list_model_warnings
from dcq_dask.viz.report.graph import ReportGraph

MAX_TABLE_ROWS = 10
MAX_WARNINGS = 4
_INPUT_ROW_LABELS = ("Variables", "Samples", "Groups", "Set aside", "Prepared", "Ordinal")  # Summary keys.


def _render_paragraphs(*texts: str, css_class: str = "") -> str:
    """Return one escaped paragraph for each text that is not empty."""
    return "".join(f'<p class="{css_class}">{escape(text)}</p>' for text in texts if text)


def _render_summary_table(rows: dict[str, str]) -> str:
    """Return a table of escaped labels and values, without the rows whose value is empty."""
    lines = (
        f"<tr><th>{escape(label)}</th><td>{escape(value)}</td></tr>" for label, value in rows.items() if value
    )
    return f'<table class="summary">{"".join(lines)}</table>'


def _render_table(title: str, headers: list[str], rows: list[list[str]]) -> str:
    """Return a titled table, or an empty string if there are no `rows`. All arguments must be valid HTML."""
    if not rows:
        return ""
    lines = ["".join(f"<th>{header}</th>" for header in headers)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    return f'<div><h3>{title}</h3><table class="list"><tr>{"</tr><tr>".join(lines)}</tr></table></div>'


def _render_variable_button(graph: ReportGraph, index: int) -> str:
    return f'<button class="variable" data-index="{index}">{escape(graph.format_label(index))}</button>'


def _select_top_k(values: Floats, k: int) -> Indices:
    """Return the indices of at most `k` positive values, largest first."""
    order = np.argsort(-values, kind="stable")[:k]
    return order[values[order] > 0]


def _render_convergence_alert(graph: ReportGraph) -> str:
    if graph.fit.converged:
        return ""
    reason = describe_stop_reason(graph.first_result)
    text = f"This fit did not converge: {reason}. Its edges may not be the optimum's."
    return f'<p class="alert" role="alert">{escape(text)}</p>'


def _describe_network(graph: ReportGraph) -> str:
    """Return sentences on the edge count, the mean degree and the connected components."""
    variable_count = int(graph.is_modeled.sum())
    edge_count = len(graph.strengths)
    if not edge_count:
        return f"The model finds no edges among the {variable_count:,} variables."
    component_labels = connected_components(graph.adjacency, directed=False)[1]
    component_sizes = np.bincount(component_labels[graph.is_modeled])
    text = f"The model finds {edge_count:,} edges among {variable_count:,} variables, "
    text += f"{2 * edge_count / variable_count:.1f} for each on average. "
    if component_sizes.max() == variable_count:
        return text + "They join all the variables in one connected network."
    smaller_count = (component_sizes > 1).sum() - 1
    isolated_count = (component_sizes == 1).sum()
    text += f"The largest connected part has {component_sizes.max():,} variables. "
    return text + f"Smaller parts: {smaller_count:,}. Variables with no edge: {isolated_count:,}."


def _describe_quality(graph: ReportGraph) -> str:
    """Return sentences on the in-sample quality of each group's model, or "" if it was not assessed."""
    sentences = []
    for label, result in graph.results.items():
        quality = result.quality
        if not quality:
            continue
        text = f"In {label}, the" if label else "The"
        if quality.leading_noise > 0.8:
            text += " data's strongest pattern is no stronger than noise would give."
        else:
            text += (
                f" data's strongest pattern carries {quality.leading_fraction:.0%} of its variance, and the "
                f"model reproduces {quality.leading_variance:.0%} of that."
            )
        sentences.append(text)
    if sentences:
        sentences.append(
            "That is judged on the samples that were fitted. Only new ones can test the model (dcq validate)."
        )
    return " ".join(sentences)


def _describe_omitted_edges(graph: ReportGraph) -> str:
    embedded_count = len(graph.embedded_edge_indices)
    edge_count = len(graph.strengths)
    if embedded_count == edge_count:
        return ""
    return (
        f"To stay small, this page holds {embedded_count:,} of the {edge_count:,} edges, and "
        "omits each variable's weakest. dcq export writes them all."
    )


def _render_findings(graph: ReportGraph, summary: dict[str, str], has_intervals: bool) -> str:
    """Return paragraphs on the network, the meaning of an edge, the quality, the penalty and any warnings."""
    network = _describe_network(graph)
    if graph.is_joint:
        network += (
            f" Across the groups, {summary['Shared']}. Noise alone makes some differ; dcq compare tests that."
        )
    interpretation = (
        "An edge joins two variables that stay correlated when all the others are held fixed. Its strength "
        "is their partial correlation, from -1 to 1, which the penalty shrinks. It does not show that one "
        "causes the other."
    )
    if graph.first_result.settings.lags:
        interpretation += (
            " An edge between two lags does not show that one variable leads the other: correlation within "
            "one time step also produces it. dcq.infer_lagged tests that."
        )
    if has_intervals:
        interpretation += (
            " Each variable's table gives the bootstrap interval of that shrunken value, and the share of "
            "the resamples that have the edge."
        )
    if "Alpha" in summary:
        penalty = f"The penalty alpha is {summary['Alpha']}."
    else:
        penalty = f"The penalty is {summary['Penalty']}."
    if "Weighting" in summary:
        penalty += f" Its weighting is {summary['Weighting']}."
    if "Graph" in summary:
        interpretation += " This model is tuned for prediction, so many of its edges may be false."
        if not graph.is_joint:
            interpretation += " For the graph itself, fit with --adaptive, or test the edges with dcq.infer."
    warnings = [
        f"In {label}: {warning}" if label else warning
        for label, result in graph.results.items()
        for warning in list_model_warnings(result)
    ]
    findings = _render_paragraphs(network, interpretation, _describe_quality(graph), penalty)
    cautions = [*warnings[:MAX_WARNINGS], _describe_omitted_edges(graph)]
    return findings + _render_paragraphs(*cautions, css_class="caution")


def _render_community_table(graph: ReportGraph, strengths: Floats) -> str:
    """Return a table of the largest communities, each with its three variables of highest total strength."""
    labels = graph.community_labels
    sizes = np.bincount(labels[labels >= 0])
    sizes = sizes[sizes > 1]  # Communities are numbered by decreasing size.
    rows = []
    for label, size in enumerate(sizes[:MAX_TABLE_ROWS]):
        hubs = _select_top_k(strengths * (labels == label), 3)
        buttons = " · ".join(_render_variable_button(graph, index) for index in hubs)
        rows.append([str(label), f"{size:,}", buttons])
    title = "Communities"
    if len(sizes) > MAX_TABLE_ROWS:
        title += f": the largest {MAX_TABLE_ROWS} of {len(sizes):,}"
    return _render_table(title, ["Number", "Variables", "Most strongly joined"], rows)


def _render_rankings(graph: ReportGraph) -> str:
    """Return the tables of communities, of hubs, and of the variables at which the groups differ most."""
    degrees = graph.compute_degrees()
    strengths = graph.compute_degrees(graph.strengths)
    differential_degrees = graph.differential_degrees
    hub_rows = [
        [_render_variable_button(graph, index), f"{degrees[index]:,}", f"{strengths[index]:.2f}"]
        for index in _select_top_k(degrees, MAX_TABLE_ROWS)
    ]
    differential_rows = [
        [_render_variable_button(graph, index), f"{differential_degrees[index]:,.0f}", f"{degrees[index]:,}"]
        for index in _select_top_k(differential_degrees, MAX_TABLE_ROWS)
    ]
    tables = [
        _render_community_table(graph, strengths),
        _render_table("Hubs", ["Variable", "Edges", "Total strength"], hub_rows),
        _render_table(
            "Where the groups differ most", ["Variable", "Edges not in all", "Edges"], differential_rows
        ),
    ]
    return "".join(tables)


def _render_solver_summary(graph: ReportGraph, summary: dict[str, str]) -> str:
    """Return a paragraph on the certificate, and a table of the solver's summary rows and settings."""
    result = graph.first_result
    certificate = "The solver stopped before it had any bound on its distance from the optimum."
    if np.isfinite(result.gap):
        certificate = (
            f"The solver's answer is proven to be within {result.gap:.2e} of the best value of the objective "
            "that it was given. That is about the arithmetic. It does not say that the model is right for "
            "the data."
        )
    options = {"tol": result.settings.tol} | result.reading | result.settings.get_non_defaults()
    rows = {
        label: value
        for label, value in summary.items()
        if label not in (*_INPUT_ROW_LABELS, "Model", "Graph")
    }
    rows["Settings"] = ", ".join(f"{name}={value}" for name, value in options.items())
    rows["Software"] = f"dcq-dask {__version__}"
    return _render_paragraphs(certificate) + _render_summary_table(rows)


def _render_factor_section(graph: ReportGraph) -> str:
    """Return the section in which page/charts.js draws the latent factors, or "" if there are none."""
    rank = graph.first_result.rank
    if not rank:
        return ""
    text = (
        f"The model has {rank:,} of them, and the edges are what they leave. A factor's pattern is how far "
        "each variable moves with it, and is pattern_K in an export. The standardized pattern is that in "
        "the variable's own standard deviations. An export's loading_K is another quantity: U, in the "
        "precision matrix A - UUᵀ."
    )
    if graph.embedded_factor_count < rank:
        text += f" This page omits all but the strongest {graph.embedded_factor_count}."
    return f'<section id="factors"><h2>Hidden factors</h2>{_render_paragraphs(text)}</section>'


def _render_difference_section(graph: ReportGraph) -> str:
    """Return the section in which page/differences.js compares two groups, or "" if there are fewer."""
    if len(graph.results) < 2:
        return ""
    paragraphs = _render_paragraphs(
        "This is a description, not a test. Noise alone makes fitted groups differ, and the penalty shrinks "
        "their differences. dcq.compare tests whether the groups differ.",
        "The table lists the edges by the size of their difference, which is the first group's partial "
        "correlation minus the second's. To see where they are, select the last entry of Group under "
        "Explore. A map can also show each variable's total absolute difference.",
    )
    return f'<section id="differences"><h2>How two groups differ</h2>{paragraphs}</section>'


def render_sections(graph: ReportGraph, has_intervals: bool) -> dict[str, str]:
    """Return the HTML for each text placeholder in page/page.html."""
    summary = graph.fit.summary()
    input_rows = {"From": format_list(PurePath(source).name for source in graph.first_result.sources)}
    input_rows |= {label: summary[label] for label in _INPUT_ROW_LABELS if label in summary}
    return {
        "alert": _render_convergence_alert(graph),
        "input": _render_summary_table(input_rows),
        "findings": _render_findings(graph, summary, has_intervals),
        "rankings": _render_rankings(graph),
        "differences": _render_difference_section(graph),
        "factors": _render_factor_section(graph),
        "solver": _render_solver_summary(graph, summary),
    }
