"""`GraphicalLasso` and `GraphicalLassoCV`: replacements for scikit-learn's estimators, based on `fit`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn import covariance as sklearn_covariance
from sklearn import get_config
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.validation import check_is_fitted

from dcq_dask.api.fit import fit_without_warnings
from dcq_dask.api.result_warnings import warn_about_variables, warn_if_at_limit
from dcq_dask.core.arrays import Floats
from dcq_dask.estimators.function import EPS, compute_tol_per_variable, warn_if_gap_exceeds_tol
from dcq_dask.estimators.labels import align_square_matrix, require_same_rows
from dcq_dask.estimators.mixins import SharedClientMixin, SparseInputMixin
from dcq_dask.results.gaussian import compute_squared_distances
from dcq_dask.results.result import Result

# Per variable. Cross-validation scores need less accuracy than the final fit, which is warm-started.
SCORING_TOL = 1e-4


class _BaseGraphicalLasso(SparseInputMixin, SharedClientMixin, sklearn_covariance.EmpiricalCovariance):
    """The fitted attributes and query methods that `GraphicalLasso` and `GraphicalLassoCV` share."""

    tol: float
    max_iter: int
    verbose: bool
    result_: Result

    def _validate_fit_input(self, X: Any) -> Floats:
        """Validate the estimator's parameters and `X`, and return `X` as a dense float64 array."""
        self._validate_params()
        return self._validate_samples(X, ensure_min_features=2, ensure_min_samples=2, dtype=np.float64)

    def _mirror_if_centered(self, X: Floats) -> Floats:
        """With `assume_centered`, append -X to X, which makes the mean zero and keeps the second moments."""
        return np.concatenate([X, -X]) if self.assume_centered else X

    def _run_fit(self, variable_count: int, **keywords: Any) -> Result:
        """Call `fit` without standardizing. `keywords` override the options derived from the parameters."""
        options: dict[str, Any] = {
            "max_iter": max(self.max_iter, 1),
            "client": self.client,
            "progress": bool(self.verbose),
            "tol": compute_tol_per_variable(self.tol, variable_count),
        }
        return fit_without_warnings(standardize=False, normalization="none", **options | keywords)

    def _set_result(self, result: Result) -> Self:
        """Set the fitted attributes from `result`, clear the cached dense matrices, and emit any warnings."""
        for name in ("precision_", "covariance_"):
            self.__dict__.pop(name, None)
        self.result_ = result
        self.location_ = result.means * (not self.assume_centered)
        # Block "0" is the largest connected component.
        self.n_iter_ = max([1, *(event.iteration for event in result.history if event.block == "0")])
        warn_about_variables(result)
        warn_if_at_limit(result)
        warn_if_gap_exceeds_tol(self.tol, result.gap, result.status)
        return self

    @cached_property
    def precision_(self) -> Floats:
        """The dense (p, p) precision matrix, computed on first access."""
        check_is_fitted(self)
        return self.result_.precision.toarray()

    @cached_property
    def covariance_(self) -> Floats:
        """The dense (p, p) inverse of `precision_`, computed on first access."""
        check_is_fitted(self)
        return self.result_.compute_dense_covariance()

    @property
    def costs_(self) -> list[tuple[float, float]]:
        """A list of one pair: the final objective, with scikit-learn's additive constant, and duality gap."""
        return [(self.result_.objective + len(self.location_) * 2 * np.log(2 * np.pi), self.result_.gap)]

    def get_precision(self) -> Floats:
        """Return the dense precision matrix.

        Returns
        -------
        ndarray of shape (p, p)
            The attribute `precision_`.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> dcq.GraphicalLasso(0.2).fit(dcq.datasets.chain(200, 5)).get_precision().shape
        (5, 5)
        """
        return self.precision_

    def score(self, X_test: Any, y: Any = None) -> float:
        """Compute the mean log-likelihood of samples under the fitted Gaussian.

        Parameters
        ----------
        X_test : array-like or sparse matrix of shape (n, p)
            The samples. Any column labels must equal those seen in `fit`.
        y : None
            Ignored.

        Returns
        -------
        float
            The mean log-density per sample. Higher is better.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> train, test = dcq.datasets.chain(200, 5), dcq.datasets.chain(200, 5, seed=1)
        >>> dcq.GraphicalLasso(0.1).fit(train).score(test) > dcq.GraphicalLasso(5).fit(train).score(test)
        True
        """
        check_is_fitted(self)
        samples = self._validate_samples(X_test, reset=False)
        return float(self.result_.compute_log_density(samples).mean())

    def error_norm(
        self, comp_cov: Any, norm: str = "frobenius", scaling: bool = True, squared: bool = True
    ) -> float:
        """Compute the distance between `covariance_` and another covariance matrix.

        Parameters
        ----------
        comp_cov : array-like of shape (p, p)
            The matrix to compare with. Labeled rows and columns are aligned with the variables seen in `fit`.
        norm : {"frobenius", "spectral"}, default "frobenius"
            The matrix norm of the difference.
        scaling : bool, default True
            Whether to divide the squared norm by p.
        squared : bool, default True
            Whether to return the squared norm instead of the norm.

        Returns
        -------
        float
            The distance.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> estimator = dcq.GraphicalLasso(0.2).fit(dcq.datasets.chain(200, 5))
        >>> estimator.error_norm(estimator.covariance_)
        0.0
        """
        check_is_fitted(self)
        aligned = align_square_matrix(comp_cov, "comp_cov", getattr(self, "_column_labels", None))
        return float(super().error_norm(np.asarray(aligned), norm, scaling, squared))

    def mahalanobis(self, X: Any) -> Floats:
        """Compute the squared Mahalanobis distance of each sample from `location_`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n, p)
            The samples. Any column labels must equal those seen in `fit`.

        Returns
        -------
        ndarray of shape (n,)
            The squared distances.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> estimator = dcq.GraphicalLasso(0.2).fit(dcq.datasets.chain(200, 5))
        >>> estimator.mahalanobis([estimator.location_])
        array([0.])
        """
        check_is_fitted(self)
        centered = self._validate_samples(X, reset=False) - self.location_
        return compute_squared_distances(self.result_.precision, centered)


