"""`Job`: the picklable definition of a fit."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from dcq_dask.core.arrays import Floats, Indices, as_floats
from dcq_dask.core.fingerprint import compute_row_digests
from dcq_dask.core.options import Settings
from dcq_dask.core.variables import AsRead, EdgeWeights, Variables
from dcq_dask.covariance.empirical import MISSING_OPTIONS
from dcq_dask.covariance.estimate import Summary
from dcq_dask.pipeline.selection_settings import SelectionSettings
from dcq_dask.preprocessing.logarithms import compute_log_returns
from dcq_dask.preprocessing.metadata import SampleMetadata
from dcq_dask.preprocessing.pipeline import count_dropped_rows
from dcq_dask.results.selection import Selection


def _hash_arrays(*arrays: Floats) -> str:
    return hashlib.sha256(b"".join(compute_row_digests(np.atleast_2d(array)) for array in arrays)).hexdigest()


def _hash_rounded(values: Any) -> str | None:
    """Return a digest of the columns of `values`, rounded to 9 decimals, or None for None."""
    return None if values is None else _hash_arrays(values.T.round(9))


def _hash_sparse_matrix(matrix: sparse.csr_array | None) -> str | None:
    return None if matrix is None else _hash_arrays(matrix.data, matrix.indices, matrix.indptr)


@dataclass(frozen=True, repr=False)
class Job:
    """The input, the penalty and the settings of one fit."""

    values: Any  # A NumPy or Dask array: samples of shape (n, p), or a covariance of shape (p, p).
    is_covariance: bool
    n_samples: int | None
    variables: Variables
    alpha: float | Floats  # With `search`, this is a placeholder until `selection` is set.
    init: sparse.csr_array | None  # The starting precision matrix, in the input's units.
    settings: Settings
    metadata: SampleMetadata | None = None  # Set if the preprocessing needs dates, confounds or weights.
    edge_weights: EdgeWeights | None = None
    reading: dict[str, Any] = field(default_factory=dict)
    as_read: AsRead = field(default_factory=AsRead)
    files: tuple[str, ...] = ()  # The local files that a lazy `values` has yet to read.
    search: SelectionSettings | None = None  # How to select the penalties, unless they are fixed.
    selection: Selection | None = None  # The outcome of `search`, once it has run.
    label: str = ""  # Replaces `penalty_description` in `title`.
    sources: tuple[str, ...] = ()  # Every local file that the job has read.
    merge_duplicates: bool = True  # Whether grid cells at the same position are modeled as one variable.
    is_sparse: bool = False  # Whether `values` are the chunks of a sparse matrix, in a single fit.
    is_multi_group: bool = False  # Whether the job stands for fits to several groups or resamples.
    first_fit: sparse.csr_array | None = None  # The first precision matrix of an adaptive fit, if known.
    missing_options: tuple[str, ...] = tuple(MISSING_OPTIONS)  # The values of `missing` that would be valid.

    @property
    def row_count(self) -> int:
        """The number of samples that folds divide: the rows of `values`, less one for `log_returns`."""
        return len(self.values) - count_dropped_rows(self.settings)

    def with_warm_start(self, precision: sparse.csr_array | None) -> "Job":
        """Return the job with `precision` as its `init`, or unchanged for None.

        Unless `levels` or `n_clusters` is set, this also disables the hierarchy of blocks, because block
        solves would discard the long-range dependence in `precision`.
        """
        if precision is None:
            return self
        settings = self.settings
        if settings.levels is None and settings.n_clusters is None:
            settings = settings.with_options(levels=0)
        return replace(self, init=precision, settings=settings)

    def apply_log_returns(self) -> "Job":
        """Return the job with its prices converted to log returns, if its settings request them.

        This must precede `select_rows`, so that no return spans the dates of omitted rows.
        """
        if not self.settings.log_returns:
            return self
        values = compute_log_returns(as_floats(self.values), self.variables)
        settings = self.settings.with_options(log_returns=False)
        return replace(self, values=values, n_samples=len(values), settings=settings)

    def select_rows(self, rows: Indices) -> "Job":
        """Return the job restricted to the samples with the indices `rows`."""
        metadata = self.metadata and self.metadata.take(rows).drop_unused_seasons()
        return replace(self, values=self.values[rows], n_samples=len(rows), metadata=metadata)

    def get_sample_weights(self, rows: Indices) -> Floats:
        """Return the weights of the samples with the indices `rows`. They are 1 in an unweighted job."""
        return self.metadata.sample_weights[rows] if self.metadata else np.ones(len(rows))

    def _hash_edge_weights(self) -> str | None:
        weights = self.edge_weights
        if not weights:
            return None
        return _hash_arrays(weights.pairs.T, weights.multipliers, np.array(weights.forbids_unlisted))

    def _format_alpha_key(self) -> str:
        return repr(self.alpha) if isinstance(self.alpha, float) else _hash_arrays(self.alpha)

    def compute_problem_key(self) -> str:
        """Return a key that distinguishes the problems that one job solves in turn, as in adaptive fits."""
        settings = self.settings
        key = f"{self._format_alpha_key()} {settings.latent} {self._hash_edge_weights()}"
        return f"{key} {settings.min_weight} {settings.weighting_distance}" if settings.is_weighted else key

    @property
    def penalty_description(self) -> str:
        """The penalty as a phrase, such as "alpha 0.3"."""
        search = self.search
        if not search:
            return f"alpha {self.alpha:g}" if isinstance(self.alpha, float) else "a matrix of weights"
        alpha = (
            f"alpha {search.alphas[0]:g}"
            if search.rule == "given" and search.alphas
            else f"alpha by the rule {search.rule}"
        )
        return f"{alpha}, with a search for mu" if search.latent else alpha

    @property
    def title(self) -> str:
        """A one-line description of the job, for progress displays."""
        samples = f", {self.n_samples:,} samples" if self.n_samples else ""
        return f"{self.variables.count:,} variables{samples}, {self.label or self.penalty_description}"

    def build_identity(self, summary: Summary) -> dict[str, Any]:
        """Return the inputs and settings that must match for this job to resume a stored one.

        `max_iter`, `time_limit` and `n_threads` only limit the effort, so they may differ.
        """
        settings = vars(self.settings).copy()
        for name in ("max_iter", "time_limit", "n_threads"):
            del settings[name]
        uses_positions = (
            settings["distance_scale"] or settings["max_distance"] or settings["weighting"] == "distance"
        )
        positions = self.variables.compute_positions() if uses_positions else None
        unselected = self.metadata and self.metadata.unselected
        return settings | {
            "data": summary.fingerprint,
            "merged cells": len(summary.merged) or None,
            "covariance": self.is_covariance,
            "alpha": self._format_alpha_key(),
            "rule": self.search and self.search.build_identity(),
            "dates": self.metadata and _hash_arrays(self.metadata.seasons, self.metadata.elapsed.round(9)),
            "confounds": _hash_rounded(self.metadata and self.metadata.design),
            "weights": _hash_rounded(self.metadata and self.metadata.weights),
            "unselected columns": _hash_rounded(unselected and unselected.log_levels),
            "edge lists": self._hash_edge_weights(),
            "positions": _hash_rounded(positions and positions.points),
            "init": _hash_sparse_matrix(self.init),
            "first fit": _hash_sparse_matrix(self.first_fit),
        }
