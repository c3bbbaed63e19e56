"""Derivatives must not depend on the user's TF32 setting, and the user's layers must keep that setting."""

import time
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.distributions import MultivariateNormal, kl_divergence

import stm
from stm.mixtures.scatter import STRUCTURES
from stm.numerics.backward import with_exact_products
from stm.operators import Downsample, Identity
from tests.devices.image_cases import KERNEL, NOISES, make_gated_prior, make_operator, make_ungated_prior
from tests.helpers import add_noise, load_photo, make_random_parameters, make_structured_model

MATMUL = torch.backends.cuda.matmul
CUDA_TOLERANCE = 2e-5  # atomic additions vary between runs; simulated devices must agree exactly


def make_rows(device, *shape):
    return torch.randn(*shape).to(device).requires_grad_()


def make_image(device, side=12, colour=False):
    return add_noise(load_photo(side, colour), 0.1).to(device).requires_grad_()


def call_mixture(structure, device):
    model, x = make_structured_model(structure, 4.0).float().to(device), make_rows(device, 40, 5)
    return [model(x), model.responsibilities(x)], [x, *model.parameters()]


def call_distributions(device):
    _, means, scatter = (torch.tensor(t).float().to(device) for t in make_random_parameters(3, 5))
    means, factors = means.requires_grad_(), torch.linalg.cholesky(scatter).requires_grad_()
    student, x = stm.MultivariateStudentT(5.0, means, scale_tril=factors), make_rows(device, 9, 3, 5)
    model = make_structured_model("full").float().to(device)
    divergence = kl_divergence(student, MultivariateNormal(means.flip(0), scale_tril=factors.flip(0)))
    outputs = [student.log_prob(x), student.variance, divergence, model.distribution().log_prob(x)]
    return outputs, [x, means, factors, *model.parameters()]


def call_samplers(device):
    means, factors = make_rows(device, 5), torch.eye(5, device=device).requires_grad_()
    student = stm.MultivariateStudentT(5.0, means, scale_tril=factors)
    model = make_structured_model("full").float().to(device)
    return [student.rsample((9,)), model.distribution().rsample((9,))], [means, factors, *model.parameters()]


def call_classic_model(name, device):
    model, x = getattr(stm, name)(3), make_rows(device, 30, 3)
    stm.fit(model, torch.randn(300, 3).cumsum(1), max_iter=1)
    model = model.to(device)
    return [model(x), model.posterior_mean(x, 0.1)], [x, *model.parameters()]


def call_patch_prior(device):
    prior, x, patches = make_ungated_prior(device), make_image(device), make_rows(device, 9, 1, 4, 4)
    rows = prior.encode(patches.flatten(1))
    return [stm.PatchLoss(prior)(x), prior.log_prob(patches), prior.decode(rows)], [x, patches]


def call_denoiser(device):
    module, y = stm.Denoiser(make_gated_prior()).to(device), make_image(device)
    sigma = torch.tensor(0.1).to(device).requires_grad_()
    return [module(y, sigma)], [y, sigma, *module.parameters()]


def call_epll(device):
    module, y = stm.EPLL(make_ungated_prior(device)), make_image(device, 8)
    return [module(y, Identity(), 0.1)], [y, *module.parameters()]


def call_task(name, device):
    y = make_image(device, 12, colour=name == "denoise")
    tasks = {
        "denoise": lambda: stm.denoise(y, NOISES["grainy"]),
        "deblur": lambda: stm.deblur(y, KERNEL.to(device), 0.02, boundary="periodic"),
        "upscale": lambda: stm.upscale(y, 2, 0.0),
    }
    return [tasks[name]()], [y]


def call_operators(device):
    x, rho = make_image(device), torch.full((1, 1, 1, 1), 0.3).to(device)
    outputs = [stm.metrics.ssim(x, x.flip(2)), stm.metrics.psnr(x, x.flip(2))]
    for operator in (Downsample(2), Downsample(2, "fourier", 0.5), make_operator("periodic", device)):
        y = operator.A(x)
        outputs += [operator.A_adjoint(y), operator.guess(y), operator.solve(y, 0.5 * x, rho)]
    return outputs, [x]


