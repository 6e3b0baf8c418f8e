"""Replacements for nilearn's group-sparse covariance estimators.

They solve the problem of `fit_joint` with the group penalty, the weights w_k = n_k / Σn and no ℓ₁ term, so
their `alpha` is the `beta` of `fit_joint`.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.covariance import empirical_covariance
from sklearn.model_selection import check_cv
from sklearn.preprocessing import scale
from sklearn.utils.validation import check_array, check_is_fitted, check_memory

from dcq_dask.api.fit_joint import fit_joint_without_warnings
from dcq_dask.api.result_warnings import warn_about_joint
from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import InputError
from dcq_dask.core.options import GroupsOptions
from dcq_dask.core.validation import check_alphas, check_count, check_positive
from dcq_dask.estimators.labels import COLUMNS, get_labels, match_labels
from dcq_dask.estimators.mixins import SharedClientMixin
from dcq_dask.execution.factory import run_functions
from dcq_dask.io.containers import is_default_index
from dcq_dask.results.joint import Joint

MAX_SWEEPS = 1000
MIN_TOL = 1e-12  # The tolerances are duality gaps per variable.
MAX_FINAL_TOL = 1e-6
MAX_SCORING_TOL = 1e-4
GRID_RATIO = 1e-2  # The first grid ends at this fraction of the smallest alpha that gives no edge.
TIE_TOLERANCE = 1e-10  # Scores that differ by less are equal up to rounding.


def _fit_subjects(subjects: Sequence[Floats], alpha: float, options: GroupsOptions) -> Joint:
    """Solve nilearn's problem for `subjects`. A single subject gives a `Joint` with two identical groups."""
    if len(subjects) == 1:
        # A joint fit needs two groups. Two copies multiply the group penalty by sqrt(2).
        subjects = [*subjects] * 2
        alpha = alpha / 2**0.5
    sample_counts = np.array([len(subject) for subject in subjects])
    return fit_joint_without_warnings(
        list(subjects),
        groups=None,
        alpha=0.0,
        beta=alpha,
        penalty="group",
        weights=sample_counts / sample_counts.sum(),
        options={"standardize": False, "normalization": "none", "max_iter": MAX_SWEEPS, **options},
    )


def _score_fold(
    alpha: float, tol: float, splits: Sequence[tuple[Indices, Indices]], subjects: list[Floats]
) -> float:
    """Return nilearn's held-out score, Σ w_k (log det Θ_k - tr S_kΘ_k), for one split of each subject.

    Each training set and each test set is standardized separately, and S_k is the test covariance.
    """
    training_sets = [scale(subject[train]) for subject, (train, _) in zip(subjects, splits, strict=True)]
    joint = _fit_subjects(
        training_sets, alpha, {"tol": tol, "client": False, "progress": False, "n_threads": 1}
    )
    scores = []
    for result, subject, (_, test) in zip(joint.values(), subjects, splits, strict=False):
        test_columns = scale(subject[test]).T
        trace = np.vdot(test_columns, result.precision @ test_columns) / test_columns.shape[1]
        scores.append(result.log_det - trace)
    return float(np.average(scores, weights=[len(samples) for samples in training_sets]))


def _compute_tol_per_variable(name: str, tol: float | None, feature_count: int, max_tol: float) -> float:
    """Convert `tol`, a bound on the total duality gap, to a bound per variable of at most `max_tol`."""
    return float(np.clip(check_positive(name, tol or 1) / feature_count, MIN_TOL, max_tol))


def _compute_alpha_max(subjects: list[Floats]) -> float:
    """Return the smallest alpha that gives no edge, max_{i<j} sqrt(Σ_k (w_k S_k,ij)²), or 1 if it is 0."""
    total_count = sum(map(len, subjects))
    squared_norms = sum(
        (empirical_covariance(subject) * len(subject) / total_count) ** 2 for subject in subjects
    )
    return float(np.triu(squared_norms, 1).max()) ** 0.5 or 1.0


