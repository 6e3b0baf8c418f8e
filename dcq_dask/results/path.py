"""The regularization path that `path` returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcq_dask.core.arrays import Floats
from dcq_dask.results.result import Result


@dataclass(frozen=True, repr=False)
class AlphaPath:
    """A regularization path: a sequence of `Result` objects in decreasing order of alpha.

    Attributes
    ----------
    results : tuple of Result
        One result for each alpha that was solved.
    failures : dict of float to str
        The error message of each alpha that has no result.
    stopped : str
        Why the path ended before its last alpha, or "" if it is complete.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> path = dcq.path(dcq.datasets.chain(400, 4), alphas=[0.45, 0.5])
    >>> path.alphas.tolist(), path[-1].n_edges
    ([0.5, 0.45], 3)
    """

    results: tuple[Result, ...]
    failures: dict[float, str]
    stopped: str

    def __len__(self) -> int:
        return len(self.results)

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __getitem__(self, index: int) -> Result:
        return self.results[index]

    @property
    def alphas(self) -> Floats:
        """The alpha of each result, as an array of shape (len(path),)."""
        return np.array([result.alpha for result in self])

    @property
    def converged(self) -> bool:
        """Whether there is a result, no alpha failed, and every result has converged."""
        return len(self) > 0 and not self.failures and all(result.converged for result in self)

    def table(self) -> Any:
        """Return the size and the convergence status of each result.

        Returns
        -------
        DataFrame
            One row for each result, with the columns alpha, n_edges, mean_degree, objective, gap and status.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> path = dcq.path(dcq.datasets.chain(400, 4), alphas=[0.5, 0.45])
        >>> path.table()["status"].tolist()
        ['converged', 'converged']
        """
        import pandas as pd

        names = ("alpha", "n_edges", "mean_degree", "objective", "gap", "status")
        return pd.DataFrame({name: [getattr(result, name) for result in self] for name in names})

    def __repr__(self) -> str:
        lines = [self.table().to_string() if self.results else "No results."]
        lines += [f"Alpha {alpha:g} failed. {error}" for alpha, error in self.failures.items()]
        if self.stopped:
            lines.append(f"The path ends early: {self.stopped}.")
        return "\n".join(lines)
