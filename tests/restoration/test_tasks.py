import numpy as np
import pytest
import torch
from skimage.restoration import inpaint_biharmonic

import stm
from stm.operators import Blur, Downsample, Mask, gaussian_kernel
from stm.restoration import tiling
from stm.restoration.solvers.joint_regression import JointUpscaler
from tests.helpers import add_noise, compute_psnr, compute_scipy_log_joint, fit_small_prior, load_photo

MOTION_KERNEL = torch.eye(7) + torch.eye(7).roll(1, 0).triu(-1) / 2


def test_valid_boundary_exceeds_periodic_and_tv_psnr():
    operator = Blur(MOTION_KERNEL, "valid")
    x = operator.crop(load_photo(70))
    y = add_noise(operator.A(load_photo(70)), 0.01)
    valid, periodic = (
        compute_psnr(stm.deblur(y, MOTION_KERNEL, 0.01, boundary=b), x) for b in ("valid", "periodic")
    )
    assert valid > max(compute_psnr(y, x), periodic) + 4
    assert valid > compute_psnr(stm.deblur(y, MOTION_KERNEL, 0.01, method="tv"), x) > compute_psnr(y, x)


@pytest.mark.parametrize("holes", ["scattered", "scratches"])
def test_inpainting_exceeds_biharmonic_psnr_and_preserves_observed_pixels(holes):
    x, mask = load_photo(64), torch.rand(64, 64) > 0.5
    if holes == "scratches":
        mask = (torch.arange(64)[:, None] + 2 * torch.arange(64)) % 29 > 5
    actual = stm.inpaint(x.where(mask, torch.nan), mask, 0.0)
    assert compute_psnr(actual, x) > compute_psnr(
        torch.tensor(inpaint_biharmonic((x * mask)[0, 0].numpy(), ~mask.numpy()))[None, None], x
    )
    assert torch.equal(actual[..., mask], x[..., mask])


def test_restoration_is_invariant_to_norm_of_external_operator():
    class ScaledOperator:
        inner = Mask(torch.rand(20, 20) > 0.2) @ Downsample(2)

        def A(self, x):
            return 50 * self.inner.A(x)

        def A_adjoint(self, y):
            return 50 * self.inner.A_adjoint(y)

    x, prior = load_photo(40), fit_small_prior()
    y = add_noise(ScaledOperator.inner.A(x), 0.01)
    native_psnr = compute_psnr(stm.restore(y, ScaledOperator.inner, 0.01, prior=prior), x)
    assert native_psnr > compute_psnr(ScaledOperator.inner.guess(y), x) + 0.5
    assert compute_psnr(stm.restore(50 * y, ScaledOperator(), 0.5, prior=prior), x) == pytest.approx(
        native_psnr, abs=0.5
    )


