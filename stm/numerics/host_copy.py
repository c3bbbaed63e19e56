"""Reads of a device's results that do not wait for work enqueued later."""

import torch
from torch import Tensor


class HostCopy:
    """An asynchronous copy of `tensor` to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._event = tensor, None
        if tensor.is_cuda:
            self._tensor = tensor.to("cpu", non_blocking=True)
            self._event = torch.cuda.current_stream(tensor.device).record_event()

    def get_result(self) -> Tensor:
        if self._event is not None:
            self._event.synchronize()
        return self._tensor.cpu()
