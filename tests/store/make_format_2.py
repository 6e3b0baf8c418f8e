"""Write the stores of format 2 that every later version must open or resume.

    python make_format_2.py FILE.zip

Run it with the release that wrote format 2. The archive holds the inputs, the stores, and `expected.npz`,
which has that release's answers under the keys "STORE.ANSWER".
"""

import json
import os
import shutil
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import dcq_dask as dcq

# The input file and the keywords of each finished single fit, by the name of its store.
FITS = {
    "field": ("field.nc", {"select": {"level": 500}, "anomalies": "monthly", "detrend": True}),
    "ranks": ("table.csv", {"correlation": "spearman"}),
    "scores": ("table.csv", {"correlation": "normal-scores", "detrend": True}),
    "confounds": ("confounded.csv", {"confounds": ["batch", "age"]}),
    "em": ("missing.csv", {"missing": "em"}),
    "counts": ("positive.csv", {"log1p": True, "most_variable": 8}),
    "returns": ("positive.csv", {"log_returns": True, "detrend": True}),
}
UNFINISHED_FITS = {
    "unfinished": ("field.nc", FITS["field"][1]),
    "unfinished-counts": ("positive.csv", {"log1p": True, "halflife": 40}),
    "unfinished-returns": ("positive.csv", {"log_returns": True, "detrend": True}),
}


def write_inputs():
    rng = np.random.default_rng(0)
    values = dcq.datasets.smooth_field(60, 12).round(3)
    months = np.arange(60)[:, None]
    seasonal = (values + 3 * np.sin(months * np.pi / 6) + months / 20).reshape(60, 1, 3, 4)
    coordinates = {
        "time": pd.date_range("2001-01-01", periods=60, freq="MS"),
        "level": [500, 850],
        "lat": [0.0, 10.0, 20.0],
        "lon": [170.0, 180.0, 190.0, 200.0],
    }
    field = xr.DataArray(np.concatenate([seasonal, seasonal + 9], axis=1), coordinates, list(coordinates))
    field.to_dataset(name="height").to_netcdf("field.nc", format="NETCDF3_64BIT")
    table = pd.DataFrame(values).add_prefix("v")
    table.to_csv("table.csv", index=False)
    table.mask(rng.random(table.shape) < 0.1).to_csv("missing.csv", index=False)
    np.exp(table).round(3).to_csv("positive.csv", index=False)
    age = rng.normal(50, 10, 60).round(1)
    confounded = table.add(age / 10, axis=0).assign(batch=["a", "b", "c"] * 20, age=age)
    confounded.to_csv("confounded.csv", index=False)
    table.assign(group=["a"] * 30 + ["b"] * 30).to_csv("groups.csv", index=False)


def interrupt_refinement(event):
    if event.stage in ("refine", "done"):
        raise KeyboardInterrupt


def get_answers(name, file):
    result = dcq.open_result(name)
    answers = {
        "precision": result.precision.toarray(),
        "objective": result.objective,
        "gap": result.gap,
        "means": result.means,
        "transform": np.asarray(result.transform(file)),
        "log_likelihood": result.log_likelihood(file),
        "gain": result.validate(file).gain,
    }
    if not result.settings.log_returns:
        answers["imputed"] = np.asarray(result.impute(file).mean)
    return {f"{name}.{key}": value for key, value in answers.items()}


def write_stores():
    expected = {}
    for name, (file, options) in FITS.items():
        dcq.fit(file, 0.3, store=name, **options)
        expected |= get_answers(name, file)
    dcq.path("table.csv", [0.5, 0.3], store="path")
    expected |= get_answers("path/points/1", "table.csv")
    joint = dcq.fit_joint("groups.csv", "group", 0.3, 0.1, store="joint")
    expected |= get_answers("joint/points/1", "table.csv") | {"joint.objective": joint.objective}
    for name, (file, options) in UNFINISHED_FITS.items():
        with suppress(KeyboardInterrupt):
            dcq.fit(file, 0.3, levels=1, store=name, progress=interrupt_refinement, **options)
        expected[f"{name}.objective"] = dcq.fit(file, 0.3, **options).objective
    np.savez("expected.npz", **expected)


def remove_local_paths():
    """Keep only the file names in the attribute `sources`."""
    for file in Path().rglob("zarr.json"):
        metadata = json.loads(file.read_text())
        if sources := metadata.get("attributes", {}).get("sources"):
            metadata["attributes"]["sources"] = [Path(source).name for source in sources]
            file.write_text(json.dumps(metadata))


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        socket.gethostname = lambda: "host"
        write_inputs()
        write_stores()
        remove_local_paths()
        shutil.make_archive(str(archive.with_suffix("")), "zip")
