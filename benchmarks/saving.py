"""What a checkpoint of SmolLM2-135M costs: python -m benchmarks.saving"""

import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import torch

from benchmarks.ranks import LAYOUTS, on_ranks
from trainer_core import Recipe
from trainer_core.launch.memory import peak_memory, reset_peak_memory
from trainer_core.parallel.world import World
from trainer_core.plugins.callback import Trainer
from trainer_core.plugins.progress import Progress
from trainer_core.run.checkpoints.finding import find_fault
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.checkpoints.reader import CheckpointReader
from trainer_core.run.history import History
from trainer_core.run.plan import Plan
from trainer_core.run.run_writer import RunWriter
from trainer_core.startup.loading import load_engine
from trainer_core.startup.setup import Setup
from trainer_core.train.reporter import Reporter
from trainer_core.train.saver import Saver


def measure(setup: Setup, world: World) -> dict[str, float]:
    engine, world = load_engine(setup.backend, setup.blueprint, setup.spec, world, None)
    ids = torch.zeros(1, 4, dtype=torch.long, device=world.device)
    engine.accumulate(lambda model: model(ids, use_cache=False).logits.float().mean(), last=True)
    engine.step(1e-4)
    folder, process = RunWriter(Path(setup.recipe.run_dir)), psutil.Process()
    described = {"plan": Plan(), "history": History(), "recipe": setup.recipe.model_dump(mode="json"), "layout": {}}
    silent = Reporter(setup.recipe, setup.registry, False, ExitStack())
    trainer = Trainer(
        task=setup.task,
        world=world,
        engine=engine,
        model=setup.model,
        trained=setup.blueprint.trained,
        progress=Progress(),
        total_steps=3,
        folder=folder.local,
        notice=print,
    )
    saver = Saver(trainer, setup, folder, lambda step: described, {}, silent)
    resident, held, blocking = process.memory_info().rss, [], []
    reset_peak_memory()
    for step in (1, 2, 3):
        world.barrier()
        start = time.perf_counter()
        saver.save(Progress(step=step))
        held.append(time.perf_counter() - start)
        saver.wait()
        blocking.append(time.perf_counter() - start)
    figures = {"held": statistics.median(held), "blocking": statistics.median(blocking)}
    figures["memory"] = peak_memory(torch.device("cpu")) - resident
    manifest = Manifest.read(folder.checkpoint(3))
    figures["written"] = manifest.files[f"rank-{world.rank:05d}.safetensors"]["bytes"]
    before = process.io_counters().read_chars
    assert find_fault(manifest.folder, world) is None
    figures["verified"], before = process.io_counters().read_chars - before, process.io_counters().read_chars
    reader = CheckpointReader(manifest)
    for part in engine.state():
        reader.read(part.name, part.kind, part.region)
    return figures | {"read": process.io_counters().read_chars - before}


def main() -> None:
    from benchmarks.saving import measure  # by its importable name

    base = {"task": "pretrain", "model": {"path": "HuggingFaceTB/SmolLM2-135M"}, "data": {"train": "-"}}
    base |= {"train": {"steps": 3, "precision": "fp32"}, "checkpoint": {"keep": 1}}
    print("| Layout | Held up | Blocking save | Share | Added memory | Written | Read to verify | Read to load |")
    print("|---" * 8 + "|")
    for name, ranks in (("bmtrain ZeRO-3", 1), ("bmtrain ZeRO-3", 2), ("bmtrain ZeRO-3", 4), ("pytorch ddp", 2)):
        if ranks > (torch.cuda.device_count() or 4):
            continue
        with tempfile.TemporaryDirectory(dir=".") as folder:
            found = on_ranks(Recipe.load(base | LAYOUTS[name] | {"run_dir": folder}), ranks, measure)
        times = f"{found['held']:.2f} s | {found['blocking']:.2f} s | {found['held'] / found['blocking']:.2f}"
        sizes = " | ".join(f"{found[key] / 2**20:,.0f} MiB" for key in ("memory", "written", "verified", "read"))
        print(f"| {name} on {ranks} | {times} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
