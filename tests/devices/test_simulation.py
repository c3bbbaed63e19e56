"""The simulated devices reject what real ones do. With a GPU, the same tests run on it."""

import pytest
import torch

INVALID_CALLS = {
    "operands": lambda x: x + torch.ones(3),
    "product": lambda x: torch.ones(3, 3) @ x,
    "target": lambda x: torch.zeros(()).add_(x[0]),
    "indices": lambda x: torch.ones(3)[x.long()],
    "stack": lambda x: torch.stack([x[0], torch.ones(())]),
    "generator": lambda x: x.normal_(generator=torch.Generator()),
    "numpy": lambda x: x.numpy(),
}


def run_invalid_call(device, name):
    INVALID_CALLS[name](torch.ones(3, device=device))


@pytest.mark.parametrize("name", INVALID_CALLS)
def test_mixed_devices_raise(run_once, name):
    with pytest.raises((RuntimeError, TypeError), match="device|cuda|sim:0|numpy"):
        run_once(run_invalid_call, name)


def use_host_indices_and_scalars(device):
    x = torch.arange(3.0, device=device)
    return x[torch.tensor([2, 1])] * torch.tensor(2.0)


def test_indices_and_scalars_may_be_on_the_host(run_once):
    assert run_once(use_host_indices_and_scalars).tolist() == [4, 2]


def create_float64_tensor(device):
    return torch.ones(1, device=device).double()


def test_only_cuda_like_device_supports_float64(simulate):
    assert simulate("like-cuda", create_float64_tensor).dtype == torch.float64
    with pytest.raises(TypeError, match="float64"):
        simulate("without-float64", create_float64_tensor)
