import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stm
from stm.data import Patches
from stm.numerics.patch_grids import PatchGrid, get_detail_basis, iterate_orientations


def test_patches_equal_image_windows_in_all_orientations():
    images = [torch.randn(2, 4, 5), torch.randn(2, 3, 3), torch.randn(2, 2, 9)]
    expected = {
        tuple(patch.tolist())
        for image in images[:2]
        for orient, _ in iterate_orientations(2)
        for patch in torch.nn.functional.unfold(orient(image)[None], 3)[0].T
    }
    assert {tuple(patch.tolist()) for patch in Patches(images, 3, count=2000)[:]} == expected


def test_volumes_have_48_orientations():
    assert len(Patches([torch.randn(1, 2, 2, 2)], 2, count=2000)[:].unique(dim=0)) == 48


def test_items_are_deterministic_and_dithered_by_quantisation_step():
    patches = Patches([(torch.zeros(1, 30, 30), 0.1)], 4)
    assert torch.equal(patches[7], patches[torch.tensor([3, 7])][1])
    assert patches[:].abs().max() <= 0.05
    assert patches[:].std().item() == pytest.approx(0.1 / 12**0.5, rel=0.02)


def test_prior_trains_from_nested_directory(tmp_path):
    (tmp_path / "inner").mkdir()
    stm.images.write(tmp_path / "inner" / "A.PNG", stm.images.sample()[..., :60, :80])
    (tmp_path / "Thumbs.db").write_text("not an image")
    prior = stm.PatchPrior(stm.StudentTMixture(2, 8, zero_mean=True))
    result = stm.fit(prior, tmp_path, "em", max_iter=3, tol=0)
    assert result.history[-1].log_likelihood > result.history[0].log_likelihood
    assert prior.log_prob(prior.sample(5)).isfinite().all()


@given(st.integers(1, 6), st.integers(1, 4), st.lists(st.integers(1, 4), min_size=2, max_size=3))
def test_overlap_add_is_adjoint_of_extract_patches(size, stride, patch_counts):
    stride = min(stride, size)
    x = torch.randn(2, 2, *[size + stride * (n - 1) for n in patch_counts], dtype=torch.float64)
    grid = PatchGrid(x.shape, size, stride)
    rows = torch.randn_like(grid.extract_patches(x))
    assert (grid.extract_patches(x) * rows).sum().item() == pytest.approx(
        (x * grid.overlap_add(rows)).sum().item()
    )


def test_detail_basis_is_orthonormal_and_has_zero_channel_means():
    basis = get_detail_basis(3, 4, 2)
    torch.testing.assert_close(basis @ basis.T, torch.eye(45).double())
    assert basis.view(45, 3, 16).sum(2).abs().max() < 1e-12
