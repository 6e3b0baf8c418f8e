"""A kernel runs even if numba's disk cache cannot be read or written."""

import errno
import os

import numba
import pytest
from numba.core import caching

from dcq_dask.linalg.jit import kernel


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def make_kernel():
    def double_value(value):
        return 2 * value

    return kernel(double_value)


def test_a_compiled_kernel_is_loaded_from_the_cache():
    assert make_kernel()(3) == 6
    cached = make_kernel()
    assert cached(4) == 8
    assert sum(cached.stats.cache_hits.values()) == 1


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES])
def test_a_kernel_runs_if_no_cache_file_can_be_opened(monkeypatch, code):
    def raise_error(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(caching, "open", raise_error, raising=False)
    assert make_kernel()(3) == 6


def test_a_kernel_runs_if_no_cache_directory_is_writable(monkeypatch):
    def raise_error(_):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_error)
    assert make_kernel()(3) == 6


def test_a_failed_write_does_not_load_a_stale_data_file(cache_directory):
    resource = pytest.importorskip("resource")
    make_kernel()(3)
    (index_file,) = cache_directory.rglob("*.nbi")
    (data_file,) = cache_directory.rglob("*.nbc")
    max_bytes = (index_file.stat().st_size + data_file.stat().st_size) // 2  # Only the index fits.
    index_file.unlink()
    data_file.write_bytes(b"stale")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        value = make_kernel()(3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert value == 6
    assert data_file.read_bytes() == b"stale"
    assert make_kernel()(4) == 8
