"""Cases for operators, restoration, image models and commands."""

import copy
import shlex
import tempfile
from contextlib import chdir
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

import stm
from stm.fitting.fit import fit_rows
from stm.operators import Blur, Downsample, Identity, Mask, gaussian_kernel
from stm.restoration import Restorer, tiling, tv
from stm.restoration.noise.simulation import simulate_noisy_images
from stm.restoration.noise.spectra import build_grain_spectrum
from stm.training.simulation.random_draws import SeededRandom
from tests.devices.cases import register_case
from tests.helpers import add_noise, fit_small_prior, load_photo

GATE_TOLERANCE = 1e-3  # a gate's network runs in TF32 or float16
GATE_GRADIENT_TOLERANCE = 2e-2  # the gradients of those convolutions, through many layers
KERNEL = torch.tensor([[1.0, 2, 0], [2, 4, 1], [0, 1, 1]])
NOISES = {
    "white": stm.Noise(0.08),
    "photons": stm.Noise(0.02, 0.02, outliers=0.003, clipping=(0, 1)),
    "grainy": stm.Noise(0.08, spectrum=build_grain_spectrum(0.8)),
}


@cache
def _get_cached_prior():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return fit_small_prior()


def make_ungated_prior(device):
    """A prior without a gate, whose results do not depend on TF32."""
    return copy.deepcopy(_get_cached_prior()).to(device)


class ExternalOperator:
    """Another library's operator, whose tensors cannot be moved to another device."""

    def __init__(self, device):
        self.gains = torch.full((1, 1, 1, 1), 0.5).to(device)

    def A(self, x):
        return self.gains * x

    A_adjoint = A


def make_operator(name, device):
    mask_operator = Mask((torch.rand(12, 12) > 0.3).to(device))
    if name in ("valid", "periodic", "reflect"):
        return Blur(KERNEL.to(device), name)
    if name in ("bicubic", "stride", "fourier"):
        return Downsample(2, name, 0.5)
    others = {
        "identity": Identity(),
        "mask": mask_operator,
        "composed": mask_operator @ Blur(gaussian_kernel(0.4)),
    }
    return others.get(name) or stm.operators.as_operator(ExternalOperator(device))


@register_case("Downsample Identity Mask", 2e-5, ["identity", "mask", "bicubic", "stride", "fourier"])
@register_case(
    "Blur Operator as_operator gaussian_kernel", 1e-3, ["valid", "periodic", "reflect", "composed", "foreign"]
)
def apply_operator(device, name):
    operator, x = make_operator(name, device), load_photo(12).to(device)
    y = operator.A(x)
    z = operator.solve(y, 0.5 * x, x.new_full((1, 1, 1, 1), 0.3))
    return y, operator.A_adjoint(y), z, operator.guess(y), operator.norm(x), operator.typical_gain()


@register_case("psnr ssim luma", 1e-5)
def compute_metrics(device):
    x = load_photo(16, colour=True)
    x, y = x.to(device), add_noise(x, 0.1).to(device)
    return stm.metrics.psnr(y, x), stm.metrics.ssim(y, x), stm.metrics.luma(x)


@register_case("Patches PatchPrior", 1e-5)
def extract_patches(device):
    prior, x = make_ungated_prior(device), load_photo(40)
    rows = prior.training_rows(x.to(device)).to(device)
    cubes = stm.data.Patches([(torch.rand(2, 5, 6, 7), 0.1)], 3).to(device)
    results = prior.log_prob(x[..., :4, :4].to(device) + 50), prior.decode(rows[:9])
    return *results, rows[3], rows[torch.arange(50)], cubes[:50], prior.sample(2).isfinite()


@register_case("Noise estimate_noise noise_level", 2e-3, NOISES)
def estimate_noise(device, name):
    x = load_photo(100 if name == "grainy" else 56, colour=name == "grainy")
    y = simulate_noisy_images(x, NOISES[name]).to(device)
    noise = stm.estimate_noise(y)
    return noise.variance(y), noise.outliers, noise.is_clipped, stm.noise_level(y)


@register_case(tolerance=2e-2)
def estimate_noise_with_mask(device):
    """Neighbours at equal distances tie, and devices may break the ties differently."""
    y, mask = add_noise(load_photo(24), 0.2), torch.rand(24, 24) > 0.4
    return stm.noise_level(y.to(device), Mask(mask))


@register_case("denoise", GATE_TOLERANCE, ["grey", "colour", "volume", "best", "blind"])
def denoise_image(device, kind):
    """Three times, since a CUDA graph is captured in the second call and only replayed in the third."""
    x = load_photo(48 if kind == "blind" else 20, colour=kind == "colour")
    x = x[:, :, None].expand(-1, -1, 8, -1, -1)[..., :8, :8] if kind == "volume" else x
    options = {"sigma": None if kind == "blind" else 0.1, "quality": "best" if kind == "best" else "default"}
    return [stm.denoise(add_noise(x, 0.1).to(device), **options) for _ in range(3 if kind == "grey" else 1)]


