"""Array type aliases, and type checks that do not import optional libraries."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dcq_dask.core import limits

Floats: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[Any]


def get_if_imported(module: str, name: str) -> Any:
    """Return the attribute `name` of `module`, or None if nothing has imported `module`.

    A module is in `sys.modules` before its body has run, so this waits for an import in another thread.
    """
    if sys.modules.get(module) is None:
        return None
    __import__(module)  # Unlike `import_module`, it tolerates an import cycle between two threads.
    return getattr(sys.modules[module], name, None)


def is_instance(value: Any, module: str, class_name: str) -> bool:
    """Return `isinstance(value, module.class_name)`, without importing `module` if it is not yet loaded."""
    return isinstance(value, get_if_imported(module, class_name) or ())


def is_lazy(values: Any) -> bool:
    """Return whether `values` is a Dask array."""
    return is_instance(values, "dask.array", "Array")


def as_floats(values: Any) -> Floats:
    """Convert `values` to a float64 array in memory, with NaN at masked entries.

    The result may be the caller's array and not a copy, so never write to it.
    """
    if is_lazy(values):
        limits.DENSE_VALUES.check_size(values.size, "The array")
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.float64), np.nan)
    return np.asarray(values, np.float64)


class SparseRows:
    """A sparse matrix of samples, whose rows become dense only when they are indexed."""

    def __init__(self, *chunks: Any) -> None:
        from scipy import sparse

        self.matrix = sparse.vstack(chunks, format="csr")
        self.shape = self.matrix.shape

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: slice | Indices) -> Floats:
        return self.matrix[rows].toarray()


class Sized:
    """Mixin for task results that reports the total size of the object's attributes.

    Dask schedules and spills results by size. By default it would not count the arrays that they contain.
    """

    def __sizeof__(self) -> int:
        from dask.sizeof import sizeof

        return int(sum(map(sizeof, vars(self).values())))  # Dask would only sample the items of a long list.
