"""A labelled table whose values are stored in one dense or sparse matrix."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core import limits
from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.covariance.moments import CHUNK_ENTRIES


def densify_matrix(value: Any, name: str) -> Any:
    """Convert a sparse matrix to an array, and return any other `value` unchanged. `name` is for errors."""
    if not sparse.issparse(value):
        return value
    limits.DENSE_VALUES.check_size(math.prod(value.shape), f"With its zeros, {name}")
    return value.toarray()


def _densify_chunk(rows: Any) -> Floats:
    return rows.astype(float).toarray()


def chunk_sparse_matrix(matrix: Any) -> Any:
    """Return a sparse matrix as a Dask array whose row chunks are dense only while they are in use.

    A matrix that fits in one chunk is returned as a NumPy array.
    """
    if math.prod(matrix.shape) <= CHUNK_ENTRIES:
        return matrix.toarray()
    import dask.array as da

    rows_per_chunk = max(CHUNK_ENTRIES // matrix.shape[1], 1)
    rows = da.from_array(
        sparse.csr_array(matrix), (rows_per_chunk, -1), name=False, asarray=False, meta=np.empty((0, 0))
    )
    return rows.map_blocks(_densify_chunk, dtype=float, meta=np.empty((0, 0)))


@dataclass(frozen=True, eq=False)
class AnnotatedMatrix:
    """A matrix of samples with labels for its rows and columns, as `read` returns for sparse data.

    Attributes
    ----------
    matrix : sparse matrix, ndarray or Dask array of shape (n_samples, n_variables)
        The values.
    obs : DataFrame of n_samples rows
        The metadata of each sample, as in AnnData. Its index holds the sample labels.
    columns : ndarray of shape (n_variables,) or None
        The variable names, if the input has any.
    is_single_cell : bool
        Whether the input is AnnData or 10x, whose whole numbers `normalization="auto"` takes for counts.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> from scipy import sparse
    >>> table = dcq.read(sparse.csr_array([[1, 0], [0, 2], [3, 0]]))
    >>> table.shape, table.matrix.nnz
    ((3, 2), 3)
    """

    matrix: Any
    obs: Any
    columns: Indices | None
    is_single_cell: bool = False

    @staticmethod
    def from_matrix(matrix: Any, labels: Any = None, columns: Indices | None = None) -> "AnnotatedMatrix":
        """Wrap `matrix` with no sample metadata. The row `labels` default to 0, 1, 2, ..."""
        import pandas as pd

        index = range(matrix.shape[0]) if labels is None else labels
        return AnnotatedMatrix(matrix, pd.DataFrame(index=index), columns)

    @property
    def shape(self) -> tuple[int, int]:
        """The pair (n_samples, n_variables)."""
        return self.matrix.shape

    @property
    def index(self) -> Any:
        """The sample labels, as a pandas index."""
        return self.obs.index

    @property
    def T(self) -> "AnnotatedMatrix":
        """The transposed table, without the columns of `obs`. Integer row labels do not become names."""
        names = None if self.index.dtype.kind == "i" else self.index.to_numpy(str)
        return AnnotatedMatrix.from_matrix(self.matrix.T, self.columns, names)

    def to_indexable(self) -> Any:
        """Return `matrix`, converted to CSR if it is in a sparse format other than CSR or CSC."""
        needs_conversion = sparse.issparse(self.matrix) and self.matrix.format not in ("csr", "csc")
        return self.matrix.tocsr() if needs_conversion else self.matrix

    def __getitem__(self, rows: Indices | slice) -> "AnnotatedMatrix":
        return replace(self, matrix=self.to_indexable()[rows], obs=self.obs.iloc[rows])

    def take_columns(self, indices: Indices, names: Indices) -> "AnnotatedMatrix":
        """Return the columns at `indices`, labelled with `names`."""
        return replace(self, matrix=self.to_indexable()[:, indices], columns=names)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.array(densify_matrix(self.matrix, "the data"), dtype, copy=copy or None)

    def to_df(self) -> Any:
        """Return the values as a dense DataFrame.

        Returns
        -------
        DataFrame of shape (n_samples, n_variables)
            The values, including the zeros of a sparse matrix, with the row and column labels.

        Raises
        ------
        TooLargeError
            If the dense values would exceed the memory limit.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> from scipy import sparse
        >>> dcq.read(sparse.csr_array([[1, 0], [0, 2]])).to_df()
           0  1
        0  1  0
        1  0  2
        """
        import pandas as pd

        return pd.DataFrame(np.asarray(self), self.index, self.columns)
