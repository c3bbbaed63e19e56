"""TensorBoard images of an image model: its patches, and a degraded crop restored during training."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from stm import images, metrics
from stm.data.sources import list_images, load_training_image
from stm.files import AnyPath
from stm.mixtures.modules import MixtureModel
from stm.monitoring import gallery
from stm.monitoring.board import TensorBoard, is_tuning
from stm.monitoring.records import Record
from stm.priors.image_model import ImageModel
from stm.restoration.tasks import restore

_CROP_SIDES = {2: 128, 3: 32}  # by the number of spatial axes; small enough to restore quickly
_DISPLAY_SIDE = 256
_PHOTO_FACE_REGION = (..., slice(0, 256), slice(96, 352))


class ImageTensorBoard(TensorBoard):
    """Logs an `ImageModel`: its eigenvectors and samples as patches, and a restored validation crop."""

    def __init__(
        self,
        logdir: AnyPath | None = None,
        writer: SummaryWriter | None = None,
        resumed_step: int | None = None,
        validation: Any = None,
    ) -> None:
        super().__init__(logdir, writer, resumed_step)
        self.validation = validation
        self.preview: Preview | None = None

    def get_density(self, model: nn.Module) -> nn.Module:
        assert isinstance(model, ImageModel)
        return model.model

    def log_images(self, model: nn.Module, record: Record) -> None:
        assert isinstance(model, ImageModel)
        if not is_tuning(record):  # tuning does not change the density
            for tag, image in _render_patches(model):
                self.writer.add_image(tag, image, record.iteration)
        self.preview = self.preview or create_preview(model, self.validation)
        if self.preview is not None:
            with suppress(NotImplementedError):  # not every density can restore
                image, psnr = self.preview.render_restoration(model)
                prefix = "tuning/validation_" if is_tuning(record) else "validation/"
                self.writer.add_image(f"{prefix}image", image, record.iteration)
                self.writer.add_scalar(f"{prefix}psnr", psnr, record.iteration)


def _render_patches(model: ImageModel) -> Iterator[tuple[str, Tensor]]:
    """Yield (tag, image) for a mixture's eigenvectors, and for samples if the density implements `sample`."""
    if isinstance(model.model, MixtureModel):
        vectors = gallery.compute_leading_eigenvectors(model.model)
        yield from _render_patch_grids("eigenvectors", model, vectors.flatten(0, 1), vectors.shape[1])
    with suppress(NotImplementedError):
        samples = gallery.draw_samples(model.model, gallery.GRID_COLUMNS * gallery.GRID_ROWS)
        yield from _render_patch_grids("samples", model, samples, gallery.GRID_COLUMNS)


def _render_patch_grids(
    tag: str, model: ImageModel, rows: Tensor, column_count: int
) -> Iterator[tuple[str, Tensor]]:
    for part, patches in model.split_into_patches(rows).items():
        zoom = max(1, gallery.TILE_SIDE // patches.shape[-1])
        tiles = gallery.normalise_contrast(_to_displayable(patches))
        yield f"{tag}/{part}".rstrip("/"), gallery.render_grid(tiles, column_count, zoom)


def _to_displayable(images: Tensor) -> Tensor:
    """Reduce a batch to (B, 1 or 3, H, W): a volume's middle slice, and RGB or else the first channel."""
    images = images[:, :, images.shape[2] // 2] if images.ndim == 5 else images
    return (images if images.shape[1] == 3 else images[:, :1]).cpu().float()


@dataclass(frozen=True)
class Preview:
    """A clean and a degraded crop, centred on zero and with the contrast of a photograph in [0, 1]."""

    clean: Tensor
    degraded: Tensor

    def render_restoration(self, model: ImageModel) -> tuple[Tensor, float]:
        """Return the degraded, restored and clean crops side by side, and the restored crop's PSNR."""
        options: dict[str, Any] = {
            "method": "auto",
            "prior": model.remove_calibration(),
            "device": model.model.device,
        }
        initial_estimate = model.operator.guess(self.degraded)
        restored = restore(
            self.degraded, model.operator, model.sigma, data_range=1 / model.contrast, **options
        )
        row = _to_displayable(torch.cat([initial_estimate, restored, self.clean])) + 0.5
        return gallery.render_grid(row, 3, _DISPLAY_SIDE // _CROP_SIDES[model.ndim]), float(
            metrics.psnr(restored, self.clean)
        )


def create_preview(model: ImageModel, validation: Any) -> Preview | None:
    """Crop the first `validation` image, or the bundled photograph. Return None if neither fits `model`."""
    if validation is not None and not isinstance(validation, Iterator):  # the fit exhausts an iterator
        entry = list_images(validation, model.paired)[0]
    elif model.ndim == 2 and not model.paired:
        photo = images.sample()[_PHOTO_FACE_REGION]
        entry = photo if model.channels == 3 else images.to_grey(photo)
    else:
        return None
    side = _CROP_SIDES[model.ndim]
    if not model.paired:  # crop before degrading, so that the borders match the operator's boundary
        entry = _crop_centre(load_training_image(entry, model.channels, model.ndim)[0][:1], side)
    for clean, degraded, _ in model.pairs([entry]):
        return Preview(_crop_centre(clean, side, model.scale), _crop_centre(degraded, side // model.scale))
    return None


def _crop_centre(x: Tensor, side: int, cell_size: int = 1) -> Tensor:
    """Return a central crop of at most `side` pixels per axis, aligned to multiples of `cell_size`."""
    for axis in range(2, x.ndim):
        cell_count = x.shape[axis] // cell_size
        kept_count = min(cell_count, side // cell_size)
        x = x.narrow(axis, (cell_count - kept_count) // 2 * cell_size, kept_count * cell_size)
    return x.clone()
