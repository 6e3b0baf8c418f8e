"""`TraceNormClustering`: cluster samples so that each cluster lies near a low-dimensional subspace."""

from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.utils._param_validation import Interval

from dcq_dask.core.arrays import is_instance
from dcq_dask.core.errors import InputError
from dcq_dask.core.resources import LOCAL_CAPACITY
from dcq_dask.estimators.mixins import SharedClientMixin, SparseInputMixin
from dcq_dask.execution.factory import open_executor
from dcq_dask.io.containers import unwrap_samples
from dcq_dask.trace_norm_clustering.agglomeration import build_linkage
from dcq_dask.trace_norm_clustering.local_search import (
    compute_partition_cost,
    cut_linkage,
    refine_partition,
    select_merge_count,
)
from dcq_dask.trace_norm_clustering.partition_function import compute_log_partition_table


class TraceNormClustering(ClusterMixin, SparseInputMixin, SharedClientMixin):
    """Cluster samples that lie near a common subspace through the origin, such as regimes or cell types.

    It searches for the partition that minimizes the cost

        Σ_c [strength ‖X_c‖_* + log Z(n_c, p)],

    where X_c holds the n_c samples of cluster c, `‖·‖_*` is the trace norm, and Z(m, p) is the integral of
    `exp(-‖X‖_*)` over all m x p matrices. It builds a tree by agglomeration, cuts the tree, and then moves
    samples between clusters while the cost decreases. The samples are neither centered nor scaled. The tree
    needs 16 n² bytes of memory.

    Parameters
    ----------
    n_clusters : int, optional
        The number of clusters at which to cut the tree.
    strength : float, optional
        The weight of the trace norm, at which to cut the tree. A larger value gives fewer clusters. It cannot
        be combined with `n_clusters`. With neither, the cut maximizes the joint likelihood of the samples and
        their labels.
    client : distributed.Client or False, optional
        The Dask client that evaluates the candidate merges. The default is the current client, if any. False
        runs in this process.

    Attributes
    ----------
    labels_ : ndarray of shape (n,)
        The cluster of each sample, after samples have been moved.
    n_clusters_ : int
        The number of clusters in `labels_`.
    strength_ : float
        `strength` if it was given, and otherwise its maximum-likelihood value for the cut.
    cost_ : float
        The cost of `labels_` at `strength_`.
    linkage_ : ndarray of shape (n - 1, 4)
        The tree, as a SciPy linkage matrix for `dendrogram`. Its heights are the strengths at which the
        clusters merge.
    n_features_in_ : int
        The number of variables seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names seen in `fit`, if all are strings.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> samples = [[1, 0, 0], [0, 2, 2], [-3, 0.1, 0], [0, -1, -1.1]]
    >>> dcq.TraceNormClustering(n_clusters=2).fit_predict(samples).tolist()
    [0, 1, 0, 1]
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_clusters": [Interval(Integral, 1, None, closed="left"), None],
        "strength": [Interval(Real, 0, None, closed="left"), None],
        "client": "no_validation",
    }

    def __init__(
        self, n_clusters: int | None = None, strength: float | None = None, *, client: Any = None
    ) -> None:
        self.n_clusters = n_clusters
        self.strength = strength
        self.client = client

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the samples.

        Parameters
        ----------
        X : array-like, sparse matrix or DataArray of shape (n, p)
            The samples. A DataArray may be a field with a time dimension, and its cells that have no values
            are omitted.
        y : None
            Ignored.

        Returns
        -------
        TraceNormClustering
            This estimator.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> samples = [[1, 0, 0], [0, 2, 2], [-3, 0.1, 0], [0, -1, -1.1]]
        >>> dcq.TraceNormClustering(n_clusters=2).fit(samples).linkage_.shape
        (3, 4)
        """
        self._validate_params()
        if is_instance(X, "xarray", "DataArray"):
            X = np.asarray(unwrap_samples(X)[0])
            X = X[:, ~np.isnan(X).all(axis=0)]
        samples = self._validate_samples(X, dtype=np.float64)
        sample_count, variable_count = samples.shape
        if self.n_clusters and self.strength is not None:
            raise InputError("Give n_clusters or strength, not both.")
        if (self.n_clusters or 0) > sample_count:
            raise InputError(f"n_clusters is {self.n_clusters}, but n_samples={sample_count}.")
        required_bytes = 16 * sample_count**2 + 32 * samples.size
        LOCAL_CAPACITY.require_memory(
            required_bytes, f"Clustering {sample_count:,} samples", "pass fewer samples"
        )

        with open_executor(self.client) as executor:
            log_z = compute_log_partition_table(sample_count, variable_count)
            if variable_count > sample_count:  # Rotate into n dimensions, which preserves all trace norms.
                samples = np.transpose(np.linalg.qr(samples.T, "r")).copy()
            self.linkage_, total_norms = build_linkage(samples, log_z, executor)

        if self.strength is not None:
            merge_count = int((self.linkage_[:, 2] <= self.strength).sum())
            self.strength_ = float(self.strength)
        else:
            if self.n_clusters:
                merge_count = sample_count - self.n_clusters
            else:
                merge_count = select_merge_count(self.linkage_, total_norms, log_z, variable_count)
            # The maximum-likelihood strength of this partition.
            self.strength_ = float(sample_count * variable_count / (total_norms[merge_count] or 1))
        initial_labels = cut_linkage(self.linkage_, merge_count)
        self.labels_ = refine_partition(samples, initial_labels, self.strength_, log_z, self.strength is None)
        self.n_clusters_ = int(self.labels_.max() + 1)
        self.cost_ = compute_partition_cost(samples, self.labels_, self.strength_, log_z)
        return self
