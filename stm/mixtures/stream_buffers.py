"""The buffers in which a mixture summarises the rows that it was fitted to, so that a fit can add more."""

from typing import Any

import torch
from torch import Tensor

from stm.data.reservoir import Reservoir
from stm.mixtures.density import Density

STREAM_BUFFERS = ("fitted_row_count", "data_fingerprint", "stream_iterate")


class StreamingDensity(Density):
    """A density with the state of `stm.partial_fit`. The density itself does not depend on that state.

    Attributes:
        fitted_row_count: The total weight of the rows that the parameters summarise, or 0 if it is unknown.
        data_fingerprint: Identifies the data of the last `stm.fit`.
        stream_iterate: The flattened iterate of online EM, of which the parameters are a running average.
            It is None, and not in the state dict, until `stm.partial_fit` sets it.
        reservoir: A sample of the stream's rows. Since models are shared, it is never saved or pickled.
    """

    fitted_row_count: Tensor
    data_fingerprint: Tensor
    stream_iterate: Tensor | None
    reservoir: Reservoir | None = None

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.register_buffer("fitted_row_count", torch.tensor(0))
        self.register_buffer("data_fingerprint", torch.tensor(0))
        self.register_buffer("stream_iterate", None)

    def reset_stream(self) -> None:
        """Discard the summary of earlier rows."""
        self.fitted_row_count.zero_()
        self.data_fingerprint.zero_()
        self.reservoir = self.stream_iterate = None

    def allocate_stream_buffers(self, state: dict[str, Tensor], prefix: str) -> None:
        """Prepare to load `state`, whose keys under `prefix` may include `stream_iterate`."""
        stored = state.get(f"{prefix}stream_iterate")
        self.stream_iterate = None if stored is None else next(self.parameters()).new_zeros(stored.shape)
        self.reservoir = None

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if f"{prefix}fitted" in state:  # a partial state dict leaves the stream unchanged
            self.allocate_stream_buffers(state, prefix)
        super()._load_from_state_dict(state, prefix, *arguments)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "reservoir"}
