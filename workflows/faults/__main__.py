"""Repeatedly fit the wind field on two workers, and kill one process at a random time during each fit.

Every second run overwrites an earlier result.
"""

import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import click
import numpy as np

from dcq_dask import datasets, fit
from workflows.faults.trial import KILL_TARGETS, TrialOutcome, run_trial
from workflows.processes import wait_until

ALPHA = 0.5
OPTIMAL_OBJECTIVE = 6051.953921
OPTIONS = ["--alpha", ALPHA]


def _measure_fit_duration(directory: Path, source: Path) -> float:
    """Return the seconds for which a fit without faults has its job directory in the store."""
    timestamps = []

    def wait_for_completion(store: Path) -> None:
        timestamps.append(time.monotonic())
        wait_until(lambda: not (store / "job").exists())
        timestamps.append(time.monotonic())

    run_trial(directory, source, OPTIONS, "worker", wait_for_completion)
    return timestamps[1] - timestamps[0]


def _wait_for_delay(seconds: float, _store: Path) -> None:
    time.sleep(seconds)


def _wait_for_replacement(fraction: float, store: Path) -> None:
    """Return `fraction` of 60 ms after the new result is staged, while it replaces the old one."""
    wait_until(lambda: (store / "job" / "next" / "history").exists() or not (store / "job").exists())
    time.sleep(0.06 * fraction)


def _list_observations(outcome: TrialOutcome, kill_target: str, is_overwriting: bool) -> list[str]:
    """Return the labels of the conditions that are true of one trial."""
    error = outcome.result.objective - OPTIMAL_OBJECTIVE
    conditions = {
        "at the optimum": outcome.result.converged and -1e-6 <= error <= outcome.result.gap,
        "run twice": len(outcome.exits) > 1,
        "resumed from blocks": bool(outcome.stored),
        "resumed from a checkpoint": outcome.from_checkpoint,
        "overwriting": is_overwriting,
        "FAILED by losing the old result": outcome.lost_old_result,
        "FAILED for a lost worker": kill_target == "worker" and outcome.exits != [0],
        "FAILED by opening early": outcome.opened_early,
        "FAILED by solving stored blocks": bool(outcome.solved_again),
    }
    return [label for label, is_true in conditions.items() if is_true]


@click.command(help=__doc__)
@click.option("--runs", default=30)
def main(runs: int) -> None:
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        source = directory / "wind.nc"
        datasets.wind_anomalies().drop_encoding().to_netcdf(source)
        duration = _measure_fit_duration(directory / "undisturbed", source)
        fit(source, 0.8, store=directory / "old.zarr")
        for seed in range(runs):
            kill_target = KILL_TARGETS[seed % 3]
            delay = np.random.default_rng(seed).uniform(0, duration)
            old_store = directory / "old.zarr" if seed % 2 else None
            wait_before_kill = partial(_wait_for_delay, delay)
            if seed % 6 == 1:  # The client is killed while the new result replaces the old one.
                wait_before_kill = partial(_wait_for_replacement, delay / duration)
            outcome = run_trial(
                directory / str(seed), source, OPTIONS, kill_target, wait_before_kill, old_store
            )
            observations = _list_observations(outcome, kill_target, bool(old_store))
            counts.update(observations)
            description = f"{seed:2} {kill_target:9} at {delay:.1f} of {duration:.1f} s"
            print(f"{description}, exits", outcome.exits, observations)
    print(*(f"{count:3} of {runs} {label}" for label, count in counts.items()), sep="\n")
    sys.exit(counts["at the optimum"] < runs or any("FAILED" in label for label in counts))


if __name__ == "__main__":
    main()
