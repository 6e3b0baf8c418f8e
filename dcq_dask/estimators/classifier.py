"""`GaussianClassifier`: quadratic discriminant analysis with a structured covariance for each class."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.model_selection import StratifiedKFold, check_cv
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from dcq_dask.api.fit import fit_without_warnings
from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.estimators.factor_analysis import compute_median_variance, fit_factors, make_penalty_grid
from dcq_dask.estimators.labels import ROWS, get_labels, match_labels, require_same_rows
from dcq_dask.estimators.mixins import SharedClientMixin, SparseInputMixin
from dcq_dask.execution.factory import run_functions
from dcq_dask.factor_analysis.likelihood import FactorModel
from dcq_dask.results.result import Result

# The default candidates of the grid search.
DEFAULT_NOISE_PRIORS = (1.0, 0.3, 0.1, 0.01)
DEFAULT_POOLINGS = (0.0, 20.0)
DEFAULT_RANKS = (0, 2, 5, 10, 20, 40, 80)
DEFAULT_ALPHAS = (0.5, 0.25, 0.1, 0.05, 0.02, 0.008)
FIT_TOL = 1e-4  # Per variable. A tighter tolerance makes no measurable difference to the error rate.

Candidate = tuple[float, float, float]  # regularization, noise_prior and pooling.


class Hyperparameters(NamedTuple):
    """One value for each parameter of `GaussianClassifier` that defines the model of a class."""

    model: str
    regularization: float
    noise_prior: float
    pooling: float
    within_class_variance: float  # The median over the variables. `noise_prior` is a fraction of it.


@dataclass(frozen=True)
class ClassModel:
    """The Gaussian model of one class."""

    mean: Floats
    scales: Floats
    gaussian: FactorModel | Result  # The model of (samples - mean) / scales.

    @staticmethod
    def from_samples(hyperparameters: Hyperparameters, samples: Floats) -> "ClassModel":
        """Fit the (n, p) `samples` of one class.

        The noise prior gives every variable a positive variance, so a variable that is constant in this class
        still contributes to its density.
        """
        variable_count = samples.shape[1]
        mean = samples.mean(axis=0)
        centered = samples - mean
        noise_floor = hyperparameters.noise_prior * hyperparameters.within_class_variance
        if hyperparameters.model == "sparse":
            covariance = centered.T @ centered / len(centered) + noise_floor * np.eye(variable_count)
            scales = np.sqrt(covariance.diagonal())
            result = fit_without_warnings(
                covariance=covariance / np.outer(scales, scales),
                alpha=hyperparameters.regularization,
                tol=FIT_TOL,
                client=False,
                n_threads=1,
                progress=False,
            )
            return ClassModel(mean, scales, result)
        is_trace_norm = hyperparameters.model == "trace-norm"
        rank = None if is_trace_norm else int(hyperparameters.regularization)
        penalty = hyperparameters.regularization if is_trace_norm else 0.0
        factor_fit = fit_factors(
            centered, rank, penalty, noise_floor, FIT_TOL, pooling=hyperparameters.pooling
        )
        return ClassModel(mean, np.ones(variable_count), factor_fit.model)

    @property
    def rank(self) -> int:
        """The number of factors with a nonzero loading."""
        return int(np.count_nonzero(self.gaussian.loadings.any(axis=0)))

    def compute_log_density(self, samples: Floats) -> Floats:
        """Return the log-density of each row of `samples`, in the units of the data."""
        standardized = (samples - self.mean) / self.scales
        return self.gaussian.compute_log_density(standardized) - np.log(self.scales).sum()


def _fit_class(hyperparameters: Hyperparameters, rows: Indices, samples: Floats) -> ClassModel:
    return ClassModel.from_samples(hyperparameters, samples[rows])


def _compute_test_log_density(
    hyperparameters: Hyperparameters, train_rows: Indices, test_rows: Indices, samples: Floats
) -> Floats:
    """Fit one class to `train_rows`, and return the log-densities of `test_rows` (-inf if it is empty)."""
    if not len(train_rows):
        return np.full(len(test_rows), -np.inf)
    return _fit_class(hyperparameters, train_rows, samples).compute_log_density(samples[test_rows])


def _compute_within_class_variance(samples: Floats, labels: Indices) -> float:
    """Return the median variance of the variables after subtracting each sample's class mean."""
    class_means = {label: samples[labels == label].mean(axis=0) for label in set(labels.tolist())}
    return compute_median_variance(samples - [class_means[label] for label in labels.tolist()])


