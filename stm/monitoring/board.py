"""The TensorBoard callback: scalars and histograms at every check, and images periodically."""

import math
import time
from typing import Self

import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from stm.files import AnyPath
from stm.mixtures.density import Density
from stm.mixtures.modules import MixtureModel, StudentTMixture
from stm.monitoring import gallery
from stm.monitoring.records import Record
from stm.numerics.private_generator import PrivateGenerator

# Rendering images is slow, so it is throttled.
_MAX_IMAGE_TIME_FRACTION = 0.05  # of the run's time
_MIN_IMAGE_INTERVAL_SECONDS = 5.0


class TensorBoard:
    """A training callback that logs to TensorBoard. As a context manager, it logs the final images on exit.

    Args:
        logdir: The directory to write to.
        writer: A writer to use instead of `logdir`. It is flushed and left open.
        resumed_step: The step from which the run resumes. Later steps in `logdir` are discarded.
    """

    def __init__(
        self,
        logdir: AnyPath | None = None,
        writer: SummaryWriter | None = None,
        resumed_step: int | None = None,
    ) -> None:
        if (logdir is None) == (writer is None):
            raise ValueError(f"pass exactly one of logdir and writer, got logdir={logdir}, writer={writer}")
        self.owns_writer = writer is None
        self.writer = _open_writer(str(logdir), resumed_step) if writer is None else writer
        self.pending_images: tuple[nn.Module, Record] | None = None
        self.next_image_time = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:  # after an error, the model may not match the record
                self._log_pending_images()
        finally:
            (self.writer.close if self.owns_writer else self.writer.flush)()

    def __call__(self, model: nn.Module, record: Record) -> None:
        for tag, value in _collect_scalars(record).items():
            if value is not None:
                self.writer.add_scalar(tag, value, record.iteration)
        density = self.get_density(model)
        if isinstance(density, MixtureModel) and not is_tuning(record):
            self._add_histograms(density, record.iteration)
        self.pending_images = model, record
        if (start_time := time.monotonic()) >= self.next_image_time:
            self._log_pending_images()
            duration = time.monotonic() - start_time
            self.next_image_time = start_time + max(
                duration / _MAX_IMAGE_TIME_FRACTION, _MIN_IMAGE_INTERVAL_SECONDS
            )
        self.writer.flush()  # so that the log of a killed run has every step of its checkpoint

    def get_density(self, model: nn.Module) -> nn.Module:
        """Return the density in `model`. A subclass for models that wrap one overrides this."""
        return model

    def log_images(self, model: nn.Module, record: Record) -> None:
        """Log the images of one step. It runs without gradients and with a private random generator."""
        if isinstance(model, Density):
            for tag, image in gallery.render_density(model):
                self.writer.add_image(tag, image, record.iteration)

    @torch.no_grad()
    def _add_histograms(self, mixture: MixtureModel, step: int) -> None:
        self.writer.add_histogram("components/weights", mixture.weights.float(), step)
        if isinstance(mixture, StudentTMixture):  # log scale, since ν of nearly Gaussian components is huge
            self.writer.add_histogram("components/log10_nu", mixture.nu.log10(), step)

    @torch.no_grad()
    def _log_pending_images(self) -> None:
        if self.pending_images is None:
            return
        (model, record), self.pending_images = self.pending_images, None
        # Reading a user's Dataset or DataLoader may draw from the global RNG.
        with PrivateGenerator():
            self.log_images(model, record)


def _open_writer(logdir: str, resumed_step: int | None) -> SummaryWriter:
    writer = SummaryWriter(logdir)
    if resumed_step is not None:
        # A START event purges later steps. One TensorBoard reader ignores the first, so write two.
        for _ in range(2):
            start = Event(session_log=SessionLog(status=SessionLog.START))
            writer.file_writer.add_event(start, resumed_step + 1)  # type: ignore[attr-defined]
    return writer


def is_tuning(record: Record) -> bool:
    return record.psnr is not None


def _collect_scalars(record: Record) -> dict[str, float | None]:
    """Return the scalars by tag. A fit and a tuning both count steps from 0, so their tags are disjoint."""
    throughput_tag = "tuning/crops_per_second" if is_tuning(record) else "throughput/rows_per_second"
    return {
        "log_likelihood/training": record.log_likelihood,
        "log_likelihood/held_out": record.held_out_log_likelihood,
        "tuning/psnr": record.psnr,
        throughput_tag: record.throughput,
        **{
            f"{name}/{block}": value
            for block, metrics in record.blocks.items()
            for name, value in metrics.items()
        },
    }
