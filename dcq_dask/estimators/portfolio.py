"""`PortfolioCovariance`: a covariance estimator for the portfolio models of skfolio."""

from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import validate_data

from dcq_dask.api.fit import fit_without_warnings
from dcq_dask.api.result_warnings import warn_if_unconverged
from dcq_dask.core.arrays import Floats
from dcq_dask.estimators.labels import COLUMNS, get_labels, require_fitted_columns
from dcq_dask.estimators.mixins import SharedClientMixin

try:
    from skfolio.moments import BaseCovariance
except ImportError:
    raise ImportError("PortfolioCovariance needs skfolio: pip install 'dcq-dask[portfolio]'") from None


class PortfolioCovariance(SharedClientMixin, BaseCovariance):
    """A skfolio covariance estimator that applies `dcq_dask.fit` to asset returns.

    Use it as `EmpiricalPrior(covariance_estimator=PortfolioCovariance())`. It needs the extra
    `dcq-dask[portfolio]`. As in skfolio, a constant asset raises `NonPositiveVarianceError`.

    Parameters
    ----------
    alpha : float, str or array-like of shape (p, p), optional
        The penalty on the correlation scale, or a selection rule, as for `dcq_dask.fit`. By default it is
        selected by held-out likelihood.
    latent : float or "auto", optional
        The penalty on latent factors, such as the market. By default there are no factors.
    missing : {"error", "em", "pairwise", "mean", "drop"}, default "error"
        How to handle missing returns, as for `dcq_dask.fit`.
    client : distributed.Client or False, optional
        The Dask client. The default is the current client, if any. False runs in this process.

    Attributes
    ----------
    covariance_ : ndarray of shape (p, p)
        The model's covariance of the returns. An asset with no returns has NaN in its row and column, so that
        skfolio's optimizers exclude it.
    location_ : ndarray of shape (p,)
        The mean returns.
    result_ : Result
        The result of the fit, with the sparse precision matrix.
    n_features_in_ : int
        The number of assets seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The asset names seen in `fit`, if all are strings.

    Examples
    --------
    >>> from skfolio.prior import EmpiricalPrior
    >>> import dcq_dask as dcq
    >>> returns = dcq.datasets.factor_model(250, 10) / 100
    >>> prior = EmpiricalPrior(covariance_estimator=dcq.PortfolioCovariance(alpha=0.1)).fit(returns)
    >>> prior.covariance_estimator_.covariance_.shape
    (10, 10)
    """

    # With metadata routing enabled, weights passed to a prior or an optimizer are used by default.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"sample_weight": True}

    def __init__(
        self, alpha: Any = None, *, latent: Any = None, missing: Any = "error", client: Any = None
    ) -> None:
        super().__init__(nearest=False)  # The estimate is already positive definite.
        self.alpha = alpha
        self.latent = latent
        self.missing = missing
        self.client = client

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Estimate the covariance of the returns.

        Parameters
        ----------
        X : array-like of shape (n, p)
            The returns, with one row per period and one column per asset. NaN marks a missing return.
        y : None
            Ignored.
        sample_weight : array-like of shape (n,), optional
            The weight of each period. A Series is aligned with the index of a DataFrame `X`.

        Returns
        -------
        PortfolioCovariance
            This estimator.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> dcq.PortfolioCovariance(0.1).fit(dcq.datasets.factor_model(250, 10) / 100).result_.converged
        True
        """
        returns = validate_data(self, X, dtype=np.float64, ensure_all_finite="allow-nan")
        self._column_labels = get_labels(X, COLUMNS)
        if isinstance(X, pd.DataFrame):
            returns = pd.DataFrame(returns, X.index, X.columns)
            # Align the weights here, because `dcq_dask.fit` matches the rows of a RangeIndex by position.
            is_labeled = isinstance(sample_weight, pd.Series) and sample_weight.index.is_unique
            if is_labeled and X.index.isin(sample_weight.index).all():
                sample_weight = sample_weight.loc[X.index].to_numpy()
        self.result_ = fit_without_warnings(
            returns,
            self.alpha,
            sample_weight=sample_weight,
            latent=self.latent,
            missing=self.missing,
            client=self.client,
            progress=False,
        )
        warn_if_unconverged(self.result_)
        self.location_ = self.result_.means
        covariance = self.result_.compute_dense_covariance()
        is_missing = np.isnan(self.location_)
        covariance[is_missing] = np.nan
        covariance[:, is_missing] = np.nan
        self._set_covariance(covariance)
        return self

    def score(self, X_test: Any, y: Any = None) -> float:
        """Compute the mean Gaussian log-likelihood of returns, as skfolio defines it.

        Parameters
        ----------
        X_test : array-like of shape (n, p)
            The returns. Any asset labels must equal those seen in `fit`.
        y : None
            Ignored.

        Returns
        -------
        float
            The mean log-density per period. Higher is better.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> X = dcq.datasets.factor_model(250, 10) / 100
        >>> dcq.PortfolioCovariance(0.1).fit(X).score(X) > dcq.PortfolioCovariance(0.9).fit(X).score(X)
        True
        """
        require_fitted_columns(self, X_test)
        return float(super().score(X_test, y))

    def mahalanobis(self, X: Any = None, **options: Any) -> Floats:
        """Compute the squared Mahalanobis distance of each period's returns from `location_`.

        Parameters
        ----------
        X : array-like of shape (n, p)
            The returns. Any asset labels must equal those seen in `fit`.
        **options
            Passed to skfolio's method. `X_test` is its other name for `X`.

        Returns
        -------
        ndarray of shape (n,)
            The squared distances.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> X = dcq.datasets.factor_model(250, 10) / 100
        >>> dcq.PortfolioCovariance(0.1).fit(X).mahalanobis(X[:5]).shape
        (5,)
        """
        require_fitted_columns(self, options.get("X_test", X))
        return super().mahalanobis(X, **options)