@register_case(tolerance=GATE_GRADIENT_TOLERANCE)
def denoise_with_sigma_map_and_std(device):
    sigma_map = torch.where(torch.arange(20) < 10, 0.03, 0.1).expand(20, 20)
    return stm.denoise(add_noise(load_photo(20), sigma_map).to(device), sigma_map.to(device), return_std=True)


@register_case(tolerance=2e-3)
def estimate_noise_profile(device):
    y = add_noise(load_photo(80), torch.linspace(0.05, 0.3, 80)).to(device)
    return stm.estimate_noise(y).resample_profile(y)


@register_case(tolerance=GATE_TOLERANCE)
def denoise_mosaic_with_nan_and_impulses(device):
    y = add_noise(load_photo(48) + torch.tensor([[0.6, 0.3], [0.3, 0]]).repeat(24, 24), 0.01)
    y[..., 3::9, 4::7], y[..., :2, :2] = 2, torch.nan
    return stm.denoise(y.to(device), stm.Noise(0.01, outliers=0.01)).nan_to_num()


@register_case(tolerance=GATE_TOLERANCE, variants=["photons", "grainy"])
def denoise_non_white_noise(device, name):
    y = simulate_noisy_images(load_photo(24), NOISES[name])
    y[..., :3, :3] = -9999
    noise = NOISES[name]
    noise = stm.Noise(**vars(noise) | {"sigma": noise.sigma.float().to(device)})
    return [
        stm.denoise(y.to(device), noise, prior=prior).relu() for prior in (None, make_ungated_prior(device))
    ]


@register_case(tolerance=GATE_TOLERANCE)
def denoise_time_lapse(device):
    noise = stm.Noise(0.02, 0.02, clipping=(0, 1))
    frames = simulate_noisy_images(load_photo(16).expand(2, -1, -1, -1), noise)
    return stm.denoise(frames.to(device), noise, temporal=True)


@register_case(tolerance=GATE_TOLERANCE, variants=["epll", "map", "classic"])
def denoise_host_tiles(device, method):
    """The image and the prior stay on the CPU, and four tiles go to the device."""
    prior = stm.bundled("grey") if method == "epll" else _get_cached_prior()
    y = add_noise(load_photo(36), 0.1)
    if method == "classic":
        prior, method = stm.PatchPrior(stm.SingleGaussian(15)), "epll"
        stm.fit(prior, load_photo(40), sigma=0)
    with patch.object(
        tiling, "split_into_tiles", lambda shape, _: [[slice(0, 36)], [slice(0, 20), slice(20, 36)]]
    ):
        return stm.denoise(y, 0.1, prior=prior, method=method, device=device).numpy()


@register_case(
    "deblur inpaint upscale restore",
    2 * GATE_TOLERANCE,
    ["deblur", "photons", "inpaint", "upscale", "foreign"],
)
def solve_inverse_problem(device, task):
    y = add_noise(load_photo(16), 0.02).to(device)
    if task == "inpaint":
        return stm.inpaint(y, torch.rand(16, 16).numpy() > 0.3, 0.02)
    if task == "upscale":
        return stm.upscale(y, 2, 0.0), stm.upscale(y, 2, method="joint-printed", data_range=1.0)
    if task == "foreign":
        return stm.restore(y, ExternalOperator(device), 0.02)
    return stm.deblur(
        y, KERNEL.to(device), stm.Noise(0.01, 0.02) if task == "photons" else 0.02, boundary="periodic"
    )


@register_case("estimate_kernel build_disc_kernel build_motion_kernel resample_kernel", 1e-3)
def estimate_and_resample_kernels(device):
    y = Blur(stm.operators.build_disc_kernel(3)).A(load_photo(64, top=86, left=176))
    motion = stm.operators.build_motion_kernel(5, 30).float().to(device)
    return stm.estimate_kernel(add_noise(y, 0.004).to(device)), stm.operators.resample_kernel(motion, 0.5)


@register_case(tolerance=1e-3, variants=["mask", "foreign"])
def restore_with_total_variation(device, name):
    """It works on the given device, unless the operator is tied to another."""
    y, operator, used_devices = add_noise(load_photo(12), 0.05), make_operator(name, "cpu"), []

    def solve(y, operator, weight, original=tv.solve_tv):
        used_devices.append(y.device)
        return original(y, operator, weight, iterations=10)

    with patch.object(tv, "solve_tv", solve):
        x = stm.restore(y, operator, 0.05, method="tv", device=device)
    assert used_devices == [device if name == "mask" else y.device]
    return x.numpy()


