import stm
from tests.helpers import compute_psnr
from tests.restoration.test_robust_deblurring import BLUR, capture, load_scene_with_lights


def deblur_clipped_image(device, y):
    return stm.deblur(y.to(device), BLUR.kernel, stm.Noise(0.004, clipping=(0, 1)))


def test_robust_solver_matches_cpu(run_once):
    y = capture(load_scene_with_lights(20)[..., :62, :62])
    actual, expected = run_once(deblur_clipped_image, y), deblur_clipped_image("cpu", y)
    assert compute_psnr(actual.clamp(0, 1), expected.clamp(0, 1)) > 40
