"""Tiny runs whose rows can be told apart in what they read."""

import json
import re
from collections import Counter
from pathlib import Path

import yaml

from tests.finetuning.support import write_rows
from tests.harness.runs import TINY, merged, records
from trainer_core.cli import main

RECORDER = str(Path(__file__).with_name("recorder.py"))


class Life:
    """A run in which row n is the character n, repeated."""

    def __init__(self, folder, monkeypatch, task="pretrain", **changes):
        self.folder, self.run, self.task, self._monkeypatch = folder, folder / "run", task, monkeypatch
        model = TINY | {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        base = {
            **{"task": task, "device": "cpu", "run_dir": str(self.run), "plugins": [RECORDER]},
            "model": {"config": model, "tokenizer": "bytes"},
            "data": {"train": self.file("rows", range(48, 88)), "split": "80,20", "seq_len": 8, "pack": False},
            "train": {"steps": 12, "global_batch": 2, "micro_batch": 64},
            "optimizer": {"lr": 1e-2},
            "schedule": {"name": "constant", "warmup": 0},
            "eval": {"every": 2},
            "observers": {"tensorboard": False},
        }
        self.values = merged(base, changes)
        monkeypatch.setenv("TEST_RECORD", str(folder / "record.jsonl"))
        self.harm()

    def harm(self, *steps):
        self._monkeypatch.setenv("TEST_HARM", json.dumps(steps))

    def row(self, number):
        text = chr(number) * (3 + number % 4)
        return {"text": text} if self.task == "pretrain" else {"prompt": text[0], "response": text}

    def file(self, name, numbers):
        return write_rows(self.folder / f"{name}.jsonl", map(self.row, numbers))

    def recipe(self, **changes):
        (file := self.folder / "recipe.yaml").write_text(yaml.safe_dump(merged(self.values, changes)))
        return str(file)

    def launch(self, *words, allow=(), status=0, **changes):
        """Returns what this launch did."""
        (record := self.folder / "record.jsonl").write_text("")
        allowed = (word for key in allow for word in ("--allow-change", key))
        assert main(["launch", self.recipe(**changes), *map(str, words), *allowed]) == status
        return Events(map(json.loads, record.read_text().splitlines()))

    def checkpoint(self, step):
        return self.run / f"checkpoints/step-{step:08d}"

    def kept(self):
        return sorted(int(path.name[5:]) for path in self.run.glob("checkpoints/step-*"))

    def skipped(self, run=None):
        return [record["step"] for record in records(run or self.run) if record["skipped"]]

    def exported(self, capsys, *flags):
        capsys.readouterr()
        output = self.folder / f"export-{len(list(self.folder.iterdir()))}"
        assert main(["export", str(self.run), "--no-check", "--output", str(output), *flags]) == 0
        return int(re.search(r"Wrote step (\d+)", capsys.readouterr().out)[1]), (
            output / "model.safetensors"
        ).read_bytes()


class Events(list):
    def of(self, kind):
        return [event for event in self if event["kind"] == kind]

    @property
    def starts(self):
        return [event["step"] for event in self.of("start")]

    @property
    def trained(self):
        """In how many steps each row was."""
        return Counter(token for event in self.of("step") for token in event["tokens"])

    @property
    def validated(self):
        """The rows, which must be the same in each validation."""
        [rows] = {frozenset(event["tokens"]) for event in self.of("valid")}
        return rows


def flip_a_bit(checkpoint):
    file = checkpoint / "rank-00000.safetensors"
    content = bytearray(file.read_bytes())
    content[-1] ^= 0x40
    file.write_bytes(content)
