"""The gate's kernels, against a float64 formula for the Wiener step and the torch path in float64."""

import pytest
import torch
from torch.testing import assert_close

import stm
from stm import kernels
from stm.kernels import WienerFilterBank
from stm.restoration.denoisers.gated import GatedDenoiser
from tests.helpers import add_correlated_noise, add_noise, compute_psnr, load_photo
from tests.kernels.reference import DEVICE, make_random_gate, sample_normal

pytestmark = pytest.mark.usefixtures("fused")


@pytest.mark.parametrize(
    ("patch_count", "component_count", "pixel_count", "rank", "table_count"),
    [(1, 3, 9, 8, 0), (150, 3, 64, 63, 0), (66, 5, 108, 40, 3)],
    ids=["one-patch", "white", "coloured"],
)
def test_wiener_step_matches_dense_formula(
    monkeypatch, patch_count, component_count, pixel_count, rank, table_count
):
    from stm.kernels.fused import wiener
    from stm.kernels.fused.layout import pad_to_tiles

    monkeypatch.setattr(wiener, "SEGMENT_LENGTH", 256)
    basis = torch.linalg.qr(sample_normal(component_count, pixel_count, rank)).Q
    bank = WienerFilterBank(
        basis, sample_normal(component_count, rank).exp(), 1e-9 * sample_normal(rank).exp()
    )
    details = (
        sample_normal(patch_count, pixel_count) * torch.logspace(-3, 6, patch_count, device=DEVICE)[:, None]
    )
    choices = sample_normal(patch_count, component_count).argsort(1)[:, :2].contiguous()
    weights, strengths = sample_normal(patch_count, 2).softmax(1), sample_normal(patch_count, rank).exp()
    noise = sample_normal(table_count, component_count, rank).exp() if table_count else None
    residual_shrinkage = sample_normal(patch_count).sigmoid() if table_count else None

    padded_details, padded_strengths = (pad_to_tiles(t, 1) for t in (details, strengths))
    packed = wiener.PackedBank.from_bank(bank)
    actual = wiener.shrink_patches(
        padded_details, choices.to(torch.int8), weights, padded_strengths, packed, noise, residual_shrinkage
    )

    bases, patches = basis.double()[choices], details.double()[:, None]
    coefficients = torch.einsum("ncp,ncpr->ncr", patches.expand(-1, 2, -1), bases)
    signal = strengths[:, None] * bank.variances[choices] + bank.energy_weights * coefficients**2
    power = 1.0
    if table_count:
        power = noise[
            torch.arange(patch_count, device=DEVICE)[:, None] // (patch_count // table_count), choices
        ]
    expected = torch.einsum("ncr,ncpr->ncp", coefficients * power / (power + signal), bases)
    if table_count:
        expected += residual_shrinkage[:, None, None] * (
            patches - torch.einsum("ncr,ncpr->ncp", coefficients, bases)
        )
    errors = (actual[..., :pixel_count] - expected * weights[..., None]).norm(dim=2)
    assert (errors < 3e-6 * patches.norm(dim=2)).all()


@pytest.mark.parametrize(
    ("shape", "gate_sizes", "spectrum_count"),
    [((1, 1, 11, 26), (5, 3, 3, 24), 0), ((2, 3, 9, 7), (3, 2, 5, 17), 2), ((2, 1, 1, 5), (4, 2, 4, 15), 1)],
    ids=["grey-white", "colour-spectra", "shared-spectrum"],
)
def test_stages_match_float64_at_unaligned_sizes(shape, gate_sizes, spectrum_count):
    gate, axes = make_random_gate(shape[1], *gate_sizes)
    y, sigma = 0.3 * sample_normal(*shape) + 10, torch.linspace(0.15, 0.3, shape[0], device=DEVICE)
    spectrum = sample_normal(spectrum_count, shape[1], 16, 16).exp() if spectrum_count else None
    actual, expected = (
        GatedDenoiser.from_gate(axes.to(x), gate, x)(x, sigma, spectrum) for x in (y, y.double())
    )
    assert (expected - y).std() > 0.01
    assert 0 < (actual - expected).abs().max() < 1e-3


@pytest.mark.parametrize(("colour", "correlated"), [(False, False), (True, True)], ids=["grey", "colour"])
def test_psnr_matches_torch_within_tolerance(monkeypatch, colour, correlated):
    from stm.kernels.fused import gate

    calls, denoise_tile = [], gate.denoise_tile
    monkeypatch.setattr(gate, "denoise_tile", lambda *arguments: calls.append(1) or denoise_tile(*arguments))
    clean = load_photo(24 if DEVICE.type == "cpu" else 256, colour)
    y = (add_correlated_noise(clean, 0.05, 0.7) if correlated else add_noise(clean, 0.1)).to(DEVICE)
    noise = (
        stm.Noise(0.05, spectrum=stm.restoration.noise.spectra.build_grain_spectrum(0.7))
        if correlated
        else 0.1
    )
    actual = stm.denoise(y, noise).cpu()
    kernels.use("torch")
    expected = stm.denoise(y.cpu(), noise)
    assert calls and abs(compute_psnr(actual, clean) - compute_psnr(expected, clean)) < 0.01
    assert_close(actual, expected, rtol=0, atol=1 / 255)


@pytest.mark.parametrize("source", ["image", "sigma", "weights"])
def test_gradients_take_the_torch_path(source):
    gate, axes = make_random_gate(1, 4, 2, 4, 15)
    inputs = {
        "image": sample_normal(1, 1, 6, 6),
        "sigma": sample_normal(1).exp(),
        "weights": gate.stages[1].window_head.bias,
    }
    inputs[source].requires_grad_()
    output = GatedDenoiser.from_gate(axes, gate, inputs["image"].detach())(inputs["image"], inputs["sigma"])
    assert torch.autograd.grad(output.square().sum(), inputs[source])[0].any()
