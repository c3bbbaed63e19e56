import torch

import stm
from tests.helpers import compute_psnr, load_photo


def test_unequal_channel_sigmas_exceed_psnr_of_common_sigma():
    x, sigma = load_photo(24, colour=True), torch.tensor([0.02, 0.05, 0.2])
    y = x + sigma.view(3, 1, 1) * torch.randn_like(x)
    common_psnr = compute_psnr(stm.denoise(y, sigma.square().mean().sqrt()), x)
    assert compute_psnr(stm.denoise(y, sigma), x) > common_psnr + 2
