"""The state of one job, which the dashboard accumulates from the job's events."""

import math
import time

from dcq_dask.core.events import (
    AlphaChosen,
    Event,
    JobDetached,
    JobEvent,
    JobExited,
    JobFinished,
    JobStarted,
    PartitionPlanned,
    SearchCurve,
    Stage,
    SweepsTimed,
    WorkerTiming,
    sum_component_gaps,
)

MIN_ITERATION_COUNT = 3  # For an estimate of the remaining time.
# Convergence slows: on real fields and gene sets, the time grows like this power of the decrease in log gap.
SLOWDOWN_EXPONENT = 1.5
FINAL_TIME_FRACTION = 0.25  # The last iterations and the certificate add this fraction of the time so far.
NEGLIGIBLE_SIZE_RATIO = 0.2  # A component this much smaller than the largest takes a few percent of its time.


def _list_ancestors(block: str) -> list[str]:
    """Return the names of the blocks that contain `block`, outermost first: ["0", "0.1"] for "0.1.2"."""
    return [block[:index] for index, character in enumerate(block) if character == "."]


class JobState:
    """The progress and outcome of one job. `number` counts the scheduler's jobs from 1."""

    def __init__(self, start_event: JobStarted, number: int = 1) -> None:
        self.number = number
        self.start_event = start_event
        self.client_id = start_event.client_id  # The job is interrupted if this client disconnects.
        self.start_time = time.strftime("%d %b %H:%M:%S %Z")
        self.curve: SearchCurve | None = None
        self.chosen_alpha: float | None = None
        self.partition: PartitionPlanned | None = None
        self.target_gap: float | None = None  # The duality gap at which the fit has converged.
        self.stage_start_times: dict[Stage, float] = {}  # In seconds since the job started.
        self.latest_events: dict[str, Event] = {}  # By block name.
        self.block_events: list[Event] = []
        self.wait_reason = ""  # Empty unless the job is queued or waiting.
        self.step = ""  # The current stage's latest step.
        self.activity = ""  # The current step's latest activity.
        self.worker_events: list[Event] = []  # For the workers that have left or joined.
        self.worker_timings: list[WorkerTiming] = []
        self.revision = 0  # Incremented by every event.
        self._final_status: JobFinished | None = None
        self._exit: JobExited | None = None
        self._elapsed_at_last_event = 0.0
        self._last_event_time = time.monotonic()

    @property
    def outcome(self) -> str:
        """The final status, such as "Converged" or "Failed", or an empty string while the job runs."""
        if self._final_status and self.has_finished:
            return self._final_status.status
        return self._exit.outcome if self._exit else ""

    @property
    def has_finished(self) -> bool:
        """Whether the job has returned without an exception, even if it did not converge."""
        return self._exit is not None and self._exit.outcome == "Finished"

    @property
    def has_succeeded(self) -> bool:
        """Whether the job has finished with a final status other than "Not converged" and the like."""
        return self.has_finished and not self.outcome.startswith("Not")

    @property
    def summary_rows(self) -> dict[str, str]:
        """The summary that the command line prints. It is empty until the job has finished."""
        return self._final_status.rows if self._final_status and self.has_finished else {}

    @property
    def certified_gap(self) -> float | None:
        """The final duality gap, if the job has finished and has a finite one."""
        gap = self._final_status.gap if self._final_status and self.has_finished else None
        return gap if gap is not None and gap < math.inf else None

    @property
    def gap_history(self) -> list[Event]:
        """One event for each iteration, whose gap is the sum over all components."""
        return sum_component_gaps(self.block_events)

    @property
    def block_sizes(self) -> dict[str, int]:
        return self.partition.block_sizes if self.partition else {}

    @property
    def elapsed_seconds(self) -> float:
        """The job's run time, which the scheduler's clock extrapolates between events."""
        return self._elapsed_at_last_event + (0 if self.outcome else time.monotonic() - self._last_event_time)

    @property
    def edge_count(self) -> int:
        """The current number of edges, summed over the outermost blocks that have reported an iteration."""
        counts = {block: event.edges for block, event in self.latest_events.items() if event.iteration}
        return sum(
            count for block, count in counts.items() if counts.keys().isdisjoint(_list_ancestors(block))
        )

    def apply_event(self, event: JobEvent) -> None:
        """Update the state with the job's next event."""
        self._elapsed_at_last_event = event.seconds if isinstance(event, Event) else self.elapsed_seconds
        self._last_event_time = time.monotonic()
        self.revision += 1
        match event:
            case Event():
                self._record_progress(event)
            case JobDetached() if event.client_id == self.client_id:
                self.client_id = ""
            case SweepsTimed():
                self.worker_timings = [WorkerTiming(*fields) for fields in event.timings]
            case SearchCurve():
                self.curve = event
            case AlphaChosen():
                self.chosen_alpha = event.alpha
            case PartitionPlanned():
                self.partition = event
                self.target_gap = event.target_gap
                self.latest_events = {}
                self.block_events = []
            case JobFinished():
                self._final_status = event
                self.target_gap = event.target_gap
            case JobExited() if not self._exit:  # Dask may rerun the driver of a job that has ended.
                self._exit = event

    def _record_progress(self, event: Event) -> None:
        if event.stage in ("worker_lost", "worker_added"):
            self.worker_events.append(event)
            return
        self.wait_reason = event.detail if event.stage == "wait" else ""
        self.activity = event.detail if event.stage == "activity" else ""
        if event.stage == "step":
            self.step = event.detail
        if event.is_notice:
            return
        if not (event.block or event.iteration):
            self.step = ""
        if not event.block or event.stage == "refine":
            self.stage_start_times.setdefault(event.stage, event.seconds)
        if event.block:
            self.latest_events[event.block] = event
            self.block_events.append(event)

    def get_block_status(self, block: str) -> str:
        """Return the status of the outermost started block that contains or equals `block`."""
        if self.has_succeeded and self.certified_gap is not None:
            return "Proven"
        for name in (*_list_ancestors(block), block):
            if event := self.latest_events.get(name):
                if event.proven:
                    return "Solved" if "." in name else "Proven"
                if self.outcome:
                    return "Unfinished"
                return "Refining" if event.stage == "refine" else "Solving"
            if self.partition and name in self.partition.restored_blocks:
                return "From the store"
        return "Unfinished" if self.outcome else "Waiting"

    def _estimate_component_seconds(self, block: str) -> float | None:
        """Extrapolate one component's smallest duality gap since the last worker loss to its target.

        Return None if there are fewer than `MIN_ITERATION_COUNT` iterations, or the gap has not decreased.
        """
        if self.get_block_status(block) in ("Proven", "From the store"):
            return 0.0
        loss_times = [event.seconds for event in self.worker_events if event.stage == "worker_lost"]
        start_seconds = max(loss_times, default=0.0)
        events = [
            event for event in self.block_events if event.block == block and event.seconds >= start_seconds
        ]
        gaps = [event.gap for event in events if 0 < event.gap < math.inf]
        if len(gaps) < MIN_ITERATION_COUNT:
            return None
        last = events[-1]
        min_gap = max(min(gaps), last.target)
        if min_gap >= gaps[0]:
            return None
        slowdown = (math.log(gaps[0] / last.target) / math.log(gaps[0] / min_gap)) ** SLOWDOWN_EXPONENT
        remaining_seconds = (slowdown - 1 + FINAL_TIME_FRACTION) * (last.seconds - events[0].seconds)
        return remaining_seconds - (self.elapsed_seconds - last.seconds)

    def estimate_remaining_seconds(self) -> float | None:
        """Return the time until the job ends, or None unless all of its remaining work can be estimated."""
        is_last_solve = self.start_event.ends_with_solve and self.partition and self.partition.is_last_solve
        if not is_last_solve or self.wait_reason:
            return None
        min_size = NEGLIGIBLE_SIZE_RATIO * self.block_sizes.get("0", 0)
        components = [
            block for block, size in self.block_sizes.items() if "." not in block and size >= min_size
        ]
        remaining_seconds = 0.0
        for block in components:
            seconds = self._estimate_component_seconds(block)
            if seconds is None:
                return None
            remaining_seconds = max(remaining_seconds, seconds)
        return remaining_seconds or None
