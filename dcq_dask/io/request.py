"""The caller's context for a read, in addition to the user's reading options."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dcq_dask.core.arrays import Indices
from dcq_dask.core.options import Settings
from dcq_dask.core.variables import Variables


class ColumnSubset(NamedTuple):
    """Some columns of a NumPy, Dask or sparse matrix of samples, which are not copied until they are read."""

    matrix: Any
    indices: Indices


@dataclass(frozen=True)
class ReadRequest:
    """What the caller needs from a reader, and the list in which the reader records what it excluded.

    Attributes
    ----------
    settings
        The preprocessing that will be applied to the samples.
    metadata_columns
        Names of columns, such as confounds or groups, to retain even if they hold labels.
    is_covariance
        Whether the input is a covariance matrix, so that its rows are variables too.
    model_variables
        The variables of the fitted model, if the samples are read for a query.
    field_name
        The name of the field, if it is one of several.
    exclusions
        Readers append a description of each part of the input that they leave out.
    unselected
        Readers append the numeric columns that `columns` and `most_variable` leave out, for a normalization.
    """

    settings: Settings = field(default_factory=Settings)
    metadata_columns: Sequence[str] = ()
    is_covariance: bool = False
    model_variables: Variables | None = None
    field_name: str | None = None
    exclusions: list[str] = field(default_factory=list)
    unselected: list[ColumnSubset] = field(default_factory=list)
