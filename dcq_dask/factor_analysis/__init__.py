"""Factor analysis: fit the covariance LLᵀ + diag(ψ) directly to the samples. It uses no Dask and no I/O."""
