"""What one H100 would be given for the 1B recipe, and the share of its peak that follows: python -m benchmarks.estimate

It is an estimate, and needs no GPU: the real engines run on the tests' stand-in, and the work is counted, not done.
"""

import argparse
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

from tests.harness.shadow.ranks import Ranks

RECIPE = Path(__file__).parents[2] / "recipes/llama_1b_pretrain.yaml"
PEAK = 989e12
# What a second buys: FLOPs in products and in attention, bytes, and waits.
RATES = {"products": 700e12, "attention": 350e12, "bytes": 2.8e12, "waits": 1 / 50e-6}
LAYOUTS = {
    "pytorch ddp": [],
    "pytorch fsdp": ["backends.pytorch.strategy=fsdp"],
    **{f"bmtrain ZeRO-{n}": ["env=bmtrain", f"backends.bmtrain.zero_stage={n}"] for n in (2, 3)},
    **{f"deepspeed ZeRO-{n}": ["env=deepspeed", f"backends.deepspeed.zero_stage={n}"] for n in (1, 2, 3)},
    "bmtrain ZeRO-3, not compiled": ["env=bmtrain", "train.compile=false"],
}


def count(overrides: list[str]) -> dict[str, float]:
    """For each micro-batch, with its share of the update; and the `useful` FLOPs by which a run logs `mfu`."""
    import numpy as np
    import torch
    import torch.distributed as dist

    from benchmarks.estimate.compiled import counting_compile
    from benchmarks.estimate.ledger import Ledger, counts
    from tests.harness.shadow import log, runtime
    from trainer_core import Recipe
    from trainer_core.data.batches import MicroBatch
    from trainer_core.model.kernels.attention import own_attention
    from trainer_core.parallel.world import RankInfo, joined
    from trainer_core.plugins.backend import Layout
    from trainer_core.plugins.callback import Step
    from trainer_core.plugins.progress import Progress
    from trainer_core.plugins.registry import Registry
    from trainer_core.startup import setup as setting_up
    from trainer_core.startup.loading import load_engine
    from trainer_core.train.step import Stepper, whole_size

    torch.compile, setting_up.missing_tool = counting_compile, lambda device: None  # nothing is built
    offline = ["model.tokenizer=bytes", "model.config.vocab_size=49152", "train.compile=true"]
    recipe = Recipe.load(RECIPE, [*offline, *overrides])
    setup = setting_up.Setup(recipe, Registry(), Layout("cuda", "bf16", 1, 1), continued=False)
    task, train, length = setup.task, recipe.train, recipe.data.seq_len
    setup.blueprint.read = lambda name, kind, region: torch.empty(region.numel)
    batch = task.collate([{"input_ids": np.zeros(length + 1, np.int64)}] * train.micro_batch)
    torch.compiler.reset()

    def step_of(size: int) -> Counter[str]:
        counts.clear()
        log.take()
        parts = [MicroBatch(batch, task.measure(batch), False) for _ in range(size)]
        step = Step(number=1, lr=1e-4, batches=parts, size=whole_size(parts, world))
        Stepper(engine, world, setup.spec, setup.registry.manager, setup.model).take(task, step, Progress())
        seen = log.take()
        if seen.faults or not step.applied:
            raise RuntimeError(f"the step made no update, or would fail on a GPU: {list(seen.faults)}")
        return counts + Counter(waits=seen.own_waits.total() + seen.library_waits.total())

    with runtime.on_the_stand_in(Ledger), joined(RankInfo(), dist.HashStore(), "cuda") as world:
        engine, world = load_engine(setup.backend, setup.blueprint, setup.spec, world, None)
        with closing(engine), own_attention():
            setup.compile_if_wanted(train.tokens * setup.blueprint.flops_per_token(), print)
            *_warm_up, two, three = map(step_of, (2, 1, 2, 3))
    size = train.global_batch // train.micro_batch
    each = {name: (two[name] + (size - 2) * (three[name] - two[name])) / size for name in (*RATES, "collectives")}
    return each | {"useful": setup.blueprint.flops_per_token() * length * train.micro_batch}


def row(name: str, work: dict[str, Any]) -> str:
    ms = {kind: 1000 * work[kind] / rate for kind, rate in RATES.items()}
    cells = [f"{ms['products'] + ms['attention']:.0f} ms", f"{work['bytes'] / 1e9:.0f} GB", f"{work['waits']:.1f}"]
    cells += [f"{work['collectives']:.0f}", f"{sum(ms.values()):.0f} ms"]
    return f"| {name} | {' | '.join(cells)} | {1000 * work['useful'] / PEAK / sum(ms.values()):.1%} |"


def main() -> None:
    from benchmarks.estimate.__main__ import count  # by its importable name

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", nargs="*", help=", ".join(LAYOUTS))
    print("For each micro-batch. Estimated, not measured.")
    print("| Layout | Products and attention | Other traffic | Waits | Collectives | Time | Share of peak |")
    print("|---" * 7 + "|")
    with closing(Ranks(1)) as rank:
        for name in parser.parse_args().layout or LAYOUTS:
            print(row(name, rank.call(count, LAYOUTS[name])[0]), flush=True)


if __name__ == "__main__":
    main()
