"""Test scenes (H, W) or (H, W, 3) in [0, 1]. They share no code, font or photograph with training."""

import codecs
import contextlib
import functools
import io
from pathlib import Path

import matplotlib
import numpy as np
import skimage.data
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

with contextlib.redirect_stdout(io.StringIO()):
    import this

SIDE = 96
PHOTOGRAPHS = ("astronaut", "camera", "chelsea", "coffee", "coins", "rocket", "brick", "grass", "moon")
FONTS = ("DejaVuSans", "DejaVuSerif", "DejaVuSansMono", "STIXGeneral", "DejaVuSans-Oblique")
WORDS = codecs.decode(this.s, "rot13").split()


def sample_log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def sample_smooth_field(rng, width):
    field = ndimage.gaussian_filter(rng.normal(size=(SIDE, SIDE)), width, mode="wrap")
    return (field - field.mean()) / field.std()


def map_coverage_to_intensity(coverage, rng):
    ink, paper = rng.permutation([rng.uniform(0, 0.25), rng.uniform(0.75, 1)])
    return paper + coverage * (ink - paper)


@functools.cache
def load_photograph(name):
    """Return the photograph at half size, which removes most of its own noise and JPEG artefacts."""
    return np.asarray(Image.fromarray(getattr(skimage.data, name)()).reduce(2)) / 255


def draw_photograph(rng):
    photograph = load_photograph(rng.choice(PHOTOGRAPHS))
    top, left = (rng.integers(length - SIDE) for length in photograph.shape[:2])
    return photograph[top : top + SIDE, left : left + SIDE]


def draw_print(rng):
    size = int(rng.integers(8, 17))
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), f"fonts/ttf/{rng.choice(FONTS)}.ttf"), size)
    canvas = Image.new("L", (SIDE, SIDE))
    draw = ImageDraw.Draw(canvas)
    draw.fontmode = "1" if rng.random() < 0.15 else "L"
    draw.multiline_text((2, 0), "\n".join(map(" ".join, rng.choice(WORDS, (12, 8)))), 255, font, spacing=3)
    return map_coverage_to_intensity(np.asarray(canvas) / 255, rng)


def draw_line_art(rng):
    """Draw a plot of curves or of contour lines."""
    figure = Figure((1, 1), SIDE)
    axes = figure.add_axes((0.05, 0.05, 0.9, 0.9), xticks=[], yticks=[])
    width, antialiased = rng.uniform(0.5, 1.5), bool(rng.random() < 0.7)
    field = sample_smooth_field(rng, rng.uniform(5, 14))
    if rng.random() < 0.5:
        axes.contour(field, 6, colors="k", linewidths=width, antialiased=antialiased)
    else:
        axes.plot(field[:, ::20], "k", linewidth=width, antialiased=antialiased)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return map_coverage_to_intensity(1 - np.asarray(canvas.buffer_rgba())[..., 0] / 255, rng)


def draw_code(rng):
    """Draw a matrix code or a bar code inside a quiet zone."""
    module_size, margin = int(rng.integers(1, 6)), int(rng.integers(0, 12))
    modules = rng.random((SIDE if rng.random() < 0.75 else 1, SIDE)) < 0.5
    indices = np.arange(SIDE - 2 * margin) // module_size
    coverage = np.broadcast_to(modules, (SIDE, SIDE))[np.ix_(indices, indices)]
    return map_coverage_to_intensity(np.pad(coverage, margin), rng)


def draw_stars(rng):
    """Draw Moffat profiles with a FWHM of 1.2 to 3.5 pixels and a power law of peaks."""
    count, beta = int(sample_log_uniform(rng, 8, 200)), rng.uniform(2.5, 6)
    radius = rng.uniform(1.2, 3.5) / (2 * np.sqrt(2 ** (1 / beta) - 1))
    rows, columns = (np.arange(SIDE) - rng.uniform(0, SIDE, (2, count, 1))) / radius
    profiles = (1 + rows[:, :, None] ** 2 + columns[:, None] ** 2) ** -beta
    stars = np.tensordot((1 + rng.pareto(0.9, count)).clip(max=200), profiles, 1)
    sky = sample_log_uniform(rng, 0.005, 0.1)
    return sky + (1 - sky) * stars / stars.max()


def draw_cells(rng):
    """Draw textured nuclei or membranes, blurred by a microscope's PSF."""
    distances = ndimage.distance_transform_edt(rng.random((SIDE, SIDE)) > rng.uniform(0.001, 0.003))
    distances = distances + sample_smooth_field(rng, 4) - rng.uniform(5, 9)
    shapes = distances < 0 if rng.random() < 0.6 else np.abs(distances) < 1
    texture = np.exp(0.25 * sample_smooth_field(rng, 1.2) + 0.3 * sample_smooth_field(rng, 12))
    cells = ndimage.gaussian_filter(shapes * texture, rng.uniform(0.7, 1.6))
    return 0.04 + 0.9 * cells / cells.max()


def draw_depth_map(rng):
    """Draw a floor and a wall, occluded by planar polygons."""
    rows, columns = np.mgrid[:SIDE, :SIDE] / SIDE
    depth = np.minimum(0.9, 0.25 / (rows + 0.05) + 0.1)
    for distance in np.sort(rng.uniform(0.15, 0.8, rng.integers(2, 8)))[::-1]:
        canvas = Image.new("1", (SIDE, SIDE))
        circle = (*rng.uniform(0, SIDE, 2).tolist(), rng.uniform(6, 30))
        ImageDraw.Draw(canvas).regular_polygon(circle, int(rng.integers(3, 9)), rng.uniform(0, 90), 1)
        depth = np.where(canvas, distance + rng.normal(0, 0.08) * rows + rng.normal(0, 0.08) * columns, depth)
    return depth.clip(0, 1)


SCENES = {
    "photograph": draw_photograph,
    "print": draw_print,
    "line-art": draw_line_art,
    "code": draw_code,
    "stars": draw_stars,
    "cells": draw_cells,
    "depth-map": draw_depth_map,
}
