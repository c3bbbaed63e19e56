"""The callbacks of a run."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from stm.files import AnyPath
from stm.monitoring.records import Callback, Record
from stm.numerics.collectives import ProcessGroup


@dataclass(frozen=True)
class Callbacks:
    """The user's callbacks, which run on every rank, and TensorBoard, which runs on the main rank."""

    model: nn.Module
    user_callbacks: Sequence[Callback]
    logdir: AnyPath | None
    writer: Any

    @contextmanager
    def open_for_run(
        self, process_group: ProcessGroup, history: list[Record]
    ) -> Iterator[Sequence[Callback]]:
        """Yield this rank's callbacks. `history` holds the records of a resumed run."""
        if not process_group.is_main_rank or self.logdir is None and self.writer is None:
            yield self.user_callbacks
            return
        with self.create_board(history[-1].iteration if history else None) as board:
            yield [board, *self.user_callbacks]

    def create_board(self, resumed_step: int | None) -> AbstractContextManager[Callback]:
        from stm.monitoring.board import TensorBoard  # slow to import

        return TensorBoard(self.logdir, self.writer, resumed_step)
