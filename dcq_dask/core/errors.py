"""Exception and warning classes, and helpers that build their messages."""

import inspect
import warnings
from collections.abc import Iterable
from importlib import import_module
from typing import Any


class InputError(ValueError):
    """Raised for an invalid argument, input file or store. The message states the cause and how to fix it.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> try:
    ...     dcq.fit(dcq.datasets.chain(50, 5), 0.3, tol=-1)
    ... except dcq.InputError as error:
    ...     print(error)
    tol must be a positive, finite number, not -1.
    """


class NoSolutionError(InputError):
    """Raised if the problem has no minimum, or if the solver has no feasible starting point.

    This happens when the covariance is singular or indefinite and `alpha` is too small.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> try:
    ...     dcq.fit(covariance=[[1.0, 2.0], [2.0, 1.0]], alpha=0.1)
    ... except dcq.NoSolutionError:
    ...     print("increase alpha")
    increase alpha
    """


class TooLargeError(InputError):
    """Raised if the input exceeds a size limit, or the job needs more memory than is available.

    Examples
    --------
    >>> import numpy as np
    >>> import dcq_dask as dcq
    >>> try:
    ...     dcq.fit(np.broadcast_to(0.0, (2, 10**12)), 0.3)
    ... except dcq.TooLargeError:
    ...     print("select fewer variables")
    select fewer variables
    """


class JobError(RuntimeError):
    """Raised if the cluster or the store fails, or if the job is cancelled.

    If the job has a store, running the same fit again resumes it.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> issubclass(dcq.JobError, RuntimeError), issubclass(dcq.JobError, dcq.InputError)
    (True, False)
    """


class JobCancelledError(JobError):
    """Raised in a job whose cancellation was requested."""


class WorkerLostError(JobError):
    """Raised if a worker was lost while it held state that Dask cannot recompute."""


class OutOfTimeError(JobError):
    """Raised if a step exceeds `time_limit` and its grace period.

    It propagates to the caller only if there is no model to return yet.
    """


class ConvergenceWarning(UserWarning):
    """Emitted if a fit stops before it has certified a duality gap within the tolerance.

    Examples
    --------
    >>> import warnings
    >>> import dcq_dask as dcq
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", dcq.ConvergenceWarning)
    ...     result = dcq.fit(dcq.datasets.smooth_field(60, 40), 0.4, max_iter=1)
    >>> result.status
    'max_iter'
    """


class DataWarning(UserWarning):
    """Emitted if the data was accepted, but may have been interpreted differently than intended.

    Examples
    --------
    >>> import warnings
    >>> import dcq_dask as dcq
    >>> samples = dcq.datasets.chain(200, 5)
    >>> samples[:, 2] = 1.0  # A constant variable is excluded, with a warning.
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", dcq.DataWarning)
    ...     result = dcq.fit(samples, 0.3)
    >>> result.excluded.tolist()
    [2]
    """


class ModelWarning(UserWarning):
    """Emitted if the problem was solved, but the model describes the data poorly or could mislead.

    Examples
    --------
    >>> import warnings
    >>> import dcq_dask as dcq
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", dcq.ModelWarning)  # Raise an exception for a poor model.
    ...     result = dcq.fit(dcq.datasets.chain(200, 5), 0.2)
    >>> result.converged
    True
    """


def emit_warning(message: str, category: type[Warning]) -> None:
    """Emit a warning that is attributed to the first stack frame outside this package."""
    frame = inspect.currentframe()
    stack_level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("dcq_dask."):
        frame = frame.f_back
        stack_level += 1
    warnings.warn(message, category, stacklevel=stack_level)


def import_optional(module: str, extra_name: str) -> Any:
    """Import an optional dependency. If it is missing, raise `InputError` with the pip extra to install."""
    try:
        return import_module(module)
    except ImportError:
        raise InputError(
            f"This format needs {module}. Install it with: pip install 'dcq-dask[{extra_name}]'"
        ) from None


def format_list(items: Iterable[object], max_items: int = 8) -> str:
    """Join the first `max_items` items for a message, as in "a, b, c and 12 more"."""
    strings = [str(item) for item in items]
    suffix = f" and {len(strings) - max_items:,} more" if len(strings) > max_items else ""
    return ", ".join(strings[:max_items]) + suffix


def choose_name(name: str | None, names: list[str], kind: str, option: str) -> str:
    """Return `name` if it is in `names`, or the only entry of `names` if `name` is None.

    Otherwise raise `InputError`. Its message lists the `names` under the plural noun `kind`, such as
    "sheets", and refers to the `option` that selects one.
    """
    if name in names or (name is None and len(names) == 1):
        return names[0] if name is None else name
    if not names:
        raise InputError(f"The input has no {kind} to fit.")
    prefix = "" if name is None else f"There is no {name!r}. "
    flag = "--" + option.replace("_", "-")
    raise InputError(
        f"{prefix}The input's {kind} are {format_list(names, 40)}. "
        f"Choose one with {flag} (in Python, {option}=)."
    )
