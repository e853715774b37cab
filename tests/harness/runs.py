"""Tiny pretraining runs, and the plain loop that they must equal."""

import json
import secrets
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from indexed_data import build_train_valid_test_datasets
from tests.harness.forked import Forked
from trainer_core import EnvTrainer, Recipe
from trainer_core.cli import main

ROOT = Path(__file__).parents[2]
TRAINER = [sys.executable, "-m", "trainer_core"]
FAULTS = str(Path(__file__).with_name("faults.py"))
TOLERANCES = {"fp32": (1e-5, 1e-4), "fp16": (5e-3, 5e-2), "bf16": (3e-2, 5e-2)}
TINY = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
}


def shared_file(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs {name} from the folder `shared` beside the project")
    return path


def hub_model(name, files=("*.json", "*.txt", "*.model", "model.safetensors")):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, allow_patterns=list(files))
    except Exception as error:
        pytest.skip(f"cannot download {name}: {type(error).__name__}")
    return name


def merged(base, changes):
    both = {
        key for key in base.keys() & changes.keys() if isinstance(base[key], dict) and isinstance(changes[key], dict)
    }
    return base | changes | {key: merged(base[key], changes[key]) for key in both}


def records(folder, kind="train"):
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["kind"] == kind]


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def free_port():
    """Below the ephemeral range, so that no outgoing connection takes it while its server is still starting."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", 10000 + secrets.randbelow(20000))) as probe:
            return probe.getsockname()[1]


def all_ended(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


@dataclass
class Plain:
    losses: list
    norms: list
    model: torch.nn.Module


class Tiny:
    """A model and a corpus in a folder, with a recipe that trains one on the other."""

    def __init__(self, folder, config=None, **changes):
        self.folder, self.run = Path(folder), Path(folder) / "run"
        self.folder.mkdir(exist_ok=True)
        lines = [" ".join(str(row * step % 97) for step in range(5 + row % 11)) for row in range(1, 120)]
        (self.folder / "corpus.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
        prefix = str(self.folder / "corpus")
        assert main(["index", f"{prefix}.jsonl", "--output", prefix, "--tokenizer", "bytes", "--workers", "1"]) == 0
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**(config or TINY))).save_pretrained(
            self.folder / "start"
        )
        base = {
            "task": "pretrain",
            "device": "cpu",
            "run_dir": str(self.run),
            "model": {"path": str(self.folder / "start"), "tokenizer": "bytes"},
            "data": {"train": prefix, "split": "90,10", "seq_len": 16},
            "train": {"steps": 20, "global_batch": 7, "micro_batch": 2, "hang_timeout": "2m"},
            "optimizer": {"lr": 2e-3},
            "schedule": {"name": "linear", "warmup": 4, "min_lr": 0},
            "eval": {"max_samples": 5, "at_start": False},
        }
        self.values = merged(base, changes)

    def recipe(self, **changes):
        return Recipe.load(merged(self.values, changes))

    def file(self, **changes):
        path = self.folder / "recipe.yaml"
        path.write_text(yaml.safe_dump(merged(self.values, changes)))
        return str(path)

    def fit(self, nproc=1, *, stop_at=None, fresh=False, start_from=None, allow_change=(), restarts=0, **changes):
        """Returns the run's training records so far."""
        recipe = self.recipe(**changes)
        trainer = EnvTrainer(recipe, nproc=nproc, max_restarts=restarts)
        self.result = trainer.fit(stop_at=stop_at, fresh=fresh, start_from=start_from, allow_change=allow_change)
        return records(recipe.run_dir)

    def start(self, *arguments, **where):
        """`trainer launch` on the file written last, as a process whose output is `process.output()`."""
        log = self.folder / f"output-{time.monotonic_ns()}.txt"
        log.touch()
        process = Forked(["launch", str(self.folder / "recipe.yaml"), *map(str, arguments)], log, **where)
        process.output = log.read_text
        return process

    def last_step(self):
        try:
            return max((record["step"] for record in records(self.run)), default=0)
        except (OSError, ValueError):
            return 0

    def rows(self, split=0):
        train, data = self.values["train"], self.values["data"]
        counts = [train["steps"] * train["global_batch"], 0, 0]
        return build_train_valid_test_datasets(data["train"], data["split"], counts, data["seq_len"], 2023)[split]

    def plain(self, make_optimizer=None, skip=(), clip_value=None):
        """The recipe's defaults, written out with nothing but torch and transformers."""
        model, rows = AutoModelForCausalLM.from_pretrained(self.folder / "start").train(), self.rows()
        steps, size = self.values["train"]["steps"], self.values["train"]["global_batch"]
        groups = [{"params": [p], "weight_decay": 0.1 if p.ndim > 1 else 0.0} for p in model.parameters()]
        optimizer = make_optimizer(model) if make_optimizer else torch.optim.AdamW(groups, 2e-3, (0.9, 0.95))
        peaks, result = [group["lr"] for group in optimizer.param_groups], Plain([], [], model)
        for step in range(1, steps + 1):
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * (step / 4 if step <= 4 else (steps - step) / (steps - 4))
            ids = torch.stack([torch.tensor(rows[row]["input_ids"]) for row in range((step - 1) * size, step * size)])
            loss = model(ids, labels=ids).loss
            loss.backward()
            result.losses.append(loss.item())
            result.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            if clip_value:
                torch.nn.utils.clip_grad_value_(model.parameters(), clip_value)
            if step not in skip:
                optimizer.step()
            model.zero_grad()
        return result

    def assert_equals(self, plain, found, precision="fp32"):
        """The records, and in fp32 the finished model's logits, are within the contract's tolerances."""
        loss_gap, norm_gap = TOLERANCES[precision]
        assert [record["step"] for record in found] == list(range(1, len(plain.losses) + 1))
        applied = [record for record in found if not record["skipped"]]
        assert len(applied) > len(found) / 2
        for record in applied:
            assert record["loss"] == pytest.approx(plain.losses[record["step"] - 1], abs=loss_gap, rel=0), record
            assert record["grad_norm"] == pytest.approx(plain.norms[record["step"] - 1], rel=norm_gap), record
        ids = torch.tensor(self.rows(1)[0]["input_ids"])[None]
        ours, theirs = (model(ids, labels=ids) for model in (self.finished_model(), plain.model.eval()))
        assert ours.loss.item() == pytest.approx(theirs.loss.item(), abs=loss_gap, rel=0)
        if precision == "fp32":
            torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-3, rtol=0)

    def finished_model(self, folder=None):
        model, report = AutoModelForCausalLM.from_pretrained(folder or self.run / "model", output_loading_info=True)
        assert not any(report.values()), report
        return model
