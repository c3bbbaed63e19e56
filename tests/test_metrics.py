import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from stm.metrics import luma, psnr, ssim


@given(
    st.sampled_from([(2, 1, 7, 20), (2, 3, 15, 12), (1, 2, 8, 9, 10)]),
    st.sampled_from([1.0, 255.0]),
    st.sampled_from([0.0, 1000.0]),
)
def test_metrics_match_scikit_image(shape, data_range, offset):
    reference = data_range * (torch.rand(shape) + offset)
    x = reference + 0.2 * data_range * torch.randn(shape)
    pairs = list(zip(reference.double().numpy(), x.double().numpy(), strict=True))
    expected_psnr = [peak_signal_noise_ratio(*pair, data_range=data_range) for pair in pairs]
    expected_ssim = [structural_similarity(*pair, data_range=data_range, channel_axis=0) for pair in pairs]
    assert psnr(x, reference, data_range).tolist() == pytest.approx(expected_psnr, abs=1e-3)
    assert ssim(x, reference, data_range).tolist() == pytest.approx(expected_ssim, abs=1e-4)


def test_integers_do_not_wrap():
    black = torch.zeros(1, 1, 8, 8, dtype=torch.uint8)
    assert psnr(black, black + 255, 255).item() == 0


def test_luma_matches_scikit_image():
    x = torch.rand(2, 3, 5, 4, dtype=torch.float64)
    torch.testing.assert_close(luma(x), torch.tensor(rgb2ycbcr(x.numpy(), channel_axis=1))[:, :1] / 255)
    torch.testing.assert_close(luma(x[:, :1]), (16 + 219 * x[:, :1]) / 255)


def test_invalid_input_raises_descriptive_error():
    x = torch.rand(1, 2, 6, 8)
    with pytest.raises(ValueError, match="one shape"):
        psnr(x, x[:, :1])
    with pytest.raises(ValueError, match="7 pixels"):
        ssim(x, x)
    with pytest.raises(ValueError, match="channels"):
        luma(x)
