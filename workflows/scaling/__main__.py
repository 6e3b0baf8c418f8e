"""Fit one large case, and report its time, its memory and a sampled KKT check.

CASE is a data set of workflows/cases.py, whose file is in --data. Or it is `tropics/ZOOM`, the wind between
60°S and 60°N, interpolated; or `simulated/ROWS`, a global field from the generator that --generator names.
"""

import json
import os
import runpy
import threading
import time
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path

import click
import numpy as np
import psutil
from distributed import Client, LocalCluster

import dcq_dask as dcq
from dcq_dask.solvers.distributed_descent.solver import DistributedDescentStrategy
from dcq_dask.solvers.domain_decomposition.cost_model import DecompositionStrategy
from dcq_dask.solvers.nested_dissection.cost_model import DissectionStrategy
from workflows import cases
from workflows.scaling.kkt_check import compute_max_violation

METHOD_NAMES = {
    DecompositionStrategy: "divided",
    DissectionStrategy: "dissected",
    DistributedDescentStrategy: "spread",
}


class MemoryMonitor(threading.Thread):
    """A thread that samples the peak resident memory of this process and of its largest child."""

    def __init__(self):
        super().__init__(daemon=True)
        self.peak_bytes = 0
        self.child_peak_bytes = 0
        self.stop_event = threading.Event()

    def run(self):
        process = psutil.Process()
        while not self.stop_event.wait(0.2):
            self.peak_bytes = max(self.peak_bytes, process.memory_info().rss)
            with suppress(psutil.NoSuchProcess):
                for child in process.children():
                    self.child_peak_bytes = max(self.child_peak_bytes, child.memory_info().rss)


def load_case(case: str, data_directory: Path | None, generator: Path | None):
    """Return the samples or the field that the CASE argument names."""
    name, _, number = case.partition("/")
    if name == "tropics":
        return cases.interpolate_wind(int(number)).sel(lat=slice(-60, 60))
    if name == "simulated":
        values = runpy.run_path(generator)["simulated_field"](int(number), 2 * int(number))
        return cases.make_global_field(values, 89).drop_vars(["lat", "lon"]).rename(lat="y", lon="x")
    return cases.load_dataset(name, data_directory)


def make_kill_listener(client: Client, sweep: int):
    """Return a progress listener that kills one worker of the local cluster after refinement `sweep`."""
    process_ids = list(client.run(os.getpid).values())[-1:]

    def kill_worker(event):
        if event.stage == "refine" and event.iteration == sweep and process_ids:
            psutil.Process(process_ids.pop()).kill()

    return kill_worker


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("case")
@click.argument("alpha", type=float)
@click.option("--data", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--generator", type=click.Path(exists=True, path_type=Path), help="A file with `simulated_field`."
)
@click.option("--refine", default="auto")
@click.option("--max-distance", type=float)
@click.option("--time-limit", type=float)
@click.option(
    "--threads", default=0, help="Threads per worker (default 1), or in this process (default all)."
)
@click.option("--workers", default=0, help="Worker processes; 0 stays in this process.")
@click.option("--memory", default="3GB", help="The memory limit of each worker.")
@click.option("--kill-after", default=0, help="The sweep after which a worker is killed.")
def main(case, alpha, data, generator, threads, workers, memory, kill_after, **options):
    warnings.simplefilter("ignore")
    samples = load_case(case, data, generator)
    monitor = MemoryMonitor()
    client = False
    with ExitStack() as stack:
        if workers:
            loopback = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 40}
            cluster = LocalCluster(
                n_workers=workers, threads_per_worker=threads or 1, memory_limit=memory, **loopback
            )
            client = stack.enter_context(Client(stack.enter_context(cluster)))
        options |= {"client": client, "n_threads": threads or None}
        for refine in ("single", "divided", "spread"):  # This loads the kernels.
            dcq.fit(dcq.datasets.smooth_field(50, 1100), 0.6, refine=refine, client=client)
        plan = dcq.dry_run(samples, alpha, **options)
        initial_workers = set(client.nthreads() if client else ())
        click.echo(plan, err=True)
        monitor.start()
        start = time.perf_counter()
        result = dcq.fit(
            samples, alpha, progress=make_kill_listener(client, kill_after) if kill_after else None, **options
        )
        seconds = time.perf_counter() - start
        monitor.stop_event.set()
        restart_count = len(initial_workers - set(client.nthreads())) if client else 0
    values = np.asarray(samples).reshape(len(samples), -1)
    events = [event for event in result.history if event.block == "0" and event.iteration]
    click.echo(" ".join(f"{event.seconds:.0f}:{event.gap:.2g}" for event in events), err=True)
    refinements = plan.distributed_refinements
    metrics = {
        "seconds": round(seconds, 1),
        "method": METHOD_NAMES[type(refinements["0"])] if refinements else "single",
        "iterations": len(events),
        "status": result.status,
        "gap": float(f"{result.gap:.2g}"),
        "degree": round(result.mean_degree, 1),
        "leading variance": round(result.quality.leading_variance, 2),
        "projected GB": round(plan.capacity.estimate_process_bytes(plan.peak_bytes) / 1e9, 2),
        "client GB": round(monitor.peak_bytes / 1e9, 2),
        "worker GB": round(monitor.child_peak_bytes / 1e9, 2),
        "restarted": restart_count,
        "violation": float(f"{compute_max_violation(result, values, options['max_distance']):.2g}"),
    }
    click.echo(f"{case} {alpha} {json.dumps(metrics)}")


if __name__ == "__main__":
    main()
