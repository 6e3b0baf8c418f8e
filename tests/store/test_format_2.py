"""Stores that the release of format 2 wrote open completely, give that release's outputs, and resume."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

import dcq_dask as dcq
from tests.store.make_format_2 import FITS, UNFINISHED_FITS

INPUT_FILES = {name: file for name, (file, _) in FITS.items()} | dict.fromkeys(
    ["path/points/1", "joint/points/1"], "table.csv"
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("format-2")
    with zipfile.ZipFile(Path(__file__).parent / "format-2.zip") as archive:
        archive.extractall(output_directory)
    return output_directory


@pytest.fixture(scope="module")
def expected(directory):
    return dict(np.load(directory / "expected.npz"))


@pytest.mark.parametrize("name", INPUT_FILES)
def test_stored_result_gives_released_answers(directory, expected, name):
    result = dcq.open_result(directory / name)
    file = directory / INPUT_FILES[name]
    assert np.array_equal(result.precision.toarray(), expected[f"{name}.precision"])
    assert np.array_equal(result.means, expected[f"{name}.means"])
    assert (result.objective, result.gap) == (expected[f"{name}.objective"], expected[f"{name}.gap"])
    np.testing.assert_allclose(result.transform(file), expected[f"{name}.transform"], atol=1e-9)
    np.testing.assert_allclose(result.log_likelihood(file), expected[f"{name}.log_likelihood"], rtol=1e-9)
    assert result.validate(file).gain == pytest.approx(expected[f"{name}.gain"], abs=1e-9)
    if f"{name}.imputed" in expected:
        imputed = result.impute(file).mean
        imputed = imputed[result.variables.coordinates["name"]] if name == "counts" else imputed
        np.testing.assert_allclose(imputed, expected[f"{name}.imputed"], atol=1e-9)


@pytest.mark.parametrize("name", FITS)
def test_stored_result_is_certified_again(directory, name):
    assert dcq.check(directory / name, directory / INPUT_FILES[name]).proven


def test_stored_path_and_joint_fit_open(directory, expected):
    assert dcq.open_path(directory / "path").alphas.tolist() == [0.5, 0.3]
    joint = dcq.open_result(directory / "joint")
    assert list(joint) == ["a", "b"]
    assert joint.objective == pytest.approx(expected["joint.objective"], abs=1e-12)


@pytest.mark.parametrize("name", UNFINISHED_FITS)
def test_unfinished_fit_resumes_from_stored_blocks(directory, expected, name):
    file, options = UNFINISHED_FITS[name]
    result = dcq.fit(directory / file, 0.3, levels=1, store=directory / name, **options)
    assert any(event.stage == "resume" and event.size for event in result.history)
    assert result.objective == pytest.approx(expected[f"{name}.objective"], abs=result.target)
