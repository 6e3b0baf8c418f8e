"""Run the peer comparison and the checks, update the results file, and write the tables from it."""

import json
import re
import tempfile
from dataclasses import asdict
from pathlib import Path

import click

from dcq_dask.solvers.block_descent.dense_kernels import MAX_SMALL_SIZE
from workflows.benchmark import checks, report
from workflows.benchmark.measure import MAX_DENSE_SIZE, Problem, Timing, time_dcq_solvers, time_peer
from workflows.benchmark.peers import PEERS, install_solver, make_fit_solver, make_function_solver
from workflows.cases import Case, list_generated_cases, list_large_cases, list_real_cases

DEFAULT_PEERS = "glassoFast,pyhuge,skggm,scikit-learn"


def benchmark_case(
    case: Case,
    is_installed: dict[str, bool],
    max_timeout: float,
    timeout_factor: float,
    solver_name: str,
    cached_timings: dict,
) -> dict:
    """Time dcq-dask and each peer in `is_installed` on `case`, and return its record for the results file.

    A peer that is in `cached_timings` is not run again. dcq-dask is always run.
    """
    with tempfile.TemporaryDirectory() as directory:
        problem = Problem(case.load_samples(), case.alpha, Path(directory))
        solvers = [make_fit_solver(solver=solver_name)]
        if case.size and case.size <= MAX_SMALL_SIZE:
            solvers.append(make_function_solver())
        timings = dict(cached_timings)
        for solver, timing in zip(solvers, time_dcq_solvers(solvers, problem), strict=True):
            timings[solver.name] = asdict(timing)
        for name in is_installed:
            if name in cached_timings:
                continue
            if not is_installed[name]:
                timing = Timing("missing")
            elif problem.size > MAX_DENSE_SIZE:
                timing = Timing("too large")
            else:
                timeout = min(max_timeout, _compute_peer_timeout(timings, timeout_factor))
                timing = time_peer(PEERS[name], problem, timeout)
            timings[name] = asdict(timing)
    return {"size": problem.size, "real": not case.size, "timings": timings}


def _compute_peer_timeout(timings: dict, timeout_factor: float) -> float:
    """Return `timeout_factor` times the seconds of the fastest peer so far, plus 0.2 s."""
    peer_timings = [timing for name, timing in timings.items() if name in PEERS]
    seconds = [timing["seconds"] for timing in peer_timings if timing["outcome"] == "ok"]
    return timeout_factor * min(seconds, default=float("inf")) + 0.2


@click.command(context_settings={"show_default": True})
@click.argument("data", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", "output_directory", default="build/benchmark", type=Path, help="The output directory.")
@click.option("--only", "pattern", default="", help="A regular expression for labels such as chain/500/0.25.")
@click.option("--sizes", default="50,500,2000", help="The numbers of variables of the generated cases.")
@click.option("--peers", default=DEFAULT_PEERS, help="The peers to run, with the probably fastest first.")
@click.option("--max-timeout", default=1200.0, help="The timeout of one run of a peer, in seconds.")
@click.option("--timeout-factor", default=1.0, help="Stop a peer at this multiple of the best peer's time.")
@click.option("--keep-peers", is_flag=True, help="Reuse the peers' timings in the results file.")
@click.option("--solver", default="auto", help="The `solver` option of dcq-dask.")
@click.option("--seed", default=0, help="The random seed of the generated cases.")
def main(
    data, output_directory, pattern, sizes, peers, max_timeout, timeout_factor, keep_peers, solver, seed
):
    """DATA is the directory of the real data sets. Without it, the wind field is the only real case."""
    output_directory.mkdir(parents=True, exist_ok=True)
    results_file = output_directory / "results.json"
    results = json.loads(results_file.read_text()) if results_file.exists() else {"cases": {}, "checks": {}}
    results["hardware"] = checks.describe_hardware()
    is_installed = {name: install_solver(name) for name in peers.split(",") if name}
    generated_cases = list_generated_cases([int(size) for size in sizes.split(",")], seed)
    for case in list_real_cases(data) + list_large_cases(data) + generated_cases:
        if re.search(pattern, case.label):
            cached_timings = results["cases"].get(case.label, {}).get("timings", {}) if keep_peers else {}
            record = benchmark_case(case, is_installed, max_timeout, timeout_factor, solver, cached_timings)
            results["cases"][case.label] = record
            print(report.format_case_summary(case.label, record), flush=True)
            results_file.write_text(json.dumps(results, indent=1))
    for name, run_check in checks.CHECKS.items():
        if re.search(pattern, f"check/{name}"):
            results["checks"][name] = run_check(data)
            print(results["checks"][name], flush=True)
            results_file.write_text(json.dumps(results, indent=1))
    report.write_report(results, output_directory)
    print(f"The tables and the plot are in {output_directory}.")


if __name__ == "__main__":
    main()
