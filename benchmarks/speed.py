"""Us and the peers in turns, on equal work: python -m benchmarks.speed [WORK ...] [--rounds N] [--gsm8k FILE]

Each contender starts a long run and is killed after a few steps, so nobody pays for a final save.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
import yaml

ON_GPU = torch.cuda.is_available()
SMOL = "HuggingFaceTB/SmolLM2-135M"
WARM_UP = 3
OTHER_ENGINES = ("ours backends.pytorch.strategy=fsdp", "ours env=bmtrain", "ours env=deepspeed")


@dataclass(frozen=True)
class Work:
    recipe: dict[str, Any]
    peers: tuple[str, ...]
    steps: int
    ranks: int = 1


@dataclass(frozen=True)
class Timing:
    tokens_per_s: float
    first_step: float
    memory: int


def llama(width: int, layers: int, vocabulary: int = 257, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": width * 43 // 16, "num_hidden_layers": layers}
    config = {"model_type": "llama", "vocab_size": vocabulary, "num_attention_heads": width // 64, **sizes, **more}
    return {"tokenizer": "bytes", "config": config}


def pretraining(model: dict[str, Any], rows: int, length: int, env: str = "pytorch", **train: Any) -> dict[str, Any]:
    train = {"steps": 20_000, "global_batch": rows, "micro_batch": rows, "precision": "fp32"} | train
    data = {"train": "${PYTHON_STDLIB}/[a-c]*.py", "seq_len": length}
    return {"task": "pretrain", "env": env, "model": model, "data": data, "train": train}


def works(gsm8k: Path | None) -> dict[str, Work]:
    trainers, smol = ("Trainer", "Trainer tuned"), {"path": SMOL}
    found = {
        "16M": Work(pretraining(llama(256, 4, 50257, tie_word_embeddings=True), 4, 1024), trainers, 4),
        "135M": Work(pretraining(smol, 1, 1024), trainers, 3),
        "start": Work(pretraining(llama(64, 2), 2, 32, compile=False), ("Trainer",), 5),
    }
    if gsm8k is not None:
        data = {"train": str(gsm8k), "seq_len": 1024, "fields": {"prompt": "question", "response": "answer"}}
        found["gsm8k"] = Work(pretraining(smol, 1, 1024) | {"task": "sft", "data": data}, ("TRL", "TRL tuned"), 4)
    for env in ("pytorch", "bmtrain", "deepspeed") if torch.cuda.device_count() != 1 else ():
        found[env] = Work(pretraining(llama(256, 4), 8, 256, env, compile=False), ("bare",), 20, ranks=2)
    if ON_GPU:
        model = llama(2048, 22, 32000, num_key_value_heads=4, intermediate_size=5632)
        recipe = pretraining(model, 32, 2048, precision="bf16", micro_batch=8)
        found["1B"] = Work(recipe, trainers, 6)
        found["1B-engines"] = Work(recipe, OTHER_ENGINES, 6)
    return found


def time_one(contender: str, work: Work) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        recipe, metrics, log = Path(folder, "recipe.yaml"), Path(folder, "run/metrics.jsonl"), Path(folder, "log")
        recipe.write_text(yaml.safe_dump(work.recipe | {"run_dir": str(metrics.parent)}))
        arguments = ["-m", "benchmarks.peers", contender, str(recipe)]
        if contender.startswith("ours"):
            arguments = ["-m", "trainer_core", "launch", str(recipe), f"--nproc={work.ranks}", *contender.split()[1:]]
        elif work.ranks > 1:
            torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            arguments = [*torchrun, f"--nproc-per-node={work.ranks}", *arguments]
        before = peak_of([])
        started, times, memory = time.perf_counter(), [], 0
        with log.open("w") as output:
            process = psutil.Popen([sys.executable, *arguments], stdout=output, stderr=output)
        family, looked = [process], 0.0
        try:
            while len(times) < WARM_UP + work.steps:
                if process.poll() is not None:
                    raise SystemExit(f"{contender} ended early:\n{log.read_text()[-3000:]}")
                time.sleep(0.005)
                lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
                times += [time.perf_counter()] * (len(lines) - len(times))
                # A GPU's allocator keeps its peak, and asking for it would delay the clock.
                if (time.perf_counter() - looked > 1 and not ON_GPU) or len(times) >= WARM_UP + work.steps:
                    family, looked = [process, *process.children(recursive=True)], time.perf_counter()
                    memory = max(memory, peak_of(family) - before)
        finally:
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
    tokens = [json.loads(line)["tokens"] for line in lines]
    return Timing((tokens[-1] - tokens[WARM_UP - 1]) / (times[-1] - times[WARM_UP - 1]), times[0] - started, memory)


def peak_of(family: list[psutil.Process]) -> int:
    """On a CPU, the sum of every process's peak; on a GPU, what the card has in use."""
    if ON_GPU:
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return max(map(int, subprocess.check_output(query).split())) << 20
    total = 0
    for member in family:
        with suppress(OSError, IndexError):
            total += int(Path(f"/proc/{member.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    return total


def matrix_rate(precision: str) -> float:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    matrix, best = torch.randn(*[8192 if ON_GPU else 2048] * 2, dtype=dtype, device="cuda" if ON_GPU else "cpu"), 0.0
    for _ in range(8):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = max(best, 2 * len(matrix) ** 3 / (time.perf_counter() - start))
    return best


def flops_per_token(recipe: dict[str, Any]) -> float:
    from transformers import AutoConfig

    model = recipe["model"]
    config = AutoConfig.from_pretrained(model["path"]) if "path" in model else AutoConfig.for_model(**model["config"])
    width, shared = config.hidden_size, config.num_key_value_heads / config.num_attention_heads
    layer = width * (2 * width * (1 + shared) + 3 * config.intermediate_size + recipe["data"]["seq_len"])
    return 6 * (config.num_hidden_layers * layer + width * config.vocab_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's training rows, as JSONL")
    parser.add_argument("--without", action="append", default=[], metavar="PEER")
    args = parser.parse_args()
    print("| Work | Contender | Tokens/s (range) | Ours to it | Matrix rate used | Peak memory | To the first step |")
    print("|---" * 7 + "|")
    for name, work in works(args.gsm8k).items():
        if args.work and name not in args.work:
            continue
        timings: dict[str, list[Timing]] = {who: [] for who in ("ours", *work.peers) if who not in args.without}
        for _ in range(args.rounds):
            for contender, found in timings.items():
                found.append(time_one(contender, work))
        rate = matrix_rate(work.recipe["train"]["precision"]) * (work.ranks if ON_GPU else 1)
        ours = statistics.median(timing.tokens_per_s for timing in timings["ours"])
        for contender, found in timings.items():
            speed = statistics.median(speeds := [timing.tokens_per_s for timing in found])
            # Unlabelled positions and packed attention are skipped, so the usual count would flatter.
            used = "" if name == "gsm8k" else f"{speed * flops_per_token(work.recipe) / rate:.0%}"
            memory, first = (statistics.median(getattr(t, key) for t in found) for key in ("memory", "first_step"))
            cells = [name, contender, f"{speed:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})", f"{ours / speed:.2f}"]
            print(f"| {' | '.join([*cells, used, f'{memory / 2**30:.2f} GiB', f'{first:.1f} s'])} |", flush=True)


if __name__ == "__main__":
    main()