def _find_best_index(path: list[tuple[float, float]]) -> int:
    """Return the index of the (alpha, score) with the highest score. As in nilearn, the last wins a tie."""
    scores = np.array([score for _, score in path])
    return int(np.flatnonzero(scores >= scores.max() - TIE_TOLERANCE)[-1])


def _refine_grid(path: list[tuple[float, float]], alpha_count: int) -> Floats:
    """Return `alpha_count` alphas between the neighbors of the best in `path`, whose alphas descend."""
    best_index = _find_best_index(path)
    if best_index == len(path) - 1:
        upper = path[best_index][0]
        lower = GRID_RATIO * upper
    else:
        upper = path[max(best_index - 1, 0)][0]
        lower = path[best_index + 1][0]
    return np.geomspace(upper, lower, alpha_count + 2)[1:-1]


def _validate_subjects(subjects: Any) -> list[Floats]:
    """Return a float64 copy of each subject, with labeled columns aligned to the first labeled subject."""
    if not isinstance(subjects, list | tuple) and np.ndim(subjects) == 2:
        subjects = [subjects]
    if not isinstance(subjects, list | tuple) and np.ndim(subjects) != 3:
        raise InputError("subjects must be a list of arrays, each with a row for each sample.")
    arrays = [
        check_array(subject, dtype=np.float64, copy=True, ensure_min_samples=2, ensure_min_features=2)
        for subject in subjects
    ]
    if len({array.shape[1] for array in arrays}) != 1:
        raise InputError("All subjects must have the same number of features.")
    expected = None
    for index, subject in enumerate(subjects):
        labels = get_labels(subject, COLUMNS)
        order = match_labels(labels, expected, f"the columns of subject {index}", "the earlier subjects")
        if order is not None:
            arrays[index] = arrays[index][:, order]
        elif labels is not None and (expected is None or is_default_index(expected)):
            expected = labels
    return arrays


class _BaseGroupSparseCovariance(SharedClientMixin):
    """The final fit and the fitted attributes that both group-sparse estimators share."""

    tol: float | None
    verbose: int

    def _fit_at_alpha(self, subjects: list[Floats], alpha: float) -> Self:
        """Fit the validated `subjects`, set the fitted attributes, and clear the cached dense matrices."""
        for name in ("precisions_", "covariances_"):
            self.__dict__.pop(name, None)
        self._subjects = subjects
        self.n_features_in_ = subjects[0].shape[1]
        tol = _compute_tol_per_variable("tol", self.tol, self.n_features_in_, MAX_FINAL_TOL)
        options: GroupsOptions = {"tol": tol, "client": self.client, "progress": bool(self.verbose)}
        self.joint_ = _fit_subjects(subjects, alpha, options)
        warn_about_joint(self.joint_, check_quality=False)
        return self

    @cached_property
    def precisions_(self) -> Floats:
        """The dense precision matrices, of shape (p, p, n_subjects), computed on first access."""
        check_is_fitted(self)
        precisions = [self.joint_[index].precision.toarray() for index in range(len(self._subjects))]
        return np.stack(precisions, axis=-1)

    @cached_property
    def covariances_(self) -> Floats:
        """The empirical covariance matrices, of shape (p, p, n_subjects), computed on first access."""
        check_is_fitted(self)
        return np.stack([empirical_covariance(subject) for subject in self._subjects], axis=-1)


