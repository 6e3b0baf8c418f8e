"""In CI, a test that could run may not be skipped."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import NO_REFERENCE


@pytest.mark.slow
@pytest.mark.parametrize(("ci", "expected_summary"), [("true", "1 failed, 1 skipped"), ("", "2 skipped")])
def test_skip_is_a_failure_only_in_ci(tmp_path, ci, expected_summary):
    (tmp_path / "test_two.py").write_text(
        "import pytest\n"
        "def test_a(): pytest.skip('No chromium.')\n"
        f"def test_b(): pytest.skip({NO_REFERENCE!r})"
    )
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest", tmp_path],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"CI": ci},
        capture_output=True,
        text=True,
    )
    assert expected_summary in process.stdout
