"""Nothing that was made by other code or data is handed back as if it were this code's."""

import importlib
import json
import sys
from argparse import Namespace
from functools import partial

import pytest
import torch
from torch import nn

from tests.finetuning.support import Job, shown, task_for, write_rows
from tests.harness.runs import TINY, Tiny
from trainer_core import EnvTrainer, UserError
from trainer_core.cli import main
from trainer_core.plugins.code_files import CodeFiles
from trainer_core.plugins.code_objects import digest_of_object


def write(folder, **files):
    for name, text in files.items():
        (path := folder / f"{name.replace('__', '/')}.py").parent.mkdir(exist_ok=True)
        path.write_text(text + "\n")


@pytest.mark.parametrize(
    "statement",
    [
        "import kit.inner",
        "from kit import inner",
        "from kit.outer import X",
        "def f():\n    import kit.outer",
        "import importlib\nimportlib.import_module('kit.inner')",
    ],
)
def test_a_files_digest_follows_its_imports_and_ignores_comments(statement, tmp_path):
    write(tmp_path, own=statement, kit__outer="from .inner import X", kit__inner="X = 1", unused="")
    before = CodeFiles(tmp_path / "own.py").digest
    write(tmp_path, kit__inner="X=1  # the same", unused="Y = 2")
    assert CodeFiles(tmp_path / "own.py").digest == before
    write(tmp_path, kit__inner="X = 2")
    assert CodeFiles(tmp_path / "own.py").digest != before


def test_a_transform_runs_again_only_after_a_change_to_what_it_imports_or_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = (
        "from pathlib import Path\nimport row_helper\n"
        "def change(row):\n"
        "    with open('calls.log', 'a') as log: log.write('.')\n"
        "    return row | {'response': row_helper.WORD + Path('end' + '.txt').read_text()}"
    )
    write(tmp_path, own=own, row_helper="WORD = 'old'")
    (tmp_path / "end.txt").write_text("!")
    # As in a notebook, which goes on holding the helper that it imported first.
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "row_helper", held := importlib.import_module("row_helper"))

    def rows():
        return shown(task_for(tmp_path, [{"prompt": "q", "response": "a"}], transform="own.py:change"))

    assert rows() == rows() == ["q[old!$]"]
    assert (tmp_path / "calls.log").read_text() == "."
    write(tmp_path, row_helper="WORD = 'newer'")
    assert rows() == ["q[newer!$]"]
    (tmp_path / "end.txt").write_text("?")
    assert rows() == ["q[newer?$]"]
    assert sys.modules["row_helper"] is held


CELL = """
SCALE, CONFIG, args = 1, {"power": 2}, Namespace(margin=3, output="here")
criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 4.0]), label_smoothing=0.5)
calls, seen, counts = 0, [], {"n": 0}
def helper(x): return x + 6
class Shaper:
    def __init__(self, width): self.w, self.count = width, 0
    def __call__(self, x):
        self.count += 1
        return x * self.w - 7
shaper = Shaper(8)
@torch.enable_grad()
def loss(x, shift=9):
    global calls
    calls += 1
    counts["n"] += 1
    seen.append(x)
    return shaper(helper(x)) * SCALE ** CONFIG["power"] + args.margin + criterion.label_smoothing + shift
"""


def defined_by(cell):
    scope = {"__name__": "__main__", "Namespace": Namespace, "nn": nn, "torch": torch}
    exec(cell, scope)
    return scope["loss"]


@pytest.mark.parametrize("number", "123456789")
def test_an_objects_digest_sees_each_setting_and_helper(number):
    assert digest_of_object(defined_by(CELL.replace(number, "0", 1))) != digest_of_object(defined_by(CELL))


def test_an_objects_digest_ignores_state_and_the_rest_of_the_script():
    before = digest_of_object(loss := defined_by(CELL))
    loss(1)
    assert digest_of_object(loss) == before
    assert digest_of_object(defined_by("# moved\nother = 1\n" + CELL.replace("here", "there"))) == before


def test_a_transformers_models_digest_follows_its_config_and_not_its_weights(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    def made(**changes):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY | changes))

    (saved := made()).save_pretrained(tmp_path)
    assert digest_of_object(saved) == digest_of_object(made()) != digest_of_object(made(attention_dropout=0.1))


def squares(model, batch, scale=1):
    return model(batch).square().mean() * scale


def fit(folder, nproc=1, allow_change=(), **changes):
    rows = [torch.tensor([float(number)]) for number in range(8)]
    objects = {"model": nn.Sequential(nn.Linear(1, 1), nn.Tanh()), "train_data": rows, "loss": squares} | changes
    keys = {"run_dir": str(folder), "device": "cpu", "train": {"steps": 2, "global_batch": 4}}
    EnvTrainer(keys | {"observers": {"tensorboard": False}}, nproc=nproc, **objects).fit(allow_change=allow_change)
    return objects["model"]


