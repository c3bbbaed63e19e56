import shlex

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import stm
from stm.cli import app
from tests.helpers import fit_small_prior, load_photo


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a temporary directory that contains clean.png and kernel.npy."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray((255 * load_photo(48)[0, 0]).round().byte().numpy()).save("clean.png")
    np.save("kernel.npy", np.outer([1, 2, 1], [1, 2, 1]))
    return tmp_path


@pytest.fixture(scope="session")
def prior_path(tmp_path_factory):
    """The path of a small, fast prior."""
    path = tmp_path_factory.mktemp("models") / "small.safetensors"
    stm.save(fit_small_prior(), path)
    return path


@pytest.fixture
def run_cli():
    def invoke_app(line, exit_code=0):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return invoke_app


@pytest.fixture
def assert_fails(run_cli, working_directory):
    """Check that a command prints one error line that contains `reason`, and changes no file."""

    def read_all_files():
        return {path: path.read_bytes() for path in working_directory.rglob("*") if path.is_file()}

    def assert_fails(line, reason, exit_code=1):
        before = read_all_files()
        result = run_cli(line, exit_code)
        [message] = result.stderr.splitlines()
        assert message.startswith("error: ") and reason in message
        assert result.stdout == "" and read_all_files() == before

    return assert_fails
