"""Example data: a real wind field, and seeded generators of synthetic samples.

Attributes
----------
WIND_FILE : Path
    The NetCDF file of the wind field, from which the seasonal cycle has not been removed.
WIND_CREDIT : str
    The source of the wind field, for attribution.
"""

from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.ndimage import gaussian_filter
from scipy.sparse.linalg import spsolve_triangular

from dcq_dask.core.arrays import Floats, Indices
from dcq_dask.viz import coastlines

WIND_FILE = Path(__file__).parent / "data" / "navy_wind.nc"
WIND_CREDIT = "US Navy FNOC monthly zonal surface wind, 1982-1992, from NOAA PMEL (public domain)"


def wind_anomalies() -> Any:
    """Load the monthly anomalies of the global zonal surface wind for 1982-1992.

    The data are from the US Navy, are distributed by NOAA PMEL, and are in the public domain.

    Returns
    -------
    xarray.DataArray of shape (132, 73, 144)
        The wind in m/s by month, latitude and longitude, minus each cell's mean for the calendar month.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> dcq.datasets.wind_anomalies().shape
    (132, 73, 144)
    """
    import xarray as xr

    wind = xr.load_dataarray(WIND_FILE, engine="netcdf4")
    by_year = wind.values.astype(np.float64).reshape(-1, 12, *wind.shape[1:])
    anomalies = by_year - by_year.mean(axis=0)
    return wind.copy(data=anomalies.reshape(wind.shape))


def load_coastlines(west: float, east: float, south: float, north: float) -> tuple[Floats, Floats]:
    """Load Natural Earth's coastlines, which are in the public domain, to draw on a map.

    Parameters
    ----------
    west, east, south, north : float
        The map's bounds in degrees. Longitudes may use either convention, -180 to 180 or 0 to 360.

    Returns
    -------
    longitudes : ndarray
        The points in and near the bounds, with NaN between two lines.
    latitudes : ndarray
        The latitudes of the same points.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> longitudes, latitudes = dcq.datasets.load_coastlines(west=110, east=155, south=-45, north=-10)
    >>> longitudes.shape == latitudes.shape
    True
    """
    return coastlines.load_coastlines(west, east, south, north)


def _sample_structural_model(
    children: Indices, parents: Indices, weights: Floats, n: int, p: int, rng: np.random.Generator
) -> Floats:
    """Draw (n, p) samples in which each variable is standard normal noise plus a weighted sum of its parents.

    Edge k goes from `parents[k]` to `children[k]` with `weights[k]`. Each parent must precede its child.
    """
    coordinates = children.astype(np.int32), parents.astype(np.int32)
    system = sparse.eye_array(p) - sparse.coo_array((weights, coordinates), (p, p))
    values = spsolve_triangular(system.tocsr(), rng.standard_normal((p, n)), lower=True)
    return np.ascontiguousarray(values.T)


def _draw_signed_weights(count: int, low: float, high: float, rng: np.random.Generator) -> Floats:
    """Draw `count` weights with random signs and with magnitudes uniform between `low` and `high`."""
    return rng.uniform(low, high, count) * rng.choice([-1, 1], count)


def chain(n: int, p: int, *, seed: int = 0) -> Floats:
    """Generate samples whose graph is a chain, so that the precision matrix is tridiagonal.

    Each variable is 0.7 times the previous variable plus standard normal noise.

    Parameters
    ----------
    n : int
        The number of samples.
    p : int
        The number of variables.
    seed : int, default 0
        The seed of the random number generator.

    Returns
    -------
    ndarray of shape (n, p)
        Independent Gaussian samples with mean zero, one per row.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> dcq.datasets.chain(100, 50).shape
    (100, 50)
    """
    children = np.arange(1, p)
    weights = np.full(p - 1, 0.7)
    return _sample_structural_model(children, children - 1, weights, n, p, np.random.default_rng(seed))


def random_sparse(n: int, p: int, *, seed: int = 0) -> Floats:
    """Generate samples with a random sparse graph.

    Each variable but the first depends on two earlier variables, drawn uniformly with replacement.

    Parameters
    ----------
    n : int
        The number of samples.
    p : int
        The number of variables.
    seed : int, default 0
        The seed of the random number generator.

    Returns
    -------
    ndarray of shape (n, p)
        Independent Gaussian samples with mean zero, one per row.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> dcq.datasets.random_sparse(100, 50).shape
    (100, 50)
    """
    rng = np.random.default_rng(seed)
    children = np.repeat(np.arange(1, p), 2)
    parents = rng.integers(children)
    weights = _draw_signed_weights(2 * p - 2, 0.3, 0.7, rng)
    return _sample_structural_model(children, parents, weights, n, p, rng)


