"""The patch step on both paths, against a float64 loop over patches."""

import pytest
from torch.testing import assert_close

from stm import kernels
from tests.kernels import reference
from tests.kernels.reference import DEVICE, make_random_patch_step

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.parametrize("backend", ["torch", "triton"], indirect=True),
]


@pytest.mark.parametrize(
    ("shape", "size", "stride", "component_count", "student", "centred"),
    [
        ((2, 1, 17, 23), 8, 3, 4, True, False),
        ((1, 1, 13, 14), 3, 1, 1, False, True),
        ((2, 3, 8, 10), 6, 2, 2, True, True),
        ((2, 2, 5, 7, 3), 3, 2, 2, False, False),
        # The interpreter needs 10 s for the widest patches, of five blocks. Three take the same code path.
        ((1, 5 if DEVICE.type == "cuda" else 3, 4, 4, 8), 4, 4, 1, False, True),
    ],
    ids=["grey", "dense", "colour", "volume", "wide"],
)
def test_unaligned_sizes_match_float64(shape, size, stride, component_count, student, centred):
    scoring, filtering = make_random_patch_step(shape, size, stride, component_count, student, centred)
    assert_close(
        kernels.score_patches(*scoring).double(), reference.score_patches(*scoring), atol=1e-4, rtol=1e-5
    )
    assert_close(
        kernels.filter_patches(*filtering).double(), reference.filter_patches(*filtering), atol=5e-6, rtol=0
    )


def test_transposed_image_with_large_offset_keeps_accuracy():
    (image, *scoring), (_, *filtering) = make_random_patch_step((1, 2, 8, 8), 4, 2, 2, True, False)
    image = image.mT + 100
    actual, expected = kernels.score_patches(image, *scoring), reference.score_patches(image, *scoring)
    assert_close(actual.double(), expected, atol=1e-3, rtol=0)
    actual, expected = kernels.filter_patches(image, *filtering), reference.filter_patches(image, *filtering)
    assert_close(actual.double(), expected, atol=2e-4, rtol=0)
