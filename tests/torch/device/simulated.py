"""A simulated accelerator, `sim`, with real values. Importing this module installs it for good.

Its tensors are plain tensors in the CPU's memory, which torch believes to be on another device. A
kernel gives its arguments the CPU's label, runs the CPU's kernel, and labels the results again.

As on CUDA, mixing devices raises, `.numpy()` raises, there are autocast and a variable-length flash
kernel, and `set_sync_debug_mode("warn")` gives a warning each time that the host would wait.
Unlike on CUDA, an exception in a backward pass can abort the process.

`python -m tests.torch.device.simulated MODULE ARGUMENTS...` runs a module with this device.
"""

import ctypes
import runpy
import sys
import warnings
from functools import partial

import torch
from torch.utils import dlpack
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from transformers.integrations import hub_kernels

from arrowpack.torch import internals
from arrowpack.torch.engine import host
from tests.torch import stand_ins

aten = torch.ops.aten
CPU = torch.device("cpu")


class Module:
    """`torch.sim`. Its two devices share the CPU's random state."""

    warns_of_waits = False

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 2

    def current_device(self):
        return 0

    def get_device_name(self, device=None):
        return "A simulated device"

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def set_sync_debug_mode(self, mode):
        self.warns_of_waits = mode == "warn"

    def _do_nothing(self, *_):
        pass

    manual_seed_all = set_device = synchronize = empty_cache = _do_nothing


def wait():
    if torch.sim.warns_of_waits:
        warnings.warn("called a synchronizing operation", stacklevel=2)


# Labels


class DLTensor(ctypes.Structure):
    """The start of DLPack's description of a tensor."""

    _fields_ = (("data", ctypes.c_void_p), ("type", ctypes.c_int32), ("index", ctypes.c_int32))


DL_TYPES = {"cpu": 1, "sim": 12}
address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def labelled(tensor, device):
    """The same memory, as a tensor on that device."""
    capsule = dlpack.to_dlpack(tensor)
    description = DLTensor.from_address(address_in(capsule, b"dltensor"))
    description.type = DL_TYPES[device.type]
    description.index = device.index or 0
    return dlpack.from_dlpack(capsule)


def each_tensor(function, value):
    if isinstance(value, list | tuple):
        return type(value)(each_tensor(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


# Kernels

INDEXING = {aten.index, aten._index_put_impl_}
WAITING = {
    *(aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount),
    *(aten._unique, aten._unique2, aten.unique_consecutive, aten.unique_dim),
}
"""The host needs their result, or its size."""


def device_of(operator, args, kwargs):
    """The one device of all arguments. As on CUDA, a scalar or an index may be on the CPU."""
    devices = set()

    def add(tensor):
        if tensor.ndim or not tensor.is_cpu:
            devices.add(tensor.device)

    if operator.overloadpacket in INDEXING:
        indices = [index for index in args[1] if index is not None and not index.is_cpu]
        args = args[0], indices, *args[2:]
    each_tensor(add, [*args, *kwargs.values()])
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"{operator} expected all tensors on the same device, not on {found}")
    return kwargs.get("device") or devices.pop()


def makes_host_wait(operator, args, kwargs):
    if operator.overloadpacket in INDEXING:
        indices = [index for index in args[1] if index is not None]
        is_fill = len(args) > 2 and len(indices) == 1 and args[2].is_cpu  # becomes `masked_fill_`
        return any(index.is_cpu or (index.dtype == torch.bool and not is_fill) for index in indices)
    if operator is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return operator.overloadpacket in WAITING


def with_tensors(operator, args):
    """torch turns a wrapped scalar into a Python number, which few operators take back."""
    if torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__):
        return args
    found = list(args)
    for place, (value, declared) in enumerate(zip(args, operator._schema.arguments, strict=False)):
        if isinstance(value, int | float) and isinstance(declared.type, torch.TensorType):
            like = next(other for other in reversed(args) if torch.is_tensor(other))
            found[place] = torch.tensor(value, dtype=torch.result_type(like, value), device=CPU)
    return found


def run(operator, cpu_kernel, *args, **kwargs):
    device = device_of(operator, args, kwargs)
    if torch.sim.warns_of_waits and makes_host_wait(operator, args, kwargs):
        wait()
    originals = {}

    def for_cpu(tensor):
        if tensor.is_cpu:
            return tensor
        if tensor.numel():
            alias = labelled(tensor, CPU)
        else:  # an output that the kernel may resize
            alias = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
        originals[id(alias)] = tensor
        return alias

    def for_device(result):
        original = originals.get(id(result))
        if original is None:
            return labelled(result, device)
        if original.shape != result.shape:
            original.data = labelled(result, device)
        return original

    args = with_tensors(operator, each_tensor(for_cpu, args))
    kwargs = {name: each_tensor(for_cpu, value) for name, value in kwargs.items()}
    if "device" in kwargs:
        kwargs["device"] = CPU
    return each_tensor(for_device, cpu_kernel(*args, **kwargs))


