"""A tensor is on the stand-in if its storage is marked. One mode answers Python, and another follows the operators."""

import threading

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.harness.shadow.log import log, note_fault, note_fp32_product, note_wait

GPU, CPU, aten = torch.device("cuda", 0), torch.device("cpu"), torch.ops.aten
host_groups = set()
_ANSWERS = {"device": GPU, "is_cuda": True, "is_cpu": False}
_READ_VALUES = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2, aten.bincount}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_PLAIN = {int, float, bool, type(None), torch.dtype}
_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten._grouped_mm: 0, aten.addmm: 1, aten.baddbmm: 1}  # the left factor's place
_LARGE_SIDE = 16
_COPIES = {aten.copy_, aten._foreach_copy_}


class _Call(threading.local):
    on_device = True
    """Where new tensors go. Those that C++ makes outside any call, as autograd and DDP do, are gradients."""
    moving = False


_call = _Call()


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor, "_local_tensor", tensor).untyped_storage()


def is_on_device(tensor):
    return getattr(_storage(tensor), "on_stand_in", False)


def place(tensor, on_device=True):
    if (storage := _storage(tensor)).device == CPU:
        storage.on_stand_in = on_device


def tensors_in(values):
    """pytree's walk would take most of the tests' time."""
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, list | tuple | dict):
        members = values.values() if isinstance(values, dict) else values
        return [tensor for member in members if type(member) not in _PLAIN for tensor in tensors_in(member)]
    return []


def _kind_of(device):
    return "cuda" if isinstance(device, int) else str(device).partition(":")[0]


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            return _attribute(function, args)
        if name in ("to", "cuda", "cpu") and isinstance(args[0], torch.Tensor):
            return _moved(name, *args, **kwargs)
        if name == "_parse_to":
            return function(*args, **kwargs)
        on_device = any(map(is_on_device, tensors_in((args, kwargs))))
        if on_device and name == "storage_type":
            return getattr(torch.cuda, function(*args).__name__)
        if on_device and name == "numpy":
            note_fault("numpy() of a device tensor")
        if on_device and name == "tolist":
            note_wait()
        if kwargs.pop("pin_memory", False) and _kind_of(kwargs.get("device")) == "cuda":
            note_fault("pinned memory on the device")
        if (device := kwargs.get("device")) is not None:
            on_device = _kind_of(device) == "cuda"
            kwargs["device"] = CPU if on_device else device
        from_python = name in ("tensor", "as_tensor", "new_tensor") and not tensors_in(args[-1])
        if on_device and name == "histc":  # only a GPU takes integers
            return _run(True, False, function, args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        result = _run(on_device, device is not None, function, *args, **kwargs)
        if from_python:
            place(result, on_device)
            if on_device and result.numel():
                note_wait()
        return result


def _attribute(function, args):
    name = getattr(function.__self__, "__name__", "")
    if name in _ANSWERS and is_on_device(args[0]):
        return _ANSWERS[name]
    if name == "grad" and len(args) > 1 and args[1] is not None and is_on_device(args[0]) != is_on_device(args[1]):
        note_fault("a gradient on another device than its weight")
    return function(*args)


def _moved(name, tensor, *args, copy=False, **kwargs):
    if name != "to":
        args, kwargs = (name,), {key: value for key, value in kwargs.items() if key != "device"}
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    on_device = is_on_device(tensor) if device is None else device.type == "cuda"
    if args and isinstance(args[0], torch.Tensor):
        on_device = is_on_device(args[0])
    crosses = on_device != is_on_device(tensor) and not tensor.is_meta and _kind_of(device) != "meta"
    if crosses and not non_blocking and tensor.numel():
        note_wait()
    settings = {"copy": copy or crosses, "memory_format": memory_format or torch.preserve_format}
    return _run(on_device, True, tensor.to, CPU if on_device else device, dtype, **settings)


def _run(on_device, moving, function, /, *args, **kwargs):
    earlier = _call.on_device, _call.moving
    _call.on_device, _call.moving = on_device, moving
    try:
        return function(*args, **kwargs)
    finally:
        _call.on_device, _call.moving = earlier


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # its wrapper doubles the cost of an operator

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        given = tensors_in((args, kwargs))
        with torch._C.DisableTorchFunction():
            if any(_storage(tensor).device != CPU for tensor in given) and not _call.moving:
                return operator(*args, **kwargs)
            on_device = [is_on_device(tensor) for tensor in given]
            if operator.namespace == "c10d":
                _check_collective(operator, args, given, on_device)
            elif any(on_device):
                _check(operator.overloadpacket, args, kwargs, given, on_device)
            result = self.run(operator, args, kwargs)
            known = {_storage(tensor)._cdata for tensor in given}
            for made in tensors_in(result) if operator.overloadpacket is not aten.set_ else ():
                if _storage(made)._cdata not in known:
                    place(made, _call.on_device if _call.moving or not given else any(on_device))
        return result

    def run(self, operator, args, kwargs):
        return operator(*args, **kwargs)


def _check(operator, args, kwargs, given, on_device):
    log.kernels[operator.__name__] += 1
    if operator in _PRODUCTS:
        left, right = args[_PRODUCTS[operator] :][:2]
        if left.dtype == torch.float32 and min(*left.shape[-2:], right.shape[-1]) >= _LARGE_SIDE:
            note_fp32_product()
    on_host = [tensor for tensor, there in zip(given, on_device, strict=True) if not there]
    if operator in _COPIES:
        if on_host and given[0].numel() and not (args[2] if len(args) > 2 else kwargs.get("non_blocking")):
            note_wait()
    elif operator in _INDEXING and on_device[0]:
        if any(index.dtype == torch.bool or not is_on_device(index) for index in tensors_in(args[1])):
            note_wait()
    elif operator in _READ_VALUES:
        note_wait()
    # A number on the host may be read by a kernel, but not written, and not by a fused optimizer.
    elif operator is not aten.set_ and any(tensor.ndim or "_fused" in operator.__name__ for tensor in on_host):
        note_fault(f"{operator} on tensors of both the host and the device")
    elif operator is not aten.set_ and operator.__name__.endswith("_") and not on_device[0]:
        note_fault(f"{operator} from the device into a tensor of the host")


def _check_collective(operator, args, given, on_device):
    group = dist.ProcessGroup.unbox(next(value for value in args if isinstance(value, torch.ScriptObject)))
    name = operator.overloadpacket.__name__
    if group.group_name in host_groups:
        if any(on_device):
            note_wait()
    elif name == "barrier":
        note_wait()
    elif not all(on_device):
        note_fault(f"{name} of a host tensor over the devices' group")
    else:
        log.collectives[name, str(given[0].dtype)] += 1
