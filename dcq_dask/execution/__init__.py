"""Executors: task graphs, task placement and events on Dask. This package contains no numerical code."""
