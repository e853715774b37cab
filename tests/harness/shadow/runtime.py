"""`torch.cuda`, NCCL and autocast for the stand-in. It changes the process for good, so use one of its own."""

import os
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.harness.shadow import graphs, kernels, log, tensors
from tests.harness.shadow.tensors import Functions, Operators

card = SimpleNamespace(
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    name="NVIDIA H100",
    major=9,
    minor=0,
    total_memory=80 << 30,
    uuid=None,
    gcnArchName="",
)


def _nothing(*args, **kwargs):
    return None


class Event:
    def __init__(self, *args, **kwargs):
        self._recorded_at = None

    def record(self, stream=None):
        self._recorded_at = log.drains

    def synchronize(self):
        if self._recorded_at == log.drains:  # or else the host has since waited for later work
            log.note_wait(drained=False)
        self._recorded_at = None

    def query(self):
        return True

    wait = _nothing


class Stream:
    device, cuda_stream = tensors.GPU, 0

    def record_event(self, event=None):
        (event := event or Event()).record()
        return event

    def synchronize(self):
        log.note_wait()

    def __enter__(self):
        return self

    __init__ = __exit__ = wait_event = wait_stream = _nothing


def _storage_class(name):
    def make(_cls, size):
        storage = getattr(torch, name)(size)
        storage._untyped_storage.on_stand_in = True
        return storage

    return type(name, (), {"__new__": make})


def _pinned(tensor, *args, **kwargs):
    if tensors.is_on_device(tensor):
        log.note_fault("pin_memory() of a device tensor")
    return tensor.clone()


def _patch_cuda():
    stream = Stream()
    answers = {"current_stream": stream, "default_stream": stream, "current_device": 0, "device_count": 1}
    answers |= {"get_device_name": card.name, "get_device_capability": (9, 0), "get_device_properties": card}
    answers |= dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0)
    answers |= dict.fromkeys(("set_device", "manual_seed", "manual_seed_all", "empty_cache", "set_stream"))
    answers |= {"reset_peak_memory_stats": None, "memory_stats": {}, "mem_get_info": (card.total_memory,) * 2}
    answers |= {"stream": nullcontext(), "device": nullcontext(), "is_bf16_supported": True}
    answers["is_available"] = False  # or libraries would ask the driver
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.Stream, torch.cuda.Event, torch.cuda.synchronize = Stream, Event, lambda *_: log.note_wait()
    torch.Stream, torch.accelerator.current_stream = Stream, lambda *_: stream
    torch.cuda.CUDAGraph, torch.cuda.graph = graphs.Graph, graphs.capturing
    for kind in ("Half", "BFloat16", "Float"):
        setattr(torch.cuda, f"{kind}Storage", _storage_class(f"{kind}Storage"))
    for name in ("range_push", "range_pop"):
        setattr(torch.cuda.nvtx, name, _nothing)
    torch.Tensor.pin_memory, torch.Tensor.record_stream = _pinned, _nothing


def _unseen(function):
    def unseen(*args):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return function(*args)

    return unseen


def _patch_groups():
    start, new_group = dist.init_process_group, dist.new_group

    def noting_host_groups(*args, **kwargs):
        group = new_group(*args, **kwargs)
        if kwargs.get("backend") == "gloo":
            tensors.host_groups.add(group.group_name)
        return group

    dist.init_process_group = lambda backend, **settings: start({"nccl": "gloo"}[backend], **settings)
    dist.new_group = noting_host_groups
    dist.get_backend = lambda group=None: "nccl"  # told of gloo, DeepSpeed would send through the host
    dist.Work.wait = _unseen(dist.Work.wait)  # gloo copies its results here
    dist.distributed_c10d._get_object_coll_device = lambda *_: "cuda"


def _patch_autocast():
    start = torch.autocast.__init__
    torch.autocast.__init__ = wraps(start)(
        lambda self, device_type, *args, **kwargs: start(self, "cpu", *args, **kwargs)
    )
    for name in ("is_autocast_enabled", "get_autocast_dtype", "set_autocast_enabled", "set_autocast_dtype"):
        setattr(torch, name, partial(lambda call, device_type=None, *value: call("cpu", *value), getattr(torch, name)))


def _patch_autograd():
    run = torch.autograd._engine_run_backward

    def run_answering(*args, **kwargs):
        with Functions():  # it was left for the call that got here
            return run(*args, **kwargs)

    torch.autograd._engine_run_backward = run_answering


def install():
    """Each rank sees one GPU of its own, as under a scheduler."""
    os.environ["DS_ACCELERATOR"] = "cuda"
    # Before torch is changed, since they read its types as they load.
    import deepspeed.runtime.zero.muon.muon_optimizer
    import torch.distributed.fsdp  # noqa: F401
    import torchmetrics  # noqa: F401
    import transformers.modeling_layers  # noqa: F401

    import trainer_core.train.rank  # noqa: F401
    from trainer_core.model.weights import source
    from trainer_core.startup import devices

    source.ahead = iter  # the stand-in exists in one thread only, and weights are quantised on it as they are read
    devices.gpu_count = lambda: 1
    accelerator = deepspeed.accelerator.get_accelerator()
    assert accelerator.device_name() == "cuda", "DeepSpeed was imported before the stand-in"
    for question in ("is_available", "is_fp16_supported", "is_bf16_supported"):
        setattr(accelerator, question, lambda: True)
    for patch in (_patch_cuda, _patch_groups, _patch_autocast, _patch_autograd, kernels.register):
        patch()


@contextmanager
def on_the_stand_in(operators=Operators):
    with Functions(), operators() as following:
        yield following
