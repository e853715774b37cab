"""A tiny recipe for each registered task, and launches of it."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from indexed_data.tokenizer import load_tokenizer
from tests.finetuning.support import ROWS, write_rows
from tests.grpo.support import REWARDS
from tests.harness.runs import TINY, merged
from trainer_core.cli import main

STEPS = 4
# NF4 quantises blocks of 64 weights.
MODEL = TINY | {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1}

EXAMPLES = [{"prompt": row["prompt"], "response": row["response"]} for row in ROWS]
PAIRS = [{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in ROWS]
# A task that is in neither table gets EXAMPLES and its default options.
ROWS_OF = {
    "pretrain": [{"text": (row["prompt"] + row["response"]) * 5} for row in ROWS],
    "reward": PAIRS,
    "dpo": PAIRS,
    "kto": [
        {"prompt": row["prompt"], "completion": row["response"], "label": number % 2 == 0}
        for number, row in enumerate(ROWS)
    ],
    "classify": [{"text": row["prompt"], "label": "abc"[number % 3]} for number, row in enumerate(ROWS)],
    "grpo": [{"prompt": row["prompt"]} for row in ROWS],
}
OPTIONS_OF = {
    "distill": lambda folder: {"teacher": saved_model(folder / "teacher", seed=1)},
    "grpo": lambda _: {"rewards": [f"{REWARDS}:mean_id"], "group": 2, "max_new_tokens": 4, "beta": 0.1},
}


def saved_model(folder, seed):
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODEL)).save_pretrained(folder)
    load_tokenizer("bytes").save(folder)
    return str(folder)


class Refused(Exception):
    """A launch ended with status 2. The argument is what it printed."""


class TinyTask:
    def __init__(self, name, folder):
        self.folder, self.references = folder, {}
        self.values = {
            "task": name,
            "env": "pytorch",
            "device": "cpu",
            "model": {"path": saved_model(folder / "start", seed=0), "tokenizer": "bytes"},
            "data": {
                "train": write_rows(folder / "rows.jsonl", ROWS_OF.get(name, EXAMPLES)),
                "split": "80,20",
                "seq_len": 48,
            },
            "tasks": {name: OPTIONS_OF[name](folder) if name in OPTIONS_OF else {}},
            "train": {"steps": STEPS, "global_batch": 3, "micro_batch": 2, "hang_timeout": "2m"},
            "optimizer": {"lr": 1e-3},
            "schedule": {"name": "constant", "warmup": 0},
            "eval": {"max_samples": 3, "at_start": False},
            "observers": {"tensorboard": False},
        }


@dataclass
class Cell:
    """One task on one engine, for a feature to try."""

    task: TinyTask
    engine: str
    next_engine: str
    folder: Path
    request: object

    def launch(self, keys, *flags, run="run"):
        """`trainer launch` in this process. `run` is a name or a URL. Returns the run's folder."""
        run = run if "://" in run else self.folder / run
        (recipe := self.folder / "recipe.json").write_text(json.dumps(merged(self.task.values, keys)))
        capsys = self.request.getfixturevalue("capsys")
        status = main(["launch", str(recipe), f"run_dir={run}", *flags])
        if status == 2:
            raise Refused(capsys.readouterr().err)
        assert status == 0, capsys.readouterr().err
        return run

    def on_two_ranks(self, keys, *flags):
        return self.launch(keys, f"--env={self.engine}", "--nproc=2", *flags)

    def on_one_plain_rank(self, keys):
        """Without a stop. The task's cells share these runs."""
        known, name = self.task.references, json.dumps(keys)
        if name not in known:
            known[name] = self.launch(keys, run=f"reference-{len(known)}")
        return known[name]
