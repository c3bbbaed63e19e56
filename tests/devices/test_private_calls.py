"""The private calls of torch in `stm.numerics`. If a test here fails, torch has changed that call."""

import pytest
import torch

from stm.numerics import linalg
from stm.numerics.families import StudentT


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_mkldnn_linear_pointwise_and_reorder_linear_weight(monkeypatch):
    """Without them, large products take twice as long on some processors."""
    monkeypatch.setattr(linalg, "_ONEDNN", True)
    a, b, bias = (torch.randn(shape, requires_grad=True) for shape in ([512, 128], [130, 128], [130]))
    actual, expected = linalg.compute_row_products(a, b, bias), a @ b.T + bias
    assert "OneDnn" in actual.grad_fn.next_functions[0][0].name()
    gradients = [torch.autograd.grad(y.sin().sum(), [a, b, bias]) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-2)
    with torch.no_grad():
        for product in (
            actual,
            linalg.compute_row_products(a, b, bias),
            linalg.create_row_multiplier(b, len(a))(a) + bias,
        ):
            torch.testing.assert_close(product, expected, rtol=1e-4, atol=1e-4)


def test_are_functorch_transforms_active():
    """Without it, every call would have to take the plain operators, which keep K·d numbers for each row."""
    traced_flags = []

    def record_tracing(x):
        traced_flags.append(linalg.is_traced())
        return x.sum()

    for function in (record_tracing, torch.vmap(record_tracing), torch.func.grad(record_tracing)):
        function(torch.ones(2))
    assert traced_flags == [False, True, True]


def test_standard_gamma():
    """No public sampler of gamma variables takes a generator."""
    family, labels = StudentT(torch.tensor([12.0])), torch.zeros(20_000, dtype=torch.long)
    first, second = (family.draw_scales(labels, torch.Generator().manual_seed(3)) for _ in range(2))
    assert torch.equal(first, second) and first.mean() == pytest.approx(12 / 10, rel=0.02)
