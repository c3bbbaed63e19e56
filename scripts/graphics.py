"""Synthetic training scenes (1, 3, SIDE, SIDE) in [0, 1] whose structure is easily mistaken for noise."""

import itertools
import math
import string
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch.nn.functional import avg_pool2d, interpolate

from stm.training.simulation.image_filters import MIN_EXPONENT, blur_images

SIDE = 288
FONTS = ("cmr10", "cmss10", "cmtt10", "cmb10", "cmti10")  # Matplotlib's, other than those of the sweep.


def convert_to_tensor(canvas):
    return torch.from_numpy(np.atleast_3d(np.array(canvas))).permute(2, 0, 1)[None] / 255


def draw_smooth_field(cell_count, side, rng):
    return interpolate(
        rng.draw_normal(torch.empty(1, 1, cell_count, cell_count)), (side, side), mode="bicubic"
    )


def apply_ink(coverage, rng):
    """Blend a paper and an ink colour by `coverage` (1, 1, H, W), with random tint, inversion and blur."""
    ink, paper = rng.uniform(0, 0.3), rng.uniform(0.7, 1)
    colours = torch.tensor([paper, ink] if rng.draw_bool(0.2) else [ink, paper]).view(2, 1, 1, 1)
    ink, paper = colours + rng.draw_bool(0.4) * 0.15 * rng.draw_normal(torch.empty(2, 3, 1, 1))
    x = paper + coverage * (ink - paper)
    if rng.draw_bool(0.35):
        x = blur_images(x, rng.uniform(0.3, 0.9)) * (0.05 * draw_smooth_field(3, SIDE, rng)).exp()
    return x.clamp(0, 1)


def load_random_font(size, rng):
    return ImageFont.truetype(Path(matplotlib.get_data_path(), f"fonts/ttf/{rng.choice(FONTS)}.ttf"), size)


def draw_small_print(rng, has_random_font=False):
    """Lines of random words, 7 to 20 pixels high."""
    canvas, size = Image.new("L", (SIDE, SIDE)), rng.draw_log_uniform(7, 20)
    draw = ImageDraw.Draw(canvas)
    font = load_random_font(size, rng) if has_random_font else ImageFont.load_default(size)
    draw.fontmode = "1" if rng.draw_bool(0.2) else "L"
    alphabet = 4 * string.ascii_lowercase + string.ascii_uppercase + string.digits + ".,:;-()" + 26 * " "
    for top in np.arange(0, SIDE, size * rng.uniform(1.15, 1.9)):
        draw.text((0, top), "".join(rng.choices(alphabet, k=round(2.2 * SIDE / size))), 255, font)
    return apply_ink(convert_to_tensor(canvas), rng)


def draw_line_art(rng):
    """Thin lines, boxes and ellipses, with or without antialiasing."""
    supersampling = rng.choice((1, 2, 3))
    side = supersampling * SIDE
    canvas = Image.new("L", (side, side))
    draw = ImageDraw.Draw(canvas)
    for _ in range(round(rng.draw_log_uniform(15, 120))):
        x, y = rng.uniform(-0.1, 1) * side, rng.uniform(-0.1, 1) * side
        box = x, y, x + side * rng.draw_log_uniform(0.02, 0.6), y + side * rng.draw_log_uniform(0.02, 0.6)
        width, kind = round(supersampling * rng.draw_log_uniform(0.7, 2.5)), rng.random()
        if kind < 0.5:
            draw.line((x, y, rng.uniform(0, side), rng.uniform(0, side)), 255, width)
        else:
            (draw.rectangle if kind < 0.75 else draw.ellipse)(box, outline=255, width=width)
    return apply_ink(convert_to_tensor(canvas.reduce(supersampling)), rng)


