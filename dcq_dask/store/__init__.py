"""Zarr stores of results, and the state of the job that writes one. docs/store.md describes the layout."""

from dcq_dask.store.reader import open_path, open_result
from dcq_dask.store.status import JobStatus, cancel, job_status
from dcq_dask.store.writer import Store

__all__ = ["JobStatus", "Store", "cancel", "job_status", "open_path", "open_result"]