def copy(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu and not non_blocking:
        wait()
    labelled(target, CPU).copy_(labelled(source, CPU))
    return target


def resize(tensor, size, memory_format=None):
    if tensor.shape != torch.Size(size):
        assert not tensor.numel(), "only an empty tensor can be resized"
        tensor.data = tensor.new_empty(size)
    return tensor


def histogram(values, *args):
    """CUDA's takes integers too."""
    return torch.histc(values.float(), *args).to(values.dtype)


def flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, _debug, **options):
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1, "the last axis must be contiguous"
    state = torch.get_rng_state()
    output = flash(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, **options)
    sums = torch.empty(q.shape[1], len(q), device=CPU)
    return output, sums, state, sums.new_empty(()), q.new_empty(0)


def flash_backward(gradient, q, k, v, _output, _sums, *rest, **options):
    *arguments, state, _unused = rest
    with torch.random.fork_rng([]), internals.autograd_in_operator():
        torch.set_rng_state(state)
        rows = [row.requires_grad_() for row in (q, k, v)]
        return torch.autograd.grad(flash(*rows, *arguments, **options), rows, gradient)


def flash(*args, scale=None, window_size_left=None, window_size_right=None):
    window = {"window_size_left": window_size_left, "window_size_right": window_size_right}
    with torch.device(CPU):
        return stand_ins.varlen(*args, return_debug_mask=False, scale=scale, **window)


OWN_KERNELS = {
    aten.histc.default: histogram,
    aten._flash_attention_forward.default: flash_forward,
    aten._flash_attention_backward.default: flash_backward,
}
WHOLE = aten.convolution.default, aten.convolution_backward.default, aten._grouped_mm.default
"""torch would split these into operators that the CPU lacks."""
NO_VALUES = {aten.set_, aten.is_set_to}
"""Like views, they read only the description of a tensor."""


def cpu_operators():
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace == "aten":
            yield getattr(getattr(aten, packet), overload or "default")


def kernels():
    found = {}
    for operator in (*cpu_operators(), *WHOLE, *OWN_KERNELS):
        if operator.is_view or operator.overloadpacket in NO_VALUES:
            keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
            found[operator] = partial(operator.redispatch, keys)
        else:
            found[operator] = partial(run, operator, OWN_KERNELS.get(operator, operator))
    found[aten._copy_from.default] = copy
    found[aten.resize_.default] = resize
    # Otherwise `model.to` would make new parameters, and so untie the tied ones.
    found[aten._has_compatible_shallow_copy_type.default] = lambda *_: True
    return found


# Autocast, with the commonest operators of CUDA's two lists

IN_HALF = (
    *(aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.einsum),
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.scaled_dot_product_attention),
)
IN_FLOAT32 = (
    *(aten.softmax.int, aten.log_softmax.int, aten.layer_norm.default, aten.pow.Tensor_Scalar),
    *(aten.exp.default, aten.log.default, aten.rsqrt.default, aten.softplus.default),
)


def autocast(operator, *args, **kwargs):
    dtype = torch.float32 if operator in IN_FLOAT32 else torch.get_autocast_dtype("sim")

    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() and not tensor.is_cpu else tensor

    with torch.autocast("sim", enabled=False):
        return operator(*each_tensor(cast, args), **kwargs)


# Installing


def from_pinned_memory(send):
    """On CUDA this copy makes no wait. torch has no pinned memory for a device like ours."""

    def without_waiting(arrays, device):
        on_host = send(arrays, CPU)
        return {name: part.to(device, non_blocking=True) for name, part in on_host.items()}

    return without_waiting


def install():
    """torch removes the kernels when the returned libraries are freed."""
    _setup_privateuseone_for_python_backend("sim", Module())
    torch.accelerator.empty_cache = torch.sim.empty_cache
    operators = torch.library.Library("aten", "IMPL")
    for operator, kernel in kernels().items():
        operators.impl(operator, kernel, "PrivateUse1")
    for operator in (*(packet.default for packet in IN_HALF), *IN_FLOAT32):
        operators.impl(operator, partial(autocast, operator), "AutocastPrivateUse1")
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

    internals.attention._is_ampere = lambda device: device.type == "sim"
    host.in_one_copy = from_pinned_memory(host.in_one_copy)
    hub_kernels.get_device_type = lambda _: "cpu"  # it refuses a device that it doesn't know
    return operators, others


LIBRARIES = install()

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
