"""Estimate sparse inverse covariance matrices (the graphical lasso) by divide and conquer, on Dask.

Notation: n is the number of samples and p the number of variables. S is the covariance matrix, Λ the matrix
of penalties (`alpha`), Θ the precision matrix, Θ̄ its block-diagonal approximation, and W the dual variable.
`dcq_dask.solvers` defines the remaining symbols.

Examples
--------
>>> import dcq_dask as dcq
>>> result = dcq.fit(dcq.datasets.chain(n=500, p=20), alpha=0.6)
>>> result.precision.shape, result.converged, len(result.edges())
((20, 20), True, 19)
"""

import lazy_loader

__version__ = "0.3.0"

# `__init__.pyi` lists the public names. Importing them lazily keeps `dcq --help` from loading numba and Dask.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("PortfolioCovariance")  # It needs skfolio, an optional dependency, so `import *` omits it.