def test_a_finished_run_from_python_is_refused_after_an_edit_to_any_part(tmp_path):
    from trainer_core import hookimpl

    class Watching:
        @hookimpl
        def trainer_step_finished(self):
            pass

    class Training:
        @hookimpl
        def trainer_before_update(self):
            pass

    trained = fit(tmp_path, nproc=2)
    for same in ({"model": trained}, {"plugins": [Watching()]}):
        torch.testing.assert_close(fit(tmp_path, **same).state_dict(), trained.state_dict())
    edits = {
        "the loss": {"loss": partial(squares, scale=2)},
        "collate": {"collate": lambda rows: torch.stack(rows) + 1},
        "weight": {"weight": lambda batch: 2 * len(batch)},
        "the model": {"model": nn.Sequential(nn.Linear(1, 1), nn.ReLU())},
        "train_data": {"train_data": [torch.tensor([float(number)]) for number in (0, 9, 2, 3, 4, 5, 6, 7)]},
        "the plugin objects": {"plugins": [Training()]},
    }
    for name, edit in edits.items():
        with pytest.raises(UserError, match=f"has finished, and {name} changed .* fresh=True"):
            fit(tmp_path, **edit)
    kept = fit(tmp_path, allow_change=["code"], **edits["the loss"])
    torch.testing.assert_close(kept.state_dict(), trained.state_dict())


def test_a_finished_recipe_is_refused_after_an_edit_to_its_plugin_or_its_data(tmp_path):
    write(tmp_path, own="def later():\n    import plugin_helper", plugin_helper="RATE = 1")
    job = Job(tmp_path, "sft", plugins=[str(tmp_path / "own.py")], train={"steps": 1})
    assert job.fit() == job.fit()
    write(tmp_path, plugin_helper="RATE = 2")
    with pytest.raises(UserError, match=r"the plugin .*own.py changed"):
        job.fit()
    write(tmp_path, plugin_helper="RATE = 1")
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "other", "response": "rows"}] * 30)
    with pytest.raises(UserError, match="not the rows that it was trained on"):
        job.fit()
    assert len(job.fit(allow_change=["data.train"])) == 1


def test_a_resume_after_a_reward_was_mended_goes_on_and_says_so(tmp_path, capsys):
    own = (
        "import reward_helper\n"
        "def reward(completions, **_): return [reward_helper.SIGN * n for n in range(len(completions))]"
    )
    write(tmp_path, own=own, reward_helper="SIGN = -1")
    options = {"rewards": f"{tmp_path}/own.py:reward", "group": 2, "max_new_tokens": 3}
    changes = {"tasks": {"grpo": options}, "train": {"steps": 3, "global_batch": 2}}
    job = Job(tmp_path, "grpo", data={"split": "100"}, **changes)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "why"}] * 6)
    job.fit(stop_at=1)
    write(tmp_path, reward_helper="SIGN = 1")
    assert [record["reward"] > 0 for record in job.fit()] == [False, True, True]
    assert f"the code of the function {options['rewards']} has changed" in capsys.readouterr().out
    first, second = (launch["code"] for launch in json.loads((job.run / "run.json").read_text())["launches"])
    assert [name for name in first if first[name] != second[name]] == [f"the function {options['rewards']}"]


def test_an_edited_score_is_announced_and_leaves_a_finished_run_alone(tmp_path, capsys):
    write(tmp_path, own="def score(**_): return 1")
    generate = {"score": f"{tmp_path}/own.py:score", "max_samples": 1, "max_new_tokens": 1}
    job = Job(tmp_path, "sft", eval={"generate": generate}, train={"steps": 2})
    job.fit(stop_at=1)
    write(tmp_path, own="def score(**_): return 2")
    job.fit()
    assert "the code of eval.generate.score has changed" in capsys.readouterr().out
    write(tmp_path, own="def score(**_): return 3")
    assert len(job.fit()) == 2


@pytest.mark.parametrize("key", ["model.path", "model.lora.adapter", "tasks.distill.teacher"])
def test_a_finished_run_is_refused_when_the_model_that_it_was_made_from_is_trained_again(tmp_path, key):
    first = Job(tmp_path, "sft", train={"steps": 1}, model={"lora": {} if "lora" in key else None})
    first.fit()
    made = str(first.run / "model")
    keys = {
        "model.path": {"model": {"path": made}},
        "model.lora.adapter": {"model": {"lora": {"adapter": made}}},
        "tasks.distill.teacher": {"task": "distill", "tasks": {"distill": {"teacher": made}}},
    }[key] | {"run_dir": str(tmp_path / "second")}
    assert first.fit(**keys) == first.fit(**keys)
    first.fit(train={"steps": 2})
    with pytest.raises(UserError, match=f"{key}: .*not the weights that it was made from"):
        first.fit(**keys)
    first.fit(allow_change=[key], **keys)


def test_a_launch_of_an_earlier_release_that_took_no_step_hides_no_change_of_indexed_data(tmp_path):
    tiny = Tiny(tmp_path, train={"steps": 1})
    tiny.fit()
    state = json.loads((tiny.run / "run.json").read_text())
    state["periods"].append({"after": 1, "cause": "change", "older_encoding": True})  # as a migration marks it
    (tiny.run / "run.json").write_text(json.dumps(state))
    assert len(tiny.fit()) == 1
    write_rows(rows := tmp_path / "other.jsonl", [{"text": f"other row {number}"} for number in range(120)])
    assert main(["index", str(rows), "--output", str(tmp_path / "other"), "--tokenizer", "bytes"]) == 0
    for ending in ("bin", "idx", "description.json", "checksums", "origins"):
        (tmp_path / f"other.{ending}").replace(tmp_path / f"corpus.{ending}")
    with pytest.raises(UserError, match="not the rows that it was trained on"):
        tiny.fit()