def test_batch_with_per_image_sigma_matches_single_images():
    kernel, sigma, prior = (
        gaussian_kernel(1.0, 2),
        torch.tensor([0.0, 0.05]),
        fit_small_prior(dtype=torch.float64),
    )
    y = torch.cat([load_photo(24), 100 * load_photo(24, top=300)]).double()
    singles = [
        stm.deblur(image[None], kernel, level, prior=prior) for image, level in zip(y, sigma, strict=True)
    ]
    torch.testing.assert_close(
        stm.deblur(y, kernel, sigma, prior=prior), torch.cat(singles), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_every_upscaling_method_exceeds_interpolation_psnr(scale):
    x, operator = load_photo(72), Downsample(scale)
    y = operator.A(x)
    scores = {
        m: compute_psnr(stm.upscale(y, scale, 0.0, method=m), x)
        for m in ("auto", "joint", "joint-printed", "epll", "tv")
    }
    assert scores["auto"] == scores["joint"] > scores["joint-printed"]
    assert min(scores.values()) > compute_psnr(operator.guess(y), x)


def test_upscaling_commutes_with_grey_conversion():
    y = Downsample(2).A(load_photo(40, colour=True))
    actual = stm.images.to_grey(stm.upscale(y, 2, 0.0, data_range=1))
    torch.testing.assert_close(
        actual, stm.upscale(stm.images.to_grey(y), 2, 0.0, data_range=1), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    "options",
    [{"sigma": 0.1}, {"sigma": None}, {"sigma": 0.0, "blur": 1.0}, {"sigma": 0.0, "sampling": "stride"}],
)
def test_joint_model_is_not_used_for_mismatched_degradation(options):
    y = add_noise(load_photo(32), 0.1)
    if len(options) > 1:
        assert torch.equal(stm.upscale(y, 2, **options), stm.upscale(y, 2, method="epll", **options))
    else:  # the joint model receives the denoised image
        assert stm.upscale(y, 2, **options).diff(2).std() < stm.upscale(y, 2, 0.0).diff(2).std() / 2
    if options["sigma"] is not None:
        with pytest.raises(ValueError, match="is for"):
            stm.upscale(y, 2, prior=stm.bundled("bicubic-x2"), **options)


def test_upscaling_is_independent_of_units_and_tiling(monkeypatch):
    y = load_photo(70)
    untiled = stm.upscale(y, 2, 0.0)
    monkeypatch.setitem(tiling.TILE_ELEMENT_COUNTS, "cpu", 1)
    torch.testing.assert_close(
        (stm.upscale(3000 * y - 1000, 2, 0.0) + 1000) / 3000, untiled, atol=1e-3, rtol=0
    )
    assert stm.upscale(y[..., :1, :2], 3).shape == (1, 1, 3, 6)


@pytest.mark.parametrize("family", ["student-t", "gaussian"])
def test_joint_printed_method_matches_published_algorithm_2(family):
    joint, y = stm.JointModel(2, 3, family).double(), load_photo(9).double()
    stm.fit(joint, load_photo(50, top=300), max_iter=10)
    with torch.no_grad():
        actual = JointUpscaler.from_untuned_model(joint, y).upscale_as_published(y) - joint.operator.guess(y)
        weights, means, scatter = (
            t.numpy() for t in (joint.model.weights, joint.model.means, joint.model.scatter)
        )
        nu = joint.model.nu.numpy() if family == "student-t" else None
    padded, total, coverage = np.pad(y[0, 0].numpy(), 3, "symmetric"), np.zeros((22, 22)), np.zeros((22, 22))
    offsets = np.arange(4) - 1.5
    window = np.exp(-0.06 * (offsets[:, None] ** 2 + offsets**2))
    patches = np.lib.stride_tricks.sliding_window_view(padded, (6, 6)).reshape(100, 36)
    lows = patches @ stm.numerics.patch_grids.get_detail_basis(1, 6, 2).numpy().T
    best = compute_scipy_log_joint(lows, weights, means[:, :35], scatter[:, :35, :35], nu).argmax(1)
    for (i, j), low, k in zip(np.ndindex(10, 10), lows, best, strict=True):
        high = scatter[k, 35:, :35] @ np.linalg.solve(scatter[k, :35, :35], low)
        total[2 * i : 2 * i + 4, 2 * j : 2 * j + 4] += window * high.reshape(4, 4)
        coverage[2 * i : 2 * i + 4, 2 * j : 2 * j + 4] += window
    np.testing.assert_allclose(actual[0, 0], (total / coverage)[2:-2, 2:-2], atol=1e-6)


def test_fitting_and_tuning_on_registered_pairs_improve_psnr():
    def simulate_camera(x):
        return Downsample(2, "stride", 1.5).A(x.roll(1, -1))

    train, x = load_photo(240, top=250, left=50), load_photo(64)
    joint, pairs = stm.JointModel(2, 6, paired=True), [(train[0], simulate_camera(train)[0])]
    stm.fit(joint, pairs, max_iter=15)
    before = compute_psnr(stm.upscale(simulate_camera(train), 2, prior=joint), train)
    assert (
        compute_psnr(stm.upscale(simulate_camera(x), 2, prior=joint), x)
        > compute_psnr(Downsample(2).guess(simulate_camera(x)), x) + 3
    )
    stm.tune(joint, pairs, max_iter=30)
    assert compute_psnr(stm.upscale(simulate_camera(train), 2, prior=joint), train) > before


def test_3d_joint_model_exceeds_interpolation_psnr():
    def make_volume(seed):
        field = torch.randn(1, 1, 7, 7, 7, generator=torch.Generator().manual_seed(seed))
        return (6 * torch.nn.functional.interpolate(field, (24,) * 3, mode="trilinear")).sigmoid()

    joint, x = stm.JointModel(2, 4, ndim=3), make_volume(1)
    stm.fit(joint, make_volume(0), max_iter=15)
    stm.tune(joint, make_volume(0), max_iter=2, batch_size=1)
    y = joint.operator.A(x)
    assert compute_psnr(stm.upscale(y, 2, prior=joint), x) > compute_psnr(joint.operator.guess(y), x) + 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y: stm.upscale(y, 1.5), "integer"),
        (lambda y: stm.upscale(y, 100), "limit"),
        (lambda y: stm.upscale(y, 5, method="joint"), "no bundled joint model"),
        (lambda y: stm.upscale(y, 3, prior=stm.bundled("bicubic-x2")), "is for"),
        (lambda y: stm.inpaint(y, torch.zeros(8, 8)), "nothing is observed"),
        (lambda y: stm.inpaint(y + torch.nan, torch.eye(8)), "NaN"),
        (lambda y: stm.restore(y, torch.eye(8)), "A_adjoint"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.zeros(1, 1, 8, 8))
