"""`infer_lagged` on vector autoregressions whose innovations are correlated."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dcq_dask as dcq
from workflows import reconstruction, truths


def test_correlated_innovations_give_lagged_edges_but_no_links():
    series = truths.add_autocorrelation(truths.draw_samples(truths.make_ar1_precision(2, 0.8), 2000), 0.8)
    result = dcq.fit(series, 0.01, lags=[0, 1])
    assert dcq.infer(result, series, pairs=[(0, 3)]).discovery.all()
    assert not dcq.infer_lagged(result, series).discovery.any()
    assert "infer_lagged" in result.summary()["Lags"]


def test_estimates_are_least_squares_coefficients(tmp_path):
    series = 5 + reconstruction.draw_autoregression(3, 600, 0)[0] * [1, 10, 100]
    table = pd.DataFrame(series, columns=["a", "b", "c"])
    dcq.fit(table, 0.2, lags=[0, 1, 3], store=tmp_path / "s.zarr")
    links = dcq.infer_lagged(tmp_path / "s.zarr", table[["c", "a", "b"]], pairs="all")
    design = np.column_stack([series[2:-1], series[:-3], np.ones(597)])
    coefficients, residual_sums = np.linalg.lstsq(design, series[3:])[:2]
    errors = np.sqrt(np.outer(np.linalg.inv(design.T @ design).diagonal(), residual_sums / 590))
    entries = links.source + 3 * (links.lag == 3), links.target
    np.testing.assert_allclose(links.estimate, coefficients[entries])
    np.testing.assert_allclose(links.standard_error, errors[entries], rtol=0.12)
    selected = dcq.infer_lagged(tmp_path / "s.zarr", table, pairs=[("c", "a")])
    assert sorted(selected.source_name + selected.target_name) == ["ac", "ac", "ca", "ca"]


@pytest.mark.parametrize(("size", "seed_count"), [(10, 20), (220, 1)], ids=["least squares", "debiased"])
def test_couplings_are_found_with_few_false_discoveries(size, seed_count):
    rates = [reconstruction.score_lagged_links(size, seed, 0.7) for seed in range(seed_count)]
    false_fraction, power, coverage = np.mean(rates, axis=0)
    assert false_fraction < 0.08
    assert power > 0.9
    assert coverage > 0.9


def test_link_between_fields_names_its_direction(rng):
    values = rng.standard_t(4, (2, 600, 3))
    values[1, 2:, 0] += 0.5 * values[0, :-2, 2]
    values[1, 100, 1] = np.nan
    dates = pd.date_range("1950-01-01", periods=600, freq="MS")
    fields = {
        name: xr.DataArray(field, {"time": dates, "x": [10, 20, 30]})
        for name, field in zip(("sst", "rain"), values, strict=True)
    }
    result = dcq.fit(fields, 0.3, lags=[0, 1, 2], anomalies="monthly", missing="pairwise")
    link = dcq.infer_lagged(result, fields).iloc[0]
    assert (link.source_field, link.source_x, link.target_field, link.target_x, link.lag) == (
        "sst",
        30,
        "rain",
        10,
        2,
    )
    assert abs(link.estimate - 0.5) < 3 * link.standard_error


def test_fit_without_lags_is_refused(samples):
    with pytest.raises(dcq.InputError, match="lags=\\[0, 1\\]"):
        dcq.infer_lagged(dcq.fit(samples, 0.5), samples)
