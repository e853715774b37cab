"""Ranks that hold the same slice must agree, unless their backend declares that its replicas differ."""

import pytest
import torch
from safetensors.torch import load_file

from tests.harness.runs import ROOT, Tiny, records
from trainer_core.errors import RunError

PLUGIN = """
import torch
from trainer_core import api

class Dump(api.Callback):
    '''Writes down what its rank holds, apart from the checkpoint.'''

    def setup(self, trainer):
        self.total = torch.zeros_like(trainer.model.lm_head.weight)

    def on_start(self, trainer):
        self.dump(trainer, "start")

    def after_step(self, trainer, step):
        self.total += trainer.model.lm_head.weight.detach()

    def on_end(self, trainer):
        self.dump(trainer, "end")

    def dump(self, trainer, when):
        held = {f"{part.name}:{part.kind}": part.tensor for part in trainer.engine.state()} | {"total": self.total}
        torch.save(held, trainer.folder.parent / f"{when}-{trainer.progress.step}-{trainer.world.rank}.pt")

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]

class Drift(api.Callback):
    '''From step 2 on, the second rank's tensor is not the first's.'''

    class Options(api.Options):
        how: str

    def setup(self, trainer):
        self.values = torch.linspace(1, 2, 5000)

    def after_step(self, trainer, step):
        if step.number == 2 and trainer.world.rank == 1:
            if self.options.how == "rounding":
                self.values = self.values.nextafter(torch.tensor(3.0))
            else:
                self.values[[0, 3000]] = self.values[[3000, 0]]

    def state_dict(self):
        return {"values": [api.Slice("table", (5000,), api.Flat(0, 5000), self.values)]}

    def load_state_dict(self, state):
        self.values = state["values"].read("table")

@api.hookimpl
def trainer_register_callbacks():
    return {"dump": Dump, "drift": Drift}
"""


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "own.py").write_text(PLUGIN)
    plugins = [str(tmp_path / "own.py"), str(ROOT / "tests/backends/local_sgd.py")]
    return Tiny(tmp_path, plugins=plugins, train={"steps": 7})


def test_declared_replicas_are_saved_apart(tiny, capfd):
    def held(when, step, rank):
        return torch.load(tiny.folder / f"{when}-{step}-{rank}.pt")

    local = {"env": "local-sgd", "callbacks": {"dump": True}}
    tiny.fit(2, stop_at=2, **local)
    first, second = held("end", 2, 0), held("end", 2, 1)
    assert not any(torch.equal(first[key], second[key]) for key in first if not key.endswith(":step"))

    tiny.fit(2, stop_at=5, **local)
    for rank in range(2):
        torch.testing.assert_close(held("start", 2, rank), held("end", 2, rank), atol=0, rtol=0)
    assert "every replica continues from" not in "".join(capfd.readouterr())

    tiny.fit(3, **local)
    for rank in range(3):
        torch.testing.assert_close(held("start", 5, rank), held("end", 5, 0), atol=0, rtol=0)
    assert "every replica continues from" in "".join(capfd.readouterr())

    first, second = held("end", 7, 0), held("end", 7, 1)
    for name, weight in load_file(tiny.run / "model/model.safetensors").items():
        assert torch.equal(weight, first[f"{name}:weight"]) and not torch.equal(weight, second[f"{name}:weight"])


def test_undeclared_replicas_that_differ_end_the_run_after_one_step(tiny):
    with pytest.raises(RunError, match=r"differs between ranks 0 and 1.*`replicas_differ`"):
        tiny.fit(2, env="local-sgd", backends={"local-sgd": {"declares": False}})
    assert len(records(tiny.run)) == 1


def test_a_plugins_slices_that_come_to_differ_are_not_saved(tiny):
    with pytest.raises(RunError, match=r"callbacks\.drift: state_dict\(\)\['values'\] differs .* 0 and 1, in table"):
        tiny.fit(2, callbacks={"drift": {"how": "swap"}}, checkpoint={"every": 1})
    assert [folder.name for folder in tiny.run.glob("checkpoints/step-*")] == ["step-00000001"]
    assert len(records(tiny.run)) <= 3  # the writing thread finds it, and the next save waits for that


def test_copies_may_differ_by_rounding(tiny):
    tiny.fit(2, stop_at=2, callbacks={"drift": {"how": "rounding"}})
    assert (tiny.run / "checkpoints/step-00000002").is_dir()
