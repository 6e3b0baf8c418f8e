"""`FactorAnalysis`: a low-rank plus diagonal covariance, with a fixed rank or a trace-norm penalty."""

from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from dask.system import CPU_COUNT
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import check_cv
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import emit_warning
from dcq_dask.core.threads import SERIAL, ThreadPool, limit_blas_threads
from dcq_dask.estimators.mixins import SharedClientMixin, SparseInputMixin
from dcq_dask.execution.factory import run_functions
from dcq_dask.factor_analysis.fixed_rank import FactorFit, fit_fixed_rank
from dcq_dask.factor_analysis.likelihood import FactorModel, SampleStatistics
from dcq_dask.factor_analysis.trace_norm import fit_trace_norm

DEFAULT_TOL = 3e-6
DEFAULT_MAX_ITER = 1000


def compute_median_variance(samples: Floats) -> float:
    """Return the median variance of the non-constant columns of `samples`, or 1 if all are constant."""
    variances = samples.var(axis=0)[np.ptp(samples, axis=0) > 0]
    return float(np.median(variances)) if len(variances) else 1.0


def fit_factors(
    centered: Floats,
    rank: int | None,
    penalty: float,
    noise_floor: float,
    tol: float = DEFAULT_TOL,
    max_iter: int = DEFAULT_MAX_ITER,
    seed: Any = 0,
    pool: ThreadPool = SERIAL,
    pooling: float = 0.0,
) -> FactorFit:
    """Fit a factor model to the (n, p) `centered` samples, to a tolerance of `tol` per variable.

    If the trace-norm `penalty` is 0, `rank` is the number of factors, and None means p. Otherwise `rank` is
    the initial number. Each noise variance is `noise_floor` + the unexplained variance / (1 + `pooling`).
    """
    statistics = SampleStatistics.from_centered(centered, noise_floor, pooling)
    variable_count = centered.shape[1]
    total_tol = tol * variable_count
    if penalty:
        return fit_trace_norm(statistics, penalty, rank, total_tol, max_iter, seed)
    return fit_fixed_rank(
        statistics, variable_count if rank is None else rank, total_tol, max_iter, seed, pool
    )


def make_penalty_grid(sample_count: int, variable_count: int, variance: float, grid_size: int) -> list[float]:
    """Return descending trace-norm penalties, from 3 to 0.03 times a reference penalty.

    The reference just removes the largest factor that independent noise with this `variance` would show.
    """
    # The upper edge of the Marchenko-Pastur distribution, minus 1.
    eigenvalue_excess = variable_count / sample_count + 2 * np.sqrt(variable_count / sample_count)
    reference_penalty = eigenvalue_excess / np.sqrt(variance)
    return list(map(float, reference_penalty * np.geomspace(3, 0.03, grid_size)))


def _score_fold(fit_model: Any, train_rows: Indices, test_rows: Indices, samples: Floats) -> float:
    """Apply `fit_model` to the centered `train_rows`, and return the mean log-density of `test_rows`."""
    mean = samples[train_rows].mean(axis=0)
    model = fit_model(samples[train_rows] - mean).model
    return float(model.compute_log_density(samples[test_rows] - mean).mean())