class GaussianClassifier(ClassifierMixin, SparseInputMixin, SharedClientMixin):
    """Quadratic discriminant analysis with a structured covariance for each class.

    `regularization`, `noise_prior` and `pooling` each accept one value or a list of candidates. The
    combination with the lowest cross-validated error rate is used.

    Parameters
    ----------
    model : {"diagonal", "factor", "trace-norm", "sparse"}, default "factor"
        The covariance structure: independent variables, factor analysis with a fixed rank, factor analysis
        with a trace-norm penalty, or the graphical lasso.
    regularization : float or array-like, optional
        The rank for "factor", the penalty for "trace-norm", or alpha on the correlation scale for "sparse".
        It is ignored for "diagonal". The default is a list of candidates that suits the model.
    noise_prior : float or array-like, optional
        The fraction of the median within-class variance that is added to each variable's variance, so the
        variables should have comparable units. The default candidates are 1, 0.3, 0.1 and 0.01.
    pooling : float or array-like, optional
        Shrinks each noise variance toward the variance that `noise_prior` adds: the variance that the factors
        do not explain is divided by 1 + `pooling`. It is ignored for "sparse". The default candidates are 0
        and 20.
    priors : array-like of shape (n_classes,), optional
        The prior probabilities of the classes, which are normalized to sum to 1. A Series is aligned by
        class. The default is the class frequencies.
    cv : int, cross-validation splitter or iterable, optional
        The folds. The default is five stratified folds, or fewer if no class has five samples.
    client : distributed.Client or False, optional
        The Dask client that runs one task per class, fold and candidate. The default is the current client,
        if any. False runs in this process.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    priors_ : ndarray of shape (n_classes,)
        The prior probabilities of the classes.
    regularization_, noise_prior_, pooling_ : float
        The selected values of the parameters.
    models_ : list
        The fitted Gaussian model of each class.
    ranks_ : ndarray of shape (n_classes,)
        The number of factors in the model of each class.
    cv_results_ : dict of ndarray
        The "regularization", "noise_prior", "pooling" and cross-validated "error" rate of each candidate. It
        is set only if a cross-validation was run.
    n_features_in_ : int
        The number of variables seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names seen in `fit`, if all are strings.

    Examples
    --------
    The two classes have the same mean, and differ only in their covariance:

    >>> import numpy as np
    >>> import dcq_dask as dcq
    >>> X = np.vstack([dcq.datasets.chain(100, 20), dcq.datasets.many_components(100, 20, seed=1)])
    >>> y = np.repeat(["chain", "components"], 100)
    >>> classifier = dcq.GaussianClassifier(regularization=5, noise_prior=0.1, pooling=0).fit(X, y)
    >>> classifier.score(X, y) > 0.9
    True
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "model": [StrOptions({"diagonal", "factor", "trace-norm", "sparse"})],
        "regularization": [Interval(Real, 0, None, closed="left"), "array-like", None],
        "noise_prior": [Interval(Real, 0, None, closed="neither"), "array-like", None],
        "pooling": [Interval(Real, 0, None, closed="left"), "array-like", None],
        "priors": ["array-like", None],
        "cv": ["cv_object"],
        "client": "no_validation",
    }

    def __init__(
        self,
        model: str = "factor",
        *,
        regularization: Any = None,
        noise_prior: Any = None,
        pooling: Any = None,
        priors: Any = None,
        cv: Any = None,
        client: Any = None,
    ) -> None:
        self.model = model
        self.regularization = regularization
        self.noise_prior = noise_prior
        self.pooling = pooling
        self.priors = priors
        self.cv = cv
        self.client = client

    def _list_regularizations(self, X: Floats, labels: Indices) -> Any:
        """Return the user's values of `regularization`, or else the defaults, simplest model first."""
        if self.model == "diagonal":
            return [0]
        if self.regularization is not None:
            return self.regularization
        if self.model == "sparse":
            return DEFAULT_ALPHAS
        mean_class_size = len(X) // len(self.classes_)
        variable_count = X.shape[1]
        if self.model == "trace-norm":
            variance = _compute_within_class_variance(X, labels)
            return make_penalty_grid(mean_class_size, variable_count, variance, 7)[:5]
        ranks = {*DEFAULT_RANKS, min(variable_count // 2, DEFAULT_RANKS[-1])}
        return [rank for rank in sorted(ranks) if rank < min(variable_count, mean_class_size)]

    def _make_grid(self, X: Floats, labels: Indices) -> list[Candidate]:
        """Return every combination of the candidate values. The first candidate wins a tie."""
        regularizations = np.ravel(self._list_regularizations(X, labels))
        noise_priors = np.ravel(DEFAULT_NOISE_PRIORS if self.noise_prior is None else self.noise_prior)
        if self.model == "sparse":
            poolings = np.array([0])
        else:
            poolings = np.ravel(DEFAULT_POOLINGS if self.pooling is None else self.pooling)
        if not (regularizations.min() >= 0 and poolings.min() >= 0 and noise_priors.min() > 0):
            raise ValueError(
                "regularization and pooling must not be negative, and noise_prior must be positive."
            )
        if self.model == "factor" and (regularizations % 1).any():
            raise ValueError("With model='factor', regularization is the rank, and must be an integer.")
        return list(product(regularizations.tolist(), noise_priors.tolist(), poolings.tolist()))

    def _make_splits(self, X: Floats, labels: Indices) -> list[tuple[Indices, Indices]]:
        """Return the (train, test) row indices. By default there are none if every class has one sample."""
        cv = self.cv
        if cv is None or isinstance(cv, Integral):
            max_class_size = int(np.bincount(labels).max())
            if not cv and max_class_size <= 1:
                return []
            cv = StratifiedKFold(cv or min(5, max_class_size))
        return list(check_cv(cv).split(X, labels))

    def _select_candidate(self, X: Floats, labels: Indices, grid: list[Candidate]) -> Candidate:
        """Return the candidate with the fewest cross-validation errors, and set `cv_results_`."""
        if len(grid) == 1:
            return grid[0]
        splits = self._make_splits(X, labels)
        if not splits:
            return grid[0]
        class_indices = range(len(self.classes_))
        tasks = []  # Ordered by split, then by candidate, then by class.
        for train_rows, test_rows in splits:
            variance = _compute_within_class_variance(X[train_rows], labels[train_rows])
            for candidate, class_index in product(grid, class_indices):
                hyperparameters = Hyperparameters(self.model, *candidate, variance)
                class_rows = train_rows[labels[train_rows] == class_index]
                tasks.append(partial(_compute_test_log_density, hyperparameters, class_rows, test_rows))
        log_densities = iter(run_functions(self.client, "fit-class-fold", tasks, X))
        error_counts = np.zeros(len(grid))
        for (_, test_rows), candidate_index in product(splits, range(len(grid))):
            log_joint = np.column_stack([next(log_densities) for _ in class_indices]) + np.log(self.priors_)
            error_counts[candidate_index] += np.count_nonzero(log_joint.argmax(axis=1) != labels[test_rows])
        regularizations, noise_priors, poolings = np.transpose(grid)
        self.cv_results_ = {
            "regularization": regularizations,
            "noise_prior": noise_priors,
            "pooling": poolings,
            "error": error_counts / sum(len(test_rows) for _, test_rows in splits),
        }
        return grid[error_counts.argmin()]

    def _compute_priors(self, class_sizes: Indices) -> Floats:
        """Return the normalized prior probabilities, in the order of `classes_`."""
        weights = class_sizes if self.priors is None else np.asarray(self.priors, float)
        if weights.shape != class_sizes.shape or not (weights > 0).all():
            raise ValueError(f"priors must be {len(class_sizes)} positive numbers, one for each class.")
        order = match_labels(get_labels(self.priors, ROWS), pd.Index(self.classes_), "priors", "the classes")
        return (weights if order is None else weights[order]) / weights.sum()

    def fit(self, X: Any, y: Any) -> Self:
        """Select the hyperparameters, and fit one Gaussian to each class.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n, p)
            The training samples.
        y : array-like of shape (n,)
            The class labels. Any row labels must equal those of `X`.

        Returns
        -------
        GaussianClassifier
            This estimator.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> dcq.GaussianClassifier("diagonal").fit([[0], [1], [8], [9]], ["a", "a", "b", "b"]).priors_
        array([0.5, 0.5])
        """
        self._validate_params()
        self.__dict__.pop("cv_results_", None)  # From an earlier fit.
        X, y = self._validate_samples(X, y=y, dtype=np.float64, ensure_min_samples=2)
        check_classification_targets(y)
        self.classes_, labels, class_sizes = np.unique(y, return_inverse=True, return_counts=True)
        self.priors_ = self._compute_priors(class_sizes)
        best_candidate = self._select_candidate(X, labels, self._make_grid(X, labels))
        self.regularization_, self.noise_prior_, self.pooling_ = best_candidate
        hyperparameters = Hyperparameters(
            self.model, *best_candidate, _compute_within_class_variance(X, labels)
        )
        tasks = [
            partial(_fit_class, hyperparameters, np.flatnonzero(labels == class_index))
            for class_index in range(len(self.classes_))
        ]
        self.models_ = list(run_functions(self.client, "fit-class", tasks, X))
        self.ranks_ = np.array([model.rank for model in self.models_])
        return self

    def predict_log_proba(self, X: Any) -> Floats:
        """Compute the logarithm of each class's posterior probability.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n, p)
            The samples. Any column labels must equal those seen in `fit`.

        Returns
        -------
        ndarray of shape (n, n_classes)
            The log-probabilities, with the columns in the order of `classes_`.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> classifier = dcq.GaussianClassifier("diagonal").fit([[0], [1], [8], [9]], ["a", "a", "b", "b"])
        >>> classifier.predict_log_proba([[4.5]]).round(2)
        array([[-0.69, -0.69]])
        """
        check_is_fitted(self)
        X = self._validate_samples(X, dtype=np.float64, reset=False)
        log_densities = np.column_stack([model.compute_log_density(X) for model in self.models_])
        return log_softmax(log_densities + np.log(self.priors_), axis=1)

    def predict_proba(self, X: Any) -> Floats:
        """Compute each class's posterior probability.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n, p)
            The samples. Any column labels must equal those seen in `fit`.

        Returns
        -------
        ndarray of shape (n, n_classes)
            The probabilities, with the columns in the order of `classes_`.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> classifier = dcq.GaussianClassifier("diagonal").fit([[0], [1], [8], [9]], ["a", "a", "b", "b"])
        >>> classifier.predict_proba([[4.5]]).round(2)
        array([[0.5, 0.5]])
        """
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> Any:
        """Predict the most probable class of each sample.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n, p)
            The samples. Any column labels must equal those seen in `fit`.

        Returns
        -------
        ndarray of shape (n,)
            The predicted class labels.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> classifier = dcq.GaussianClassifier("diagonal").fit([[0], [1], [8], [9]], ["a", "a", "b", "b"])
        >>> classifier.predict([[2], [7]]).tolist()
        ['a', 'b']
        """
        class_indices = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy of the predictions for `X`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n, p)
            The test samples. Any column labels must equal those seen in `fit`.
        y : array-like of shape (n,)
            The true class labels. Any row labels must equal those of `X`.
        sample_weight : array-like of shape (n,), optional
            The weights of the samples. Any row labels must equal those of `X`.

        Returns
        -------
        float
            The weighted fraction of the samples that are classified correctly.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> classifier = dcq.GaussianClassifier("diagonal").fit([[0], [1], [8], [9]], ["a", "a", "b", "b"])
        >>> classifier.score([[2], [7]], ["a", "a"])
        0.5
        """
        require_same_rows(X, y=y, sample_weight=sample_weight)
        return float(super().score(X, y, sample_weight))
