"""Runs that diverge, files that change or tear, plugins and optimizers that do more than we see."""

import errno
import json
import os
import shutil
import time
from importlib import metadata

import pytest
import torch
from torch import nn

from tests.harness.runs import FAULTS, Tiny, records
from trainer_core import EnvTrainer, RunError, UserError, hookimpl
from trainer_core.cli import main
from trainer_core.run.checkpoints.finding import reading


@pytest.fixture
def tiny(tmp_path):
    return Tiny(tmp_path, observers={"tensorboard": False})


def saved(tiny):
    return sorted(int(path.name[5:]) for path in (tiny.run / "checkpoints").glob("step-*"))


def fit_with(tiny, plugin, **changes):
    EnvTrainer(tiny.recipe(**changes), plugins=[plugin]).fit()


def after_step(step, act):
    class Plugin:
        @hookimpl
        def trainer_step_finished(self, record):
            if record["step"] == step:
                act()

    return Plugin()


def patching(patch):
    class Plugin:
        @hookimpl
        def trainer_model_built(self, model):
            patch(model)

    return Plugin()


def test_a_run_that_ends_diverged_fails_and_keeps_its_healthy_checkpoint(tiny, capsys):
    keys = {"checkpoint": {"every": 1, "keep": 1}, "train": {"steps": 8}, "schedule": {"warmup": 0}}
    tiny.fit(stop_at=2, **keys)
    for _ in range(2):
        assert main(["launch", tiny.file(**keys), "optimizer.lr=1e30", "--allow-change", "optimizer.lr"]) == 1
        assert saved(tiny) == [2, 3]
    assert "Finished" not in capsys.readouterr().out
    assert not (tiny.run / "model").exists()


def test_a_last_validation_that_is_not_finite_fails_each_time(tiny, monkeypatch):
    monkeypatch.setenv("TEST_FAULT", json.dumps({"passes": [9], "do": "nan"}))
    for _ in range(2):
        with pytest.raises(RunError, match="validation loss after the last step is not finite"):
            tiny.fit(train={"steps": 2}, plugins=[FAULTS])


def test_a_checkpoint_that_falls_on_a_bad_step_waits_for_the_next(tiny, monkeypatch):
    monkeypatch.setenv("TEST_FAULT", json.dumps({"passes": [9], "do": "nan"}))
    tiny.fit(train={"steps": 7}, checkpoint={"every": 3}, plugins=[FAULTS])
    assert saved(tiny) == [4, 6, 7]


@pytest.mark.parametrize(("how", "ending"), [("overwritten", "bin"), ("cut short", "bin"), ("cut short", "idx")])
def test_data_that_changes_under_a_run_stops_it_saved(tiny, how, ending):
    path = tiny.folder / f"corpus.{ending}"
    before = path.read_bytes()

    def spoil():
        time.sleep(0.05)  # for the rows that are being read ahead
        with path.open("r+b") as file:
            file.write(b"x\0" * 50) if how == "overwritten" else file.truncate(10)

    with pytest.raises(UserError, match=f"corpus.{ending} was {how} while in use"):
        fit_with(tiny, after_step(5, spoil))
    assert saved(tiny) == [6]
    path.write_bytes(before)
    fit_with(tiny, after_step(9, path.touch))
    tiny.assert_equals(tiny.plain(), records(tiny.run))


def test_an_edited_plugin_and_another_library_are_noted(tiny, capsys, monkeypatch):
    from trainer_core.startup import environment

    (plugin := tiny.folder / "own.py").write_text("RATE = 1\n")
    for step in (1, 2):
        tiny.fit(stop_at=step, plugins=[str(plugin)])
    assert "note" not in capsys.readouterr().out
    plugin.write_text("RATE = 2\n")
    monkeypatch.setattr(environment, "version", lambda name: "99")
    tiny.fit(stop_at=3, plugins=[str(plugin)])
    output = capsys.readouterr().out
    assert f"the code of the plugin {plugin} has changed" in output
    assert f"torch {metadata.version('torch')} is now 99" in output


