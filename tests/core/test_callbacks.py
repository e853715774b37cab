"""Callbacks, the state that they keep in checkpoints, and the moving average that is built on both."""

import json
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.harness.runs import ROOT, Tiny, records
from trainer_core import RunError, UserError
from trainer_core.cli import main
from trainer_core.run.checkpoints.manifest import Manifest

DECAY = 0.9
EMA = {"ema": {"decay": DECAY}}
PLUGIN = """
import os, signal
import torch
from trainer_core import api, hookimpl
from trainer_core.tasks.pretrain import Pretrain

class Kill(api.Callback):
    class Options(api.Options):
        free_keys = ("at",)
        at: int = 0

    def before_step(self, trainer, step):
        if step.number == self.options.at and trainer.world.rank == trainer.world.size - 1:
            os.kill(os.getpid(), signal.SIGKILL)

class Count(api.Callback):
    steps = 0

    def setup(self, trainer):
        self.losses = torch.zeros(3)
        first, last = (10 * (trainer.world.rank + end) // trainer.world.size for end in (0, 1))
        self.ramp = api.Slice("ramp", (10,), api.Flat(first, last), torch.zeros(last - first))

    def after_step(self, trainer, step):
        self.steps += 1
        self.losses[step.number % 3] += step.loss if step.applied else 0
        self.ramp.tensor.add_(torch.arange(self.ramp.region.start, self.ramp.region.stop))
        step.metrics |= {"steps": self.steps, "losses": self.losses.sum()}
        step.metrics["ramp"] = trainer.world.sum([self.ramp.tensor.square().sum().item()])[0]
        step.metrics["corner"] = trainer.full_weight("lm_head.weight")[-1, -1]

    def on_evaluation(self, trainer, split, scores):
        scores["steps"] = self.steps

    def state_dict(self):
        return {"steps": self.steps, "losses": self.losses, "ramp": [self.ramp]}

    def load_state_dict(self, state):
        self.steps, self.losses = state["steps"], state["losses"]
        state["ramp"].fill([self.ramp])

class Shifted(Pretrain):
    Callback = Count

    def loss(self, model, batch):
        output = super().loss(model, batch)
        shift = torch.tensor(float(self.callback.steps * self.measure(batch).weight))
        return api.Output(output.loss, {"shift": shift})

class Odd(api.Callback):
    class Options(api.Options):
        how: str

    def setup(self, trainer):
        self.rank = trainer.world.rank

    def state_dict(self):
        part, short = (api.Slice("w", (2,), api.Flat(0, 2), torch.zeros(size)) for size in (2, 1))
        kinds = {"keys": {1: 2}, "rank": self.rank, "twice": [part, part], "short": [short]}
        kinds["complex"] = torch.tensor(1j)
        return {"value": kinds[self.options.how]}

    def load_state_dict(self, state):
        pass

class Steer(api.Callback):
    def before_step(self, trainer, step):
        step.skip = step.number == 3

    def after_step(self, trainer, step):
        trainer.wants_stop = step.number == 5 and trainer.world.rank == 1

class Wrong(api.Callback):
    class Options(api.Options):
        does: str

    def before_step(self, trainer, step):
        exec(self.options.does)

class Plateau(api.Callback):
    scale = 1.0

    def before_step(self, trainer, step):
        step.lr *= self.scale
        trainer.wants_stop = step.number == 3

    def on_evaluation(self, trainer, split, scores):
        self.scale /= 2

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]

class Cap(api.Callback):
    def before_step(self, trainer, step):
        step.lr = min(step.lr, 1e-4)

@hookimpl
def trainer_register_callbacks():
    return {"wrong": Wrong, "plateau": Plateau, "cap": Cap, "kill": Kill, "count": Count, "odd": Odd, "steer": Steer}

@hookimpl
def trainer_register_tasks():
    return {"shifted": Shifted}
"""


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "own.py").write_text(PLUGIN)
    return Tiny(tmp_path, plugins=[str(tmp_path / "own.py")], train={"steps": 10})


