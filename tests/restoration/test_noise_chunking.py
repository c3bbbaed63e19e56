import torch

import stm
from stm.restoration.noise import chunking
from tests.helpers import load_photo


def test_denoising_in_chunks_equals_denoising_whole_images(monkeypatch):
    """The noise has clipping, outliers and a gain for each channel, so that every chunked stage runs."""
    gains = torch.tensor([0.02, 0.03, 0.05]).view(3, 1, 1)
    y = gains * torch.poisson(load_photo(24, colour=True) / gains) + 0.02 * torch.randn(3, 24, 24)
    y[..., 5, 7] = 20
    noise = stm.Noise(0.02, gains.flatten(), outliers=0.002, clipping=(-1, 20))
    expected = stm.denoise(y, noise)
    monkeypatch.setattr(chunking, "_MAX_CHUNK_SIZE", 500)
    torch.testing.assert_close(stm.denoise(y, noise), expected)
    assert expected[..., 5, 7].max() < 1.5