class GraphicalLasso(_BaseGraphicalLasso):
    """The graphical lasso, with the interface of `sklearn.covariance.GraphicalLasso`.

    It adds the parameter `client` and the attribute `result_`. As in scikit-learn, and unlike in `fit`, the
    samples are not standardized.

    Parameters
    ----------
    alpha : float, default 0.01
        The penalty on the off-diagonal entries of the precision matrix, in the units of the covariance.
    mode : {"cd", "lars"}, default "cd"
        Ignored. Accepted for compatibility with scikit-learn.
    covariance : "precomputed", optional
        If "precomputed", the input of `fit` is a covariance matrix instead of samples.
    tol : float, default 1e-4
        A warning is emitted if the total duality gap exceeds this. The solver aims 10,000 times lower.
    enet_tol : float, default 1e-4
        Ignored. Accepted for compatibility with scikit-learn.
    max_iter : int, default 100
        The maximum number of iterations.
    verbose : bool, default False
        Whether to display progress.
    eps : float, default machine epsilon
        Ignored. Accepted for compatibility with scikit-learn.
    assume_centered : bool, default False
        Whether to assume that the mean is zero, instead of estimating it.
    client : distributed.Client or False, optional
        The Dask client. The default is the current client, if any. False runs in this process.

    Attributes
    ----------
    result_ : Result
        The result of the fit, with the sparse precision matrix.
    location_ : ndarray of shape (p,)
        The estimated mean.
    precision_ : ndarray of shape (p, p)
        The dense precision matrix, computed on first access.
    covariance_ : ndarray of shape (p, p)
        The inverse of `precision_`, computed on first access.
    n_iter_ : int
        The number of iterations on the largest connected component.
    costs_ : list of (float, float)
        The objective and the duality gap, for the last iteration only.
    n_features_in_ : int
        The number of variables seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names seen in `fit`, if all are strings.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> estimator = dcq.GraphicalLasso(alpha=0.2).fit(dcq.datasets.chain(200, 5))
    >>> estimator.precision_.shape, estimator.result_.converged
    ((5, 5), True)
    """

    _parameter_constraints = sklearn_covariance.GraphicalLasso._parameter_constraints | {
        "client": "no_validation"
    }

    def __init__(
        self,
        alpha: float = 0.01,
        *,
        mode: str = "cd",
        covariance: str | None = None,
        tol: float = 1e-4,
        enet_tol: float = 1e-4,
        max_iter: int = 100,
        verbose: bool = False,
        eps: float = EPS,
        assume_centered: bool = False,
        client: Any = None,
    ) -> None:
        self.alpha = alpha
        self.mode = mode
        self.covariance = covariance
        self.tol = tol
        self.enet_tol = enet_tol
        self.max_iter = max_iter
        self.verbose = verbose
        self.eps = eps
        self.assume_centered = assume_centered
        self.client = client

    def fit(self, X: Any, y: Any = None) -> Self:
        """Estimate the sparse precision matrix.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n, p)
            The samples. With `covariance="precomputed"`, the (p, p) covariance matrix, whose rows are aligned
            with its columns if they are labeled.
        y : None
            Ignored.

        Returns
        -------
        GraphicalLasso
            This estimator.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> estimator = dcq.GraphicalLasso(0.3, covariance="precomputed").fit([[1.0, 0.9], [0.9, 1.0]])
        >>> estimator.covariance_.round(2).tolist()
        [[1.0, 0.6], [0.6, 1.0]]
        """
        if self.covariance == "precomputed":
            X = self._validate_fit_input(align_square_matrix(X, "X"))
            result = self._run_fit(X.shape[1], covariance=X, alpha=self.alpha)
        else:
            X = self._validate_fit_input(X)
            result = self._run_fit(X.shape[1], data=self._mirror_if_centered(X), alpha=self.alpha)
        return self._set_result(result)


