import pytest
import torch

from stm.numerics.patch_grids import PatchGrid


@pytest.mark.parametrize(
    ("shape", "size", "stride"),
    [((2, 1, 12, 20), 8, 4), ((2, 3, 10, 14), 6, 4), ((1, 2, 6, 8, 10), 6, 2), ((1, 1, 4, 6), 2, 2)],
)
def test_overlap_add_is_adjoint_of_extract_patches(shape, size, stride):
    grid, x = PatchGrid(shape, size, stride), torch.zeros(shape, requires_grad=True)
    rows = torch.randn(grid.extract_patches(x).shape)
    torch.testing.assert_close(
        grid.overlap_add(rows), torch.autograd.grad(grid.extract_patches(x), x, rows)[0]
    )
