"""The record of how alpha was selected."""

from typing import Any, NamedTuple

from scipy import sparse

from dcq_dask.core.arrays import Floats


class Selection(NamedTuple):
    """How a fit's alpha was selected, with the score of every candidate.

    Attributes
    ----------
    rule : str
        "default", "degree", "ebic", "cv" or "stars"; "given" for a fixed alpha; or "joint" for one group
        of a joint fit.
    alpha : float
        The selected penalty.
    reason : str
        Why this alpha was selected, as the summary prints it.
    at_limit : bool
        Whether the search reached a bound on alpha before it satisfied the rule.
    measure : str
        The name of the score.
    columns : dict of str to ndarray of shape (n_candidates,)
        The columns of `curve`: alpha, mean_degree, score, converged, and the score of each split.
    frequencies : csr_array of shape (p, p) or None
        With StARS, the fraction of the subsamples whose graph has each edge.
    latent : float or None
        The penalty mu on hidden factors, if it was selected too.
    latent_curve : list of [mu, score] or None
        The score of each mu in the last search over mu.
    chance_edges : float or None
        The estimated number of edges that independent variables would give at this alpha.
    second_alpha : float or None
        The penalty of the second stage of an adaptive fit.
    timed_out : bool
        Whether `time_limit` ended the search.
    beta : float or None
        The coupling penalty of a joint fit.
    weighting : str
        "uniform", "correlation" or "distance", whether it was selected or given.
    min_weight, weighting_distance : float or None
        The parameters of that weighting.
    weighting_curve : list of [weighting, min_weight, weighting_distance, score] or None
        The held-out gain of each candidate weighting, in the order of their evaluation.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> selection = dcq.fit(dcq.datasets.chain(400, 4), alpha=0.45).selection
    >>> selection.rule, selection.alpha
    ('given', 0.45)
    """

    rule: str
    alpha: float
    reason: str
    at_limit: bool
    measure: str
    columns: dict[str, Floats]
    frequencies: sparse.csr_array | None = None
    latent: float | None = None
    latent_curve: list[list[float]] | None = None
    chance_edges: float | None = None
    second_alpha: float | None = None
    timed_out: bool = False
    beta: float | None = None
    weighting: str = "uniform"
    min_weight: float | None = None
    weighting_distance: float | None = None
    weighting_curve: list[list[Any]] | None = None

    @staticmethod
    def from_fixed_alpha(alpha: float) -> "Selection":
        """Return the record for an `alpha` that the caller fixed, which has no candidates."""
        return Selection(rule="given", alpha=alpha, reason="as given", at_limit=False, measure="", columns={})

    @property
    def latent_measure(self) -> str:
        """The name of the score in `latent_curve`."""
        return self.measure if self.rule == "cv" else "EBIC"

    @property
    def curve(self) -> Any:
        """A DataFrame with one row for each candidate alpha, in decreasing order of alpha."""
        import pandas as pd

        return pd.DataFrame(self.columns)
