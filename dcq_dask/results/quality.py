"""Records of goodness of fit, on training and held-out samples, and of the quality of a partition."""

from typing import NamedTuple


class Quality(NamedTuple):
    """How well a model describes its training data.

    The leading mode is the first principal component of the samples, on the scale that was solved.

    Attributes
    ----------
    leading_variance : float
        The model's variance along the leading mode, divided by the data's.
    leading_fraction : float
        The leading mode's fraction of the data's total variance.
    leading_noise : float
        The fraction of the leading mode's variance that sampling noise alone would produce.
    chance_fraction : float or None
        The estimated fraction of false edges, if sampling noise alone explains at least 70% of the edges.
        Otherwise None: correlated variables have further false edges, whose number cannot be estimated.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> dcq.fit(dcq.datasets.chain(400, 4), alpha=0.45).quality.has_mostly_false_edges
    False
    """

    leading_variance: float
    leading_fraction: float
    leading_noise: float
    chance_fraction: float | None

    @property
    def understates_leading_mode(self) -> bool:
        """Whether the model and sampling noise together explain under half of the leading mode's variance."""
        return self.leading_variance + self.leading_noise < 0.5

    @property
    def has_mostly_false_edges(self) -> bool:
        """Whether `chance_fraction` exceeds one half."""
        return (self.chance_fraction or 0) > 0.5


class Validation(NamedTuple):
    """How well a model describes a set of samples, as `Result.validate` returns it.

    Attributes
    ----------
    gain : float
        The mean log-density per observed value, in nats, minus that of a model of independent variables.
        A positive gain means that the edges improve the fit.
    leading_variance : float
        The model's variance along the samples' first principal component, divided by the samples'. A
        well-calibrated model gives about 1.
    log_likelihood : float
        The mean log-density per sample, in nats.
    n_samples : int
        The number of samples with at least one observed value of a modeled variable.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> samples = dcq.datasets.chain(300, 4)
    >>> dcq.fit(samples[:200], alpha=0.45).validate(samples[200:]).n_samples
    100
    """

    gain: float
    leading_variance: float
    log_likelihood: float
    n_samples: int


class Cut(NamedTuple):
    """The weight that the top-level partition cuts from the graph A_ij = max(|S_ij| - Λ_ij, 0)².

    Attributes
    ----------
    normalized : float
        The normalized cut: the sum of cut / volume over the blocks.
    excess_norm : float
        The square root of the total weight between blocks, which is the Frobenius norm of the excess E.
    """

    normalized: float
    excess_norm: float
