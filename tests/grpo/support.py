"""Tiny GRPO runs on the `bytes` tokenizer."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from tests.finetuning.support import END, Job, write_rows
from tests.harness.runs import TINY, merged

REWARDS = str(Path(__file__).with_name("rewards.py"))
PROMPTS = [
    {"prompt": f"#{number}# " + "why " * (number % 4), "number": number} | ({"limit": 100} if number % 3 else {})
    for number in range(10)
]
# One id in eight ends an answer, so that their lengths differ.
STOPS = [END, *range(128, 160)]
PADDED = TINY | {"vocab_size": 320}
SAMPLED = ("reward", "reward_std", "answer_length", "cut_off", "tokens", "label_tokens")
TIMES = ("tokens_per_s", "memory", "data_wait", "mfu")


class Grpo(Job):
    def __init__(self, folder, config=TINY, rows=PROMPTS, grpo=None, **changes):
        options = {"rewards": [f"{REWARDS}:vowels", {"source": f"{REWARDS}:low_ids", "weight": 0.5}]}
        own = {
            "data": {"train": write_rows(folder / "prompts.jsonl", rows)},
            "train": {"steps": 4, "global_batch": 3, "micro_batch": 5},
            "tasks": {"grpo": options | {"group": 4, "max_new_tokens": 12} | (grpo or {})},
        }
        super().__init__(folder, "grpo", config | {"initializer_range": 0.2}, **merged(own, changes))
        transformers.GenerationConfig(eos_token_id=STOPS).save_pretrained(self.start)

    def model(self):
        return self.kind.from_pretrained(self.start)

    def answers(self, run=None):
        return [json.loads(line) for line in ((run or self.run) / "answers.jsonl").read_text().splitlines()]


def with_lengths_by_last_byte(job):
    """Rewrites the model, so that it stops at once after a prompt that ends with `!`, and never after any other."""
    model = job.model()
    with torch.no_grad():
        embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        embeddings[:, 0], head[:, 0] = -30, 0
        embeddings[ord("!"), 0], head[STOPS, 0], head[ord("!"), 0] = 30, 10, 10
    model.save_pretrained(job.start)


def always_writing(job, *tokens):
    """Rewrites the model, so that it prefers these ids to all others, and each to those after it."""
    model = job.kind.from_pretrained(job.start)
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 30
        model.get_output_embeddings().weight[:, 0] = 0
        for place, token in enumerate(reversed(tokens), 1):
            model.get_output_embeddings().weight[token, 0] = 10 * place
    model.save_pretrained(job.start)


def without_times(found):
    return [{name: value for name, value in one.items() if not any(map(name.__contains__, TIMES))} for one in found]


def assert_same_run(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert [ours[name] for name in SAMPLED] == [theirs[name] for name in SAMPLED]
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-5)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)