def test_a_prune_that_fails_is_a_note_and_is_tried_again(tiny, monkeypatch, capsys):
    remove = shutil.rmtree

    def busy(path, ignore_errors=False):
        if "step-00000002" in str(path) and not ignore_errors:
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        remove(path, ignore_errors)

    monkeypatch.setattr(shutil, "rmtree", busy)
    tiny.fit(checkpoint={"every": 2, "keep": 1})
    assert "note: cannot remove the old checkpoint" in capsys.readouterr().out
    assert [path.name for path in (tiny.run / "checkpoints").iterdir()] == ["step-00000020"]


def test_a_checkpoint_that_is_being_read_is_not_pruned(tiny):
    keys = {"checkpoint": {"every": 2, "keep": 1}}
    tiny.fit(stop_at=2, **keys)
    with reading(tiny.run):
        tiny.fit(stop_at=8, **keys)
    assert saved(tiny) == [2, 8]
    tiny.fit(**keys)
    assert saved(tiny) == [20]


def test_a_node_waits_longer_than_nfs_remembers_a_missing_name(tmp_path, monkeypatch):
    from pathlib import Path
    from types import SimpleNamespace

    from trainer_core.run import sharing
    from trainer_core.run.run_folder import RunFolder

    clock, notes = SimpleNamespace(now=0.0), []
    clock.monotonic, clock.sleep = lambda: clock.now, lambda seconds: setattr(clock, "now", clock.now + seconds)
    world = SimpleNamespace(rank=0, size=2, local_size=1, gather=lambda value: [value])
    monkeypatch.setattr(sharing, "time", clock)
    monkeypatch.setattr(sharing, "from_first", lambda _, work: work())
    with monkeypatch.context() as patch:
        patch.setattr(Path, "exists", lambda _: clock.now > 61)
        sharing.check_shared(RunFolder(tmp_path), world, notes.append)
    assert len(notes) == 1


@pytest.mark.parametrize("text", ['{"version": 1, "id": "a', '{"version": 1}', "[]", ""])
def test_a_damaged_run_json_gets_one_line_and_stays(tiny, text, capsys):
    tiny.fit(stop_at=1)
    (tiny.run / "run.json").write_text(text)
    for words in (["launch", tiny.file()], ["inspect", str(tiny.run)], ["report", str(tiny.run)]):
        capsys.readouterr()
        assert main(words) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert "run.json is damaged" in line
    assert (tiny.run / "run.json").read_text() == text


@pytest.mark.parametrize(
    "bad", ['{"kind": "train", "step": 900, "loss": 1}', "[1]", '{"step": "2"}', '{"step": 2, "loss": "x"}']
)
def test_a_wrong_line_of_metrics_costs_no_other(tiny, bad, capsys):
    tiny.fit(stop_at=4)
    lines = (tiny.run / "metrics.jsonl").read_text().splitlines()
    (tiny.run / "metrics.jsonl").write_text("\n".join([lines[0], bad, *lines[1:], ""]))
    capsys.readouterr()
    assert (
        main(["inspect", str(tiny.run)])
        == main(["report", str(tiny.run), "--output", str(tiny.folder / "r.html")])
        == 0
    )
    assert capsys.readouterr().err.count("note: line 2 of") == 2 * ("900" not in bad)
    assert [record["step"] for record in tiny.fit(stop_at=6)] == [1, 2, 3, 4, 5, 6]


def test_a_default_written_out_is_no_change(tmp_path):
    from tests.finetuning.support import Job

    job = Job(tmp_path, "dpo")
    job.fit(stop_at=1)
    job.fit(stop_at=2, tasks={"dpo": {"beta": 0.1}, "other": {"a": 1}}, data={"split": "8/2"})
    with pytest.raises(UserError, match=r"tasks\.dpo\.beta"):
        job.fit(tasks={"dpo": {"beta": 0.2}})


