"""Short real runs on GSM8K: python benchmarks/finetuning.py DATA_FOLDER WORK_FOLDER [full] [lora]

DATA_FOLDER holds gsm8k_train.jsonl and gsm8k_test.jsonl (question, answer). docs/results.md has the figures.
"""

import argparse
import json
import time
from pathlib import Path

import torch

from trainer_core import EnvTrainer, Recipe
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


if __name__ == "__main__":
    runs = {run.__name__: run for run in (full, lora)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path, help="a new folder, for the runs")
    parser.add_argument("runs", nargs="*", help="full or lora (default: all)")
    args = parser.parse_args()
    for name in args.runs or runs:
        runs[name](args.data, args.work)
