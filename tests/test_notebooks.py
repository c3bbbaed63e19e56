import os
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"
parametrize_notebooks = pytest.mark.parametrize(
    "path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem
)


def list_outputs(notebook):
    return [output for cell in notebook.cells if cell.cell_type == "code" for output in cell.outputs]


@parametrize_notebooks
def test_notebook_is_stored_without_outputs(path):
    assert not list_outputs(nbformat.read(path, as_version=4))


@parametrize_notebooks
def test_notebook_runs_and_draws_figures(path, tmp_path, monkeypatch):
    monkeypatch.setenv("STM_SMALL_NOTEBOOKS", "1")
    # The notebook runs in `tmp_path`, since it writes files.
    monkeypatch.setenv("PYTHONPATH", str(NOTEBOOK_DIRECTORY), prepend=os.pathsep)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = NotebookClient(nbformat.read(path, as_version=4), timeout=120).execute(cwd=str(tmp_path))
    assert sum("image/png" in output.get("data", {}) for output in list_outputs(notebook)) >= 3
