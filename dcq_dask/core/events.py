"""Progress events, which the terminal, the dashboard and the stored history all consume."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, get_args

# A notice describes what happens within a stage. It is published, but not recorded in a result's history.
Notice: TypeAlias = Literal["step", "activity", "wait", "worker_lost", "worker_added"]
Stage: TypeAlias = Literal[
    "prepare", "select", "plan", "resume", "blocks", "refine", "resample", "test", "impute", "done", Notice
]
Status: TypeAlias = Literal["converged", "max_iter", "time_limit", "memory_limit", "stalled"]
Outcome: TypeAlias = Literal["Finished", "Failed", "Cancelled", "Interrupted"]

STAGE_LABELS: dict[Stage, str] = {
    "prepare": "Reading the data",
    "select": "Trying penalties",
    "plan": "Thresholding and clustering",
    "resume": "Resuming from the store",
    "blocks": "Solving blocks",
    "refine": "Refining",
    "resample": "Resampling",
    "test": "Testing",
    "impute": "Filling missing values",
    "done": "Finishing",
}
ACTIVITY_INTERVAL_SECONDS = 3.0  # The minimum time between two "activity" events from one source.


class Event(NamedTuple):
    """A progress event: the start of a stage, a notice or, if `block` is set, one iteration of a solver.

    Attributes
    ----------
    stage : str
        One of "prepare", "select", "plan", "resume", "blocks", "refine", "resample", "test", "impute" and
        "done". A notice has "step", "activity", "wait", "worker_lost" or "worker_added".
    block : str
        The name of the block: "0" is the largest component, and "0.2" its third cluster.
    size : int
        The number of variables in the block. In the stage "resume", the number of stored blocks.
    iteration : int
        The number of completed sweeps, Newton steps or rounds.
    seconds : float
        The time since the start of the fit.
    gap : float
        The duality gap of the block.
    proven : bool
        Whether `gap` is a certified bound. Otherwise it is an estimate.
    target : float
        The duality gap at which the solver stops.
    edges : int
        The number of edges of the current iterate.
    objective : float
        The objective of the block at unit variances, or infinity if it was not computed.
    alpha : float
        In the stage "select", the alpha that was evaluated.
    degree : float
        In the stage "select", the mean degree at `alpha`.
    step_fraction : float
        In a "step", its number divided by the number of steps, or by an upper bound on that.
    detail : str
        The text of a notice.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> events = []
    >>> result = dcq.fit(dcq.datasets.chain(200, 5), 0.2, progress=events.append)
    >>> events[0].stage
    'prepare'
    """

    stage: Stage
    block: str = ""
    size: int = 0
    iteration: int = 0
    seconds: float = 0.0
    gap: float = float("inf")
    proven: bool = False
    target: float = 0.0
    edges: int = 0
    objective: float = float("inf")
    alpha: float = 0.0
    degree: float = 0.0
    step_fraction: float = 0.0
    detail: str = ""

    @property
    def is_notice(self) -> bool:
        """Whether the event describes something within the current stage, in `detail`."""
        return self.stage in get_args(Notice)

    def __str__(self) -> str:
        if self.is_notice:
            return self.detail
        label = STAGE_LABELS[self.stage]
        if self.stage == "select" and self.iteration:
            return f"{label}: {self.alpha:.4g} gives a mean degree of {self.degree:.1f}"
        if not (self.block and self.iteration):
            return label
        relation = "≤" if self.proven else "≈"
        return (
            f"{label}: iteration {self.iteration}, gap {relation} {self.gap:.1e} "
            f"(target {self.target:.1e}), {self.edges:,} edges"
        )


HISTORY_FIELDS = Event._fields[: Event._fields.index("step_fraction")]  # Only notices use the others.


class JobStarted(NamedTuple):
    """The first event of a job on a cluster."""

    title: str
    store_name: str  # Empty if the job has no store.
    client_id: str = ""
    ends_with_solve: bool = False  # Whether no work follows the job's last solve.


class JobDetached(NamedTuple):
    """The job now outlives the client that submitted it."""

    client_id: str


class SearchCurve(NamedTuple):
    """The scores of all alphas that a search or a path has evaluated so far."""

    measure: str  # The name of the score.
    points: Sequence[tuple[float, float]]  # (alpha, score)


class AlphaChosen(NamedTuple):
    """The alpha that the next fit uses."""

    alpha: float


class PartitionPlanned(NamedTuple):
    """The blocks that are about to be solved."""

    block_sizes: dict[str, int]  # The number of variables, by block name.
    target_gap: float
    restored_blocks: Sequence[str]  # The blocks whose solutions were read from the store.
    # x, y and block label of each variable, as "<f4" of shape (3, p). None without map coordinates.
    cells: bytes | None
    is_geographic: bool
    is_last_solve: bool = True  # False for the first fit of an adaptive pair.


class WorkerTiming(NamedTuple):
    """One worker's part in the sweeps of a spread refinement."""

    name: str
    variable_count: int
    compute_seconds: float
    communication_seconds: float
    wait_seconds: float  # For the other workers, and for the driver.

    @property
    def durations(self) -> tuple[float, float, float]:
        return self.compute_seconds, self.communication_seconds, self.wait_seconds


class SweepsTimed(NamedTuple):
    """The totals of all sweeps since the shards of a spread refinement were last created."""

    timings: Sequence[Sequence[Any]]  # The fields of a `WorkerTiming`, for each shard in order.


class JobFinished(NamedTuple):
    """The final status of a job that produced its output."""

    status: str  # For example "Converged" or "Planned".
    rows: dict[str, str]  # Summary rows, as the command line prints them.
    gap: float | None = None
    target_gap: float | None = None


class JobExited(NamedTuple):
    """The last event of a job on a cluster, whether it returned or raised."""

    outcome: Outcome


class StoreRecord(Protocol):
    """Named arrays, such as a checkpoint, that a task sends to the driver for its store."""

    @property
    def name(self) -> str: ...

    @property
    def arrays(self) -> dict[str, Any]: ...


# Fields of these types must be serializable by msgpack, as they are sent to the scheduler.
JobEvent: TypeAlias = (
    Event
    | JobStarted
    | JobDetached
    | SearchCurve
    | AlphaChosen
    | PartitionPlanned
    | SweepsTimed
    | JobFinished
    | JobExited
)
Message: TypeAlias = JobEvent | StoreRecord


def sum_component_gaps(events: Iterable[Event]) -> list[Event]:
    """Return one event per iteration of any component, whose gap is the sum of the components' latest gaps.

    The series starts once the largest component, "0", has a finite gap. The sums are estimates: the gap of
    the full problem is certified only at the end of a fit.
    """
    latest_gaps: dict[str, float] = {}
    summed_events = []
    for event in events:
        is_component = event.block and "." not in event.block
        if is_component and event.iteration and event.gap < math.inf:
            latest_gaps[event.block] = event.gap
            if "0" in latest_gaps:
                summed_events.append(event._replace(gap=sum(latest_gaps.values()), proven=False))
    return summed_events


Listener: TypeAlias = Callable[[Event], None]
