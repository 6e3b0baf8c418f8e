"""One fault injection trial: run `dcq fit`, send one SIGKILL, and run the command again if it failed."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import zarr
from distributed import Client

import dcq_dask as dcq
from dcq_dask.core.location import Location
from dcq_dask.store.layout import read_root_attributes
from workflows.processes import DCQ, Processes, wait_until

KILL_TARGETS = ("worker", "client", "scheduler")


class TrialOutcome(NamedTuple):
    """The observations of one trial."""

    exits: list[int]  # The exit code of each run of the command.
    opened_early: bool  # Whether the store opened as a result that was not the final one.
    stored: set[str]  # The names of the blocks in the store before the second run.
    solved_again: set[str]  # The stored blocks that the second run solved anyway.
    from_checkpoint: bool  # Whether the refinement resumed from a checkpoint.
    lost_old_result: bool  # Whether a store that was being overwritten failed to open after the kill.
    result: Any


def list_stored_blocks(store: Path, is_overwritten: bool = False) -> set[str]:
    """Return the names of the blocks whose solutions are in `store`.

    The input must be connected, so that the block-diagonal warm start Θ̄ has the clusters of one component.
    """
    names = {file.stem.removeprefix("block-") for file in store.glob("job/block-*.npz")}
    group = store / "job" / "next" if is_overwritten else store  # The root then has the old result.
    if read_root_attributes(Location(group)).get("problem"):
        names |= {f"0.{label}" for label in zarr.open_array(group / "labels", mode="r")[:]}
    return names


def _try_open_result(store: Path) -> Any:
    try:
        return dcq.open_result(store)
    except dcq.InputError:
        return None


def _start_cluster(processes: Processes) -> dict[str, Any]:
    """Start a scheduler and two workers. Return the scheduler's process and one worker's, by role."""
    processes_by_role = {"scheduler": processes.start_scheduler(), "worker": processes.start_worker()}
    processes.start_worker()
    with Client(processes.address, set_as_default=False) as client:
        client.wait_for_workers(2)
    return processes_by_role


def run_trial(
    directory: Path,
    source: Path,
    options: list[Any],
    kill_target: str,
    wait_before_kill: Callable[[Path], Any],
    old_store: Path | None = None,
) -> TrialOutcome:
    """Fit `source` on a new cluster, and kill `kill_target` once `wait_before_kill(store)` returns.

    With `old_store`, the fit overwrites a copy of that store.
    """
    store = directory / "run.zarr"
    old_result = None
    if old_store:
        old_result = dcq.open_result(shutil.copytree(old_store, store))
        options = [*options, "--overwrite"]
    with Processes(directory) as processes:
        processes_by_role = _start_cluster(processes)
        command = [*DCQ, "fit", source, *options, "--out", store]
        command += ["--scheduler-file", processes.scheduler_file]
        processes_by_role["client"] = processes.start(*command)
        wait_until((store / "job").exists)
        wait_before_kill(store)
        processes_by_role[kill_target].kill()
        exit_codes = [processes_by_role["client"].wait(300)]

        first_result = _try_open_result(store)
        lost_old_result = bool(old_result) and first_result is None
        if old_result and first_result and (first_result.precision != old_result.precision).nnz == 0:
            first_result = None
        stored_blocks = set()
        if first_result is None:
            stored_blocks = list_stored_blocks(store, bool(old_store))
            if kill_target == "scheduler":
                _start_cluster(processes)
            exit_codes.append(processes.start(*command).wait(300))
    result = dcq.open_result(store)
    return TrialOutcome(
        exits=exit_codes,
        opened_early=first_result is not None and first_result.gap != result.gap,
        stored=stored_blocks,
        solved_again=stored_blocks & {event.block for event in result.history},
        from_checkpoint=any(event.stage == "resume" and event.iteration for event in result.history),
        lost_old_result=lost_old_result,
        result=result,
    )
