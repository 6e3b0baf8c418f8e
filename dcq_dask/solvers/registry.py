"""The registry of single-task solvers, which defines the values of the option `solver`."""

from dcq_dask.core.errors import InputError
from dcq_dask.core.validation import check_choice
from dcq_dask.problems.base import Problem
from dcq_dask.solvers.entry import SolverEntry
from dcq_dask.solvers.joint.solver import JOINT_SWEEP
from dcq_dask.solvers.latent import admm, alternating_minimization
from dcq_dask.solvers.quic import newton
from dcq_dask.solvers.sweep_entry import SWEEP

AUTO = "auto"

# In fallback order. Each process has its own list, so an entry that is appended at run time must also be
# appended on the workers of a cluster.
SOLVERS: list[SolverEntry] = [
    SWEEP,
    newton.QUIC,
    alternating_minimization.ALTERNATING_MINIMIZATION,
    admm.ADMM,
    JOINT_SWEEP,
]


def check_solver_name(name: str) -> None:
    """Raise `InputError` unless `name` is "auto" or the name of a registered solver."""
    names = dict.fromkeys(entry.name for entry in SOLVERS if entry.name)
    check_choice("solver", name, (AUTO, *names))


def select_solvers(problem: Problem, name: str) -> list[SolverEntry]:
    """Return the entries that solver=`name` selects for `problem`, in fallback order. Never empty."""
    check_solver_name(name)
    if name == AUTO:
        candidates = [entry for entry in SOLVERS if entry.is_automatic]
    else:
        candidates = [entry for entry in SOLVERS if entry.name == name]
    supported = [entry for entry in candidates if entry.supports(problem)]
    if supported:
        return supported
    raise InputError(f"solver={name!r} does not support this {type(problem).__name__}. Use solver='auto'.")
