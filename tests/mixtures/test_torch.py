"""The modules under torch's transforms, compilers and modes, compared with eager execution."""

import pytest
import torch
from torch.testing import assert_close

from stm.mixtures.scatter import STRUCTURES
from tests.helpers import make_structured_model

parametrize_structures = pytest.mark.parametrize("structure", STRUCTURES)


@pytest.fixture(autouse=True)
def restore_distribution_validation():
    """Re-enable argument validation, which torch.compile disables for the whole process."""
    yield
    torch.distributions.Distribution.set_default_validate_args(True)


def make_rows(*shape):
    return torch.randn(*shape, 5, dtype=torch.float64)


@parametrize_structures
@pytest.mark.parametrize("nu", [None, 4.0])
def test_func_transforms_match_autograd(structure, nu):
    model, x, tangent = make_structured_model(structure, nu), make_rows(6).requires_grad_(), make_rows(6)
    grad_x, *gradients = torch.autograd.grad(model(x).sum(), [x, *model.parameters()])
    assert_close(torch.vmap(model)(x), model(x))
    assert_close(torch.vmap(model.predict)(x), model.predict(x))
    assert_close(torch.func.jvp(model, (x,), (tangent,))[1], (grad_x * tangent).sum(1))

    compute_row_gradient = torch.func.grad(
        lambda parameters, row: torch.func.functional_call(model, parameters, row)
    )
    actual = torch.vmap(compute_row_gradient, (None, 0))(dict(model.named_parameters()), x)
    assert_close([g.sum(0) for g in actual.values()], gradients)


@pytest.mark.parametrize(("structure", "nu"), [("full", 4.0), ("diag", None), ("low-rank", None)])
def test_fullgraph_compile_matches_eager(structure, nu):
    model, x = make_structured_model(structure, nu), make_rows(6)
    compiled = torch.compile(lambda x: (model(x), model.responsibilities(x)), fullgraph=True, backend="eager")
    assert_close(compiled(x), (model(x), model.responsibilities(x)))
    gradients = [torch.autograd.grad(y.sum(), list(model.parameters())) for y in (compiled(x)[0], model(x))]
    assert_close(*gradients)


def test_export_supports_dynamic_row_count():
    model, x = make_structured_model("full", 4.0), make_rows(11)
    program = torch.export.export(model, (make_rows(6),), dynamic_shapes=({0: torch.export.Dim("n")},))
    assert_close(program.module()(x), model(x))


@parametrize_structures
def test_backward_works_after_inference_mode(structure):
    model, x = make_structured_model(structure, 4.0), make_rows(2, 3, 4)
    with torch.inference_mode():
        actual = model(x)
    assert_close(actual, model(x.view(-1, 5)).view(2, 3, 4))
    model(x).sum().backward()
    assert all(p.grad.any() for p in model.parameters())


@parametrize_structures
def test_responsibilities_are_differentiable(structure):
    model = make_structured_model(structure, 4.0)
    x, *_ = inputs = make_rows(2, 2).requires_grad_(), *model.parameters()
    assert torch.autograd.gradcheck(lambda *_: model.responsibilities(x), inputs, fast_mode=True)


@parametrize_structures
@pytest.mark.parametrize("nu", [None, 4.0])
def test_condition_on_batch_returns_batched_model(structure, nu):
    model, x = make_structured_model(structure, nu), make_rows(2, 4)
    conditional = model.condition([0, 1], x[..., :2])
    assert conditional.batch_shape == (2, 4) and conditional.sample(7).shape == (7, 2, 4, 3)
    assert_close(conditional(x[..., 2:]) + model.marginal([0, 1])(x[..., :2]), model(x))


def test_scoring_accepts_loaders_and_iterators():
    model, x = make_structured_model("diag"), make_rows(10)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), batch_size=4)
    assert torch.equal(model.predict(loader), model.predict(x))
    assert_close(model.responsibilities(iter(x.split(3))), model.responsibilities(x))
    with pytest.raises(ValueError, match="at least one batch"):
        model.log_prob(iter([]))
