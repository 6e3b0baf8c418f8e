"""Encoding of confounds as a design matrix, for the training samples and for those of later queries."""

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from dcq_dask.core import limits
from dcq_dask.core.arrays import Floats
from dcq_dask.core.errors import InputError, format_list
from dcq_dask.core.validation import reject_misspelled_labels

# An integer column with such a name holds category codes.
_CATEGORY_NAME_PATTERN = re.compile(
    r"(batch|donor|site|plate|lane|run|session|subject|scanner|group|sector)[_ .]?(id)?", re.I
)


class Term(NamedTuple):
    """One column of the design matrix, which is (value - `centre`) / `scale`.

    Attributes
    ----------
    name : str
        The name of the confound.
    level : str or None
        For a categorical confound, the category whose 0/1 indicator is the value. None for a numeric one.
    centre : float
        The mean value over the training samples.
    scale : float
        The standard deviation of a numeric confound, or 1 for a constant or categorical one.
    """

    name: str
    level: str | None
    centre: float
    scale: float


class Confounding(NamedTuple):
    """The linear effects of the confounds that a fit regressed out.

    Attributes
    ----------
    terms : tuple of Term
        The columns of the design matrix.
    effects : ndarray of shape (n_terms, p)
        The regression coefficient of each variable on each term.
    rank : int
        The number of degrees of freedom that the confounds used.
    """

    terms: tuple[Term, ...]
    effects: Floats
    rank: int

    @property
    def names(self) -> list[str]:
        """The name of each confound, in the order of `terms`."""
        return list(dict.fromkeys(term.name for term in self.terms))

    def __str__(self) -> str:
        category_counts = Counter(term.name for term in self.terms if term.level is not None)
        return format_list(
            f"{name} ({category_counts[name]} categories)" if name in category_counts else name
            for name in self.names
        )


def _to_category_labels(column: Any) -> Any:
    """Return a Series as an array of strings. A float column of integers gives "3", not "3.0"."""
    if column.dtype.kind == "f" and (column % 1 == 0).all():
        column = column.astype(int)
    return column.astype(str).to_numpy(str)


def _reject_missing_values(table: Any) -> None:
    """Raise `InputError` if the DataFrame of confounds has a missing or infinite value."""
    for name, column in table.items():
        is_invalid = column.isna()
        if column.dtype.kind == "f":
            is_invalid = is_invalid | np.isinf(column)
        if is_invalid.any():
            rows = format_list(np.flatnonzero(is_invalid))
            raise InputError(
                f"The confound {name!r} has no value, or an infinite one, in rows {rows}. Fill in the "
                "values, or remove those samples."
            )


def _is_categorical(name: str, column: Any) -> bool:
    """Return whether a confound is not numeric, or holds integer codes under a name such as "batch"."""
    if column.dtype.kind not in "biuf":
        return True
    return bool(_CATEGORY_NAME_PATTERN.fullmatch(name) and (column.astype(float) % 1 == 0).all())


def make_confound_terms(table: Any) -> tuple[Term, ...]:
    """Return the terms for a DataFrame of confounds: one for each numeric column and each category."""
    _reject_missing_values(table)
    sample_count = len(table)
    terms = []
    for name, column in table.items():
        if not _is_categorical(name, column):
            values = column.to_numpy(float)
            terms.append(Term(name, None, float(values.mean()), float(values.std()) or 1.0))
            continue
        reject_misspelled_labels(column, f"The confound {name}")
        levels, counts = np.unique(_to_category_labels(column), return_counts=True)
        if len(levels) > sample_count - 2:
            raise InputError(
                f"The confound {name!r} has {len(levels):,} categories for {sample_count:,} samples, but at "
                f"most n_samples - 2 = {sample_count - 2:,} are allowed."
            )
        for level, count in zip(levels.tolist(), counts.tolist(), strict=True):
            terms.append(Term(name, level, count / sample_count, 1.0))
    return tuple(terms)


def build_design_matrix(table: Any, terms: tuple[Term, ...]) -> Floats:
    """Return the (n, len(terms)) design matrix for a DataFrame of confounds. The training mean maps to 0."""
    names = list(dict.fromkeys(term.name for term in terms))
    absent_names = [name for name in names if name not in table]
    if absent_names:
        raise InputError(f"confounds lacks {format_list(map(repr, absent_names))}, which the fit used.")
    _reject_missing_values(table[names])
    limits.DENSE_VALUES.check_size(len(terms) * max(len(table), len(terms)), "The design of the confounds")
    columns = []
    for name in names:
        levels = [term.level for term in terms if term.name == name]
        if levels[0] is None:
            columns.append(table[[name]].to_numpy(float))
            continue
        labels = _to_category_labels(table[name])
        indicators = labels[:, None] == np.array(levels)
        unknown_labels = np.unique(labels[~indicators.any(axis=1)])
        if len(unknown_labels):
            raise InputError(
                f"The confound {name!r} has categories that the fit did not see, and whose effects are "
                f"unknown: {format_list(unknown_labels)}."
            )
        columns.append(indicators)
    centers = [term.centre for term in terms]
    scales = [term.scale for term in terms]
    return (np.hstack(columns, dtype=float) - centers) / scales