class FactorAnalysis(ClassNamePrefixFeaturesOutMixin, TransformerMixin, SparseInputMixin, SharedClientMixin):
    """Factor analysis: a Gaussian model with the covariance LLᵀ + diag(ψ).

    L is the (p, rank) matrix of loadings, and ψ holds the noise variances. An iteration takes O(n p rank)
    time.

    Parameters
    ----------
    n_components : int, optional
        The rank. The default is full rank. With `trace_norm`, it is the initial rank, whose default is 48,
        doubled for as long as the penalty removes no factor.
    trace_norm : float or "cv", default 0.0
        The penalty on the sum of the singular values of L, which is added to the negative mean log-likelihood
        and determines the rank. Its unit is the inverse of the data's. "cv" selects it by held-out
        likelihood.
    noise_prior : float, default 1e-4
        A gamma prior on each 1/ψ keeps ψ above this fraction of the variables' median variance. 0 disables
        the prior.
    tol : float, default 3e-6
        The fit stops when three iterations improve the objective by less than this per sample and variable.
    max_iter : int, default 1000
        The maximum number of iterations.
    cv : int, cross-validation splitter or iterable, optional
        The folds for `trace_norm="cv"`. The default is five contiguous folds.
    random_state : int, RandomState or None, default 0
        The seed of the random initialization.
    client : distributed.Client or False, optional
        The Dask client that runs the cross-validation. The default is the current client, if any. False runs
        in this process.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, p)
        Lᵀ, in the data's units. The entry of largest magnitude in each row is positive.
    n_components_ : int
        The rank of the fitted model.
    noise_variance_ : ndarray of shape (p,)
        The noise variances ψ.
    mean_ : ndarray of shape (p,)
        The mean of the training samples.
    trace_norm_ : float
        The penalty that was used.
    n_iter_ : int
        The number of iterations.
    cv_results_ : dict of ndarray
        With `trace_norm="cv"`, each candidate "trace_norm" and its "mean_test_score", the mean held-out
        log-density.
    n_features_in_ : int
        The number of variables seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names seen in `fit`, if all are strings.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> X = dcq.datasets.factor_model(200, 10)
    >>> dcq.FactorAnalysis(n_components=2).fit_transform(X).shape
    (200, 2)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_components": [Interval(Integral, 0, None, closed="left"), None],
        "trace_norm": [Interval(Real, 0, None, closed="left"), StrOptions({"cv"})],
        "noise_prior": [Interval(Real, 0, None, closed="left")],
        "tol": [Interval(Real, 0, None, closed="left")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "cv": ["cv_object"],
        "random_state": ["random_state"],
        "client": "no_validation",
    }

    def __init__(
        self,
        n_components: int | None = None,
        *,
        trace_norm: float | str = 0.0,
        noise_prior: float = 1e-4,
        tol: float = DEFAULT_TOL,
        max_iter: int = DEFAULT_MAX_ITER,
        cv: Any = None,
        random_state: Any = 0,
        client: Any = None,
    ) -> None:
        self.n_components = n_components
        self.trace_norm = trace_norm
        self.noise_prior = noise_prior
        self.tol = tol
        self.max_iter = max_iter
        self.cv = cv
        self.random_state = random_state
        self.client = client

    def _select_penalty(self, X: Floats, fit_model: Any) -> float:
        """Return the trace-norm penalty with the best held-out likelihood, and set `cv_results_`."""
        penalties = make_penalty_grid(len(X), X.shape[1], compute_median_variance(X), 11)
        splits = list(check_cv(self.cv).split(X))
        tasks = [
            partial(_score_fold, partial(fit_model, penalty=penalty), *split)
            for penalty in penalties
            for split in splits
        ]
        fold_scores = run_functions(self.client, "fit-factors", tasks, X)
        mean_scores = np.reshape(fold_scores, (len(penalties), -1)).mean(axis=1)
        self.cv_results_ = {"trace_norm": np.array(penalties), "mean_test_score": mean_scores}
        return penalties[mean_scores.argmax()]

    def _warn_about_nonconvergence(self) -> None:
        if self.n_iter_ >= self.max_iter:
            cause = f"reached max_iter={self.max_iter}"
        else:
            cause = "stopped early because its line search failed"
        emit_warning(f"FactorAnalysis {cause}.", ConvergenceWarning)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the loadings and the noise variances.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n, p)
            The training samples.
        y : None
            Ignored.

        Returns
        -------
        FactorAnalysis
            This estimator.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> dcq.FactorAnalysis(2).fit(dcq.datasets.factor_model(200, 10)).components_.shape
        (2, 10)
        """
        self._validate_params()
        self.__dict__.pop("cv_results_", None)  # From an earlier fit.
        X = self._validate_samples(X, dtype=np.float64, ensure_min_samples=2)
        fit_model = partial(
            fit_factors,
            rank=self.n_components,
            noise_floor=self.noise_prior * compute_median_variance(X),
            tol=self.tol,
            max_iter=self.max_iter,
            seed=check_random_state(self.random_state).randint(2**31),
        )
        if self.trace_norm == "cv":
            self.trace_norm_ = self._select_penalty(X, fit_model)
        else:
            self.trace_norm_ = float(self.trace_norm)
        self.mean_ = X.mean(axis=0)
        # Use one thread pool, as the separate BLAS pools of NumPy and SciPy would contend with each other.
        with limit_blas_threads(), ThreadPool(CPU_COUNT) as pool:
            model, self.n_iter_, converged = fit_model(X - self.mean_, penalty=self.trace_norm_, pool=pool)
        loadings, self.noise_variance_ = model
        if not converged:
            self._warn_about_nonconvergence()
        self.n_components_ = loadings.shape[1]
        largest_loadings = loadings[np.abs(loadings).argmax(axis=0), np.arange(self.n_components_)]
        self.components_ = (loadings * np.sign(largest_loadings)).T
        return self

    @property
    def _n_features_out(self) -> int:
        return int(self.n_components_)

    @property
    def _model(self) -> FactorModel:
        """The fitted model. Reading it raises `NotFittedError` before `fit`."""
        check_is_fitted(self)
        return FactorModel(self.components_.T, self.noise_variance_)

    def _center_samples(self, X: Any) -> Floats:
        return self._validate_samples(X, dtype=np.float64, reset=False) - self.mean_

    def transform(self, X: Any) -> Floats:
        """Compute the posterior mean of the factors for each sample.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n, p)
            The samples. Any column labels must equal those seen in `fit`.

        Returns
        -------
        ndarray of shape (n, n_components_)
            The factor scores.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> X = dcq.datasets.factor_model(200, 10)
        >>> dcq.FactorAnalysis(2).fit(X).transform(X[:5]).shape
        (5, 2)
        """
        return self._model.compute_scores(self._center_samples(X))

    def score_samples(self, X: Any) -> Floats:
        """Compute the log-density of each sample.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n, p)
            The samples. Any column labels must equal those seen in `fit`.

        Returns
        -------
        ndarray of shape (n,)
            The normalized log-densities, which are comparable with those of `Result.log_likelihood`.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> X = dcq.datasets.factor_model(200, 10)
        >>> dcq.FactorAnalysis(2).fit(X).score_samples(X[:5]).shape
        (5,)
        """
        return self._model.compute_log_density(self._center_samples(X))

    def score(self, X: Any, y: Any = None) -> float:
        """Compute the mean log-density of the samples.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n, p)
            The samples. Any column labels must equal those seen in `fit`.
        y : None
            Ignored.

        Returns
        -------
        float
            The mean of `score_samples(X)`. Higher is better.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> X = dcq.datasets.factor_model(200, 10)
        >>> dcq.FactorAnalysis(2).fit(X).score(X) > dcq.FactorAnalysis(1).fit(X).score(X)
        True
        """
        return float(self.score_samples(X).mean())

    def get_covariance(self) -> Floats:
        """Compute the model's dense covariance matrix.

        Returns
        -------
        ndarray of shape (p, p)
            LLᵀ + diag(ψ).

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> dcq.FactorAnalysis(2).fit(dcq.datasets.factor_model(200, 10)).get_covariance().shape
        (10, 10)
        """
        loadings, noise_variances = self._model
        return loadings @ loadings.T + np.diag(noise_variances)

    def get_precision(self) -> Floats:
        """Compute the model's dense precision matrix by the Woodbury identity.

        Returns
        -------
        ndarray of shape (p, p)
            The inverse of `get_covariance()`.

        Examples
        --------
        >>> import numpy as np
        >>> import dcq_dask as dcq
        >>> model = dcq.FactorAnalysis(2).fit(dcq.datasets.factor_model(200, 10))
        >>> np.allclose(model.get_precision() @ model.get_covariance(), np.eye(10))
        True
        """
        scaled_loadings, posterior_covariance, _ = self._model.compute_woodbury_terms()
        return np.diag(1 / self.noise_variance_) - scaled_loadings @ posterior_covariance @ scaled_loadings.T
