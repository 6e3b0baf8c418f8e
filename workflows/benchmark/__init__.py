"""Benchmark dcq-dask against peer solvers at equal accuracy. `make bench` runs this package."""
