"""Parse the rule that selects alpha, its options and its cross-validation splits."""

import hashlib
import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from dcq_dask.core.arrays import Indices
from dcq_dask.core.errors import InputError
from dcq_dask.core.option_schema import OptionValues, get_declared_options
from dcq_dask.core.options import SelectionOptions
from dcq_dask.core.validation import check_count
from dcq_dask.preprocessing.metadata import SampleMetadata

# The options that only one rule uses. All other selection options apply to every rule.
_RULE_BY_OPTION = {"cv": "cv", "n_subsamples": "stars", "instability": "stars", "ebic_gamma": "ebic"}


def _split_stratified_rows(metadata: SampleMetadata, row_count: int, n_folds: int) -> list[Indices]:
    """Return each fold's test rows: a contiguous run from every stratum, with about equal total weights."""
    strata = metadata.strata
    weights = metadata.sample_weights
    quantiles = np.zeros(row_count)  # The weighted position of each row within its stratum, from 0 to 1.
    stratum_boundaries = np.cumsum(np.bincount(strata))[:-1]
    for rows in np.split(np.argsort(strata, kind="stable"), stratum_boundaries):
        quantiles[rows] = (weights[rows].cumsum() - weights[rows] / 2) / (weights[rows].sum() or 1)
    order = np.argsort(quantiles, kind="stable")
    cumulative_targets = weights.sum() * np.arange(1, n_folds) / n_folds
    fold_boundaries = np.searchsorted(weights[order].cumsum(), cumulative_targets)
    return [np.sort(test_rows) for test_rows in np.split(order, fold_boundaries)]


def make_contiguous_folds(
    row_count: int, n_folds: int, metadata: SampleMetadata | None = None, original_rows: Indices | None = None
) -> list[tuple[Indices, Indices]]:
    """Return the training rows and the test rows of each fold.

    Test rows are contiguous, so that few of them have an autocorrelated neighbor in the training rows. Each
    fold has about the same total weight, and its share of each category of the confounds. A duplicate row is
    in the fold of its entry of `original_rows`.
    """
    rows = np.arange(row_count)
    if original_rows is not None:
        distinct_rows, labels = np.unique(original_rows, return_inverse=True)
        distinct_folds = make_contiguous_folds(
            len(distinct_rows), n_folds, metadata and metadata.take(distinct_rows)
        )
        masks = (np.isin(labels, test_rows) for _, test_rows in distinct_folds)
        return [(rows[~is_test], rows[is_test]) for is_test in masks]
    if metadata and (metadata.terms or metadata.weights is not None):
        test_sets = _split_stratified_rows(metadata, row_count, n_folds)
    else:
        test_sets = np.array_split(rows, n_folds)
    return [(np.delete(rows, test_rows), test_rows) for test_rows in test_sets]


def _resolve_splits(
    cv: Any, row_count: int, metadata: SampleMetadata | None
) -> list[tuple[Indices, Indices]]:
    """Convert `cv` (a fold count, a scikit-learn splitter, or splits) to pairs of training and test rows."""
    rows = np.arange(row_count)
    if isinstance(cv, Integral):
        if check_count("cv", cv, 2) > row_count:
            raise InputError(f"cv is {cv}, but there are only {row_count} samples.")
        cv = make_contiguous_folds(row_count, int(cv), metadata)
    try:
        pairs = cv.split(np.zeros((row_count, 1))) if hasattr(cv, "get_n_splits") else cv
        splits = [(rows[np.asarray(training)], rows[np.asarray(test)]) for training, test in pairs]
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"cv must be a number of folds, a splitter, or pairs of training and test rows: {error}. For a "
            "splitter that needs classes or groups, pass the output of its split(...)."
        ) from None
    if not splits or min(len(training) for training, _ in splits) < 2:
        raise InputError(
            "cv must yield at least one split, and each split needs at least 2 training samples."
        )
    return splits


def _parse_rule(alpha: Any) -> tuple[str, float | None]:
    """Return the rule that `alpha` names ("" for a number or a matrix), and any target mean degree."""
    if alpha is None:
        return "default", None
    if not isinstance(alpha, str):
        return "", None
    if match := re.fullmatch(r"degree[:=] *([\d.]+\d|\d)", alpha):
        return "degree", float(match[1])
    if alpha not in ("ebic", "cv", "stars"):
        raise InputError(
            f"alpha must be a number, 'ebic', 'cv', 'stars' or a degree such as 'degree:10', not {alpha!r}."
        )
    return alpha, None


class SelectionSettings(OptionValues):
    """The rule that selects the penalties, with an attribute for each of the `SelectionOptions`."""

    groups = (SelectionOptions,)
    rule: str  # "default", "degree", "ebic", "cv" or "stars"; or "given" if only mu is selected.
    degree: float | None = None  # The target mean degree of the rule "degree".
    has_default_folds = False  # Whether `cv` was a number of folds, and not the user's own splits.
    latent = False  # Whether mu, the penalty on latent factors, is selected too.
    selects_weighting = False  # Whether the default rule may choose any weighting.

    def with_rule(self, rule: str) -> "SelectionSettings":
        """Return a copy that has the same options and another `rule`."""
        settings = self.with_options()
        settings.rule = rule
        return settings

    @staticmethod
    def from_options(
        alpha: Any, options: Mapping[str, Any], row_count: int, metadata: SampleMetadata | None = None
    ) -> "SelectionSettings | None":
        """Validate the selection `options`. Return None unless `alpha` is a rule or `latent` is "auto".

        `row_count` is the number of samples that cross-validation splits.
        """
        rule, degree = _parse_rule(alpha)
        for name in get_declared_options(SelectionOptions):
            applies_to_rule = rule and _RULE_BY_OPTION.get(name, rule) == rule
            if options.get(name) is not None and not applies_to_rule:
                raise InputError(
                    f"{name} has an effect only if alpha is {_RULE_BY_OPTION.get(name, 'a rule')}."
                )
        selects_mu = str(options.get("latent")) == "auto"
        if not (rule or selects_mu):
            return None
        if rule:
            settings = SelectionSettings(**options)
        elif np.ndim(alpha):
            raise InputError("latent='auto' needs a number or a rule for alpha, not a matrix.")
        else:
            settings = SelectionSettings(alphas=[alpha], max_degree=np.inf)
        settings.rule = rule or "given"
        settings.latent = selects_mu
        settings.selects_weighting = rule == "default" and options.get("weighting") in (None, "auto")
        settings.degree = degree
        settings.has_default_folds = isinstance(settings.cv, Integral)
        settings.cv = _resolve_splits(settings.cv, row_count, metadata) if rule == "cv" else []
        return settings

    def build_identity(self) -> str:
        """Return a string of all settings, with a digest for the splits, that a resumed fit must match."""
        split_bytes = b"|".join(rows.astype("<i8").tobytes() for split in self.cv for rows in split)
        names = ("rule", "degree", *get_declared_options(SelectionOptions), "latent")
        values = {name: getattr(self, name) for name in names}
        return repr(values | {"cv": hashlib.sha256(split_bytes).hexdigest()})
