"""The functions of one batch of samples behind `transform`, `inverse_transform` and `log_likelihood`."""

from dcq_dask.core.arrays import Floats
from dcq_dask.preprocessing.metadata import SampleBatch
from dcq_dask.results.model import Model


def transform_batch(model: Model, batch: SampleBatch) -> Floats:
    return (model.preprocessing.transform(batch).values - model.means) / model.scales


def inverse_transform_batch(model: Model, batch: SampleBatch) -> Floats:
    preprocessed = batch.with_values(batch.values * model.scales + model.means)
    return model.preprocessing.inverse_transform(preprocessed).values


def compute_raw_log_densities(model: Model, batch: SampleBatch) -> Floats:
    """Return the log-densities of raw samples, as one column."""
    return compute_preprocessed_log_densities(model, model.preprocessing.transform(batch))


def compute_preprocessed_log_densities(model: Model, batch: SampleBatch) -> Floats:
    """Return the log-densities of preprocessed samples, as one column."""
    return model.compute_log_density(batch.values)[:, None]
