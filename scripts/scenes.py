"""The training images of the bundled models: BSDS500's photographs, and synthetic scenes.

The photographs are sharp and textured, with their own noise and little colour detail. Downscaled copies have
less noise and more colour detail. Paintings add flat surfaces, saturated colours, text and small spots.
"""

import string
from concurrent.futures import ThreadPoolExecutor

import torch
from graphics import GRAPHICS, SIDE, convert_to_tensor, draw_smooth_field
from PIL import Image, ImageDraw, ImageFont
from protocols import read_pixels
from torch.nn.functional import interpolate

from stm.images import to_grey
from stm.training.simulation.random_draws import SeededRandom

# A gate's synthetic scenes per photograph, by channel count. They are small, and crops are drawn by area.
PAINTED_FRACTIONS, GRAPHICS_FRACTION = {1: 0.35, 3: 0.6}, 0.26


def jitter_colours(x, rng):
    grey = x.mean(1, keepdim=True)
    x = (grey + rng.draw_log_uniform(0.7, 3) * (x - grey))[:, rng.sample(range(3), 3)]
    return (x * torch.tensor([rng.uniform(0.7, 1.15) for _ in range(3)])[:, None, None]).clamp(0, 1)


def downscale_randomly(x, rng):
    return interpolate(x, scale_factor=rng.uniform(0.5, 0.7), mode="bicubic", antialias=True).clamp(0, 1)


def draw_painting(photos, rng):
    """Draw overlapping shapes, strokes and text under uneven illumination, with regions of `photos`."""
    side, is_dark = 2 * SIDE, rng.draw_bool(0.25)

    def draw_colour():
        grey, tint = rng.random() ** 1.3, rng.random()
        return tuple(round(255 * (grey + tint * (rng.random() - grey))) for _ in range(3))

    canvas = Image.new("RGB", (side, side), (3, 3, 3) if is_dark else draw_colour())
    draw, max_radius = ImageDraw.Draw(canvas), rng.draw_log_uniform(8, 60) if is_dark else 400
    for radius in sorted(
        (rng.draw_log_uniform(2, max_radius) for _ in range(round(rng.draw_log_uniform(12, 250)))),
        reverse=True,
    ):
        x, y, kind = rng.uniform(0, side), rng.uniform(0, side), rng.random()
        points = [(x + rng.gauss(0, 2 * radius), y + rng.gauss(0, 2 * radius)) for _ in range(4)]
        box = (x - radius, y - radius * rng.draw_log_uniform(0.3, 3), x + radius, y + radius)
        if kind < 0.35 or is_dark and kind < 0.75:
            draw.ellipse(box, draw_colour())
        elif kind < 0.5:
            draw.polygon(points, draw_colour())
        elif kind < 0.6:
            draw.rectangle(box, draw_colour())
        elif kind < 0.85:
            draw.line(points, draw_colour(), round(rng.draw_log_uniform(1, 10)), "curve")
        elif not is_dark:
            words = "".join(rng.choices(string.ascii_letters + string.digits + " " * 9 + "\n" * 2, k=40))
            draw.text((x, y), words, draw_colour(), ImageFont.load_default(rng.draw_log_uniform(14, 70)))
    x = convert_to_tensor(canvas)
    x = x * (rng.uniform(0.02, 0.25) * draw_smooth_field(rng.randint(2, 9), side, rng)).exp()
    if not is_dark and rng.draw_bool(0.5):
        photo = interpolate(rng.choice(photos), (side, side), mode="bicubic")
        x = x.lerp(photo, (30 * (draw_smooth_field(4, side, rng) - 0.3)).sigmoid())
    return interpolate(x, (SIDE, SIDE), mode="bicubic", antialias=True).clamp(0, 1)


def create_scene_groups(files, channels, painted_fraction=1.0, graphics_fraction=0.0):
    """Return three lists of (1, channels, H, W): photographs, downscaled copies and synthetic scenes."""

    def create_copy(index):
        rng, x = SeededRandom(3 * index), photos[index % len(photos)]
        return downscale_randomly(to_grey(x) if channels == 1 else jitter_colours(x, rng), rng)

    def create_painting(index):
        return draw_painting(photos, SeededRandom(3 * index + 1))

    def create_graphic(index):
        return GRAPHICS[index % len(GRAPHICS)](SeededRandom(3 * index + 2))

    with ThreadPoolExecutor() as pool:
        photos = list(pool.map(read_pixels, files))
        copies = pool.map(create_copy, range(len(photos) * (1 if channels == 1 else 2)))
        paintings = pool.map(create_painting, range(round(painted_fraction * len(photos))))
        graphics = pool.map(create_graphic, range(round(graphics_fraction * len(photos))))
        groups = photos, list(copies), [*paintings, *graphics]
    return [[to_grey(x) if channels < x.shape[1] else x for x in group] for group in groups]


def create_gate_scenes(files, channels):
    groups = create_scene_groups(files, channels, PAINTED_FRACTIONS[channels], GRAPHICS_FRACTION)
    return [x for group in groups for x in group]