class GroupSparseCovariance(_BaseGroupSparseCovariance):
    """Sparse precision matrices with the same edges for all subjects, like nilearn's `GroupSparseCovariance`.

    It adds the parameter `client` and the attribute `joint_`. The samples are not standardized.

    Parameters
    ----------
    alpha : float, default 0.1
        The weight of the group penalty Σ_{i≠j} sqrt(Σ_k Θ_k,ij²).
    tol : float or None, default 1e-3
        The total duality gap to certify. At most 1e-6 per variable is used, however large `tol` is.
    max_iter : int, default 10
        Ignored. Accepted for compatibility with nilearn.
    verbose : int, default 0
        Progress is displayed if this is nonzero.
    memory : optional
        Ignored. Accepted for compatibility with nilearn.
    memory_level : int, default 0
        Ignored. Accepted for compatibility with nilearn.
    client : distributed.Client or False, optional
        The Dask client. The default is the current client, if any. False runs in this process.

    Attributes
    ----------
    joint_ : Joint
        The result of the fit, with a sparse precision matrix for each subject index.
    precisions_ : ndarray of shape (p, p, n_subjects)
        The dense precision matrices, computed on first access.
    covariances_ : ndarray of shape (p, p, n_subjects)
        The empirical covariance matrices, computed on first access.
    n_features_in_ : int
        The number of variables seen in `fit`.
    memory_ : object
        A placeholder for nilearn's cache. Nothing is cached.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> subjects = [dcq.datasets.chain(100, 5, seed=seed) for seed in range(3)]
    >>> dcq.GroupSparseCovariance(alpha=0.1).fit(subjects).precisions_.shape
    (5, 5, 3)
    """

    def __init__(
        self,
        alpha: float = 0.1,
        tol: float | None = 1e-3,
        max_iter: int = 10,
        verbose: int = 0,
        memory: Any = None,
        memory_level: int = 0,
        client: Any = None,
    ) -> None:
        self.alpha = alpha
        self.tol = tol
        self.max_iter = max_iter
        self.verbose = verbose
        self.memory = memory
        self.memory_level = memory_level
        self.client = client

    def fit(self, subjects: Any, y: Any = None) -> Self:
        """Estimate the precision matrices of all subjects jointly.

        Parameters
        ----------
        subjects : list of array-like of shape (n_k, p)
            The samples of each subject, or one 2-D array for a single subject. Labeled columns are aligned
            with those of the first labeled subject.
        y : None
            Ignored.

        Returns
        -------
        GroupSparseCovariance
            This estimator.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> subjects = [dcq.datasets.chain(100, 5), dcq.datasets.chain(60, 5, seed=1)]
        >>> dcq.GroupSparseCovariance().fit(subjects).joint_.converged
        True
        """
        self.memory_ = check_memory(None)
        return self._fit_at_alpha(_validate_subjects(subjects), self.alpha)


