"""Visualization: progress bars, the HTML report of a result, and the live page in Dask's dashboard."""
