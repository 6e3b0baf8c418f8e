"""The preprocessing step of polychoric correlations: map each category to its latent variable's mean."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dcq_dask.core.options import Settings
from dcq_dask.covariance.ordinal import OrdinalLevels, encode_ordinal_variables
from dcq_dask.covariance.registry import get_estimator
from dcq_dask.preprocessing.metadata import SampleBatch, SampleMetadata
from dcq_dask.preprocessing.step import State, Step


@dataclass(frozen=True)
class OrdinalScores(Step):
    """Replace the categories of ordinal variables by their scores. Continuous variables are unchanged."""

    levels: OrdinalLevels | None = None

    stored_arrays = ("ordinal/values", "ordinal/proportions")

    @classmethod
    def is_enabled(cls, settings: Settings, metadata: SampleMetadata | None) -> bool:
        return get_estimator(settings).uses_ordinal_scores

    def fit_transform(self, batch: SampleBatch) -> tuple[Self, SampleBatch]:
        levels, codes = encode_ordinal_variables(batch.values)
        scores = np.pad(levels.compute_scores().T, ((0, 0), (0, 1)), constant_values=np.nan)
        mapped = batch.values.copy("F")
        for index, variable_codes in zip(np.flatnonzero(levels.is_ordinal), codes, strict=True):
            mapped[:, index] = scores[index].take(variable_codes)
        return replace(self, levels=levels), batch.with_values(mapped)

    def transform(self, batch: SampleBatch) -> SampleBatch:
        """A value that the training samples lack is interpolated, or takes the nearest category's score."""
        assert self.levels
        scores = self.levels.compute_scores()
        mapped = batch.values.copy()
        for index in np.flatnonzero(self.levels.is_ordinal):
            is_level = ~np.isnan(scores[:, index])
            knots = self.levels.values[is_level, index], scores[is_level, index]
            mapped[:, index] = np.interp(mapped[:, index], *knots)
        return batch.with_values(mapped)

    def inverse_transform(self, batch: SampleBatch) -> SampleBatch:
        """Return the category between whose thresholds each latent value lies."""
        assert self.levels
        thresholds = self.levels.compute_thresholds()
        mapped = batch.values.copy()
        for index in np.flatnonzero(self.levels.is_ordinal):
            latent = batch.values[..., index]
            categories = np.searchsorted(thresholds[:, index], np.nan_to_num(latent))
            mapped[..., index] = np.where(np.isnan(latent), np.nan, self.levels.values[categories, index])
        return batch.with_values(mapped)

    def get_state(self) -> State:
        assert self.levels
        return {"ordinal": {}, **dict(zip(self.stored_arrays, self.levels, strict=True))}

    def with_state(self, state: State) -> Self:
        return replace(self, levels=OrdinalLevels(*(state[path] for path in self.stored_arrays)))
