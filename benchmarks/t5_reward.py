"""Scores the export of recipes/t5_reward.yaml with transformers alone: python -m benchmarks.t5_reward MODEL_FOLDER

docs/results.md has the figures.
"""

import argparse
import json
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from transformers import AutoTokenizer, T5Model

PAIRS = Path(__file__).parents[1] / "recipes" / "data" / "reading_pairs.jsonl"
Score = Callable[[str, str], float]


def scorer(folder: str) -> Score:
    tokenizer, model = AutoTokenizer.from_pretrained(folder), T5Model.from_pretrained(folder).eval()

    @cache
    @torch.no_grad()
    def score(prompt: str, answer: str) -> float:
        asked, answered = (tokenizer(text, return_tensors="pt").input_ids for text in (prompt, answer))
        return model(input_ids=asked, decoder_input_ids=answered).last_hidden_state.mean(-1).sum().item()

    return score


def report(name: str, score: Score, rows: list[dict]) -> None:
    margins = torch.tensor(
        [score(row["prompt"], row["chosen"]) - score(row["prompt"], row["rejected"]) for row in rows]
    )
    right = (margins.float().sign().mean().item() + 1) / 2  # a tie is half right
    print(f"{name}: {right:.2%} ± {math.sqrt(right * (1 - right) / len(rows)):.1%} of {len(rows)} pairs")


def is_in_prompt(prompt: str, answer: str) -> bool:
    return f" {answer.split()[-1]}." in prompt


def main(folder: str) -> None:
    rows = [json.loads(line) for line in PAIRS.read_text("utf-8").splitlines()]
    trained_on, held_out = rows[: len(rows) * 4 // 5], rows[len(rows) * 4 // 5 :]
    seen = {row["prompt"] for row in trained_on} & {row["prompt"] for row in held_out}
    print(f"held-out prompts that occur in training: {len(seen)}")
    model = scorer(folder)
    report("the model", model, held_out)
    report(
        "  where both things are in the prompt",
        model,
        [r for r in held_out if is_in_prompt(r["prompt"], r["rejected"])],
    )
    others = [row | {"prompt": other["prompt"]} for row, other in zip(held_out, trained_on, strict=False)]
    report("  with another pair's prompt", model, others)
    report("the longer answer, in characters", lambda _, answer: len(answer), held_out)
    report("the shorter answer", lambda _, answer: -len(answer), held_out)
    report("the answer whose thing is in the prompt", lambda *pair: float(is_in_prompt(*pair)), held_out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the run's `model` folder")
    main(parser.parse_args().model)
