"""How much memory this rank has needed."""

import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from trainer_core.errors import OutOfMemory


def peak_memory(device: torch.device) -> int:
    """Return the peak memory in bytes: that of tensors on a GPU, and that of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # getrusage would also count what the parent process held.
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise OutOfMemory(
            f"out of memory ({str(error).partition('. If reserved')[0]}).\nWithout changing the losses, lower "
            "train.micro_batch, set model.activation_checkpointing=true or model.offload_activations=true, "
            "or shard over more devices; "
            "`trainer plan` compares the layouts"
        ) from None


def reset_peak_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
