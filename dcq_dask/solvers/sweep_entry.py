"""The registry entry of solver="sweep", which chooses a sequential or a multicolor sweep."""

from scipy import sparse

from dcq_dask.core.communicator import SINGLE_PROCESS
from dcq_dask.core.threads import ThreadPool
from dcq_dask.linalg.panels import PanelMatrix
from dcq_dask.problems.base import Problem
from dcq_dask.problems.graphical_lasso import GraphicalLassoProblem
from dcq_dask.solvers.block_descent.descent import BlockDescent, choose_initial_omega
from dcq_dask.solvers.block_descent.sequential import SequentialSolver
from dcq_dask.solvers.dual_storage import (
    estimate_bytes_per_entry,
    estimate_compact_bytes_per_entry,
    has_blended_start,
    initialize_dual,
)
from dcq_dask.solvers.dual_storage_kernels import DualStorage
from dcq_dask.solvers.entry import SolverEntry, SolverRequest
from dcq_dask.solvers.multicolor.constraints import DenseConstraints, PanelConstraints
from dcq_dask.solvers.multicolor.solver import MulticolorSolver
from dcq_dask.solvers.multicolor.sweeper import MulticolorSweeper


def build_dense_sweep_solver(
    problem: Problem,
    storage: DualStorage,
    start: sparse.csr_array | None,
    pool: ThreadPool,
    omega: float = 1.0,
) -> BlockDescent:
    """Return a solver that sweeps the W in `storage`, with lassos that start from the precision `start`."""
    if problem.sweep_mode == "sequential":
        return SequentialSolver(problem, storage, start, pool, omega)
    dual = PanelMatrix.from_padded(storage.dual, storage.size)
    return MulticolorSolver(problem, MulticolorSweeper(dual, DenseConstraints(storage), start, pool), omega)


def _build_sweep_solver(request: SolverRequest[GraphicalLassoProblem]) -> BlockDescent | None:
    """Return a solver for `request`, or None if there is no feasible initial W."""
    problem = request.problem
    pool = request.pool
    start = request.initial_precision
    omega = choose_initial_omega(start)
    is_cold_start = request.warm_start is None and not request.dual_cache and has_blended_start(problem)
    if request.covariance_storage != "dense" or (problem.sweep_mode != "sequential" and is_cold_start):
        constraints = PanelConstraints(
            problem, request.dtype, request.covariance_storage, SINGLE_PROCESS, pool
        )
        return MulticolorSolver(problem, MulticolorSweeper(constraints.dual, constraints, start, pool), omega)
    storage, has_dual = request.acquire_storage()
    if has_dual or initialize_dual(problem, storage, request.warm_start, pool):
        return build_dense_sweep_solver(problem, storage, start, pool, omega)
    return None


SWEEP = SolverEntry(
    name="sweep",
    supports=lambda problem: isinstance(problem, GraphicalLassoProblem),
    estimate_memory=estimate_bytes_per_entry,
    build=_build_sweep_solver,
    is_automatic=True,
    allows_many_tasks=True,
    estimate_compact_memory=estimate_compact_bytes_per_entry,
    infeasible_message=(
        "solver='sweep' found no positive definite matrix within alpha of the covariance. The covariance is "
        "indefinite, or singular on variables whose weights are zero or nearly zero. Use solver='auto'."
    ),
)
