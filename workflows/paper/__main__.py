"""Reproduce the paper's tables and figures on the benchmark's data sets."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np

from workflows.benchmark.report import format_markdown_table, plot_errors
from workflows.cases import Case, list_real_cases
from workflows.paper.curves import measure_convergence
from workflows.paper.partitions import compute_within_cluster_ratios, plot_sparsity_patterns

# Gene, stock, climate and synthetic data. The solvers are timed at the first alpha of each.
ALPHAS = {"leukemia": (0.5, 0.3), "sp500": (0.1, 0.4), "wind": (0.5, 0.25), "synthetic": (0.35, 0.3)}
DISCLAIMER = "None of these data sets is the paper's own.\n"


def generate_synthetic_samples(size: int) -> np.ndarray:
    """Return 200 samples of `size` variables, in shuffled clusters of 200 variables.

    Half of each cluster equals a Gaussian center and half its negative, plus noise of unit variance.
    """
    rng = np.random.default_rng(0)
    cluster_count = -(-size // 200)
    centers = rng.standard_normal((200, cluster_count)).repeat(200, axis=1)[:, :size]
    return rng.permutation(centers * np.resize([1, -1], size) + rng.standard_normal((200, size)), axis=1)


@click.command(context_settings={"show_default": True})
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", "output_directory", default="build/paper", type=Path, help="The output directory.")
@click.option("--only", "pattern", default="", help="A regular expression for the names of the data sets.")
@click.option("--size", default=20_000, help="The number of variables in the synthetic data set.")
@click.option("--cap", "time_limit", default=200.0, help="The time limit of one run of QUIC, in seconds.")
@click.option(
    "--baseline-cap", "baseline_budget", default=25.0, help="Total seconds for each baseline. 0 skips them."
)
def main(data, output_directory, pattern, size, time_limit, baseline_budget):
    """DATA is the directory of the real data sets. Without it, only wind and the synthetic set are used."""
    output_directory.mkdir(parents=True, exist_ok=True)
    available_cases = {case.name: case for case in list_real_cases(data)}
    available_cases["synthetic"] = Case("synthetic", 0, partial(generate_synthetic_samples, size))
    names = [name for name in ALPHAS if name in available_cases and re.search(pattern, name)]
    if not names:
        raise click.UsageError(f"No data set matches --only {pattern!r}.")
    ratio_rows = []
    time_rows = []
    curves = {}
    for name in names:
        samples = available_cases[name].load_samples()
        cases = [replace(available_cases[name], alpha=alpha) for alpha in ALPHAS[name]]
        for case in cases:
            ratios = compute_within_cluster_ratios(samples, case.alpha)
            ratio_rows.append([case.label, *(f"{ratio:.2f}" for ratio in ratios)])
        timed_case = cases[0]
        if name == "leukemia":
            plot_sparsity_patterns(samples, timed_case.alpha, output_directory / "patterns.png")
        case_curves, times = measure_convergence(samples, timed_case.alpha, time_limit, baseline_budget)
        curves[timed_case.label] = case_curves
        time_rows.append([timed_case.label, *times.values()])
        print(ratio_rows[-2:], time_rows[-1], flush=True)
    plot_errors(curves, output_directory / "paper-curves.png", "relative error", None)
    tables = [
        format_markdown_table(["Case/alpha", "Random", "Spectral on S", "Spectral on Θ*∘Θ*"], ratio_rows),
        format_markdown_table(["Case/alpha", *times], time_rows),
    ]
    (output_directory / "tables.md").write_text("\n".join([DISCLAIMER, *tables]))
    print(f"{DISCLAIMER}The tables and figures are in {output_directory}.")


if __name__ == "__main__":
    main()
