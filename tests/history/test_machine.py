"""Random lives of real runs, against `expected.py`.

For a longer search, with other random choices: HISTORY_MINUTES=30 pytest tests/history/test_machine.py -s
"""

import json
import os
import re
import shutil
import signal
import time
import uuid
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import fsspec
import pytest
import yaml
from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from safetensors.numpy import load

from tests.finetuning.support import write_rows
from tests.harness.runs import TINY
from tests.history.expected import Expected, Settings

CHARACTERS = {"first": range(33, 40), "second": range(40, 48), "main": range(48, 88), "other": range(108, 127)}
ADDED = range(88, 108)
MODEL = TINY | {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
ALLOWED = [word for key in ("optimizer.lr", "train.steps", "data") for word in ("--allow-change", key)]
CHANGES = st.sets(st.sampled_from(["lr", "longer", "shorter", "grown", "other", "blend", "valid", "ship"]), max_size=2)
KILLS = st.lists(st.integers(1, 45), max_size=2)
MOVES = {"which": st.integers(0, 2), "changes": CHANGES, "steps": st.integers(1, 7), "kills": KILLS}


@dataclass
class Run:
    folder: str
    expected: Expected
    settings: Settings
    ship: str
    harmed: list[int]
    step: int = 0
    """Of its newest checkpoint."""
    returned_to: int | None = None
    has_gone_back: bool = False


class Lives(RuleBasedStateMachine):
    def __init__(self, trainer, folder, files, root, counts):
        super().__init__()
        self.trainer, self.files, self.counts = trainer, files, counts
        self.folder = folder / (name := uuid.uuid4().hex)
        self.root, self.runs, self.main = f"{root}/{name}", [], list(CHARACTERS["main"])
        self.validated, self.trained = {}, {}
        """The characters met, by validation set."""

    @initialize(
        task=st.sampled_from(["pretrain", "sft"]),
        has_phases=st.booleans(),
        keep=st.integers(1, 3),
        keep_every=st.sampled_from([None, 4]),
        ship=st.sampled_from(["last", "best"]),
        kills=KILLS,
    )
    def start(self, task, has_phases, keep, keep_every, ship, kills):
        self.task, self.rules = task, {"every": 3, "keep": keep, "keep_every": keep_every, "keep_best": True}
        self.folder.mkdir()
        for name, characters in CHARACTERS.items():
            self.write(name, characters)
        self.runs.append(run := Run(f"{self.root}/run-0", Expected(has_phases), Settings(0.1, 12), ship, []))
        self.launch(run, 3, kills)

    @rule(**MOVES, harm=st.sampled_from([None, 1, 1, 2, 4]))
    def go_on(self, which, changes, steps, kills, harm):
        run = self.runs[which % len(self.runs)]
        if harm and not {run.step + harm + near for near in range(-4, 6)} & set(run.harmed):
            run.harmed += [run.step + harm, run.step + harm + 1]
        self.change(run, changes, run.step)
        self.launch(run, run.step + steps, kills)

    @rule(**MOVES)
    def spike_after_a_change_and_finish(self, which, changes, steps, kills):
        self.go_on(which, changes - {"other", "blend", "grown"} | {"lr"}, steps + 4, kills, harm=1)
        run = self.runs[which % len(self.runs)]
        self.launch(run, run.settings.steps, [])

    @rule(**MOVES, back=st.integers(0, 3))
    def go_back(self, which, changes, steps, kills, back):
        run = self.runs[which % len(self.runs)]
        step, run.has_gone_back = self.one_kept(run, back), True
        # The same command again would only continue, so this one has a new rate.
        self.change(run, changes | {"lr"}, step)
        self.launch(run, step + steps, kills, f"{run.folder}/checkpoints/step-{step:08d}", goes_back=True)
        run.returned_to = step

    @precondition(lambda self: any(run.returned_to for run in self.runs))
    @rule(which=MOVES["which"], steps=MOVES["steps"])
    def repeat_the_return(self, which, steps):
        run = self.runs[which % len(self.runs)]
        if run.returned_to is None:
            return
        since = {replace(one, steps=0) for after, one in run.expected.changes if after >= run.returned_to}
        if since == {replace(run.settings, steps=0)} and run.settings == run.expected.changes[-1][1]:
            before, source = run.step, f"{run.folder}/checkpoints/step-{run.returned_to:08d}"
            assert self.launch(run, run.step + steps, [], source) in (None, before)

    @precondition(lambda self: len(self.runs) < 3)
    @rule(**MOVES, back=st.integers(0, 3))
    def branch(self, which, changes, steps, kills, back):
        parent = self.runs[which % len(self.runs)]
        step, folder = self.one_kept(parent, back), f"{self.root}/run-{len(self.runs)}"
        run = replace(parent, folder=folder, harmed=[], step=step, returned_to=None, has_gone_back=False)
        self.change(run, changes | {"longer"}, step)
        run.expected = parent.expected.branch(step, run.settings, folder)
        self.runs.append(run)
        self.launch(run, step + steps, kills, f"{parent.folder}/checkpoints/step-{step:08d}")

    @rule(which=MOVES["which"], is_last=st.booleans())
    def export(self, which, is_last):
        run = self.runs[which % len(self.runs)]
        step = self.exported(run, ["--last"] * is_last)
        assert step == run.step if is_last else self.is_shipped(run, step)

    def teardown(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        if self.files.exists(self.root):
            self.files.rm(self.root, recursive=True)

    def write(self, name, characters):
        texts = [chr(number) * (3 + number % 4) for number in characters]
        rows = [{"text": text} if self.task == "pretrain" else {"prompt": text[0], "response": text} for text in texts]
        write_rows(self.folder / f"{name}.jsonl", rows)

    def change(self, run, changes, step):
        now = run.settings
        if "lr" in changes:
            now = replace(now, lr=round(now.lr * 0.9, 6))
        if "longer" in changes or now.steps <= step + 2:
            now = replace(now, steps=max(now.steps, step) + 6)
        elif "shorter" in changes and now.steps > max(step + 6, 12):
            now, run.returned_to = replace(now, steps=now.steps - 2), None
        if changes & {"other", "blend"}:
            now = replace(now, data=("other",) if "other" in changes else ("main", "other"))
        if "valid" in changes:
            now = replace(now, valid="second" if now.valid == "first" else "first")
        if "ship" in changes:
            run.ship = "best" if run.ship == "last" else "last"
        has_nothing_to_retake = all(one.expected.changes[-1][0] <= one.step for one in self.runs)
        if "grown" in changes and has_nothing_to_retake and (new := [n for n in ADDED if n not in self.main][:4]):
            self.main = [*new[:2], *self.main[:-3], new[2], *self.main[-3:], new[3]]
            self.write("main", self.main)
            for one in self.runs:
                one.returned_to = None
            now = replace(now, lr=round(now.lr * 0.9, 6))  # so that the change shows in the settings
            for other in (one for one in self.runs if one is not run):
                other.settings = replace(other.settings, lr=round(other.settings.lr * 0.9, 6))
        run.settings = now

    def recipe(self, run):
        now = run.settings
        blend = [{"path": str(self.folder / f"{name}.jsonl")} for name in now.data]
        valid = {"valid": str(self.folder / f"{now.valid}.jsonl")} if now.valid else {"split": "80,20"}
        phases = [{"after": "30%", "train": {"global_batch": 3}}, {"after": "60%", "data": {"split": "100"}}]
        values = {
            **{"task": self.task, "device": "cpu", "plugins": [str(Path(__file__).with_name("recorder.py"))]},
            "model": {"config": MODEL, "tokenizer": "bytes"},
            "data": {"train": blend, "seq_len": 8, "pack": False, **valid},
            "train": {"steps": now.steps, "global_batch": 2, "micro_batch": 64},
            "phases": phases * run.expected.has_phases,
            "optimizer": {"lr": now.lr},
            "schedule": {"name": "linear", "warmup": 0, "min_lr": "50%"},
            "eval": {"every": 2},
            "checkpoint": self.rules | {"ship": run.ship},
            "observers": {"tensorboard": False},
        }
        values["train"]["spikes"] = {"window": 4, "patience": 2, "sigma": 1e5}
        (file := self.folder / "recipe.yaml").write_text(yaml.safe_dump(values))
        return file

    def launch(self, run, stop_at, kills, source=None, goes_back=False):
        """The same command, until it is not killed. Returns the step that it last started from."""
        words = ["launch", self.recipe(run), f"run_dir={run.folder}", "--stop-at", stop_at, *ALLOWED]
        words += ["--from", source] if source else []
        for kill_at in (*kills, None):
            before, record = self.checkpoints(run), self.folder / "record.jsonl"
            record.write_text("")
            status, output = self.trainer(words, kill_at, TEST_RECORD=str(record), TEST_HARM=json.dumps(run.harmed))
            note(f"{run.settings} {words[3:5]} from {source}, killed at {kill_at}: {status}\n{output}")
            events = list(map(json.loads, record.read_text().splitlines()))
            starts = [event["step"] for event in events if event["kind"] == "start"]
            if starts:
                run.expected.launched(starts[0], run.settings, goes_back)
                goes_back = False
            self.follow(run, events)
            self.counts.update(launches=1, kills=status != 0, roll_backs=output.count("were spikes"))
            self.counts.update(retakes=output.count("are repeated with"), returns=output.count("and what it saved"))
            self.check_retention(run, before, {event["step"] for event in events if event["kind"] == "saved"})
            if status != -signal.SIGKILL:
                break
            if self.files.exists(lease := f"{run.folder}/.lease"):
                self.files.rm(lease)  # it would lapse
            if "saved " in output and "a spike" not in output:  # which may send it back to before its first checkpoint
                self.exported(run, [])
        assert status == 0, output
        self.check_end(run, stop_at, output)
        return starts[0] if starts else None

    def follow(self, run, events):
        expected = run.expected
        for event in events:
            step, tokens = event["step"], set(event.get("tokens", ()))
            if event["kind"] == "start":
                expected.started(step)
            elif event["kind"] == "valid":
                expected.losses[step] = event["loss"]
                assert self.validated.setdefault(expected.validation_at(step), tokens) == tokens, event
            elif event["kind"] == "step":
                expected.weights[step] = event["weights"]
                assert event["lr"] == pytest.approx(expected.rate_at(step)), event
                assert event["rows"] in (0, expected.batch_at(step)), event  # none if it is passed over
                own = [self.main if name == "main" else CHARACTERS[name] for name in expected.settings_at(step).data]
                assert tokens <= {number for characters in own for number in characters}, event
                self.trained.setdefault(expected.validation_at(step), set()).update(tokens)
        for name, tokens in self.validated.items():
            assert tokens and not tokens & self.trained.get(name, set()), name
            if self.task == "pretrain" and name == ("main", None):
                assert tokens <= set(CHARACTERS["main"][32:])

    def checkpoints(self, run):
        """The step of each, wherever it is in the folder, by the digest in its manifest."""
        self.files.invalidate_cache()
        paths = [path for path in self.files.find(run.folder) if re.search(r"/step-\d+/manifest.json$", path)]
        return {json.loads(self.files.cat(path))["sha256"]: (int(path[-22:-14]), path) for path in paths}

    def check_retention(self, run, before, saved):
        after = self.checkpoints(run)
        gone = [before[digest] for digest in before.keys() - after.keys()]
        assert not any("/abandoned/" in path for _, path in gone)
        ever = {step for step, _ in (*before.values(), *after.values())} | saved
        for step in {step for step, _ in gone} | (saved - {step for step, _ in after.values()}):
            assert sum(other > step for other in ever) >= self.rules["keep"], step
            assert not (self.rules["keep_every"] and step % self.rules["keep_every"] == 0), step

    def kept(self, run):
        return sorted(step for step, path in self.checkpoints(run).values() if "/abandoned/" not in path)

    def one_kept(self, run, back):
        steps = self.kept(run)
        return steps[-1 - back % len(steps)]

    def check_end(self, run, stop_at, output):
        run.step = self.kept(run)[-1]
        assert run.step >= min(stop_at, run.settings.steps)
        lines = self.files.cat(f"{run.folder}/metrics.jsonl").splitlines()
        steps = [record["step"] for record in map(json.loads, lines) if record["kind"] == "train"]
        assert steps == list(range(run.expected.first_step + 1, run.step + 1))
        named = re.search(r"model,? of step (\d+)", output)
        assert bool(named) == (run.step == run.settings.steps), output
        if named:
            self.counts.update(models=1)
            assert self.is_shipped(run, int(named[1]))
            self.check_weights(run, int(named[1]), self.files.cat(f"{run.folder}/model/model.safetensors"))

    def is_shipped(self, run, step):
        best = run.expected.best(run.step) if run.ship == "best" else None
        # A return by hand may lead to a time whose best step has been pruned since.
        return step == (best or run.step) or (best is not None and run.has_gone_back and best not in self.kept(run))

    def exported(self, run, flags):
        shutil.rmtree(folder := self.folder / "export", ignore_errors=True)
        status, output = self.trainer(["export", run.folder, "--no-check", "--output", folder, *flags])
        assert status == 0, output
        self.counts.update(exports=1)
        step = int(re.search(r"Wrote step (\d+)", output)[1])
        self.check_weights(run, step, (folder / "model.safetensors").read_bytes())
        return step

    def check_weights(self, run, step, file):
        total = sum(one.astype("float64").sum() for one in load(file).values())
        assert total == pytest.approx(run.expected.weights[step], abs=1e-9)


@pytest.mark.parametrize(("place", "lives"), [("folder", 3), ("bucket", 1)])
def test_whatever_happens_to_a_run(trainer, tmp_path, request, place, lives):
    files = request.getfixturevalue("store") if place == "bucket" else fsspec.filesystem("file")
    root, counts = "s3://runs/lives" if place == "bucket" else str(tmp_path / "runs"), Counter()
    minutes = float(os.environ.get("HISTORY_MINUTES", 0))
    until, number = time.monotonic() + minutes * 30, int(time.time()) if minutes else 0
    rules = settings(max_examples=lives + 1, stateful_step_count=12 if minutes else 6, deadline=None, database=None)
    rules = settings(rules, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    while not counts or time.monotonic() < until:
        number += 1
        machine = seed(number)(lambda: Lives(trainer, tmp_path, files, root, counts))
        run_state_machine_as_test(machine, settings=rules)
    print(f"\n{place}: {dict(counts)}")
    assert counts["kills"] and counts["launches"] > counts["kills"]
