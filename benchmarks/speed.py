"""Us and the peers in turns, on equal work: python -m benchmarks.speed [WORK ...] [--rounds N] [--gsm8k FILE]"""

import argparse
import json
import random
import re
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import torch

from benchmarks.contender import ON_GPU, Contender
from trainer_core.model.kernels.allocator import allocating, for_training
from trainer_core.model.kernels.cpu_products import onednn_product
from trainer_core.train.callbacks.metrics import peak_flops

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M"
EXACT = "ours train.exact=true"
EXACT_LAYOUTS = {"fsdp": {"backends": {"pytorch": {"strategy": "fsdp"}}}, "bmtrain": {"env": "bmtrain"}, "ddp": {}}
OTHER_ENGINES = ("ours env=bmtrain", "ours env=deepspeed", "ours backends.pytorch.strategy=fsdp")


@dataclass(frozen=True)
class Work:
    recipe: dict[str, Any]
    peers: tuple[str, ...]
    steps: int = 1
    """In a turn."""
    ranks: int = 1
    launches: int = 1
    warm_up: int = 3
    """In steps. One is enough where nothing is compiled."""


@dataclass
class Timings:
    speeds: list[float] = field(default_factory=list)
    starts: list[float] = field(default_factory=list)
    memory: int = 0


def llama(width: int, layers: int, vocabulary: int = 257, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": width * 43 // 16, "num_hidden_layers": layers}
    config = {"model_type": "llama", "vocab_size": vocabulary, "num_attention_heads": width // 64, **sizes, **more}
    return {"tokenizer": "bytes", "config": config}


def pretraining(model: dict[str, Any], rows: int, length: int, env: str = "pytorch", **train: Any) -> dict[str, Any]:
    train = {"steps": 20_000, "global_batch": rows, "micro_batch": rows, "precision": "fp32"} | train
    data = {"train": "${PYTHON_STDLIB}/[a-c]*.py", "seq_len": length}
    checkpoint = {"every": 0}  # or a small disk is refused, for checkpoints that the run never reaches
    return {"task": "pretrain", "env": env, "model": model, "data": data, "train": train, "checkpoint": checkpoint}


def grpo() -> dict[str, Any]:
    """Its tokens are the generated ones. The rate is too low to change the answers' lengths.

    A micro-batch is a whole group, which shares its prompt, and takes no more memory than TRL needs for half a group.
    """
    data = {"train": str(ROOT / "recipes/data/word_problems.jsonl"), "seq_len": 256, "prompt_template": "chat"}
    options = {"rewards": f"{ROOT / 'benchmarks/rewards.py'}:checksum", "group": 8, "max_new_tokens": 64}
    own = {"task": "grpo", "data": data, "tasks": {"grpo": options}, "optimizer": {"lr": 1e-6}}
    return pretraining({"path": f"{SMOL}-Instruct"}, 2, 256, micro_batch=8, compile=False) | own


def with_long_prompts(recipe: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Gives a recipe random prompts of 512 tokens, and pairs of answers of 64 with their end token."""
    from transformers import AutoTokenizer

    vocabulary, chance = AutoTokenizer.from_pretrained(SMOL).get_vocab(), random.Random(0)
    words = sorted(f" {token[1:]}" for token in vocabulary if re.fullmatch("\u0120[a-z]{4,}", token))
    sizes = {"prompt": 512} | ({"chosen": 63, "rejected": 63} if recipe["task"] == "dpo" else {})
    rows = ({name: "".join(chance.choices(words, k=size)) for name, size in sizes.items()} for _ in range(256))
    (file := folder / f"{recipe['task']}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return recipe | {"model": {"path": SMOL}, "data": {"train": str(file), "seq_len": 576}}


def works(gsm8k: Path | None, scratch: Path, names: Sequence[str]) -> dict[str, Work]:
    trainers, smol = ("Trainer", "Trainer tuned"), {"path": SMOL}
    small = llama(256, 4, 50257, tie_word_embeddings=True)
    found = {
        "16M": Work(pretraining(small, 4, 1024), trainers),
        "16M-bf16": Work(pretraining(small, 4, 1024, precision="bf16"), ("Trainer",)),
        "135M": Work(pretraining(smol, 1, 1024), trainers),
        "start": Work(pretraining(llama(64, 2), 2, 32, compile=False), ("Trainer",), 20, launches=5),
    }
    found["grpo"] = Work(grpo(), ("GRPO", "GRPO tuned"), warm_up=1)
    if not names or {"grpo-512", "dpo-512"} & {*names}:  # which need the tokenizer
        found["grpo-512"] = Work(with_long_prompts(grpo(), scratch), ("GRPO tuned",), warm_up=1)
        pairs = pretraining(smol, 2, 576, compile=False) | {"task": "dpo"}
        found["dpo-512"] = Work(with_long_prompts(pairs, scratch), ("DPO tuned",), warm_up=1)
    if gsm8k is not None:
        data = {"train": str(gsm8k), "seq_len": 1024, "fields": {"prompt": "question", "response": "answer"}}
        found["gsm8k"] = Work(
            pretraining(smol, 1, 1024) | {"task": "sft", "data": data}, ("TRL", "TRL packed", "TRL tuned")
        )
    for env in ("pytorch", "bmtrain", "deepspeed") if torch.cuda.device_count() != 1 else ():
        found[env] = Work(pretraining(llama(256, 4), 8, 256, env, compile=False), ("bare",), 5, ranks=2)
    for name, keys in EXACT_LAYOUTS.items() if torch.cuda.device_count() != 1 else ():
        recipe = pretraining(small, 4, 1024, compile=False, micro_batch=1) | keys
        found[f"exact-{name}"] = Work(recipe, (EXACT,), ranks=2)
    if ON_GPU or "graphs" in names:
        data = {"train": str(ROOT / "recipes/data/word_problems.jsonl"), "seq_len": 512}
        recipe = grpo() | {"model": llama(576, 30) if ON_GPU else llama(64, 2), "data": data}
        found["graphs"] = Work(recipe, ("ours train.cuda_graphs=true",), warm_up=1)
    if ON_GPU:
        model = llama(2048, 22, 49152, num_key_value_heads=4, intermediate_size=5632, tie_word_embeddings=True)
        recipe = pretraining(model, 64, 2048, precision="bf16", micro_batch=4)
        found["1B"] = Work(recipe, ("Trainer", *OTHER_ENGINES, "Trainer tuned", EXACT))
    return found


def race(timings: dict[str, Timings], work: Work, rounds: int) -> None:
    """All start together and then take turns, suspended in between, so that the machine's load affects all alike."""
    with ExitStack() as running:
        contenders = {}
        for name, found in timings.items():
            contenders[name] = running.enter_context(closing(Contender(name, work.recipe, work.ranks)))
            found.starts.append(contenders[name].warm_up(work.warm_up))
            if len(timings) > 1:
                contenders[name].pause()
        for _ in range(rounds):
            for name, contender in contenders.items():
                timings[name].speeds.append(contender.turn(work.steps))
                if len(timings) > 1:
                    contender.pause()
        for name, contender in contenders.items():
            timings[name].memory = max(timings[name].memory, contender.peak_memory())


def matrix_rates(precision: str) -> dict[str, float]:
    """FLOP/s by library: the best over a large square and a block's shape."""
    products = {"torch's default": torch.mm} | ({} if ON_GPU or precision != "fp32" else {"oneDNN": onednn_product})
    # A processor with no bf16 instructions computes it in fp32.
    in_half = precision == "bf16" and (ON_GPU or torch.cpu._is_avx512_bf16_supported())
    if precision == "bf16" and not in_half:
        return matrix_rates("fp32")
    settings = {"dtype": torch.bfloat16 if in_half else torch.float32, "device": "cuda" if ON_GPU else "cpu"}
    best = dict.fromkeys(products, 0.0)
    with allocating(for_training("cpu", 1, 0)):  # or page faults would hide the products
        for rows, inner, columns in [(8192,) * 3] if ON_GPU else [(2048,) * 3, (1024, 576, 1536)]:
            left, right = torch.randn(rows, inner, **settings), torch.randn(columns, inner, **settings).T
            for name, product in [*products.items()] * 12:
                start = time.perf_counter()
                product(left, right)[0, 0].item()
                best[name] = max(best[name], 2 * rows * inner * columns / (time.perf_counter() - start))
    return best


def flops_per_token(recipe: dict[str, Any]) -> float:
    from transformers import AutoConfig

    model = recipe["model"]
    config = AutoConfig.from_pretrained(model["path"]) if "path" in model else AutoConfig.for_model(**model["config"])
    width, shared = config.hidden_size, config.num_key_value_heads / config.num_attention_heads
    layer = width * (2 * width * (1 + shared) + 3 * config.intermediate_size + recipe["data"]["seq_len"])
    return 6 * (config.num_hidden_layers * layer + width * config.vocab_size)


def rows(name: str, work: Work, timings: dict[str, Timings]) -> list[list[str]]:
    rates = matrix_rates(work.recipe["train"]["precision"])
    print(f"{name}: GFLOP/s", {library: round(rate / 1e9) for library, rate in rates.items()}, file=sys.stderr)
    rate = max(rates.values()) * (work.ranks if ON_GPU else 1)
    table = []
    for contender, found in timings.items():
        ratios = [ours / theirs for ours, theirs in zip(timings["ours"].speeds, found.speeds, strict=True)]
        # Unlabelled positions and packed attention are skipped, so the usual count would flatter.
        used = (
            ""
            if work.recipe["task"] != "pretrain"
            else f"{median(found.speeds) * flops_per_token(work.recipe) / rate:.0%}"
        )
        if used and ON_GPU and (peak := peak_flops(torch.device("cuda"))):
            used += f", {median(found.speeds) * flops_per_token(work.recipe) / peak / work.ranks:.1%} of peak"
        cells = [name, contender, spread(found.speeds, ",.0f"), "" if contender == "ours" else spread(ratios, ".2f")]
        table.append([*cells, used, f"{found.memory / 2**30:.2f} GiB", f"{median(found.starts):.1f} s"])
    return table


def spread(values: Sequence[float], form: str) -> str:
    low, middle, high = quantiles(values, method="inclusive")
    return f"{middle:{form}} ({low:{form}} to {high:{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*")
    parser.add_argument("--rounds", type=int, default=5 if ON_GPU else 21)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's training rows, as JSONL")
    parser.add_argument("--without", action="append", default=[], metavar="PEER")
    parser.add_argument("--only", action="append", default=[], metavar="PEER")
    args, failed = parser.parse_args(), False
    for number in (signal.SIGTERM, signal.SIGHUP):  # leave through the `with` that ends the contenders
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    print("| Work | Contender | Tokens/s (quartiles) | Speed-up | Matrix rate used | Peak memory | To step 1 |")
    print("|---" * 7 + "|")
    scratch = tempfile.TemporaryDirectory()
    for name, work in works(args.gsm8k, Path(scratch.name), args.work).items():
        if args.work and name not in args.work:
            continue
        peers = [who for who in work.peers if who not in args.without and who in (args.only or [who])]
        timings = {who: Timings() for who in ("ours", *peers)}
        # A GPU holds one run at a time, and keeps an even pace.
        for heat in [{who: found} for who, found in timings.items()] if ON_GPU else [timings]:
            try:
                for _ in range(work.launches):
                    race(heat, work, args.rounds)
                print(f"{name}: {heat}", file=sys.stderr)
            except ChildProcessError as error:
                print(f"{name}: {error}", file=sys.stderr)
                timings, failed = {who: found for who, found in timings.items() if who not in heat}, True
        for cells in rows(name, work, timings) if "ours" in timings else ():
            print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