def draw_matrix_code(rng):
    """Random binary modules of 1 to 8 pixels, which may be misaligned with the pixel grid."""
    module_size = rng.choice((1, 2, 2, 3, 3, 4, 6, 8))
    side = SIDE if rng.draw_bool(0.6) else round(SIDE * rng.uniform(1.1, 1.5))
    modules = rng.draw_normal(torch.empty(1, 1, *[side // module_size] * 2)) > 0
    coverage = interpolate(modules.float(), scale_factor=module_size)
    return apply_ink(interpolate(coverage, (SIDE, SIDE), mode="bilinear", antialias=True), rng)


def draw_depth_map(rng):
    """Slanted and slightly curved surfaces that occlude each other, with aliased edges."""
    rows, columns = torch.meshgrid(*[torch.linspace(0, 1, SIDE)] * 2, indexing="ij")
    depth = 0.6 + rng.gauss(0, 0.2) * (rows - 0.5) + rng.gauss(0, 0.2) * (columns - 0.5)
    for _ in range(rng.randint(6, 24)):
        u, v, angle = (
            rows - rng.random(),
            columns - rng.random(),
            rng.uniform(0, math.pi) * rng.draw_bool(0.6),
        )
        u, v = math.cos(angle) * u + math.sin(angle) * v, math.cos(angle) * v - math.sin(angle) * u
        a, b = (u / rng.draw_log_uniform(0.02, 0.3)).square(), (v / rng.draw_log_uniform(0.02, 0.3)).square()
        radius = a + b if rng.draw_bool(0.5) else a.maximum(b)
        surface = rng.uniform(0.1, 0.8) + rng.gauss(0, 0.3) * u + rng.gauss(0, 0.3) * v
        depth = (surface + rng.draw_bool(0.4) * 0.05 * (a + b)).where(radius < 1, depth)
    return depth.clamp(0, 1).expand(1, 3, -1, -1)


def draw_point_sources(rng):
    """Stars or beads, whose peaks span a factor of 100, on a dark and smooth background."""
    count, width = round(rng.draw_log_uniform(30, 1500)), rng.uniform(0.4, 1.6)
    centres = SIDE * rng.draw_uniform(torch.empty(2, count, 1))
    rows, columns = (-0.5 * ((torch.arange(SIDE) - centres) / width).square()).clamp(min=MIN_EXPONENT).exp()
    peaks = 0.01 * 100 ** rng.draw_uniform(torch.empty(count, 1)).square()
    peaks = peaks * (rng.uniform(0, 0.3) * rng.draw_normal(torch.empty(3, count, 1))).exp()
    background = (
        rng.draw_log_uniform(0.003, 0.05)
        * (rng.uniform(0, 0.6) * draw_smooth_field(rng.randint(2, 12), SIDE, rng)).exp()
    )
    return (background + (rows * peaks).mT @ columns).clamp(max=1)


def draw_contours(rng):
    """Curved lines of constant width that cover up to half of the area, as in plots, maps and engravings."""
    supersampling = rng.choice((1, 2, 2))
    side = supersampling * SIDE
    coverage = torch.zeros(1, 1, side, side)
    for _ in range(rng.choice((1, 1, 2, 3))):
        field = rng.uniform(0.5, 3) * draw_smooth_field(rng.randint(6, 26), side, rng)
        slope = torch.hypot(*torch.gradient(field, dim=(2, 3)))
        half_width = supersampling * rng.uniform(0.3, 1.3)
        coverage = coverage.maximum((field - field.round()).abs() < half_width * slope)
    return apply_ink(avg_pool2d(coverage, supersampling), rng)


def draw_labels(rng):
    """Matrix codes, bar codes, checkerboards and hatching, with blank margins between them."""
    coverage, module_size = torch.zeros(1, 1, SIDE, SIDE), rng.choice((1, 1, 1, 2, 2, 3, 4, 5))
    side, margin = rng.choice((48, 72, 96, 144)), rng.randint(0, 12)
    indices, kind = torch.arange(side - 2 * margin) // module_size, rng.random()
    for top, left in itertools.product(range(margin, SIDE, side), repeat=2):
        modules = rng.draw_normal(torch.empty(side, side)) > 0
        if kind < 0.6:
            pattern = modules[indices[:, None], indices]
        elif kind < 0.85:
            pattern = modules[0, indices]
        else:
            pattern = (indices[:, None] * rng.randint(0, 1) + indices) % rng.randint(2, 5) == 0
        coverage[..., top : top + len(indices), left : left + len(indices)] = pattern
    return apply_ink(coverage, rng)


def draw_halftone(rng):
    """A smooth field in two levels, by error diffusion or by a screen of dots."""
    tone = (rng.uniform(0.5, 3) * draw_smooth_field(rng.randint(3, 30), SIDE, rng)).sigmoid()
    if rng.draw_bool(0.5):
        canvas = Image.fromarray((255 * tone[0, 0]).byte().numpy()).convert("1").convert("L")
        return apply_ink(convert_to_tensor(canvas), rng)
    wave = (2 * math.pi / rng.uniform(3, 9) * torch.arange(SIDE)).cos()
    return apply_ink((tone > (2 + wave + wave[:, None]) / 4).float(), rng)


def draw_screenshot(rng):
    """Panels and ellipses of flat colours with aliased edges, as in phantoms, and mostly with text."""

    def draw_colour():
        grey, tint = rng.choice((0, 1, rng.random(), rng.random())), rng.draw_bool(0.5) * rng.random()
        return tuple(round(255 * (grey + tint * (rng.random() - grey))) for _ in range(3))

    canvas = Image.new("RGB", (SIDE, SIDE), draw_colour())
    draw, has_text = ImageDraw.Draw(canvas), rng.draw_bool(0.65)
    font = load_random_font(rng.uniform(9, 16), rng)
    for size in sorted((rng.draw_log_uniform(5, 250) for _ in range(rng.randint(10, 70))), reverse=True):
        x, y = rng.uniform(-0.1, 0.9) * SIDE, rng.uniform(-0.1, 0.9) * SIDE
        box = x, y, x + size, y + size * rng.draw_log_uniform(0.2, 1.5)
        (draw.rectangle if has_text else draw.ellipse)(box, draw_colour(), draw_colour(), rng.randint(0, 2))
        if has_text:
            words = "".join(rng.choices(string.ascii_lowercase + 6 * " " + "\n", k=round(size / 3)))
            draw.text((x + 3, y + 2), words, draw_colour(), font)
    return convert_to_tensor(canvas)


def draw_fibres(rng):
    """Overlapping strokes or grains without a smooth region, as in grass, fur, gravel and fabric."""
    side, length, width = 2 * SIDE, rng.draw_log_uniform(3, 30), rng.draw_log_uniform(1.5, 7)
    canvas, count = Image.new("RGB", (side, side), (40, 40, 40)), round(side**2 / (length * width))
    draw, contrast = ImageDraw.Draw(canvas), rng.draw_log_uniform(0.04, 0.25)
    starts, steps = side * rng.draw_uniform(torch.empty(count, 2)), rng.draw_normal(torch.empty(count, 2))
    lines = torch.cat([starts, starts + length * steps * torch.tensor([1, rng.uniform(0.4, 1)])], 1)
    shades = rng.draw_normal(torch.empty(count, 1)) + 0.2 * rng.draw_normal(torch.empty(count, 3))
    colours = (255 * (0.45 + contrast * shades).clamp(0, 1)).long()
    for line, colour in zip(lines.tolist(), colours.tolist(), strict=True):
        draw.line(line, tuple(colour), round(width))
    return blur_images(convert_to_tensor(canvas.reduce(2)), rng.uniform(0.1, 0.6))


# Print and point sources are the most common, so they are listed twice.
GRAPHICS = [draw_small_print, draw_point_sources] * 2 + [draw_line_art, draw_matrix_code, draw_depth_map]
# The noise networks also need structure that fills the frame.
DENSE_GRAPHICS = [
    *[partial(draw_small_print, has_random_font=True), draw_screenshot, draw_labels, draw_contours] * 2,
    draw_contours,
    draw_labels,
    draw_halftone,
]
