"""`Denoiser`, `EPLL` and mixtures under compilers, exporters and `vmap`, compared with eager execution."""

import io
from functools import cache

import deepinv
import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import stm
from stm.operators import Blur, Downsample, Mask
from stm.priors.gate import Gate
from stm.restoration import argument_trees
from tests.helpers import add_noise, load_photo, make_structured_model


@pytest.fixture(autouse=True)
def reset_compiler():
    yield
    torch.compiler.reset()
    torch.distributions.Distribution.set_default_validate_args(True)


@cache
def make_prior():
    """Return a 3×3 prior with a small random gate of one stage."""
    prior = stm.PatchPrior(make_structured_model("full", 4.0, n_components=4, dim=8).float())
    sizes = {"components": 4, "directions": 6, "filters": 4, "width": 4, "blocks": 1}
    prior.tuning = Gate(channels=1, size=3, ndim=2, stride=2, stages=1, **sizes)
    for parameter in prior.tuning.parameters():
        parameter.data.normal_(std=0.1)
    return prior


def make_image():
    return add_noise(load_photo(10), 0.1)


class Restoration(nn.Module):
    def __init__(self, physics):
        super().__init__()
        self.epll, self.physics = stm.EPLL(make_prior()), physics

    def forward(self, y):
        return self.epll(y, self.physics, 0.05)


def run_in_onnxruntime(module, example_inputs, inputs, **options):
    program = torch.onnx.export(module.eval(), example_inputs, verbose=False, optimize=False, **options)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    feeds = {argument.name: t.numpy() for argument, t in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feeds)[0])


def test_compiled_modules_match_eager_and_follow_their_prior():
    prior = make_prior()
    denoiser, epll, y = stm.Denoiser(prior), stm.EPLL(prior), make_image().requires_grad_()

    def restore(y, blur):
        return epll(denoiser(y, 0.1), blur, 0.05)

    compiled, inputs = torch.compile(restore, fullgraph=True, backend="aot_eager"), [y, prior.model.means]
    for _ in range(2):
        blur = Blur(torch.rand(3, 3), "periodic")
        actual, expected = compiled(y, blur), restore(y, blur)
        assert_close(actual, expected)
        prior.model.scatter_root.data[0].mul_(2).add_(0.1)
    gradients = [torch.autograd.grad(f(y, blur).square().sum(), inputs) for f in (compiled, restore)]
    assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_exported_epll_loads_without_its_original_objects(monkeypatch):
    module, y, file = Restoration(Downsample(2)), make_image(), io.BytesIO()
    torch.export.save(torch.export.export(module, (make_image(),)), file)
    monkeypatch.setattr(argument_trees, "_references", {})
    with torch.no_grad():
        assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(y), module(y))


@torch.no_grad()
def test_vmap_matches_loop():
    denoiser, ys, sigmas = (
        stm.Denoiser(make_prior()),
        torch.stack([make_image(), make_image()]),
        torch.rand(2),
    )
    assert_close(torch.vmap(denoiser)(ys, sigmas)[1], denoiser(ys[1], sigmas[1]))
    epll, masks = stm.EPLL(make_prior()), torch.rand(2, 10, 10) > 0.3
    actual = torch.vmap(lambda mask: epll(ys[0], Mask(mask), 0.05))(masks)
    assert_close(actual[1], epll(ys[0], Mask(masks[1]), 0.05))
    module = Restoration(deepinv.physics.Inpainting((1, 10, 10), 0.7))
    assert_close(torch.vmap(module)(ys)[1], module(ys[1]))


def test_vmap_gives_gradients_of_each_sample():
    denoiser, ys = stm.Denoiser(make_prior()), torch.stack([make_image(), make_image()])
    compute_gradient = torch.func.grad(lambda y: denoiser(y, 0.1).square().sum())
    assert_close(torch.vmap(compute_gradient)(ys)[1], compute_gradient(ys[1]))


@torch.no_grad()
def test_denoiser_matches_onnxruntime():
    denoiser, inputs = stm.Denoiser(make_prior()), (torch.cat([make_image()] * 2), torch.tensor([0.2, 0.0]))
    actual = run_in_onnxruntime(denoiser, (torch.rand(2, 1, 10, 10), torch.ones(2)), inputs)
    assert_close(actual, denoiser(*inputs))
    assert (actual - inputs[0])[0].abs().max() > 0.01


@torch.no_grad()
def test_mixture_matches_onnxruntime():
    model, x = make_structured_model("full", 4.0).float(), torch.randn(50, 5)
    assert_close(run_in_onnxruntime(model, (torch.randn(3, 5),), (x,), dynamic_shapes=({0: "n"},)), model(x))
