"""An end-to-end check of the command line, shared by the tests of each file format."""

import numpy as np

import dcq_dask as dcq
from tests.conftest import run_command


def assert_commands_succeed(source, expected_values, output_directory, *options, **fit_options):
    """Run fit, validate, export and report on `source`, and compare the fit with that of its plain array."""
    store = output_directory / "fit.zarr"
    for arguments in [
        ("fit", source, *options, "--alpha", 0.2, "--out", store),
        ("validate", store, source),
        ("export", store, output_directory / "edges.csv"),
        ("report", store, "--out", output_directory / "report.html"),
    ]:
        outcome = run_command(*arguments)
        assert outcome.exit_code == 0, outcome.output
    result = dcq.open_result(store)
    expected = dcq.fit(expected_values, 0.2, **fit_options)
    np.testing.assert_allclose(result.precision.toarray(), expected.precision.toarray(), atol=1e-4)
    return result
