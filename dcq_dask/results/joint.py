"""The joint fit of several groups that `fit_joint` returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.core.errors import format_list
from dcq_dask.core.events import Status
from dcq_dask.linalg.sparse import compute_support_union, scale_symmetric
from dcq_dask.problems.joint.problem import compute_coupling_terms
from dcq_dask.results.graphs import network
from dcq_dask.results.result import Result
from dcq_dask.results.selection import Selection
from dcq_dask.results.summary import (
    describe_variables,
    format_html_table,
    format_text_table,
    make_gap_row,
    make_weighting_row,
    summarize_result,
)

if TYPE_CHECKING:
    import pandas as pd


class Terms(NamedTuple):
    """The parameters of a joint objective.

    Attributes
    ----------
    alpha : float
        The L1 penalty on each group's edges.
    beta : float
        The penalty that couples the groups.
    penalty : {"group", "fused"}
        The form of the coupling penalty.
    weights : tuple of float
        The weight of each group's objective.
    """

    alpha: float
    beta: float
    penalty: str
    weights: tuple[float, ...]

    def scale_penalties(self, factor: float) -> "Terms":
        """Return a copy with `alpha` and `beta` multiplied by `factor`."""
        return self._replace(alpha=factor * self.alpha, beta=factor * self.beta)


@dataclass(frozen=True, repr=False, eq=False)
class Joint(Mapping[Any, Result]):
    """A joint fit of several groups, as a mapping from each group's label to its `Result`.

    Attributes
    ----------
    results : dict
        The `Result` of each group, by label.
    terms : Terms
        The penalties and the group weights of the joint objective.
    selection : Selection
        How alpha and beta were selected. Its `curve` lists every candidate.
    coupling_term : float or None
        With a `weighting`, the term of the objective that `beta` multiplies, which depends on the data.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> samples = dcq.datasets.chain(400, 4)
    >>> joint = dcq.fit_joint({"a": samples[:200], "b": samples[200:]}, alpha=0.45, beta=0.05)
    >>> list(joint), joint["a"].n_edges
    (['a', 'b'], 3)
    """

    results: dict[Any, Result]
    terms: Terms
    selection: Selection
    coupling_term: float | None

    def __getitem__(self, label: Any) -> Result:
        if label not in self.results:
            labels = format_list(map(repr, self.results))
            raise KeyError(f"There is no group {label!r}. The groups are {labels}.")
        return self.results[label]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    @property
    def first_result(self) -> Result:
        """The result of the first group. All groups have the same variables, gap and status."""
        return next(iter(self.results.values()))

    @property
    def alpha(self) -> float:
        """The L1 penalty on each group's edges."""
        return self.terms.alpha

    @property
    def beta(self) -> float:
        """The penalty that couples the groups."""
        return self.terms.beta

    @property
    def penalty(self) -> str:
        """The form of the coupling penalty: "group" or "fused"."""
        return self.terms.penalty

    @property
    def gap(self) -> float:
        """The duality gap: a certified upper bound on `objective` minus its minimum."""
        return self.first_result.gap

    @property
    def target(self) -> float:
        """The gap that convergence requires: `tol` x the modeled variables x the sum of the group weights."""
        is_modeled = np.any([result.labels >= 0 for result in self.values()], axis=0)
        return float(self.first_result.settings.tol * is_modeled.sum() * sum(self.terms.weights))

    @property
    def status(self) -> Status:
        """Why the solver stopped: "converged", "max_iter", "time_limit", "memory_limit" or "stalled"."""
        return self.first_result.status

    @property
    def converged(self) -> bool:
        """Whether `gap` is at most `target`."""
        return self.first_result.converged

    @cached_property
    def objective(self) -> float:
        """The weighted sum of the groups' objectives, plus the coupling penalty.

        For a large problem, the first access computes one Cholesky factorization for each group.
        """
        weighted_sum = np.dot(self.terms.weights, [result.objective for result in self.values()])
        coupling = self.coupling_term
        if coupling is None:
            _, _, entries = compute_support_union(
                [scale_symmetric(result.precision, result.scales) for result in self.values()]
            )
            coupling = compute_coupling_terms(entries, self.penalty == "fused").sum()
        return float(weighted_sum + self.beta * coupling)

    @cached_property
    def partial_correlations(self) -> tuple[Indices, Indices, Floats]:
        """The (sources, targets, values) of the edges in any group, in decreasing order of magnitude.

        `values` has shape (n_edges, n_groups), and is 0 where a group lacks the edge.
        """
        rows, columns, values = compute_support_union(
            [result.partial_correlation() for result in self.values()]
        )
        upper_indices = np.flatnonzero(rows < columns)
        magnitudes = np.abs(values[upper_indices]).max(axis=1)
        order = upper_indices[np.argsort(-magnitudes, kind="stable")]
        return rows[order], columns[order], values[order]

    @property
    def is_shared(self) -> Indices:
        """For each edge in `partial_correlations`, whether all groups have it with the same sign."""
        _, _, values = self.partial_correlations
        return np.abs(np.sign(values).sum(axis=1)) == len(self)

    def edges(self) -> "pd.DataFrame":
        """Return the edges that any group has, in decreasing order of absolute partial correlation.

        Returns
        -------
        DataFrame
            One row for each edge, with the indices and the names or coordinates of its endpoints, and:

            - `partial_correlation_LABEL`, for each group.
            - `n_groups`, the number of groups that have the edge.
            - `shared`, whether all groups have it with the same sign.
            - `difference`, its largest minus its smallest partial correlation. Use `compare` to test it.
            - `length_km`, if the variables have latitudes and longitudes.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> samples = dcq.datasets.chain(400, 4)
        >>> joint = dcq.fit_joint({"a": samples[:200], "b": samples[200:]}, alpha=0.45, beta=0.05)
        >>> joint.edges()["shared"].tolist()
        [True, True, True]
        """
        import pandas as pd

        sources, targets, values = self.partial_correlations
        variables = self.first_result.variables
        table = network.make_endpoint_columns(variables, sources, targets)
        for label, group_values in zip(self, values.T, strict=True):
            table[f"partial_correlation_{label}"] = group_values
        table["n_groups"] = np.count_nonzero(values, axis=1)
        table["shared"] = self.is_shared
        table["difference"] = np.ptp(values, axis=1)
        if variables.geographic:
            table["length_km"] = network.compute_edge_lengths(variables, sources, targets)
        return pd.DataFrame(table)

    def nodes(self) -> "pd.DataFrame":
        """Return the node tables of all groups, concatenated.

        Returns
        -------
        DataFrame
            The columns of `Result.nodes`, indexed by (group, position).

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> samples = dcq.datasets.chain(400, 4)
        >>> joint = dcq.fit_joint({"a": samples[:200], "b": samples[200:]}, alpha=0.45, beta=0.05)
        >>> joint.nodes().loc["b", "degree"].tolist()
        [1, 2, 2, 1]
        """
        import pandas as pd

        return pd.concat({label: result.nodes() for label, result in self.items()}, names=["group"])

    def to_xarray(self) -> Any:
        """Return the node measures of all groups on the input's grid.

        Returns
        -------
        xarray.Dataset or dict of str to xarray.Dataset
            The groups' `Result.to_xarray`, concatenated along the dimension `group`. A fit to several fields
            gives one Dataset for each field.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> samples = dcq.datasets.chain(400, 4)
        >>> joint = dcq.fit_joint({"a": samples[:200], "b": samples[200:]}, alpha=0.45, beta=0.05)
        >>> joint.to_xarray()["degree"].dims
        ('group', 'variable')
        """
        import xarray as xr

        def concatenate_groups(datasets: list[Any]) -> Any:
            combined = xr.concat(datasets, xr.DataArray(list(self), dims="group"))
            return combined.assign_attrs(
                objective=self.objective, alpha=self.alpha, beta=self.beta, penalty=self.penalty
            )

        outputs = [result.to_xarray() for result in self.values()]
        fields = self.first_result.variables.fields
        if not fields:
            return concatenate_groups(outputs)
        return {name: concatenate_groups([output[name] for output in outputs]) for name in fields}

    def to_networkx(self) -> Any:
        """Return the union of the groups' graphs.

        Returns
        -------
        networkx.Graph
            Each node has its coordinates and `degree_LABEL` for each group. Each edge has the columns of
            `edges`, and as its `weight` the largest absolute partial correlation in any group.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> samples = dcq.datasets.chain(400, 4)
        >>> joint = dcq.fit_joint({"a": samples[:200], "b": samples[200:]}, alpha=0.45, beta=0.05)
        >>> joint.to_networkx().nodes[0]
        {'degree_a': 1, 'degree_b': 1}
        """
        import pandas as pd

        _, _, values = self.partial_correlations
        edges = self.edges()
        edges["weight"] = np.abs(values).max(axis=1, initial=0)
        degrees = {}
        for label, result in self.items():
            # Each row stores its diagonal entry, unless its variable is excluded.
            degrees[f"degree_{label}"] = np.diff(result.precision.indptr).clip(1) - 1
        variables = self.first_result.variables
        return network.build_networkx_graph(variables, pd.DataFrame(variables.coordinates | degrees), edges)

    def summary(self) -> dict[str, str]:
        """Return the summary that `dcq joint` prints.

        Returns
        -------
        dict of str to str
            The text of each row, by its label.

        Examples
        --------
        >>> import dcq_dask as dcq
        >>> samples = dcq.datasets.chain(400, 4)
        >>> joint = dcq.fit_joint({"a": samples[:200], "b": samples[200:]}, alpha=0.45, beta=0.05)
        >>> joint.summary()["Edges"]
        '3 in a, 3 in b'
        """
        group_rows = summarize_result(self.first_result)
        _, _, values = self.partial_correlations
        single_group_count = np.count_nonzero(np.count_nonzero(values, axis=1) == 1)
        reason = "" if self.selection.rule == "given" else f", {self.selection.reason}"

        rows = {"Variables": describe_variables(self.first_result.variables)}
        rows["Groups"] = format_list(
            f"{label} ({result.n_samples or '?'} samples)" for label, result in self.items()
        )
        rows |= {name: group_rows[name] for name in ("Set aside", "Prepared") if name in group_rows}
        rows["Penalty"] = f"{self.penalty}, with alpha {self.alpha:.4g} and beta {self.beta:.4g}{reason}"
        rows |= make_weighting_row(self.selection)
        rows["Edges"] = format_list(f"{result.n_edges:,} in {label}" for label, result in self.items())
        rows["Shared"] = (
            f"of {len(values):,} edges, {self.is_shared.sum():,} are in all groups, and "
            f"{single_group_count:,} in only one"
        )
        if self.selection.rule == "default" and len(values):
            rows["Graph"] = "tuned for prediction, so many edges may be false"
        if "Objective" in group_rows:
            rows["Objective"] = f"{self.objective:.6f}"
        rows |= make_gap_row(self.gap, self.target)
        rows["Converged"] = group_rows["Converged"]
        rows["Time"] = group_rows["Time"]
        return rows

    def __repr__(self) -> str:
        return format_text_table(self.summary())

    def _repr_html_(self) -> str:
        return format_html_table(self.summary())
