"""A batch costs as many synchronisations as one image, and gives each image the result that it has alone."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import stm
from stm.kernels import graphs
from stm.kernels.synchronisation import SynchronisationDetector
from stm.operators import Blur, Downsample, Mask
from stm.restoration.measurement import Measurement
from stm.restoration.noise import stabilising
from stm.restoration.noise.stabilising import Stabiliser
from stm.restoration.solvers.hqs import HQSSolver, StepDenoiser
from tests.devices.counting import OperatorCounter
from tests.helpers import add_correlated_noise, add_noise, load_photo
from tests.kernels.traced_graphs import emulate_graphs

# Each task with its image's side, whether that is in colour, and the number of synchronisations.
TASKS = {
    "given sigma": (partial(stm.denoise, sigma=0.1), 12, True, 1),
    "given shot noise": (partial(stm.denoise, sigma=stm.Noise(0.1, 0.01, clipping=(-1, 2))), 12, False, 1),
    "blind": (stm.denoise, 48, False, 3),
    "upscale": (partial(stm.upscale, scale=2, sigma=0.0), 8, False, 1),
}


def count_synchronisations(call):
    """The number in a warm call, and the functions that were meant for a CUDA graph but caused one."""
    uncapturable = []

    def run_with_detector(function, *tensors):
        with SynchronisationDetector(tensors[0].device) as detector:
            result = function(*tensors)
        uncapturable.extend([repr(function)[:80]] * detector.detected)
        return result

    call()
    with OperatorCounter() as counter, patch.object(graphs, "run_with_cuda_graph", run_with_detector):
        call()
    return counter.synchronisation_count, uncapturable


def count_task_synchronisations(device, name, batch_size):
    task, side, colour, _ = TASKS[name]
    y = add_noise(load_photo(side, colour), 0.1).repeat(batch_size, 1, 1, 1).to(device)
    with patch.object(stabilising, "is_fused", lambda _: True):  # as on CUDA
        return count_synchronisations(partial(task, y))


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("name", TASKS)
def test_synchronisations_do_not_depend_on_the_batch_size(run_once, name, batch_size):
    assert run_once(count_task_synchronisations, name, batch_size) == (TASKS[name][-1], [])


def count_inversion_synchronisations(device, name):
    x = torch.rand(2, 1, 12, 12).to(device)
    operator = {
        "blur": Blur(torch.ones(3, 3), "periodic"),
        "mask": Mask(x > 0.5),
        "downsample": Downsample(2),
    }[name]
    measurement = Measurement(operator.A(x), operator, None, [stm.Noise(0.1), stm.Noise(0.2)], x)
    denoise = StepDenoiser(lambda images, *_: images / 2, x.new_ones(2))
    return count_synchronisations(lambda: HQSSolver(measurement, lambda *_: denoise, "default").solve())


@pytest.mark.parametrize("name", ["blur", "mask", "downsample"])
def test_hqs_solver_never_synchronises(run_once, name):
    assert run_once(count_inversion_synchronisations, name) == (0, [])


def build_mixed_batch(kind):
    torch.manual_seed(0)
    if kind == "channels":
        colour, grey = (add_noise(load_photo(16, colour), 0.1) for colour in (True, False))
        constant_channel = torch.cat([colour[:, :2], torch.zeros_like(grey)], 1)
        images = [colour, grey.expand_as(colour), constant_channel, 3 * colour.flip(2), colour]
        return torch.cat(images), torch.tensor([0.1, 0.05, 0.1, 0.2, 0])
    x = load_photo(48)
    white, half_flat, hot = (add_noise(x, sigma) for sigma in (0.1, 0.05, 0.01))
    half_flat[..., :26], hot[..., 5::9, 5::9] = 0.5, 1.5
    return torch.cat(
        [white, add_correlated_noise(x, 0.05, 1.0), half_flat, hot, torch.poisson(20 * x**2), 0 * x]
    ), None


def denoise_mixed_batch(device, kind):
    y, sigma = build_mixed_batch(kind)
    with patch.object(stabilising, "is_fused", lambda _: True):
        return stm.denoise(y.to(device), sigma)


@pytest.mark.parametrize("kind", ["channels", "noises"])
def test_mixed_batch_matches_single_images(run_once, kind):
    y, sigmas = build_mixed_batch(kind)
    expected = [stm.denoise(image[None], None if sigmas is None else sigmas[i]) for i, image in enumerate(y)]
    errors = (run_once(denoise_mixed_batch, kind) - torch.cat(expected)).flatten(1).norm(dim=1)
    assert (errors <= 0.02 * (y - torch.cat(expected)).flatten(1).norm(dim=1)).all()


def test_replayed_data_steps_follow_new_images_and_operators(monkeypatch):
    def run_calls():
        results = []
        for index, sampling in enumerate(["stride", "stride", "stride", "bicubic"]):
            y, rho = load_photo(8, top=20 * index), torch.tensor(0.01 * (index + 1))
            operators = Blur(torch.ones(3, 3) + index * torch.eye(3), "valid"), Downsample(2, sampling)
            results += [operator.solve(y, operator.guess(y), rho) for operator in operators]
        return results

    expected = run_calls()
    emulate_graphs(monkeypatch)
    monkeypatch.setattr(graphs, "kernels", SimpleNamespace(is_fused=lambda _: True))
    torch.testing.assert_close(run_calls(), expected)
    replayed_names = {getattr(key[0], "function", key[0]).__name__ for key in graphs._pools["stream"].graphs}
    assert replayed_names >= {"_solve", "_interpolate", "_prepare_completion", "_run_iterations"}


def invert_stabilised_means(device):
    sigma, gain, brightness = torch.tensor([[[0.1], [0.01]], [[0.0], [0.05]], [[0.03], [0.06]]])
    clipping = torch.tensor([[0.0, 1.0], [-torch.inf, torch.inf]])
    x = brightness[..., None].expand(2, 1, 100_000)
    y = torch.stack([x[0], gain[1] * torch.poisson(x[1] / gain[1])]) + sigma[..., None] * torch.randn(x.shape)
    y[0].clamp_(0, 1)
    stabiliser, y = Stabiliser(*(t.to(device) for t in (sigma, gain, 0 * gain, clipping))), y.to(device)
    with OperatorCounter() as counter:
        means = stabiliser.invert_transform(stabiliser(y).mean(2, keepdim=True))
    return means.flatten(), counter.synchronisation_count


def test_the_stabiliser_is_unbiased_for_each_image_without_synchronising(run_once):
    means, synchronisations = run_once(invert_stabilised_means)
    assert means.tolist() == pytest.approx([0.03, 0.06], abs=0.001) and synchronisations == 0
