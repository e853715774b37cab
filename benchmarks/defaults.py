"""How good the default learning rates are: python -m benchmarks.defaults DATA WORK [TASK...]

Each fine-tuning task trains SmolLM2-135M-Instruct, in full and with LoRA, from a recipe with no optional key. The same
recipe then runs at other rates. DATA holds gsm8k_test.jsonl, gsm8k_pairs.jsonl and wikitext2_valid.txt. Results are
kept in WORK, so an interrupted benchmark continues. docs/results.md has the method and the figures.
"""

import argparse
import json
import math
import random
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer_core import EnvTrainer

MODEL, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
RECIPES = Path(__file__).parents[1] / "recipes"
TASKS = ("sft", "dpo", "kto", "reward", "grpo", "distill")
TRAIN, HELD_OUT = 20, 12
HARM, LEAST_SHARE = 0.05, 1 / 3
OPTIONS = {
    "distill": {"teacher": TEACHER},
    # The answer is one digit. `eval_group` only makes the held-out figure steadier.
    "grpo": {"rewards": f"{RECIPES}/rewards.py:first_number", "max_new_tokens": 2, "eval_group": 16},
}
Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def rows_for(task: str, data: Path) -> list[list[Row]]:
    """In TRAIN + HELD_OUT groups. A person's solution is the good answer, and a model's wrong one the bad."""
    if task == "grpo":
        rows = read_rows(RECIPES / "data/largest_digit.jsonl")
        rows = random.Random(0).sample(rows, 2 * (TRAIN + HELD_OUT))
        return [rows[at : at + 2] for at in range(0, len(rows), 2)]
    solutions = {row["question"]: row["answer"] for row in read_rows(data / "gsm8k_test.jsonl")}
    pairs = read_rows(data / "gsm8k_pairs.jsonl")
    triples = [(f"{row['prompt']}\n", solutions[row["prompt"]], row["rejected"]) for row in pairs]
    shortest = sorted(triples, key=lambda texts: len("".join(texts)))[: TRAIN + HELD_OUT]
    random.Random(0).shuffle(shortest)

    def rows_of(prompt: str, good: str, bad: str) -> list[Row]:
        if task == "kto":
            return [{"prompt": prompt, "completion": text, "label": text is good} for text in (good, bad)]
        if task in ("dpo", "reward"):
            return [{"prompt": prompt, "chosen": good, "rejected": bad}]
        return [{"prompt": prompt, "response": good}]

    return [rows_of(*texts) for texts in shortest]


def write_rows(path: Path, groups: Iterable[list[Row]]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for group in groups for row in group))
    return str(path)


@torch.no_grad()
def wikitext_perplexity(folder: str, data: Path) -> float:
    """By transformers and peft alone, over eight windows of 256 tokens spread over the file."""
    kind = AutoPeftModelForCausalLM if Path(folder, "adapter_config.json").is_file() else AutoModelForCausalLM
    model, text = kind.from_pretrained(folder, dtype=torch.float32), (data / "wikitext2_valid.txt").read_text("utf-8")
    tokenizer, starts = AutoTokenizer.from_pretrained(MODEL), range(0, len(text) - 4000, len(text) // 8)
    windows = (torch.tensor([tokenizer(text[start : start + 4000]).input_ids[:256]]) for start in starts)
    losses = [model(ids, labels=ids).loss.item() for ids in windows]
    return math.exp(sum(losses) / len(losses))


def trained(task: str, lora: bool, rate: float | None, data: Path, work: Path) -> Row:
    name = f"{task}-{'lora' if lora else 'full'}-{rate or 'default'}"
    if (kept := work / f"{name}.json").is_file():
        return dict(json.loads(kept.read_text()))
    groups, run = rows_for(task, data), work / name
    recipe = {
        "task": task,
        "model": {"path": MODEL, "lora": lora},
        "data": {
            "train": write_rows(work / f"{task}-train.jsonl", groups[:TRAIN]),
            "valid": write_rows(work / f"{task}-valid.jsonl", groups[TRAIN:]),
        },
        "tasks": {task: OPTIONS.get(task, {})},
        "train": {"epochs": 1},
        "optimizer": {"lr": rate} if rate else {},
        "eval": {"at_start": rate is None},
        "run_dir": str(run),
    }
    EnvTrainer(recipe).fit()
    result = {
        "rate": yaml.safe_load((run / "recipe.yaml").read_text())["optimizer"]["lr"],
        "losses": [record["loss"] for record in read_rows(run / "metrics.jsonl") if record["kind"] == "eval"],
        "wikitext": None if task == "reward" else wikitext_perplexity(str(run / "model"), data),
    }
    kept.write_text(json.dumps(result))
    shutil.rmtree(run)
    return result


def sweep(task: str, lora: bool, data: Path, work: Path, untouched: float) -> Iterator[tuple[float, float, float]]:
    """Each rate, its gain on the held-out rows and its rise in perplexity, beginning with the default.

    Rates go up in fours until one harms or gains less than the last. If the first did, they go down likewise.
    """
    first = trained(task, lora, None, data, work)

    def scored(result: Row) -> tuple[float, float, float]:
        rise = 0.0 if result["wikitext"] is None else result["wikitext"] / untouched - 1
        return result["rate"], first["losses"][0] - result["losses"][-1], rise

    yield (best := scored(first))
    for factor in (4, 1 / 4):
        while True:
            yield (found := scored(trained(task, lora, float(f"{best[0] * factor:.1e}"), data, work)))
            if found[1] <= best[1] or found[2] >= HARM:
                break
            best = found
        if best[0] != first["rate"]:
            return


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("tasks", nargs="*", help=f"of {', '.join(TASKS)} (default: all)")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    untouched, misses = wikitext_perplexity(MODEL, args.data), 0
    print(f"RESULT untouched WikiText perplexity {untouched:.2f}")
    for task in args.tasks or TASKS:
        for lora in (False, True):
            points = list(sweep(task, lora, args.data, args.work, untouched))
            share = points[0][1] / max(gain for _, gain, rise in points if rise < HARM or gain == points[0][1])
            is_met = points[0][1] > 0 and share >= LEAST_SHARE and points[0][2] < HARM
            misses += not is_met
            shown = "; ".join(f"{rate:.1e} gains {gain:.3f}, WikiText {rise:+.1%}" for rate, gain, rise in points)
            verdict = "met" if is_met else "MISSED"
            print(
                f"RESULT {task} {'LoRA' if lora else 'full'}: {share:.2f} of the best, {verdict}. {shown}", flush=True
            )
    return int(misses > 0)


if __name__ == "__main__":
    raise SystemExit(main())
