"""Execute the example notebooks, and a fit that shows its progress in a notebook."""

import nbclient
import nbformat
import pytest

from tests.conftest import SHARED_DIRECTORY
from workflows.manual.pages import NOTEBOOKS

MAX_NOTEBOOK_BYTES = 50_000
for_each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


class RecordingClient(nbclient.NotebookClient):
    """A notebook client that records every HTML output, including those that are later replaced."""

    def process_message(self, message, cell, index):
        self.html_outputs.append(message["content"].get("data", {}).get("text/html", ""))
        return super().process_message(message, cell, index)


def collect_html_outputs(notebook, directory):
    runner = RecordingClient(notebook, timeout=300, resources={"metadata": {"path": directory}})
    runner.html_outputs = []
    runner.execute()
    return runner.html_outputs


@for_each_notebook
def test_notebook_has_small_saved_outputs(path):
    code_cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    outputs = [output for cell in code_cells for output in cell.outputs]
    assert all(cell.execution_count for cell in code_cells)
    assert "Proven gap" in str(outputs)
    assert not any(output.get("name") == "stderr" for output in outputs)
    assert path.stat().st_size < MAX_NOTEBOOK_BYTES


@pytest.mark.slow
@for_each_notebook
def test_notebook_runs_and_displays_its_result(path, tmp_path, request, monkeypatch):
    if "DCQ_DATA" in path.read_text():
        request.getfixturevalue("reference")
        monkeypatch.setenv("DCQ_DATA", str(SHARED_DIRECTORY / "data"))
    assert any("Proven gap" in html for html in collect_html_outputs(nbformat.read(path, 4), tmp_path))
    assert len(list(tmp_path.glob("*.html"))) == 1


@pytest.mark.slow
def test_fit_on_a_cluster_displays_progress_in_a_notebook(client, tmp_path):
    source = f"""
import dcq_dask as dcq
from distributed import Client

with Client("{client.scheduler.address}"):
    dcq.fit(dcq.datasets.WIND_FILE, 0.5, region=(-40, 40, 100, 290), anomalies="monthly")
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    html_outputs = collect_html_outputs(notebook, tmp_path)
    assert any("<progress" in html and "iteration" in html for html in html_outputs)
