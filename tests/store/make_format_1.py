"""Write the stores that every later version must open or resume: python make_format_1.py FILE.zip

Run it with the release that wrote format 1.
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

import dcq_dask as dcq


def interrupt_refinement(event):
    if event.stage in ("refine", "done"):
        raise KeyboardInterrupt


def get_expected_values(name, source):
    result = dcq.open_result(name)
    scalars = ("alpha", "objective", "gap", "status", "n_samples", "rank")
    return {key: getattr(result, key) for key in scalars} | {
        "input": source,
        "precision": result.precision.toarray().tolist(),
        "loadings": result.loadings.tolist(),
        "reason": result.selection and result.selection.reason,
        "events": len(result.history),
        "names": result.edges().source_name.tolist(),
    }


def write_stores():
    table = pd.DataFrame(dcq.datasets.smooth_field(50, 12).round(3)).add_prefix("v")
    table.to_csv("table.csv", index=False)
    table.mask(np.random.default_rng(0).random(table.shape) < 0.1).to_csv("gaps.csv", index=False)
    (4 * table.cov()).to_csv("covariance.csv")
    dcq.fit("table.csv", 0.3, levels=1, store="plain")
    dcq.fit("table.csv", "stars", n_subsamples=3, store="chosen")
    dcq.fit("table.csv", 0.3, latent=1, store="latent")
    dcq.fit(covariance="covariance.csv", alpha=2, store="covariance")
    dcq.fit("gaps.csv", 0.3, missing="pairwise", store="pairwise")
    dcq.path("table.csv", [0.5, 0.3], store="path")
    for name, alpha in (("unfinished", 0.3), ("unfinished-rule", None)):
        with suppress(KeyboardInterrupt):
            dcq.fit("table.csv", alpha, levels=1, store=name, progress=interrupt_refinement)
    sources = dict.fromkeys(["plain", "chosen", "latent", "path/points/1"], "table.csv")
    sources |= {"covariance": "covariance.csv", "pairwise": "gaps.csv"}
    Path("expected.json").write_text(
        json.dumps({name: get_expected_values(name, file) for name, file in sources.items()})
    )


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        socket.gethostname = lambda: "host"
        write_stores()
        shutil.make_archive(str(archive.with_suffix("")), "zip")
