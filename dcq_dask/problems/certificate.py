"""The records that solvers return: a solution and its certificate of optimality."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats
from dcq_dask.core.events import Event, Status


class Certificate(NamedTuple):
    """Bounds on the quality of a solution. Infinity means that a value is unknown.

    `objective` and `gap` are computed from the problem's exact data in float64, not from a solver's copies.
    """

    objective: float = np.inf  # Finite only for a symmetric, positive definite precision.
    gap: float = np.inf  # A certified upper bound on the objective minus the minimum.
    estimate: float = np.inf  # An uncertified estimate of the gap, which only guides the solver.
    lacks_log_det: bool = False  # Whether `objective` omits -log det Θ, which needs a factorization.


class Solution(NamedTuple):
    """A precision matrix at unit variances, with its certificate and the solver's final state."""

    precision: sparse.csr_array
    certificate: Certificate = Certificate()
    loadings: Floats | None = None  # U, of shape (p, rank), for a latent-variable problem.
    status: Status = "converged"  # Why the solver stopped.
    history: tuple[Event, ...] = ()  # The solver's progress events.
