"""Two simulated devices. Their tensors wrap real ones on the CPU, and follow CUDA's rules.

Operands and generators must be on one device, except for scalars and indices. NumPy cannot read the tensors.
`LIKE_CUDA` rounds products to TF32 wherever torch's settings allow it, and `WITHOUT_FLOAT64` rejects float64,
as MPS does.

Importing this module permanently makes them torch's accelerator, so it needs its own process.
"""

from functools import partial

import torch
from torch import Tensor
from torch.utils import backend_registration

aten, CPU = torch.ops.aten, torch.device("cpu")


class _Backend(backend_registration._DummyBackendModule):
    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("sim", _Backend())
torch.autograd.set_multithreading_enabled(False)  # there are no threads for these devices
torch.__future__.set_overwrite_module_params_on_conversion(True)  # assigning `.data` would lose the wrapper
torch.accelerator.device_count = _Backend().device_count

LIKE_CUDA, WITHOUT_FLOAT64 = torch.device("sim", 0), torch.device("sim", 1)

_COPIES = {"copy_", "_to_copy"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_MATRIX_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}  # indices of the factors
# CUDA accepts a CPU scalar in elementwise operators, but not in these.
_WITHOUT_HOST_SCALARS = {"stack", "cat", "clamp", "clamp_", "clamp_min", "clamp_max", "addcdiv", "addcmul"}
_WITHOUT_HOST_SCALARS |= {"addcmul_", "hypot", "lerp_", "searchsorted", "index_select", "gather"}


class SimulatedTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real, device):
        if device == WITHOUT_FLOAT64 and real.dtype in (torch.float64, torch.complex128):
            raise TypeError(f"{device} has no {real.dtype}")
        self = Tensor._make_wrapper_subclass(
            cls, real.shape, real.stride(), real.storage_offset(), dtype=real.dtype, device=device
        )
        torch._C._set_conj(self, real.is_conj())
        torch._C._set_neg(self, real.is_neg())
        self.host_tensor = real
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run_operator(operator, *args, **(kwargs or {}))

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data, **options):
        return torch.tensor(data, **{"dtype": self.dtype, "device": self.device, **options})

    def __repr__(self):
        return f"{self.host_tensor} on {self.device}"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __deepcopy__(self, memo):
        clone = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(clone, self.requires_grad) if is_parameter else clone


class Generator(torch.Generator):
    """Replaces `torch.Generator`, which cannot be created for these devices."""

    devices = {}

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.devices[self._cdata] = _add_device_index(torch.device(device))

    @property
    def device(self):
        return self.devices[self._cdata]


def _add_device_index(device):
    return LIKE_CUDA if device.type == "sim" and device.index is None else device


def _map_nested(function, value):
    if isinstance(value, list | tuple):
        return (
            [_map_nested(function, item) for item in value]
            if isinstance(value, list)
            else tuple(_map_nested(function, item) for item in value)
        )
    return function(value)


def _run_operator(operator, *args, **kwargs):
    name, tensors, generators = operator.overloadpacket.__name__, [], []

    def unwrap_value(value):
        if isinstance(value, Tensor):
            tensors.append(value)
            return getattr(value, "host_tensor", value)
        if isinstance(value, torch._C.Generator):
            generators.append(value)
        return CPU if isinstance(value, torch.device) else value

    real_args = _map_nested(unwrap_value, list(args))
    real_kwargs = {key: _map_nested(unwrap_value, value) for key, value in kwargs.items()}
    device = _add_device_index(kwargs.get("device") or next(t.device for t in tensors if t.device != CPU))
    if name not in _COPIES and "device" not in kwargs:
        _check_operands(operator, name, args, tensors, device)
    if any(Generator.devices.get(generator._cdata, CPU).type != device.type for generator in generators):
        raise RuntimeError(f"{operator} on {device} got the generator of another device")
    if name == "_to_copy" and args[0].device == WITHOUT_FLOAT64 and kwargs.get("dtype") == torch.float64:
        raise TypeError(f"{WITHOUT_FLOAT64} cannot convert to float64, even in a copy to the host")
    for index in _find_tf32_operands(name, args) if device == LIKE_CUDA else ():
        real_args[index] = _round_to_tf32(real_args[index])
    result = operator(*real_args, **real_kwargs)
    mutated = {id(getattr(t, "host_tensor", t)): t for t in tensors} if operator._schema.is_mutable else {}

    def wrap_value(value):
        if id(value) in mutated:
            return _update_layout(mutated[id(value)], value)
        if not isinstance(value, Tensor) or device == CPU:
            return value
        if operator.is_view:  # which is an inference tensor only if its base is
            with torch.inference_mode(args[0].is_inference()):
                return SimulatedTensor(value, device)
        return SimulatedTensor(value, device)

    return _map_nested(wrap_value, result)


def _check_operands(operator, name, args, tensors, device):
    foreign_tensors = [t for t in tensors if t.device != device]
    if name in _INDEXING:
        foreign_tensors = [t for t in foreign_tensors if not any(t is index for index in args[1])]
    for foreign in foreign_tensors:
        is_target = foreign is args[0] and (operator._schema.is_mutable or name in _INDEXING)
        if foreign.ndim or foreign.device != CPU or is_target or name in _WITHOUT_HOST_SCALARS:
            raise RuntimeError(f"{operator} got tensors on both {device} and {foreign.device}")


def _find_tf32_operands(name, args):
    if name in _MATRIX_PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return _MATRIX_PRODUCTS[name]
    uses_cudnn = name == "convolution" and args[-1] == 1  # torch has its own kernels for one channel a group
    return (0, 1) if uses_cudnn and torch.backends.cudnn.conv.fp32_precision == "tf32" else ()


def _round_to_tf32(x):
    """Round float32 to ten mantissa bits."""
    return ((x.view(torch.int32) + 2**12) & -(2**13)).view(x.dtype) if x.dtype == torch.float32 else x


def _update_layout(tensor, real):
    """Follow an operator that may have changed the shape or strides of `real` in place."""
    if (tensor.shape, tensor.stride()) != (real.shape, real.stride()):
        with torch._C._DisableTorchDispatch():
            tensor.data = SimulatedTensor(real, tensor.device)
    return tensor


def _copy_from(source, target, non_blocking=False):
    """For `torch.tensor`, which bypasses `SimulatedTensor.__torch_dispatch__`."""
    return _run_operator(aten.copy_.default, target, source)


torch.Generator = Generator
_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("_copy_from", _copy_from, "PrivateUse1")
for _factory in (aten.empty.memory_format, aten.empty_strided.default, aten.triu_indices.default):
    _kernels.impl(_factory, partial(_run_operator, _factory), "PrivateUse1")
