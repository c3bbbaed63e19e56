import numpy as np
import pytest
import torch

import stm
from stm.images import Picture
from stm.operators import build_disc_kernel, gaussian_kernel
from tests.helpers import compute_psnr, load_photo


def read_pixels(name):
    return stm.images.read(name).pixels


def test_estimated_kernel_is_used_and_saved(run_cli):
    stm.images.write("sharp.png", load_photo(80, top=86, left=176))
    run_cli("degrade sharp.png y.png --kernel disc:3 --sigma 1")
    run_cli("deblur y.png x.png --kernel-out k.npy")
    sharp = read_pixels("sharp.png")
    assert compute_psnr(read_pixels("x.png"), sharp) > compute_psnr(read_pixels("y.png"), sharp) + 3
    np.testing.assert_allclose(np.load("k.npy"), build_disc_kernel(3), atol=0.01)


def test_frames_without_a_kernel_are_reported_and_unchanged(run_cli):
    stm.images.write("y.tif", Picture(torch.rand(2, 1, 20, 20), batch_axes={"T": 2}))
    result = run_cli("deblur y.tif x.tif --kernel-out kernels/")
    assert "frame 2 of the input is not deblurred" in result.stderr
    assert torch.equal(read_pixels("x.tif"), read_pixels("y.tif"))
    assert np.load("kernels/x.tif.npy").shape == (2, 1, 1)


def test_invalid_kernel_options_fail_before_restoration(assert_fails):
    assert_fails("deblur clean.png x.png --kernel blob:3", "disc:RADIUS", 2)
    assert_fails("deblur clean.png x.png --kernel-out clean.png", "would overwrite the input")


@pytest.mark.parametrize(
    ("psf_spacing", "image_spacing", "expected_sigma"),
    [((50, "nm"), (0.1, "µm"), 1.0), ((1 / 72, "inch"), (1 / 300, "inch"), 2.0), ((50, "nm"), None, 2.0)],
)
def test_wrapped_psf_is_recentred_and_resampled(run_cli, psf_spacing, image_spacing, expected_sigma):
    def write_image(name, pixels, spacing):
        fields = {"voxel_size": (spacing[0],) * 2, "unit": spacing[1]} if spacing else {}
        stm.images.write(name, Picture(pixels.float(), **fields))

    write_image("psf.tif", torch.fft.ifftshift(gaussian_kernel(2.0))[None, None], psf_spacing)
    write_image("y.tif", load_photo(16), image_spacing)
    run_cli("deblur y.tif x.tif --kernel psf.tif --sigma 0.01 --kernel-out k.npy")
    np.testing.assert_allclose(np.load("k.npy"), gaussian_kernel(expected_sigma), atol=0.01)
