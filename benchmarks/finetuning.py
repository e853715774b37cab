"""Short real runs on GSM8K: python benchmarks/finetuning.py DATA_FOLDER WORK_FOLDER [full] [lora] [reward]

DATA_FOLDER holds gsm8k_train.jsonl and gsm8k_test.jsonl (question, answer) and gsm8k_pairs.jsonl (prompt, chosen,
rejected). docs/finetuning-results.md has the figures.
"""

import argparse
import json
import math
import time
from pathlib import Path

import torch

from trainer_core import EnvTrainer, Recipe, score_pairs
from trainer_core.cli import main as trainer

RECIPES = Path(__file__).parents[1] / "recipes"
QUIET = ["checkpoint.every=0", "eval.every=0", "eval.at_start=true", "observers.tensorboard=false"]


def train(recipe: str, run: Path, *overrides: str) -> list[dict]:
    """The validation records."""
    started = time.monotonic()
    EnvTrainer(Recipe.load(RECIPES / recipe, [f"run_dir={run}", *QUIET, *overrides])).fit()
    print(f"RESULT {run.name}: {time.monotonic() - started:.0f} s, {time.process_time():.0f} s of CPU so far")
    return [record for record in read_rows(run / "metrics.jsonl") if record["kind"] == "eval"]


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def fine_tune(data: Path, run: Path, *more: str) -> None:
    files = [f"data.train={data / 'gsm8k_train.jsonl'}", f"data.valid={data / 'gsm8k_test.jsonl'}", "data.split=100"]
    sizes = ["data.seq_len=384", "train.steps=20", "train.global_batch=1", "eval.max_samples=24"]
    rates = ["schedule.name=linear", "schedule.warmup=2"]
    before, after = train("llama_gsm8k.yaml", run, *files, *sizes, *rates, *more)
    print(f"RESULT {run.name}: test loss {before['loss']:.4f} before, {after['loss']:.4f} after")


def full(data: Path, work: Path) -> None:
    fine_tune(data, work / "full", "optimizer.lr=1e-4")


def lora(data: Path, work: Path) -> None:
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer

    fine_tune(data, work / "lora", "model.lora={rank: 16, alpha: 32}", "optimizer.lr=1e-3")
    trainer(["export", str(work / "lora"), "--merge", "--output", str(work / "merged")])
    row = read_rows(data / "gsm8k_test.jsonl")[0]
    ids = AutoTokenizer.from_pretrained(work / "merged")(row["question"] + row["answer"], return_tensors="pt").input_ids
    adapted = AutoPeftModelForCausalLM.from_pretrained(work / "lora" / "model", dtype=torch.float32)
    with torch.no_grad():
        logits, merged = adapted(ids).logits, AutoModelForCausalLM.from_pretrained(work / "merged")(ids).logits
        with adapted.disable_adapter():
            base = adapted(ids).logits
    gaps = [(other - logits).abs().max().item() for other in (merged, base)]
    print(f"RESULT lora: largest gap to the adapter's logits: merged {gaps[0]:.1e}, base {gaps[1]:.1f}")


def reward(data: Path, work: Path) -> None:
    path = data / "gsm8k_pairs.jsonl"
    sizes = ["data.seq_len=192", "train.steps=30", "train.global_batch=4", "train.micro_batch=2"]
    before, after = train("t5_reward.yaml", work / "reward", f"data.train={path}", "data.split=80,20", *sizes)
    rows = read_rows(path)
    held_out = rows[round(0.8 * len(rows)) :]
    shorter = sum(
        (len(row["chosen"]) < len(row["rejected"])) + (len(row["chosen"]) == len(row["rejected"])) / 2
        for row in held_out
    )
    for name, accuracy in {
        f"untrained (loss {before['loss']:.3f})": before["accuracy"],
        f"trained (loss {after['loss']:.3f})": after["accuracy"],
        "the shorter answer": shorter / len(held_out),
    }.items():
        error = math.sqrt(accuracy * (1 - accuracy) / len(held_out))
        print(f"RESULT reward: {name}: {accuracy:.1%} ± {error:.1%} of {len(held_out)} held-out pairs")
    print(
        "RESULT reward: the export scores the first held-out pair", score_pairs(work / "reward" / "model", held_out[:1])
    )


if __name__ == "__main__":
    runs = {run.__name__: run for run in (full, lora, reward)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path, help="a new folder, for the runs")
    parser.add_argument("runs", nargs="*", help="full, lora or reward (default: all)")
    args = parser.parse_args()
    for name in args.runs or runs:
        runs[name](args.data, args.work)
