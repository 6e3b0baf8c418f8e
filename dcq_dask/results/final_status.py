"""The `JobFinished` events that report the final status of a fit or a path to the dashboard."""

from dcq_dask.core.events import JobFinished
from dcq_dask.results.joint import Joint
from dcq_dask.results.path import AlphaPath
from dcq_dask.results.result import Result

# The other summary rows name the user's variables and samples, and the dashboard has no authentication.
_PUBLIC_ROWS = (
    "Alpha",
    "Penalty",
    "Weighting",
    "Factors",
    "Edges",
    "Shared",
    "Objective",
    "Proven gap",
    "Gap",
    "Time",
)
CONVERGED = "Converged"
UNCONVERGED = "Not converged"


def make_fit_finished_event(fit: Result | Joint) -> JobFinished:
    """Return the final event of a single or joint fit, with the summary rows that reveal no labels."""
    rows = {name: text for name, text in fit.summary().items() if name in _PUBLIC_ROWS}
    status = CONVERGED if fit.converged else f"{UNCONVERGED} ({fit.status})"
    return JobFinished(status, rows, fit.gap, fit.target)


def make_path_finished_event(path: AlphaPath) -> JobFinished:
    """Return the final event of a regularization path, with one row for each alpha."""
    rows = {}
    for result in path:
        rows[f"Alpha {result.alpha:g}"] = f"{result.n_edges:,} edges, gap {result.gap:.2e}, {result.status}"
    for alpha in path.failures:
        rows[f"Alpha {alpha:g}"] = "failed"
    if path.stopped:
        rows["Ends early"] = path.stopped
    return JobFinished(CONVERGED if path.converged else UNCONVERGED, rows)
