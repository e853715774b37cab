"""What each rank holds, by engine and rank count: python -m benchmarks.engines"""

import ctypes
import gc
import tempfile

import psutil
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.ranks import LAYOUTS, on_ranks
from trainer_core import Recipe
from trainer_core.launch.memory import peak_memory, reset_peak_memory
from trainer_core.parallel.world import World
from trainer_core.startup.loading import load_engine
from trainer_core.startup.setup import Setup


class _MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def allocated(device: torch.device) -> int:
    """Asked of the allocator, so that buffers which an engine hides are counted too."""
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_allocated()
    query = ctypes.CDLL(None).mallinfo2
    query.restype = _MallocInfo
    info = query()
    return int(info.field4 + info.field7)  # mapped blocks, and the heap in use


def measure(setup: Setup, world: World) -> dict[str, float]:
    ids = torch.zeros(1, 4, dtype=torch.long, device=world.device)
    resident = psutil.Process().memory_info().rss if world.device.type == "cpu" else 0
    start = allocated(world.device)
    reset_peak_memory()
    engine, world = load_engine(setup.backend, setup.blueprint, setup.spec, world, None)
    figures = {"loading": peak_memory(world.device) - resident, "loaded": allocated(world.device) - start}
    for step in (1, 2):
        engine.accumulate(lambda model: model(ids, use_cache=False).logits.float().mean(), last=True)
        figures["after backward"] = allocated(world.device) - start
        if step == 1:
            engine.step(1e-4)
            figures["after update"] = allocated(world.device) - start
    figures["optimizer"] = sum(part.tensor.nbytes for part in engine.state() if part.kind != "weight")
    return figures


def main() -> None:
    from benchmarks.engines import measure  # by its importable name

    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 16, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1024, **sizes))
    whole = model.num_parameters() * 4
    columns = ("loading", "loaded", "after update", "after backward", "optimizer")
    print(f"The fullest rank, in units of the fp32 model ({whole / 2**20:.0f} MiB), on 1 / 2 / 4 ranks")
    print(f"| Layout | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        base = {"task": "pretrain", "model": {"path": folder}, "data": {"train": "-"}}
        base["train"] = {"steps": 2, "precision": "fp32"}
        for name in [*LAYOUTS, "pytorch tensor-parallel"]:
            found = []
            for ranks in (count for count in (1, 2, 4) if count <= (torch.cuda.device_count() or 4)):
                keys = LAYOUTS.get(name, {"backends": {"pytorch": {"tensor_parallel": ranks}}})
                found.append(on_ranks(Recipe.load(base | keys), ranks, measure))
            cells = (" / ".join(f"{figures[column] / whole:.2f}" for figures in found) for column in columns)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
