"""The edge intervals and the stability that `bootstrap_edges` returns."""

from dataclasses import dataclass
from typing import Any

from dcq_dask.results.summary import format_html_table, format_text_table

MEASURES = ("edges", "strength", "expected_influence")
MIN_STABLE_CORRELATION = 0.7


@dataclass(frozen=True, repr=False, eq=False)
class Bootstrap:
    """How a fitted network varies over resamples of its data.

    Attributes
    ----------
    edges : DataFrame
        One row for each pair that is an edge of the result or of any resample, the strongest first. Beside
        `source` and `target`, it has the result's `partial_correlation`, the interval from `lower` to
        `upper`, and `frequency`, the fraction of the resamples that have the edge. Other pairs have the
        interval [0, 0].
    stability : DataFrame
        Indexed by `dropped_fraction`, the fraction of the samples that a subset lacks. The columns `edges`,
        `strength` and `expected_influence` give the mean correlation of that measure with its value on all
        samples. `edges_lower` and so on give the correlation that 95% of the subsets reach.
    level : float
        The coverage of the intervals.
    n_resamples : int
        The number of resamples whose fits converged.
    block_length : int
        The number of consecutive samples that were drawn together.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> samples = dcq.datasets.chain(400, 4)
    >>> bootstrap = dcq.bootstrap_edges(dcq.fit(samples, alpha=0.45), samples, n_resamples=50)
    >>> bootstrap.edges["frequency"][:3].tolist()
    [1.0, 1.0, 1.0]
    """

    edges: Any
    stability: Any
    level: float
    n_resamples: int
    block_length: int

    @property
    def stability_coefficients(self) -> dict[str, float]:
        """By measure, the largest dropped fraction up to which 95% of the subsets correlate by 0.7 or more.

        This is the CS coefficient of Epskamp, Borsboom and Fried (2018). They advise against interpreting a
        measure whose coefficient is below 0.25, and prefer 0.5 or more.
        """
        coefficients = {}
        for measure in MEASURES:
            is_stable = (self.stability[f"{measure}_lower"] >= MIN_STABLE_CORRELATION).cummin()
            coefficients[measure] = float(max(self.stability.index[is_stable], default=0))
        return coefficients

    def summary(self) -> dict[str, str]:
        """Return the summary that `dcq bootstrap` prints.

        Returns
        -------
        dict of str to str
            The text of each row, by its label.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> samples = dcq.datasets.chain(400, 4)
        >>> dcq.bootstrap_edges(dcq.fit(samples, alpha=0.45), samples, n_resamples=50).summary()["Resamples"]
        '50, of single samples'
        """
        edges = self.edges[self.edges["partial_correlation"] != 0]
        nonzero_count = int(((edges["lower"] > 0) | (edges["upper"] < 0)).sum())
        unit = "single samples" if self.block_length == 1 else f"blocks of {self.block_length} samples"
        interval = f"{100 * self.level:g}% interval"
        coefficients = (
            f"{fraction:.0%} for {measure.replace('_', ' ')}"
            for measure, fraction in self.stability_coefficients.items()
        )
        return {
            "Resamples": f"{self.n_resamples:,}, of {unit}",
            "Edges": f"{nonzero_count:,} of {len(edges):,} have a {interval} that excludes 0",
            "Stability": f"the samples that can be dropped are {', '.join(coefficients)}",
        }

    def __repr__(self) -> str:
        return format_text_table(self.summary())

    def _repr_html_(self) -> str:
        return format_html_table(self.summary())
