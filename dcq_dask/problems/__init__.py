"""The optimization problems, and the certificates of their solutions. No Dask and no I/O."""
