"""The notebooks' helper for plotting a row of images."""

import matplotlib.pyplot as plt

import stm


def show(pictures, truth=None):
    """Draw images (1, C, H, W) in [0, 1] under their names, with their PSNR if the `truth` is given."""
    _, axes = plt.subplots(1, len(pictures), figsize=(3.4 * len(pictures), 3.6), layout="constrained")
    for ax, (name, image) in zip(axes, pictures.items(), strict=True):
        pixels = image.detach().clamp(0, 1)
        if truth is not None and image is not truth:
            name += f", {stm.metrics.psnr(pixels, truth).item():.1f} dB"
        ax.imshow(pixels[0].permute(1, 2, 0), cmap="gray", vmin=0, vmax=1)
        ax.set_title(name)
        ax.axis("off")
    plt.show()
