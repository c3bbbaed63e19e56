"""The callbacks of an image model's fit or tuning."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from stm.fitting.loop.callbacks import Callbacks
from stm.monitoring.records import Callback


@dataclass(frozen=True)
class ImageCallbacks(Callbacks):
    """Callbacks whose TensorBoard also logs patches and a restored crop of the first `validation` image."""

    validation: Any

    def create_board(self, resumed_step: int | None) -> AbstractContextManager[Callback]:
        from stm.training.previews import ImageTensorBoard  # slow to import

        return ImageTensorBoard(self.logdir, self.writer, resumed_step, self.validation)
