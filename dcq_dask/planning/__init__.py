"""Screening, clustering and the execution plan of a fit. This package does not use Dask."""
