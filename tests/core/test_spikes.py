"""Skipping spikes, going back, and each layer's norms."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.harness.layouts import layout_keys
from tests.harness.runs import Tiny
from trainer_core import RunError, UserError
from trainer_core.cli import main
from trainer_core.conformance.reference import bits_of
from trainer_core.train.step import Stepper

MORE = pytest.mark.exhaustive
GUARD = {"spikes": {"window": 8, "patience": 2}}
HARM = """
from trainer_core import hookimpl
from trainer_core.train.step import Stepper

harm = {}

def take(self, task, step, done, take=Stepper.take):
    harm.clear()
    harm.update(task.recipe.tasks.get("harm", {}))
    for part in step.batches if step.number in harm.get("rows", ()) else ():
        part.batch["labels"].fill_(255)
    lr = step.lr
    step.lr = 3.0 if step.number in harm.get("rates", ()) else lr
    done = take(self, task, step, done)
    step.lr = lr
    return done

Stepper.take = take

@hookimpl
def trainer_before_backward(step, loss):
    return loss * 50 if step in harm.get("steep", ()) else None
"""


@pytest.fixture(autouse=True)
def _harmless_afterwards(monkeypatch):
    monkeypatch.setattr(Stepper, "take", Stepper.take)


def harmed(tmp_path, train=(), **harm):
    """Wrong labels raise a step's loss, and a wild rate ruins the weights for all later ones."""
    (tmp_path / "harm.py").write_text(HARM)
    return Tiny(tmp_path, plugins=[str(tmp_path / "harm.py")], tasks={"harm": harm}, train=GUARD | dict(train))


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        ("ddp", 1),
        ("deepspeed2", 2),
        *(pytest.param(one, 2, marks=MORE) for one in ("fsdp", "bmtrain3", "deepspeed3", "deepspeed1-offload")),
    ],
)
def test_a_spike_in_the_loss_or_the_norm_is_skipped(tmp_path, layout, ranks):
    tiny = harmed(tmp_path, rows=[12], steep=[15])
    tiny.fit(ranks, stop_at=11, **layout_keys(layout))
    found = tiny.fit(ranks, **layout_keys(layout))
    assert [record["step"] for record in found if record["skipped"] or "spike" in record] == [12, 15]
    plain = tiny.plain(skip=(12, 15))
    tiny.assert_equals(plain, found)
    assert found[14]["grad_norm"] == pytest.approx(51 * plain.norms[14], rel=1e-4)


@pytest.mark.parametrize(
    ("layout", "ranks", "every"),
    [("bmtrain3", 2, 3), ("ddp", 1, 0), *(pytest.param(one, 2, 1, marks=MORE) for one in ("fsdp", "deepspeed3", "tp"))],
)
def test_ruined_weights_go_back_and_pass_over_the_rows(tmp_path, layout, ranks, every, capfd):
    tiny = harmed(tmp_path, rates=[12])
    found = tiny.fit(ranks, checkpoint={"every": every, "keep": 1}, **layout_keys(layout))
    assert [record["step"] for record in found if record.get("passed_over")] == [11, 12, 13, 14]
    tiny.assert_equals(tiny.plain(skip=range(11, 15)), found)
    back = 10 // every * every if every else 0
    assert json.loads((tiny.run / "run.json").read_text())["roll_backs"] == [{"to": back, "first": 11, "last": 14}]


def test_an_exact_run_that_went_back_replays(tmp_path):
    tiny = harmed(tmp_path, {"exact": True}, rates=[12])
    found = tiny.fit(checkpoint={"every": 4, "keep": "all"})
    listed = tiny.fit(run_dir=str(tmp_path / "listed"), train={"spikes": None, "skip_steps": [11, "12-14"]})
    assert bits_of(found) == bits_of(listed)
    assert main(["replay", str(tiny.run), "--step=16"]) == 0


def test_bad_rows_cost_one_return_and_endless_ones_stop_the_run(tmp_path):
    tiny = harmed(tmp_path, {"steps": 30}, rows=list(range(12, 30)))
    with pytest.raises(RunError, match="steps 14 to 21 were all spikes"):
        tiny.fit(checkpoint={"every": 4})
    assert len(json.loads((tiny.run / "run.json").read_text())["roll_backs"]) == 1


def test_from_goes_back_within_the_folder_once(tmp_path):
    tiny = Tiny(tmp_path, checkpoint={"every": 5, "keep": "all", "snapshot_every": 10})
    tiny.fit()
    again = {"start_from": tiny.run / "checkpoints/step-00000005", "train": {"skip_steps": ["7-9"]}}
    with pytest.raises(UserError, match=r"--allow-change train\.skip_steps"):
        tiny.fit(**again)
    assert len(tiny.fit(stop_at=12, allow_change=["train.skip_steps"], **again)) == 12
    assert not (tiny.run / "model").exists() and (tiny.run / "abandoned/after-step-00000005/model").is_dir()
    tiny.assert_equals(tiny.plain(skip=(7, 8, 9)), tiny.fit(allow_change=["train.skip_steps"], **again))
    assert [launch["step"] for launch in json.loads((tiny.run / "run.json").read_text())["launches"]] == [0, 5, 12]


@pytest.mark.parametrize(
    "layout", ["bmtrain3", *(pytest.param(one, marks=MORE) for one in ("ddp", "tp", "deepspeed3"))]
)
def test_each_layers_norms(tmp_path, layout):
    tiny = Tiny(tmp_path, train={"steps": 1}, schedule={"name": "constant"}, log={"layers": True})
    [record] = tiny.fit(2, **layout_keys(layout))
    model, after = tiny.finished_model(tmp_path / "start"), load_file(tiny.run / "model/model.safetensors")
    ids = torch.stack([torch.tensor(tiny.rows()[row]["input_ids"]) for row in range(7)])
    model(ids, labels=ids).loss.backward()
    expected = {}
    for layer in ("model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"):
        own = [
            (after[name], one.grad, after[name] - one)
            for name, one in model.get_submodule(layer).named_parameters(layer)
        ]
        for kind, tensors in zip(("weight", "grad", "update"), zip(*own, strict=True), strict=True):
            expected[f"{kind}_norm/{layer}"] = torch.nn.utils.get_total_norm(tensors).item()
    assert {name: value for name, value in record.items() if "_norm/" in name} == pytest.approx(expected, rel=1e-5)
