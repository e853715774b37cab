"""Kernels whose results depend on their inputs alone."""

import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch.utils import deterministic

from trainer_core.model.kernels.cpu_products import prefers_onednn


@contextmanager
def deterministic_kernels(device: torch.device) -> Iterator[None]:
    with ExitStack() as undo:
        before = torch.get_deterministic_debug_mode()
        undo.callback(torch.set_deterministic_debug_mode, before)
        undo.callback(setattr, deterministic, "fill_uninitialized_memory", deterministic.fill_uninitialized_memory)  # type: ignore[attr-defined]
        torch.set_deterministic_debug_mode("error")
        deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        if device.type == "cpu":  # sums and matrix products round differently for each thread count
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


def machine(device: torch.device) -> dict[str, str]:
    """Returns the processor and the torch build, on which an exact run's results depend besides its recipe."""
    build = f"{torch.__version__} ({torch.version.git_version[:8]})"
    if device.type == "cuda":
        return {"processor": torch.cuda.get_device_name(device), "torch build": f"{build}, CUDA {torch.version.cuda}"}
    about = Path("/proc/cpuinfo").read_text()
    named = (re.search(rf"^{key}\s*: (.*)", about, re.M) for key in ("vendor_id", "cpu family", "model", "CPU part"))
    parts = [platform.machine(), *(found[1] for found in named if found), torch.backends.cpu.get_cpu_capability()]
    return {"processor": " ".join([*parts, "oneDNN"] if prefers_onednn() else parts), "torch build": build}
