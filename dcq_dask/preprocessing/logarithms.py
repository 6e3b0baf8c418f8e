"""The stateless preprocessing steps: log(1 + x) of counts, and log returns of prices."""

from dataclasses import dataclass

import numpy as np

from dcq_dask.core.arrays import Floats
from dcq_dask.core.errors import InputError
from dcq_dask.core.fingerprint import compute_row_digests
from dcq_dask.core.options import Settings
from dcq_dask.core.variables import Variables
from dcq_dask.preprocessing.metadata import SampleBatch, SampleMetadata
from dcq_dask.preprocessing.step import Step


def compute_log1p(counts: Floats) -> Floats:
    """Return log(1 + counts) in float64. Raise `InputError` if a count is negative."""
    if (counts < 0).any():
        raise InputError(
            f"log1p is for counts, but the minimum value is {np.nanmin(counts):g}. Omit log1p if the data is "
            "already transformed."
        )
    return np.log1p(counts, dtype=float)


def compute_sample_digests(values: Floats, settings: Settings) -> bytes:
    """Return the row digests of input samples. The store format takes those of counts after `log1p`."""
    return compute_row_digests(compute_log1p(values) if settings.log1p else values)


def compute_log_returns(prices: Floats, variables: Variables) -> Floats:
    """Return the logarithm of each row over the previous row. Prices must be positive or NaN."""
    if len(prices) < 2:
        raise InputError("log_returns needs the prices of at least two samples.")
    is_valid = np.isnan(prices) | ((prices > 0) & (prices < np.inf))
    variables.raise_if_any(
        np.asarray(~is_valid.all(axis=0)),
        "There are zero, negative or infinite values",
        "log_returns needs positive prices. Leave missing prices empty.",
    )
    return np.log(prices[1:] / prices[:-1])


@dataclass(frozen=True)
class Log1p(Step):
    """Replace each count x by log(1 + x)."""

    supports_chunks = True

    @classmethod
    def is_enabled(cls, settings: Settings, metadata: SampleMetadata | None) -> bool:
        return settings.log1p and not settings.is_normalized

    def transform(self, batch: SampleBatch) -> SampleBatch:
        return batch.with_values(compute_log1p(batch.values))

    def inverse_transform(self, batch: SampleBatch) -> SampleBatch:
        return batch.with_values(np.expm1(batch.values))


@dataclass(frozen=True)
class LogReturns(Step):
    """Replace prices by log returns. The inverse leaves returns as they are, since the level is lost."""

    dropped_row_count = 1

    @classmethod
    def is_enabled(cls, settings: Settings, metadata: SampleMetadata | None) -> bool:
        return bool(settings.log_returns)

    def transform(self, batch: SampleBatch) -> SampleBatch:
        variables = batch.variables or Variables(batch.values.shape[1])
        return batch.with_values(compute_log_returns(batch.values, variables))

    def inverse_transform(self, batch: SampleBatch) -> SampleBatch:
        return batch
