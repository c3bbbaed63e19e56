"""Groups of similar patches, which `quality="best"` adds."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import stm
from stm.numerics.patch_grids import PatchGrid, extract_window
from stm.restoration import tiling
from stm.restoration.denoisers.non_local import filter_groups, refine_non_local
from stm.restoration.denoisers.patch_matching import GROUP_SIZE, build_coordinate_ramp, find_similar_patches
from tests.helpers import add_noise, compute_psnr, load_photo


def make_periodic_pattern(size=96):
    """Return a random 7 × 9 pattern, tiled to `size` × `size`."""
    return torch.rand(1, 1, 7, 9).repeat(1, 1, size, size)[..., :size, :size] * 0.5 + 0.25


@pytest.mark.parametrize("offset", [0.0, 300.0])
def test_matches_are_the_nearest_unmirrored_patches(offset):
    image, spans = torch.rand(1, 1, 15, 19) + offset, [range(-2, 15), range(21)]
    tile, ramp = extract_window(image, spans), extract_window(build_coordinate_ramp(image[0])[None], spans)
    patch_indices, weights = find_similar_patches(tile, ramp, 3, PatchGrid(tile.shape, 13, 4))

    patches = sliding_window_view(tile[0, 0].double().numpy(), (3, 3))
    rows, columns = np.indices(patches.shape[:2])
    for group, (top, left) in enumerate(np.ndindex(2, 3)):
        row, column = 4 * top + 5, 4 * left + 5
        allowed = (abs(rows - row) <= 5) & (abs(columns - column) <= 5) & (rows >= 2) & (columns <= 16)
        distances = np.where(allowed, ((patches - patches[row, column]) ** 2).sum((2, 3)), np.inf).flatten()
        assert set(patch_indices[group].tolist()) == set(distances.argsort()[:GROUP_SIZE])
        assert weights[group, distances[patch_indices[group]].argmax()] == 0


def test_group_correction_matches_blend_of_two_ridge_filters():
    estimates, residuals = np.random.default_rng(0).normal(size=(2, GROUP_SIZE, 5))
    estimates, residuals = estimates - estimates.mean(0), residuals - residuals.mean(0)
    groups = torch.tensor(np.hstack([estimates, residuals]))[None]
    change = filter_groups(groups, torch.ones(1, GROUP_SIZE, 1).double(), torch.tensor(2.0))[0][0].numpy()

    observed, mean_scatter = estimates + residuals, (estimates**2).sum(0).mean()
    ridge = 20 * (mean_scatter / 20 + 0.1) ** 0.2 + 1e-5 * mean_scatter
    pixel_filter, patch_filter = (
        np.linalg.solve(gram + ridge * np.eye(len(gram)), gram)
        for gram in (estimates.T @ estimates, estimates @ estimates.T)
    )
    target, effective_dof = (
        0.4 * observed @ pixel_filter + 0.6 * patch_filter @ observed,
        1 + np.trace(pixel_filter),
    )
    np.testing.assert_allclose(
        change, (target - estimates) * 1.5 * effective_dof / (effective_dof + 5), atol=1e-8
    )


@pytest.mark.parametrize("task", ["denoise", "inpaint"])
def test_best_quality_improves_psnr_of_periodic_pattern(task):
    x, mask = make_periodic_pattern(64), torch.rand(64, 64) < 0.7
    arguments = (add_noise(x, 0.1), 0.1) if task == "denoise" else (x * mask, mask, 0.0)
    default, best = (compute_psnr(getattr(stm, task)(*arguments, quality=q), x) for q in ("default", "best"))
    assert best > default + 1


def test_best_quality_improves_colour_psnr():
    x = load_photo(64, colour=True)
    y = add_noise(x, 0.1)
    assert compute_psnr(stm.denoise(y, 0.1, quality="best"), x) > compute_psnr(stm.denoise(y, 0.1), x)


def test_tiled_result_matches_untiled(monkeypatch):
    x, sigma = load_photo(40).repeat(1, 1, 1, 6).double(), torch.tensor(0.1).double()
    estimate, y = add_noise(x, 0.02), add_noise(x, 0.1)
    untiled = refine_non_local(estimate, y, sigma)
    monkeypatch.setattr(
        tiling, "split_into_tiles", lambda shape, _: [[slice(0, 40)], [slice(0, 111), slice(111, 240)]]
    )
    torch.testing.assert_close(refine_non_local(estimate, y, sigma), untiled)


@settings(max_examples=10)
@given(st.sampled_from([1, 3]), st.integers(1, 9), st.integers(1, 9), st.floats(-5, 5))
def test_constant_image_of_any_size_is_unchanged(channels, height, width, value):
    y = torch.full((1, channels, height, width), value)
    torch.testing.assert_close(stm.denoise(y, 0.1, quality="best"), y, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sigma", [1e-7, 0.08])
def test_result_is_equivariant_to_scale_and_offset(sigma):
    y = add_noise(load_photo(32), sigma)
    actual, transformed = (
        stm.denoise(y * a + b, sigma * a, quality="best") for a, b in ((1, 0), (3000, -9000))
    )
    torch.testing.assert_close((transformed + 9000) / 3000, actual, atol=2e-3, rtol=0)


def test_gradients_match_finite_differences():
    x = load_photo(16).double()
    inputs = add_noise(x, 0.02), add_noise(x, 0.1), torch.tensor(0.1).double()
    assert torch.autograd.gradcheck(refine_non_local, [t.requires_grad_() for t in inputs], fast_mode=True)
