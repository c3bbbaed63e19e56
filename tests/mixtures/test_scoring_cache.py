"""A model is factorised once, and never gives the results of earlier parameters."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from stm.mixtures.scatter import STRUCTURES
from stm.numerics.change_detection import TensorSnapshot
from tests.helpers import compute_scipy_log_prob, get_dense_parameters, make_structured_model


def run_fused_step(model):
    model.means.grad = torch.ones_like(model.means)
    torch.optim.SGD([model.means], 0.1, fused=True).step()


CHANGES = {
    "data": lambda model: model.scatter_root.data.mul_(2),
    "replaced data": lambda model: setattr(model.means, "data", model.means.data + 1),
    "transposed data": lambda model: setattr(model.scatter_root, "data", model.scatter_root.data.mT),
    "fused optimizer": run_fused_step,
    "numpy": lambda model: model.logits.detach().numpy().fill(0),
    "floor": lambda model: model.floor.fill_(1),
    "state dict": lambda model: model.load_state_dict(make_structured_model("full", 9.0).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_log_prob_follows_changed_parameters(change):
    model, x = make_structured_model("full", 4.0), torch.randn(2, 5).double()
    before = model.log_prob(x)
    CHANGES[change](model)
    actual = model.log_prob(x)
    assert not torch.allclose(actual, before)
    np.testing.assert_allclose(actual.detach(), compute_scipy_log_prob(x, *get_dense_parameters(model)))


def test_snapshots_detect_write_through_earlier_numpy_view():
    tensor = torch.zeros(4)
    view = tensor.numpy()
    snapshot = TensorSnapshot([tensor], [tensor.clone()])
    assert snapshot.matches([tensor])
    view[0] = 1
    assert not snapshot.matches([tensor])


def test_snapshots_share_dirty_bit_and_compare_no_values_while_it_is_clear(monkeypatch):
    tensor = torch.zeros(4)
    first, second = (TensorSnapshot([tensor], [tensor.clone()]) for _ in range(2))
    address = tensor.data_ptr()
    assert first.matches([tensor])
    with monkeypatch.context() as patch:
        patch.setattr(torch, "equal", None)
        assert first.matches([tensor])
    tensor.data.add_(1)
    assert not first.matches([tensor]) and not second.matches([tensor])
    assert tensor.data_ptr() == address


def test_unchanged_model_is_factorised_once(monkeypatch):
    model, cholesky = make_structured_model("full", 4.0), Mock(wraps=torch.linalg.cholesky_ex)
    monkeypatch.setattr(torch.linalg, "cholesky_ex", cholesky)
    for x in (torch.randn(1, 5), torch.randn(100, 5)):
        model.log_prob(x).sum().backward()
        model.responsibilities(x), model.predict(x), model.sample(3)
    assert cholesky.call_count == 1


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("row_count", [1, 40])
def test_cached_call_has_same_derivatives(structure, row_count):
    model, x = make_structured_model(structure, 4.0), torch.randn(row_count, 5).double().requires_grad_()
    inputs = [x, *model.parameters()]

    def compute_derivatives():
        first = torch.autograd.grad(model.log_prob(x).sum(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    assert_close(compute_derivatives(), compute_derivatives())


def test_cached_call_has_same_gradient_under_checkpointing_and_after_step():
    model, x = make_structured_model("full").float(), torch.randn(2, 5)
    expected = torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), model.means)
    loss = model(x).sum()
    with torch.no_grad():
        model.means.add_(1)
    assert_close(torch.autograd.grad(loss, model.means), expected)
