# mypy: allow-untyped-defs
"""The first and last kernel of a gate's stage: from the image to patches, and back."""

import triton
import triton.language as tl

from stm.kernels import gate_stage
from stm.kernels.fused.approximations import sigmoid
from stm.kernels.fused.filtering import find_covering_patch

_MEAN_GAIN = tl.constexpr(gate_stage.MEAN_GAIN)


@triton.jit(
    do_not_specialize=["patch_count", "row_count", "column_count", "height", "width", "margin", "sigma_count"]
)
def extract_patches_kernel(
    x_ptr,
    sigma_ptr,
    colours_ptr,
    details_ptr,
    means_ptr,
    energy_ptr,
    noise_level,
    patch_count,
    row_count,
    column_count,
    height,
    width,
    margin,
    sigma_count,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """Write each patch without its means, those means in opponent colours, and its mean square."""
    patch = tl.minimum(tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None], patch_count - 1)
    image = patch // (row_count * column_count)
    row, column = patch // column_count % row_count, patch % column_count
    corner = (
        (image.to(tl.int64) * CHANNELS * height + margin + row * STRIDE) * width + margin + column * STRIDE
    )
    pixels = tl.arange(0, BLOCK_PIXELS)[None, :]
    channel = pixels // (SIZE * SIZE)
    offsets = (channel * height + pixels // SIZE % SIZE) * width + pixels % SIZE
    scale = 1 / (tl.load(sigma_ptr + image % sigma_count) * noise_level)
    details = tl.load(x_ptr + corner + offsets, channel < CHANNELS, 0.0) * scale
    means = ()  # type: tuple
    for c in tl.static_range(CHANNELS):
        mean = tl.sum(tl.where(channel == c, details, 0.0), 1, keep_dims=True) / (SIZE * SIZE)
        details -= tl.where(channel == c, mean, 0.0)
        means += (mean,)
    for axis in tl.static_range(CHANNELS):
        opponent = tl.zeros((BLOCK_ROWS, 1), tl.float32)
        for c in tl.static_range(CHANNELS):
            opponent += means[c] * tl.load(colours_ptr + axis * CHANNELS + c)
        tl.store(means_ptr + patch * CHANNELS + axis, opponent * _MEAN_GAIN)
    tl.store(details_ptr + patch.to(tl.int64) * BLOCK_PIXELS + pixels, details)
    tl.store(energy_ptr + patch, tl.sum(details * details, 1, keep_dims=True) / (CHANNELS * SIZE * SIZE))


@triton.jit(
    do_not_specialize=[
        "pixel_count",
        "height",
        "width",
        "margin",
        "row_count",
        "column_count",
        "sigma_count",
        "conditioning_count",
    ]
)
def blend_patches_kernel(
    x_ptr,
    noisy_ptr,
    sigma_ptr,
    conditioning_ptr,
    removed_ptr,
    window_ptr,
    mean_shifts_ptr,
    output_ptr,
    noise_level,
    pixel_count,
    height,
    width,
    margin,
    row_count,
    column_count,
    sigma_count,
    conditioning_count,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
):
    """Add to each pixel the weighted mean of its patches' changes, and blend the noisy input back in."""
    OVERLAP: tl.constexpr = (SIZE + STRIDE - 1) // STRIDE
    indices = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    is_valid = indices < pixel_count
    image, channel = indices // (CHANNELS * height * width), indices // (height * width) % CHANNELS
    y, x = indices // width % height - margin, indices % width - margin
    change, coverage = tl.zeros((BLOCK_OUTPUTS,), tl.float32), tl.zeros((BLOCK_OUTPUTS,), tl.float32)
    for step in tl.static_range(OVERLAP * OVERLAP):
        row, dy, is_in_row = find_covering_patch(y, row_count, step // OVERLAP, SIZE, STRIDE)
        column, dx, is_in_column = find_covering_patch(x, column_count, step % OVERLAP, SIZE, STRIDE)
        is_covered = is_valid & is_in_row & is_in_column
        patch = ((image * row_count + row) * column_count + column).to(tl.int64)
        pixel = (channel * SIZE + dy) * SIZE + dx
        weight = tl.load(window_ptr + patch * BLOCK_PIXELS + pixel, is_covered, 0.0).to(tl.float32)
        removed_ptrs = removed_ptr + patch * (2 * BLOCK_PIXELS) + pixel
        removed = tl.load(removed_ptrs, is_covered, 0.0)
        removed += tl.load(removed_ptrs + BLOCK_PIXELS, is_covered, 0.0)
        change += weight * (tl.load(mean_shifts_ptr + patch * CHANNELS + channel, is_covered, 0.0) - removed)
        coverage += weight
    scale = tl.load(sigma_ptr + image % sigma_count) * noise_level
    result = tl.load(x_ptr + indices, is_valid) + change * scale / tl.where(coverage > 0, coverage, 1.0)
    input_blend = sigmoid(tl.load(conditioning_ptr + image % conditioning_count * (WIDTH + 1) + WIDTH))
    tl.store(
        output_ptr + indices,
        result + input_blend * (tl.load(noisy_ptr + indices, is_valid) - result),
        is_valid,
    )
