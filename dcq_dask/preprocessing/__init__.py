"""The transformations of the samples that precede covariance estimation. They use no Dask and no I/O."""