def plain_average(tiny, skip=()):
    """Adam's first moment, taken of the weights of a plain loop, in fp64."""
    moments, updates = {}, []

    def optimizer(model):
        groups = [{"params": [p], "weight_decay": 0.1 if p.ndim > 1 else 0.0} for p in model.parameters()]
        made = torch.optim.AdamW(groups, 2e-3, (0.9, 0.95))

        def average(*_):
            updates.append(1)
            for name, weight in model.named_parameters():
                moments[name] = DECAY * moments.get(name, 0) + (1 - DECAY) * weight.detach().double()

        made.register_step_post_hook(average)
        return made

    plain = tiny.plain(optimizer, skip=skip)
    return plain, {name: (one / (1 - DECAY ** len(updates))).float() for name, one in moments.items()}


def exported_average(run, *flags):
    output = Path(f"{run}-ema")
    assert main(["export", str(run), "--ema", "--output", str(output), *flags]) == 0
    return load_file(next(output.glob("*.safetensors")))


@pytest.mark.parametrize(
    "layout",
    [
        {"env": "pytorch", "backends": {"pytorch": {"strategy": "fsdp"}}},
        {"env": "bmtrain"},
        {"env": "deepspeed"},
    ],
    ids=lambda layout: layout["env"],
)
def test_the_average_equals_a_plain_loops_across_a_kill_and_other_ranks(tiny, layout):
    same = layout | {"checkpoint": {"every": 2}, "train": {"skip_steps": [3]}}
    with pytest.raises(RunError, match=f"SIGKILL|{signal.SIGKILL.value}"):
        tiny.fit(2, callbacks=EMA | {"kill": {"at": 8}}, **same)
    assert 0 < max(int(one.name[5:]) for one in (tiny.run / "checkpoints").glob("step-*")) < 8
    tiny.fit(3, callbacks=EMA | {"kill": {}}, **same)
    plain, expected = plain_average(tiny, skip=[3])
    torch.testing.assert_close(exported_average(tiny.run), expected, atol=1e-5, rtol=0)
    assert (expected["lm_head.weight"] - plain.model.lm_head.weight).abs().max() > 1e-3


