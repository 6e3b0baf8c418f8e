"""Threads do not race on a library that is imported on first use."""

import importlib
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dcq_dask as dcq
from dcq_dask.api import fit
from dcq_dask.execution.factory import choose_client
from dcq_dask.execution.local import get_current_worker

SAMPLES = dcq.datasets.chain(50, 5)
BLOCKING_MODULE = """
import import_events
import_events.started.set()
import_events.released.wait(60)
globals().update(import_events.attributes)
"""


def fit_tables():
    return [result.n_edges for result in dcq.fit_many([pd.DataFrame(SAMPLES)] * 2, 0.3, client=False)]


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("xarray", fit_tables),
        ("distributed", get_current_worker),
        ("distributed", lambda: choose_client(None)),
    ],
)
def test_partially_initialized_module_is_awaited(tmp_path, monkeypatch, module, call):
    """The module is replaced by one whose import blocks, in another thread, before it defines anything."""
    expected = call()
    attributes = {name: value for name, value in vars(sys.modules[module]).items() if name[:2] != "__"}
    events = types.SimpleNamespace(
        started=threading.Event(), released=threading.Event(), attributes=attributes
    )
    (tmp_path / f"{module}.py").write_text(BLOCKING_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "import_events", events)
    monkeypatch.delitem(sys.modules, module)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(importlib.import_module, module)
        assert events.started.wait(60)
        future = pool.submit(call)
        finished_early = wait([future], timeout=0.5).done
        events.released.set()
        assert future.result() == expected
    assert not finished_early


def test_fit_many_reads_one_data_set_at_a_time(monkeypatch):
    barrier = threading.Barrier(2)
    make_job = fit.make_job

    def make_job_exclusively(*arguments):
        with pytest.raises(threading.BrokenBarrierError):
            barrier.wait(0.5)
        return make_job(*arguments)

    monkeypatch.setattr("dcq_dask.api.fit.make_job", make_job_exclusively)
    assert all(result.converged for result in dcq.fit_many([SAMPLES] * 2, 0.3, client=False, n_threads=2))


def test_fit_many_of_files_leaves_the_warning_filters_unchanged(tmp_path):
    pd.DataFrame(SAMPLES).add_prefix("v").to_csv(tmp_path / "x.csv", index=False)
    xr.DataArray(SAMPLES, dims=("time", "site"), name="x").to_netcdf(tmp_path / "x.nc")
    files = [tmp_path / "x.csv", tmp_path / "x.nc"]
    expected = [dcq.fit(file, 0.3).precision.toarray() for file in files]
    filters = list(warnings.filters)
    results = dcq.fit_many(files * 12, 0.3, client=False, n_threads=4)
    np.testing.assert_allclose([result.precision.toarray() for result in results], expected * 12, atol=1e-6)
    assert warnings.filters == filters