# Each takes a device, and returns outputs and the inputs to differentiate them by.
CALLS = {
    **{name: partial(call_mixture, name) for name in STRUCTURES},
    **{name: partial(call_classic_model, name) for name in ("ICA", "SingleGaussian", "SparsePCA")},
    **{name: partial(call_task, name) for name in ("denoise", "deblur", "upscale")},
    "distributions": call_distributions,
    "samplers": call_samplers,
    "patch_prior": call_patch_prior,
    "Denoiser": call_denoiser,
    "EPLL": call_epll,
    "operators": call_operators,
}
# Restoration uses `embedding_bag`, which has no second derivative.
FIRST_ORDER_ONLY = {"denoise", "deblur", "upscale", "Denoiser", "EPLL"}


def compute_derivatives(name, device):
    torch.manual_seed(0)
    outputs, inputs = CALLS[name](device)

    def differentiate(tensors, create_graph=False):
        loss = sum((t * torch.randn(t.shape).to(t)).sum() for t in tensors)
        options = {"retain_graph": True, "create_graph": create_graph, "allow_unused": True}
        return [t for t in torch.autograd.grad(loss, inputs, **options) if t is not None]

    second_order = [] if name in FIRST_ORDER_ONLY else differentiate(differentiate(outputs, True))
    return differentiate(outputs) + second_order


def measure_tf32_effect(device, compute):
    """Return the largest relative change that TF32 causes in `compute(device)`, and its tolerance."""
    results = []
    for precision in ("tf32", "ieee"):
        MATMUL.fp32_precision = precision
        with torch.backends.cudnn.flags(enabled=False):
            results.append(compute(device))
        assert MATMUL.fp32_precision == precision
    MATMUL.fp32_precision = "tf32"
    errors = [(a - b).norm() / b.norm().clamp(min=1e-20) for a, b in zip(*results, strict=True)]
    return float(torch.stack(errors).detach().max()), CUDA_TOLERANCE * (device.type == "cuda")


@pytest.mark.parametrize("name", CALLS)
def test_derivatives_ignore_tf32(run_once, name):
    error, tolerance = run_once(measure_tf32_effect, partial(compute_derivatives, name))
    assert error <= tolerance


def compute_transformed_derivatives(device):
    torch.manual_seed(0)
    model, x = make_structured_model("full", 4.0).float().to(device), make_rows(device, 40, 5)
    torch.vmap(model)(x.view(4, 10, 5)).sum().backward()
    score = torch.func.grad(lambda rows: model(rows).sum())
    return x.grad, score(x), torch.func.grad(lambda rows: score(rows).square().sum())(x)


def test_torch_func_derivatives_ignore_tf32(run_once):
    error, tolerance = run_once(measure_tf32_effect, compute_transformed_derivatives)
    assert error <= tolerance


def record_user_layer_precisions(device):
    precisions, model = [], make_structured_model("full", 4.0).float().to(device)
    before = make_rows(device, 40, 5) @ make_rows(device, 5, 5)
    after = model.responsibilities(before) @ make_rows(device, 3, 3)
    for layer_output in (before, after):
        layer_output.grad_fn.register_hook(lambda *_: precisions.append(MATMUL.fp32_precision))
    after.square().sum().backward()
    return precisions


def test_user_layers_keep_tf32(run_once):
    assert run_once(record_user_layer_precisions) == ["tf32", "tf32"]


def raise_in_backward(device):
    x = make_rows(device, 5, 5).clone()
    result = with_exact_products(torch.mm)(x, x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    deadline = time.monotonic() + 5  # CUDA's autograd thread releases the failed task asynchronously
    while MATMUL.fp32_precision != "tf32" and time.monotonic() < deadline:
        time.sleep(0.001)
    return MATMUL.fp32_precision


def test_exception_in_backward_restores_tf32(run_once):
    assert run_once(raise_in_backward) == "tf32"


def test_graph_is_not_traversed_without_tf32():
    x = make_rows("cpu", 5, 5)
    with patch("stm.numerics.backward._hook_new_nodes") as hook_new_nodes:
        assert with_exact_products(torch.mm)(x, x).requires_grad
    hook_new_nodes.assert_not_called()
