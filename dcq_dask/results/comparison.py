"""The result of the two-group permutation test that `compare` runs."""

from dataclasses import dataclass
from typing import Any

from dcq_dask.core.errors import format_list
from dcq_dask.results.result import Result
from dcq_dask.results.summary import format_html_table, format_text_table


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """A permutation test of whether, and where, two groups' partial correlations differ.

    Attributes
    ----------
    groups : tuple
        The labels of the first and the second group.
    p_value : float
        The p-value of the null hypothesis that the two networks are equal.
    variables : DataFrame
        One row for each modeled variable, most significant first. `z_score` measures how much its edges
        differ, `q_value` is adjusted for multiple testing, and `discovery` is `q_value <= fdr`.
    edges : DataFrame
        One row for each tested pair, most significant first, with `z_score`, `q_value` and `discovery`.
        `difference` estimates the second group's partial correlation minus the first's.
    fdr : float
        The level of the test, and the false-discovery rate among the variables and among the edges.
    permutations : int
        The number of permutations.
    blocks : str
        A description of the units that were permuted, such as "single samples".
    pooled : Result
        The fit to the standardized samples of both groups.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> samples = dcq.datasets.chain(400, 4)
    >>> comparison = dcq.compare({"a": samples[:100], "b": samples[100:]}, permutations=19, alpha=0.45)
    >>> comparison.groups, len(comparison.variables)
    (('a', 'b'), 4)
    """

    groups: tuple[Any, Any]
    p_value: float
    variables: Any
    edges: Any
    fdr: float
    permutations: int
    blocks: str
    pooled: Result

    def summary(self) -> dict[str, str]:
        """Return the summary that `dcq compare` prints.

        Returns
        -------
        dict of str to str
            The text of each row, by its label.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> samples = dcq.datasets.chain(400, 4)
        >>> comparison = dcq.compare({"a": samples[:100], "b": samples[100:]}, permutations=19, alpha=0.45)
        >>> comparison.summary()["Groups"]
        'a and b'
        """
        discoveries = self.variables.index[self.variables["discovery"]]
        variables_text = f"{len(discoveries):,} differ, at a false-discovery rate of {self.fdr:g}"
        if len(discoveries):
            variables_text += f": {format_list(map(self.pooled.variables.format_label, discoveries))}"
        conclusion = "the networks differ" if self.p_value <= self.fdr else "no difference is detected"
        return {
            "Groups": " and ".join(map(str, self.groups)),
            "Test": f"p = {self.p_value:.3g}, so {conclusion} at the level {self.fdr:g}",
            "Permuted": f"{self.blocks}, {self.permutations:,} times",
            "Variables": variables_text,
            "Edges": f"{self.edges['discovery'].sum():,} differ",
        }

    def __repr__(self) -> str:
        return format_text_table(self.summary())

    def _repr_html_(self) -> str:
        return format_html_table(self.summary())