@register_case("Denoiser EPLL", GATE_GRADIENT_TOLERANCE, ["gated", "gateless", "left-on-host"])
def run_module(device, kind):
    module = stm.EPLL(make_ungated_prior("cpu")) if kind == "gateless" else stm.Denoiser(make_gated_prior())
    module = module if kind == "left-on-host" else module.to(device)
    y, sigma = (t.to(device).requires_grad_() for t in (add_noise(load_photo(12), 0.1), torch.tensor(0.1)))
    x = module(y, Identity(), sigma) if kind == "gateless" else module(y, sigma)
    x.diff().square().sum().backward()
    return x, y.grad, sigma.grad, module.prior.model.scatter_root.grad.norm().item()


@cache
def _get_cached_gated_prior():
    prior = copy.deepcopy(_get_cached_prior())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        stm.tune(prior, load_photo(40), max_iter=1, batch_size=1, sigma=0, inherit=False)
    return prior


def make_gated_prior():
    return copy.deepcopy(_get_cached_gated_prior()).requires_grad_()


@register_case("PatchLoss", variants=[24, 32])
def compute_patch_loss_with_host_prior(device, side):
    return _get_patch_loss()(add_noise(load_photo(side), 0.02).to(device))


_get_patch_loss = cache(stm.PatchLoss)


@register_case("tune JointModel", 1e-2, ["prior", "joint"])
def fit_and_tune(device, kind):
    model = stm.PatchPrior(stm.StudentTMixture(2, 15, True)) if kind == "prior" else stm.JointModel(2, 2)
    model, x = model.to(device), add_noise(load_photo(32), 0.002).to(device)
    fitted = stm.fit(model, x, "online", max_iter=2, batch_size=500, tol=0)
    with (
        patch(
            "stm.training.tuning.objectives.fit_rows",
            lambda model, rows, options: fit_rows(model, rows, replace(options, max_iter=1)),
        ),
        # A CUDA generator draws other noise than the CPU's.
        patch("stm.training.tuning.gate_objective.SeededRandom", lambda seed, _: SeededRandom(seed)),
    ):
        tuned = stm.tune(model, x, max_iter=1, batch_size=1, inherit=False)
    return fitted.log_likelihood, tuned.history[-1].psnr


@register_case("model_for train", 1e-2)
def train_with_defaults(device):
    x = add_noise(load_photo(32), 0.002).to(device)
    model = stm.model_for(x, patch_size=3, from_scratch=True).to(device)
    [result] = stm.train(model, x, "em", max_iter=2, from_scratch=True)
    return model.model.n_components, result.log_likelihood


@register_case(tolerance=1e-3)
def log_to_tensorboard(device):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with tempfile.TemporaryDirectory() as directory:
        options = {
            "max_iter": 1,
            "batch_size": 500,
            "sigma": 0,
            "validation": load_photo(16),
            "logdir": directory,
        }
        stm.fit(make_ungated_prior(device), load_photo(32), "online", **options)
        events = EventAccumulator(directory).Reload()
    return events.Scalars("validation/psnr")[0].value, len(events.Tags()["images"])


@register_case(tolerance=GATE_TOLERANCE)
def restore_with_default_device(device):
    y = add_noise(load_photo(48), 0.1).to(device)
    with torch.device(device):
        return stm.denoise(y), stm.upscale(y[..., :12, :12], 2, 0.0)


COMMANDS = {
    "denoise": "denoise in.png out.png --sigma 20",
    "deblur": "deblur in.png out.png --sigma 2 --kernel kernel.npy --boundary periodic",
    "inpaint": "inpaint in.png out.png --sigma 0 --mask mask.npy",
    "upscale": "upscale in.png out.png --scale 2 --sigma 0",
    "demo": "demo out.png",
    "train": "train rows.npy --out out.safetensors --components 2 --max-iter 2",
}


@register_case(" ".join(f"stm-{name}" for name in COMMANDS), 5e-3, COMMANDS)
def run_command(device, name):
    from typer.testing import CliRunner

    from stm.cli import app

    used_devices, face = [], load_photo(256, colour=True, top=0)[..., ::8, ::8]

    def restore(self, measurement, original=Restorer.restore):
        used_devices.append(measurement.y.device)
        return original(self, measurement)

    with (
        tempfile.TemporaryDirectory() as directory,
        chdir(directory),
        patch.object(Restorer, "restore", restore),
    ):
        Image.fromarray((255 * load_photo(16)[0, 0]).byte().numpy()).save("in.png")
        arrays = {"kernel": KERNEL, "mask": torch.rand(16, 16) > 0.3, "rows": torch.randn(200, 5).cumsum(1)}
        for file, array in arrays.items():
            np.save(file, array.numpy())
        with (
            patch("stm.images.sample", lambda: face),
            patch("stm.cli.demo._DETAIL_CROP", (..., slice(9), slice(9))),
        ):
            result = CliRunner().invoke(
                app, [*shlex.split(COMMANDS[name]), "--device", str(device)], catch_exceptions=False
            )
        assert result.exit_code == 0, result.output
        if name == "train":
            return stm.load("out.safetensors", device)(arrays["rows"].to(device))
        assert used_devices == [device], "the data steps ran on another device"
        return stm.images.read("out.png").pixels.numpy()