def scale_free(n: int, p: int, *, seed: int = 0) -> Floats:
    """Generate samples whose graph is a scale-free tree, in which a few hubs have a high degree.

    The tree is grown by preferential attachment.

    Parameters
    ----------
    n : int
        The number of samples.
    p : int
        The number of variables.
    seed : int, default 0
        The seed of the random number generator.

    Returns
    -------
    ndarray of shape (n, p)
        Independent Gaussian samples with mean zero, one per row.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> dcq.datasets.scale_free(100, 50).shape
    (100, 50)
    """
    rng = np.random.default_rng(seed)
    # The root, and then the (parent, child) of each edge. A uniform draw from it favors nodes of high degree.
    endpoints = [0]
    for child in range(1, p):
        parent = endpoints[rng.integers(len(endpoints))]
        endpoints += [parent, child]
    parents = np.array(endpoints[1::2], int)
    children = np.array(endpoints[2::2], int)
    weights = _draw_signed_weights(p - 1, 0.5, 1.0, rng)
    return _sample_structural_model(children, parents, weights, n, p, rng)


def many_components(n: int, p: int, *, seed: int = 0) -> Floats:
    """Generate samples whose graph has many connected components, of about ten variables each.

    Each variable is a multiple of its component's latent signal plus standard normal noise.

    Parameters
    ----------
    n : int
        The number of samples.
    p : int
        The number of variables.
    seed : int, default 0
        The seed of the random number generator.

    Returns
    -------
    ndarray of shape (n, p)
        Independent Gaussian samples with mean zero, one per row.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> dcq.datasets.many_components(100, 50).shape
    (100, 50)
    """
    rng = np.random.default_rng(seed)
    component_count = max(p // 10, 1)
    signals = rng.standard_normal((n, component_count))
    signals = signals[:, rng.integers(component_count, size=p)]
    return signals * _draw_signed_weights(p, 0.8, 2.0, rng) + rng.standard_normal((n, p))


def factor_model(n: int, p: int, *, seed: int = 0) -> Floats:
    """Generate samples that resemble stock returns, with a market factor and sector factors.

    All variables load on the market factor. Each also loads on the factor of one of max(p // 50, 2) sectors.

    Parameters
    ----------
    n : int
        The number of samples.
    p : int
        The number of variables.
    seed : int, default 0
        The seed of the random number generator.

    Returns
    -------
    ndarray of shape (n, p)
        Independent Gaussian samples with mean zero, one per row.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> dcq.datasets.factor_model(100, 50).shape
    (100, 50)
    """
    rng = np.random.default_rng(seed)
    sector_count = max(p // 50, 2)
    market_returns = rng.standard_normal((n, 1)) * rng.uniform(0.3, 0.9, p)
    sector_returns = rng.standard_normal((n, sector_count))
    sector_returns = sector_returns[:, rng.integers(sector_count, size=p)]
    return market_returns + sector_returns * rng.uniform(0.4, 1.2, p) + rng.standard_normal((n, p))


def smooth_field(n: int, p: int, *, seed: int = 0) -> Floats:
    """Generate samples that resemble a climate field, which is spatially smooth at two scales.

    The variables are the first p cells, in row-major order, of a periodic grid that is about twice as wide as
    it is high. The field is the sum of two white-noise fields, Gaussian-smoothed over 1.2 and 3.5 cells.

    Parameters
    ----------
    n : int
        The number of samples.
    p : int
        The number of variables.
    seed : int, default 0
        The seed of the random number generator.

    Returns
    -------
    ndarray of shape (n, p)
        Independent Gaussian samples with mean zero, one per row.

    Examples
    --------
    >>> import dcq_dask as dcq
    >>> dcq.datasets.smooth_field(100, 50).shape
    (100, 50)
    """
    rng = np.random.default_rng(seed)
    height = max(round(np.sqrt(p / 2)), 1)
    width = -(-p // height)
    field = np.zeros((n, height, width))
    for sigma in (1.2, 3.5):
        noise = gaussian_filter(rng.standard_normal(field.shape), sigma, mode="wrap", axes=(1, 2))
        field += noise / noise.std()
    return np.ascontiguousarray(field.reshape(n, -1)[:, :p])
