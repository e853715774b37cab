"""What Muon's update adds to a sharded step of 32 x 1,024 tokens: python -m benchmarks.muon"""

import argparse
import statistics
import time

import torch

from benchmarks.ranks import LAYOUTS, on_ranks
from benchmarks.speed import llama, pretraining
from trainer_core import Recipe
from trainer_core.parallel.world import World
from trainer_core.startup.loading import chosen_kernels, load_engine
from trainer_core.startup.setup import Setup

ROWS, LENGTH, AT_ONCE, STEPS = 32, 1024, 4, 3
SHARDED = ("pytorch fsdp", "bmtrain ZeRO-3", "deepspeed ZeRO-3")


def now(world: World) -> float:
    """On a CPU, the process's own time, with that of its threads for collectives: other programs do not count."""
    if world.device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def measure(setup: Setup, world: World) -> dict[str, float]:
    """Seconds for the passes and for the whole update, which includes clipping and AdamW's part."""
    ids = torch.randint(256, (AT_ONCE, LENGTH), device=world.device)
    passes, updates = [], []
    with chosen_kernels(world.device, setup.spec):
        engine, world = load_engine(setup.backend, setup.blueprint, setup.spec, world, None)
        for count in (1, *[max(ROWS // AT_ONCE // world.data_size, 1)] * STEPS):
            started = now(world)
            for number in range(count):
                engine.accumulate(lambda model: model(ids, labels=ids, use_cache=False).loss, number == count - 1)
            between = now(world)
            assert engine.step(1e-4).applied
            passes.append(between - started)
            updates.append(now(world) - between)
    return {"passes": statistics.median(passes[1:]), "update": statistics.median(updates[1:])}


def main() -> None:
    from benchmarks.muon import measure  # by its importable name

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=SHARDED, metavar="LAYOUT", help=", ".join(LAYOUTS))
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--precision", default="bf16", choices=["fp32", "bf16"])
    parser.add_argument("--nproc", type=int, default=min(torch.cuda.device_count() or 2, ROWS // AT_ONCE))
    args = parser.parse_args()
    base = pretraining(llama(args.width, args.layers), ROWS, LENGTH, precision=args.precision)
    print(f"A Llama of width {args.width} in {args.precision}, on {args.nproc} ranks. Seconds of the busiest rank.")
    print("| Layout | Passes | Update | Adds |\n|---|---|---|---|")
    for name in args.layouts:
        found = on_ranks(Recipe.load(base | LAYOUTS[name] | {"optimizer": {"name": "muon"}}), args.nproc, measure)
        share = found["update"] / found["passes"]
        print(f"| {name} | {found['passes']:.2f} | {found['update']:.3f} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
