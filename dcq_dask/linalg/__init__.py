"""General linear algebra and numba utilities, independent of the graphical lasso."""