def test_no_secret_reaches_a_file(tiny):
    own = {
        "uri": "http://bob:a@SECRET@host/?token=SECRET&page=2",
        "other": ["postgresql://bob:SECRET/x#@host:5432/db", "https://host/x?X-Amz-Signature=SECRET"],
        **dict.fromkeys(("passwd", "api-key", "apiKey", "client_secret", "AWS_SECRET_ACCESS_KEY"), "SECRET"),
    }
    kept = {"text_key": "body", "eos_token": "</s>", "url": "http://host:80/a@b"}
    tiny.fit(
        stop_at=1,
        tasks={"other": own | kept},
        backends={"other": {"neptune_token": "SECRET"}},
        observers={"tensorboard": True},
    )
    assert main(["report", str(tiny.run), "--output", str(tiny.run / "r.html")]) == 0
    assert [path for path in tiny.run.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()] == []
    for part in ("http://host/?page=2", "postgresql://host:5432/db", *kept.values()):
        assert part in (tiny.run / "recipe.yaml").read_text()


@pytest.mark.parametrize(
    "patch",
    [
        lambda model: nn.init.zeros_(model.lm_head.weight),
        lambda model: model.lm_head.weight.data[3].mul_(2),
        lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data * 2),
        lambda model: setattr(model.lm_head, "weight", nn.Parameter(model.lm_head.weight / 2)),
        lambda model: setattr(model, "loss_function", lambda **_: 0),
    ],
)
def test_a_plugins_change_that_would_be_lost_is_refused(tiny, patch):
    with pytest.raises(UserError, match=r"trainer_model_built sets (lm_head.weight|the model's loss_function)"):
        fit_with(tiny, patching(patch))


def test_a_plugins_new_parameter_acts(tiny):
    fit_with(
        tiny,
        patching(lambda model: setattr(model.lm_head, "weight", nn.Parameter(torch.zeros(257, 32)))),
        train={"steps": 1},
    )
    assert records(tiny.run)[0]["loss"] == pytest.approx(torch.tensor(257.0).log().item())


class GrowingSteps(torch.optim.Optimizer):
    """Like Prodigy: a step size that starts tiny, and grows by a sum over all the weights."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "size": 1e-6, "count": 0})

    @torch.no_grad()
    def step(self):
        total = sum(p.grad.abs().sum().item() for group in self.param_groups for p in group["params"])
        for group in self.param_groups:
            group["size"], group["count"] = (
                group["size"] * (3 + total / (1 + total)) ** (group["count"] < 9),
                group["count"] + 1,
            )
            for p in group["params"]:
                p.sub_(p.grad.sign(), alpha=group["lr"] * group["size"])


class CountsInAnAttribute(torch.optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        for group in self.param_groups:
            for p in group["params"]:
                p.data.sub_(p.grad, alpha=group["lr"] / self.count)


def test_state_in_param_groups_resumes_exactly_and_is_not_sharded(tiny):
    keys = {"optimizer": {"name": f"{__name__}:GrowingSteps"}}
    tiny.fit(stop_at=7, **keys)
    resumed, untouched = tiny.fit(**keys), tiny.fit(run_dir=str(tiny.folder / "other"), **keys)
    assert [record["loss"] for record in resumed] == [record["loss"] for record in untouched]
    with pytest.raises(UserError, match="needs all tensors on one rank"):
        tiny.fit(fresh=True, env="bmtrain", **keys)


def test_state_that_no_checkpoint_holds_is_told_at_the_start_and_refused_at_a_resume(tiny, capsys):
    keys = {"optimizer": {"name": f"{__name__}:CountsInAnAttribute"}}
    tiny.fit(stop_at=2, **keys)
    assert "cannot be resumed" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"--allow-change optimizer\.name"):
        tiny.fit(**keys)
    assert len(tiny.fit(allow_change=["optimizer.name"], **keys)) == 20


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_the_usual_deepspeed_json_works(tiny, precision):
    half = {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 7, "hysteresis": 2, "min_loss_scale": 1}
    backend = {"deepspeed": {"config": {"fp16": half}}}
    [record] = tiny.fit(stop_at=1, env="deepspeed", backends=backend, train={"precision": precision})
    assert record.get("loss_scale") == (128 if precision == "fp16" else None)