def test_a_copy_of_the_average_outside_the_project_has_its_bits_on_any_layout(tiny, capsys):
    source = (ROOT / "trainer_core/callbacks/ema.py").read_text()
    imports = {line for line in source.splitlines() if "import" in line and "trainer_core" in line}
    assert imports == {"from trainer_core import api"}
    register = "\n\n@api.hookimpl\ndef trainer_register_callbacks():\n    return {'mine': MovingAverage}\n"
    (tiny.folder / "mine.py").write_text(source + register)
    both = {
        "plugins": [str(tiny.folder / "mine.py")],
        "callbacks": EMA | {"mine": EMA["ema"]},
        "train": {"exact": True},
    }
    tiny.fit(1, **both, run_dir=str(tiny.folder / "one"))
    tiny.fit(2, **both, env="bmtrain", stop_at=4)
    tiny.fit(3, **both, backends={"pytorch": {"strategy": "fsdp"}})
    from trainer_core.api import SavedSlices

    expected = exported_average(tiny.folder / "one")
    copy = SavedSlices(Manifest.read(tiny.run / "checkpoints/step-00000010"), "callbacks.mine/weights/")
    torch.testing.assert_close({name: copy.read(name) for name in copy.shapes}, expected, atol=0, rtol=0)

    capsys.readouterr()
    assert main(["eval", str(tiny.run), "--ema", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["valid"]["loss"]
    ids = torch.stack([torch.tensor(tiny.rows(1)[row]["input_ids"]) for row in range(5)])
    assert found == pytest.approx(tiny.finished_model(tiny.folder / "one-ema")(ids, labels=ids).loss.item(), abs=1e-5)


def test_the_average_may_begin_later_and_is_never_dropped_in_silence(tiny, capsys):
    tiny.fit(stop_at=4)
    assert main(["export", str(tiny.run), "--ema", "--output", str(tiny.folder / "none")]) == 2
    assert "callbacks.ema" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"callbacks\.ema\.decay"):
        tiny.fit(callbacks=EMA)
    tiny.fit(callbacks={"ema": True}, allow_change=["callbacks"], stop_at=5)
    assert "no state for callbacks.ema" in "".join(capsys.readouterr())
    assert main(["export", str(tiny.run), "--output", str(tiny.folder / "last")]) == 0
    torch.testing.assert_close(exported_average(tiny.run), load_file(tiny.folder / "last/model.safetensors"))
    with pytest.raises(UserError, match=r"callbacks\.ema\.decay"):
        tiny.fit()
    tiny.fit(callbacks={"ema": {"decay": 0.999}}, stop_at=6)  # the default, written out


def test_a_task_keeps_its_state_through_phases_engines_and_evaluation(tiny, capsys):
    same = {"task": "shifted", "phases": [{"after": 3, "data": {"seq_len": 8}}]}
    tiny.fit(2, env="bmtrain", stop_at=5, **same)
    found = tiny.fit(3, env="deepspeed", **same)
    assert [record["steps"] for record in found] == list(range(1, 11))
    assert [record["shift"] for record in found] == pytest.approx(range(10))
    assert found[-1]["losses"] == pytest.approx(sum(record["loss"] for record in found))
    assert found[-1]["ramp"] == sum((10 * place) ** 2 for place in range(10))
    assert found[-1]["corner"] == tiny.finished_model().lm_head.weight[-1, -1].item()
    capsys.readouterr()
    assert main(["eval", str(tiny.run), "--json", "--env", "pytorch"]) == 0
    for scores in (records(tiny.run, "eval")[-1], json.loads(capsys.readouterr().out)["valid"]):
        assert (scores["shift"], scores["steps"]) == (10, 10)


def test_a_run_that_fails_saves_the_state_of_its_last_good_step(tiny):
    harm = tiny.folder / "harm.py"
    harm.write_text(
        "from trainer_core import hookimpl\n@hookimpl\ndef trainer_before_backward(step, loss):\n"
        "    return loss * float('nan') if step > 4 else None\n"
    )
    with pytest.raises(RunError, match="as they were after step 4"):
        tiny.fit(plugins=[*tiny.values["plugins"], str(harm)], callbacks={"count": {}}, train={"max_bad_steps": 3})
    state = Manifest.read(tiny.run / "checkpoints/step-00000004").plugin_state
    assert state["callbacks.count"]["steps"]["value"] == 4


@pytest.mark.parametrize(
    ("how", "ranks", "message"),
    [
        ("keys", 1, "cannot be saved unchanged"),
        ("rank", 2, "differs"),
        ("twice", 1, "has two"),
        ("short", 1, "has 1 values"),
        ("complex", 1, "is complex"),
    ],
)
def test_state_that_a_checkpoint_would_change_ends_the_run_after_one_step(tiny, how, ranks, message):
    with pytest.raises(RunError, match=rf"callbacks\.odd: state_dict\(\)\['value'\] {message}"):
        tiny.fit(ranks, callbacks={"odd": {"how": how}})
    assert len(records(tiny.run)) == 1


def test_a_callback_skips_a_step_and_stops_the_run_from_any_rank(tiny):
    found = tiny.fit(2, callbacks={"steer": True})
    assert [record["skipped"] for record in found] == [False, False, True, False, False]
    assert not tiny.result.finished
    tiny.assert_equals(tiny.plain(skip=[3]), tiny.fit(callbacks={"steer": True}))


@pytest.mark.parametrize(
    ("callbacks", "message"), [({"emma": {}}, "did you mean ema"), ({"ema": {"decay": 1}}, r"callbacks\.ema\.decay")]
)
def test_a_wrong_callback_is_refused(tiny, callbacks, message):
    with pytest.raises(UserError, match=message):
        tiny.fit(callbacks=callbacks)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ("def after_steps(self, trainer, step): pass", "did you mean after_step"),
        ("def on_step_end(self, trainer, step): pass", "on_step_end is not an event"),
        ("def on_end(self): pass", r"write on_end\(self, trainer\)"),
        ("def __init__(self): pass", r"write __init__\(self, options\)"),
        ("def state_dict(self): return {'a': 1}", "needs both"),
        ("def load_state_dict(self, state): pass", "needs both"),
        ("class Options: pass", "must subclass api.Options"),
    ],
)
def test_a_callback_that_would_be_ignored_or_fail_late_is_refused(tiny, members, message):
    register = "@api.hookimpl\ndef trainer_register_callbacks(): return {'mine': Mine}\n"
    (plugin := tiny.folder / "mine.py").write_text(
        f"from trainer_core import api\nclass Mine(api.Callback):\n    {members}\n{register}"
    )
    with pytest.raises(UserError, match=message):
        tiny.fit(plugins=[str(plugin)], callbacks={"mine": True})
    assert not tiny.run.exists()