def _make_cv_results(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the `columns` of a cross-validated `Selection` to scikit-learn's `cv_results_`."""
    split_scores = {
        f"{name}_test_score": values for name, values in columns.items() if name.startswith("split")
    }
    return {
        "alphas": columns["alpha"],
        **split_scores,
        "mean_test_score": columns["score"],
        "std_test_score": np.std(list(split_scores.values()), axis=0),
    }


class GraphicalLassoCV(_BaseGraphicalLasso):
    """The graphical lasso with a cross-validated alpha, like `sklearn.covariance.GraphicalLassoCV`.

    It adds the parameter `client` and the attribute `result_`. The samples are not standardized. Unlike in
    scikit-learn, held-out samples are centered on the training mean.

    Parameters
    ----------
    alphas : int or array-like, default 4
        The candidate alphas, which are tried without refinement. With any integer, the search builds its own
        grid.
    n_refinements : int, default 4
        If `alphas` is an integer, the spacing around the best alpha is halved `n_refinements // 2` times.
    cv : int, cross-validation splitter or iterable, optional
        The folds. The default is five contiguous folds.
    tol : float, default 1e-4
        A warning is emitted if the total duality gap of the final fit exceeds this. The solver aims 10,000
        times lower.
    enet_tol : float, default 1e-4
        Ignored. Accepted for compatibility with scikit-learn.
    max_iter : int, default 100
        The maximum number of iterations of each solve.
    mode : {"cd", "lars"}, default "cd"
        Ignored. Accepted for compatibility with scikit-learn.
    n_jobs : int, optional
        The number of threads. None or a negative number uses all cores.
    verbose : bool, default False
        Whether to display progress.
    eps : float, default machine epsilon
        Ignored. Accepted for compatibility with scikit-learn.
    assume_centered : bool, default False
        Whether to assume that the mean is zero, instead of estimating it.
    client : distributed.Client or False, optional
        The Dask client. The default is the current client, if any. False runs in this process.

    Attributes
    ----------
    alpha_ : float
        The selected alpha.
    cv_results_ : dict of ndarray
        The "alphas" that were tried, and their mean held-out log-densities: "split0_test_score" and so on for
        each fold, with their "mean_test_score" and "std_test_score".
    result_ : Result
        The result of the final fit, with the sparse precision matrix.
    location_ : ndarray of shape (p,)
        The estimated mean.
    precision_ : ndarray of shape (p, p)
        The dense precision matrix, computed on first access.
    covariance_ : ndarray of shape (p, p)
        The inverse of `precision_`, computed on first access.
    n_iter_ : int
        The number of iterations of the final fit on the largest connected component.
    costs_ : list of (float, float)
        The objective and the duality gap, for the last iteration only.
    n_features_in_ : int
        The number of variables seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names seen in `fit`, if all are strings.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> estimator = dcq.GraphicalLassoCV(alphas=[1.0, 0.1, 0.001]).fit(dcq.datasets.chain(60, 20))
    >>> estimator.alpha_
    0.1
    """

    _parameter_constraints = sklearn_covariance.GraphicalLassoCV._parameter_constraints | {
        "client": "no_validation"
    }

    def __init__(
        self,
        *,
        alphas: Any = 4,
        n_refinements: int = 4,
        cv: Any = None,
        tol: float = 1e-4,
        enet_tol: float = 1e-4,
        max_iter: int = 100,
        mode: str = "cd",
        n_jobs: int | None = None,
        verbose: bool = False,
        eps: float = EPS,
        assume_centered: bool = False,
        client: Any = None,
    ) -> None:
        self.alphas = alphas
        self.n_refinements = n_refinements
        self.cv = cv
        self.tol = tol
        self.enet_tol = enet_tol
        self.max_iter = max_iter
        self.mode = mode
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.eps = eps
        self.assume_centered = assume_centered
        self.client = client

    get_metadata_routing = sklearn_covariance.GraphicalLassoCV.get_metadata_routing

    def _make_splits(self, X: Floats, y: Any, params: dict[str, Any]) -> list[tuple[Any, Any]]:
        """Return the (train, test) indices of each fold, into the rows of `_mirror_if_centered(X)`."""
        splitter = check_cv(self.cv, y, classifier=False)
        if get_config()["enable_metadata_routing"]:
            params = process_routing(self, "fit", **params).splitter.split
        row_indices = np.arange(len(X))  # Converts any boolean masks to indices.
        splits = [(row_indices[train], row_indices[test]) for train, test in splitter.split(X, y, **params)]
        if self.assume_centered:
            return [(np.concatenate([train, train + len(X)]), test) for train, test in splits]
        return splits

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Select alpha by cross-validation, and then fit all samples at that alpha.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n, p)
            The samples.
        y : array-like of shape (n,), optional
            Passed to the splitter, and otherwise ignored.
        **params
            Passed to the splitter, such as `groups`. Any row labels must equal those of `X`.

        Returns
        -------
        GraphicalLassoCV
            This estimator.

        Examples
        --------
        >>> import numpy as np
        >>> from sklearn.model_selection import GroupKFold
        >>> import dcq_dask as dcq
        >>> estimator = dcq.GraphicalLassoCV(alphas=[1.0, 0.1, 0.001], cv=GroupKFold(3))
        >>> estimator.fit(dcq.datasets.chain(60, 20), groups=np.arange(60) // 10).alpha_
        0.1
        """
        require_same_rows(X, y=y, **params)
        X = self._validate_fit_input(X)
        variable_count = X.shape[1]
        splits = self._make_splits(X, y, params)
        samples = self._mirror_if_centered(X)
        grid_options: dict[str, Any]
        if isinstance(self.alphas, Integral):
            grid_options = {"refinements": self.n_refinements // 2}
        else:
            grid_options = {"alphas": self.alphas, "refinements": 0}
        n_threads = self.n_jobs if self.n_jobs and self.n_jobs > 0 else None
        search_result = self._run_fit(
            variable_count,
            data=samples,
            alpha="cv",
            cv=splits,
            max_degree=np.inf,
            tol=SCORING_TOL,
            n_threads=n_threads,
            **grid_options,
        )
        selection = search_result.selection
        assert selection
        self.alpha_ = selection.alpha
        self.cv_results_ = _make_cv_results(selection.columns)
        final_result = self._run_fit(
            variable_count, data=samples, alpha=self.alpha_, init=search_result, n_threads=n_threads
        )
        return self._set_result(replace(final_result, selection=selection))