class GroupSparseCovarianceCV(_BaseGroupSparseCovariance):
    """`GroupSparseCovariance` with a cross-validated alpha, like nilearn's `GroupSparseCovarianceCV`.

    As in nilearn, the folds are standardized and the final fit is not, so standardize the subjects first.

    Parameters
    ----------
    alphas : int or array-like, default 4
        The candidate alphas, which are tried without refinement, or the number of alphas in each grid.
    n_refinements : int, default 4
        If `alphas` is an integer, the number of grids. Each after the first surrounds the best alpha so far.
    cv : int or cross-validation splitter, optional
        The folds of each subject. The default is five contiguous folds.
    tol_cv : float, default 1e-2
        The total duality gap to certify in each fold. At most 1e-4 per variable is used.
    max_iter_cv : int, default 50
        Ignored. Accepted for compatibility with nilearn.
    tol : float or None, default 1e-3
        The total duality gap to certify in the final fit. At most 1e-6 per variable is used.
    max_iter : int, default 100
        Ignored. Accepted for compatibility with nilearn.
    verbose : int, default 0
        The progress of the final fit is displayed if this is nonzero.
    n_jobs : int, default 1
        Ignored. Accepted for compatibility with nilearn.
    debug : bool, default False
        Ignored. Accepted for compatibility with nilearn.
    early_stopping : bool, default True
        Ignored. Accepted for compatibility with nilearn.
    client : distributed.Client or False, optional
        The Dask client that runs one task per alpha and fold, and the final fit. The default is the current
        client, if any. False runs in this process.

    Attributes
    ----------
    alpha_ : float
        The selected alpha. The smallest alpha wins a tie.
    cv_alphas_ : list of float
        The alphas that were tried, in descending order.
    cv_scores_ : ndarray of shape (len(cv_alphas_),)
        The held-out score of each alpha, Σ w_k (log det Θ_k - tr S_kΘ_k), averaged over the folds.
    joint_ : Joint
        The result of the final fit, with a sparse precision matrix for each subject index.
    precisions_ : ndarray of shape (p, p, n_subjects)
        The dense precision matrices, computed on first access.
    covariances_ : ndarray of shape (p, p, n_subjects)
        The empirical covariance matrices, computed on first access.
    n_features_in_ : int
        The number of variables seen in `fit`.

    Examples
    --------
    >>> from sklearn.preprocessing import scale
    >>> import dcq_dask as dcq
    >>> subjects = [scale(dcq.datasets.chain(100, 5, seed=seed)) for seed in range(2)]
    >>> dcq.GroupSparseCovarianceCV(alphas=[0.5, 0.05], cv=2).fit(subjects).alpha_
    0.05
    """

    def __init__(
        self,
        alphas: Any = 4,
        n_refinements: int = 4,
        cv: Any = None,
        tol_cv: float = 1e-2,
        max_iter_cv: int = 50,
        tol: float | None = 1e-3,
        max_iter: int = 100,
        verbose: int = 0,
        n_jobs: int = 1,
        debug: bool = False,
        early_stopping: bool = True,
        client: Any = None,
    ) -> None:
        self.alphas = alphas
        self.n_refinements = n_refinements
        self.cv = cv
        self.tol_cv = tol_cv
        self.max_iter_cv = max_iter_cv
        self.tol = tol
        self.max_iter = max_iter
        self.verbose = verbose
        self.n_jobs = n_jobs
        self.debug = debug
        self.early_stopping = early_stopping
        self.client = client

    def fit(self, subjects: Any, y: Any = None) -> Self:
        """Select alpha by cross-validation, and then fit all samples at that alpha.

        Parameters
        ----------
        subjects : list of array-like of shape (n_k, p)
            The samples of each subject, or one 2-D array for a single subject. Labeled columns are aligned
            with those of the first labeled subject.
        y : None
            Ignored.

        Returns
        -------
        GroupSparseCovarianceCV
            This estimator.

        Examples
        --------
        >>> from sklearn.preprocessing import scale
        >>> import dcq_dask as dcq
        >>> subjects = [scale(dcq.datasets.chain(100, 5, seed=seed)) for seed in range(2)]
        >>> estimator = dcq.GroupSparseCovarianceCV(alphas=3, n_refinements=2, cv=2).fit(subjects)
        >>> len(estimator.cv_alphas_)
        6
        """
        subjects = _validate_subjects(subjects)
        # Each fold has one (train, test) split per subject.
        folds = list(zip(*(check_cv(self.cv).split(subject) for subject in subjects), strict=True))
        tol = _compute_tol_per_variable("tol_cv", self.tol_cv, subjects[0].shape[1], MAX_SCORING_TOL)
        path: list[tuple[float, float]] = []  # (alpha, mean score), by descending alpha.

        def extend_path(alphas: Any) -> None:
            tasks = [partial(_score_fold, float(alpha), tol, splits) for alpha in alphas for splits in folds]
            fold_scores = run_functions(self.client, "score-alpha", tasks, subjects)
            mean_scores = np.reshape(fold_scores, (-1, len(folds))).mean(axis=1)
            path.extend(zip(map(float, alphas), mean_scores, strict=True))
            path.sort(reverse=True)

        if isinstance(self.alphas, Integral):
            alpha_count = check_count("alphas", self.alphas, 2)
            alpha_max = _compute_alpha_max(subjects)
            extend_path(np.geomspace(alpha_max, GRID_RATIO * alpha_max, alpha_count))
            grid_count = check_count("n_refinements", self.n_refinements, 1)
            for _ in range(grid_count - 1):
                extend_path(_refine_grid(path, alpha_count))
        else:
            extend_path(check_alphas("alphas", self.alphas))
        self.cv_alphas_ = [alpha for alpha, _ in path]
        self.cv_scores_ = np.array([score for _, score in path])
        self.alpha_ = self.cv_alphas_[_find_best_index(path)]
        return self._fit_at_alpha(subjects, self.alpha_)