@pytest.mark.parametrize(
    ("does", "ranks", "message"),
    [
        ("step.lr *= 1 + trainer.world.rank", 2, "step.lr is .* on rank 0 and .* on rank 1"),
        ("step.skip = trainer.world.rank == 0", 2, "step.skip is True on rank 0 and False on rank 1"),
        ("step.lr = -1", 1, "learning rate of 0 or more"),
        ("step.lr = float('nan')", 1, "learning rate of 0 or more"),
        ("step.metrics['a'] = torch.ones(2)", 1, "give one number"),
    ],
)
def test_a_step_that_a_callback_has_spoilt_stops_the_run(tiny, does, ranks, message):
    with pytest.raises(RunError, match=message):
        tiny.fit(ranks, callbacks={"wrong": {"does": does}})


def test_a_misspelt_attribute_fails_and_a_metric_is_not_dropped_in_silence(tiny, capsys):
    with pytest.raises(AttributeError, match="learning_rate"):
        tiny.fit(callbacks={"wrong": {"does": "step.learning_rate = 0"}})
    tiny.fit(fresh=True, stop_at=2, callbacks={"wrong": {"does": "step.metrics['loss'] = 0"}})
    assert capsys.readouterr().out.count("step.metrics['loss'] is not logged") == 1


def test_a_score_or_extra_metric_is_not_dropped_in_silence(tiny, capsys):
    (plugin := tiny.folder / "mine.py").write_text(
        "from trainer_core import api\n"
        "class Mine(api.Callback):\n"
        "    def on_evaluation(self, trainer, split, scores): scores['loss'] = 0\n"
        "@api.hookimpl\n"
        "def trainer_register_callbacks(): return {'mine': Mine}\n"
        "@api.hookimpl\n"
        "def trainer_extra_metrics(): return {'lr': 0}\n"
    )
    tiny.fit(stop_at=2, plugins=[str(plugin)], callbacks={"mine": True}, eval={"every": 1})
    shown = capsys.readouterr().out
    assert shown.count("score 'loss' is not logged") == shown.count("metric 'lr' is not logged") == 1
    assert all(record["loss"] > 1 for record in records(tiny.run, "eval"))


def test_a_callback_that_acts_on_validation_resumes_in_any_order_and_replays(tiny, capsys):
    same = {"train": {"exact": True}, "eval": {"every": 2}, "checkpoint": {"every": 0, "keep": 1}}
    assert len(tiny.fit(callbacks={"plateau": True, "cap": True}, **same)) == 3
    found = tiny.fit(callbacks={"cap": True, "plateau": True}, stop_at=6, **same)
    assert [record["lr"] for record in found] == [1e-4, 1e-4, 5e-5, 5e-5, 2.5e-5, 2.5e-5]
    assert "the learning rate jumps" not in capsys.readouterr().out
    assert main(["replay", str(tiny.run), "--step", "6", "--json"]) == 0
    replayed = json.loads(capsys.readouterr().out)
    assert (replayed["from_step"], replayed["exact"], replayed["matches"]) == (0, True, True)
