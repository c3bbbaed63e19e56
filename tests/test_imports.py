"""Which modules each entry point loads."""

import ast
import subprocess
import sys
from pathlib import Path

import stm

REPOSITORY_ROOT = Path(__file__).parents[1]


def run_in_new_interpreter(script):
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_fitting_rows_loads_no_restoration_module(tmp_path):
    script = f"""
import sys, torch, stm.sklearn

def print_restoration_modules():
    print([name for name in sys.modules if name.startswith("stm.restoration")])

x = torch.randn(40, 2)
stm.sklearn.StudentTMixture(2, n_init=1).fit(x.numpy()).predict(x.numpy())
print_restoration_modules()
model = stm.GaussianMixture(2, 2)
stm.fit(model, x, max_iter=2, checkpoint={str(tmp_path / "run")!r}, logdir={str(tmp_path)!r})
stm.save(model, {str(tmp_path / "model")!r})
print_restoration_modules()
"""
    assert run_in_new_interpreter(script) == ["[]", "[]"]


def test_importing_classic_models_registers_their_algorithms():
    script = """
import torch
from stm.fitting.fit import fit_rows
from stm.fitting.options import FitOptions
from stm.priors.classic import ICA, IndependentPixels, SingleGaussian, SparsePCA

for model_type in (IndependentPixels, SingleGaussian, SparsePCA, ICA):
    print(fit_rows(model_type(3), torch.randn(40, 3), FitOptions(max_iter=1)).method)
"""
    assert run_in_new_interpreter(script) == ["em", "em", "em", "ipalm"]


def test_lazy_exports_match_type_checking_imports():
    tree = ast.parse(Path(stm.__file__).read_text(encoding="utf-8"))
    [type_checking_block] = [node for node in tree.body if isinstance(node, ast.If)]
    imported = {alias.name: node.module for node in type_checking_block.body for alias in node.names}
    assert imported == stm._MODULE_BY_NAME
    assert sorted(imported) == stm.__all__
