"""The registry of covariance estimators, which defines the values of the option `correlation`."""

from dcq_dask.core.options import Settings
from dcq_dask.core.validation import check_choice
from dcq_dask.covariance.estimator import CovarianceEstimator
from dcq_dask.covariance.pearson import NormalScoresPearson, Pearson
from dcq_dask.covariance.polychoric import Polychoric
from dcq_dask.covariance.rank import Kendall, Spearman

ESTIMATORS: list[CovarianceEstimator] = [
    Pearson(),
    NormalScoresPearson(),
    Spearman(),
    Kendall(),
    Polychoric(),
]


def get_estimator(settings: Settings) -> CovarianceEstimator:
    """Return the estimator that `settings.correlation` names. Raise `InputError` if there is none."""
    estimators = {estimator.name: estimator for estimator in ESTIMATORS}
    return estimators[check_choice("correlation", settings.correlation, tuple(estimators))]


def is_sample_product(settings: Settings) -> bool:
    """Return whether S is XᵀX / n. Otherwise it is stored as a dense matrix, and may be indefinite."""
    return get_estimator(settings).is_semidefinite and settings.missing != "pairwise"
