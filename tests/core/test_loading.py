"""How weights get in: fresh ones, waves, and each rank's share."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, Tiny
from trainer_core import Recipe
from trainer_core.model.weights.slices import Box
from trainer_core.plugins.registry import Registry
from trainer_core.startup.blueprint import Blueprint

WATCHER = """
import json, os, time
from pathlib import Path
import torch
from trainer_core import hookimpl
from trainer_core.train.saver import Saver
from trainer_core.model.weights.tensor_files import StoredTensor

def note(**facts):
    with open(Path(__file__).with_name("notes.jsonl"), "a") as file:
        file.write(json.dumps({"rank": int(os.environ["RANK"]), **facts}) + "\\n")

def read(self, first, count, read=StoredTensor.read):
    start = time.time()
    time.sleep(0.01)
    result = read(self, first, count)
    note(start=start, end=time.time(), elements=count)
    return result

def save(self, progress, save=Saver.save):
    held = {}
    for part in self._engine.state():
        held[part.kind] = held.get(part.kind, 0) + part.tensor.numel()
    note(held=held, live=sum(p.numel() for p in self._blueprint.model.parameters()))
    save(self, progress)

if "RANK" in os.environ:
    StoredTensor.read, Saver.save = read, save
"""


def _watched(tmp_path, ranks, layout, **changes):
    (tmp_path / "watcher.py").write_text(WATCHER)
    tiny = Tiny(tmp_path, plugins=[str(tmp_path / "watcher.py")], train={"steps": 2})
    tiny.fit(ranks, stop_at=1, **layout_keys(layout), **changes)
    size = sum(tensor.numel() for tensor in load_file(tmp_path / "start/model.safetensors").values())
    return [json.loads(line) for line in (tmp_path / "notes.jsonl").read_text().splitlines()], size


@pytest.mark.parametrize(("ranks", "at_once"), [(2, 1), (4, 2)])
def test_ranks_read_their_own_share_in_waves(tmp_path, ranks, at_once):
    notes, size = _watched(tmp_path, ranks, "bmtrain3", model={"load_at_once": at_once})
    reads = [[note for note in notes if note["rank"] == rank and "start" in note] for rank in range(ranks)]
    spans = [(own[0]["start"], own[-1]["end"]) for own in reads]
    assert max(sum(start <= moment <= end for start, end in spans) for moment, _ in spans) == at_once
    assert all(sum(note["elements"] for note in own) < 1.15 * size / ranks for own in reads)


def test_each_bmtrain_rank_holds_half(tmp_path):
    notes, size = _watched(tmp_path, 2, "bmtrain3", train={"precision": "fp16"})
    shares = [
        (note["live"], *map(note["held"].get, ("weight", "exp_avg", "exp_avg_sq"))) for note in notes if "held" in note
    ]
    assert len(shares) == 2
    for first, second in zip(*shares, strict=True):
        assert first + second == size and first == pytest.approx(size / 2, rel=0.05)


_WIDE = {"vocab_size": 257, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _WIDE | {"intermediate_size": 256, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    "config",
    [{"model_type": "llama", **_GROUPED}, {"model_type": "gpt2", **_WIDE}, {"model_type": "gemma", **_GROUPED}],
    ids=lambda config: config["model_type"],
)
def test_fresh_weights_are_drawn_as_transformers_draws_them(config):
    keys = {"task": "pretrain", "model": {"config": config}, "data": {"train": "-"}, "train": {"steps": 1}}
    registry = Registry()
    blueprint = Blueprint(registry.task(Recipe.load(keys)), registry.hook, continued=False)
    torch.manual_seed(1)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    assert list(blueprint.shapes) == [name for name, _ in theirs.named_parameters()]
    for name, expected in theirs.named_parameters():
        ours, deviation = blueprint.read(name, "weight", Box.whole(blueprint.shapes[name])), expected.std().item()
        assert ours.mean().item() == pytest.approx(expected.mean().item(), abs=5 * deviation / ours.numel() ** 0.5)
        assert ours.std().item() == pytest.approx(deviation, rel=0.04), name
        assert torch.equal((ours == 0).all(-1), (expected == 0).all(-1)), name  # a padding row
    buffers = dict(blueprint.model.named_buffers())
    assert buffers.keys() == dict(theirs.named_buffers()).keys()
    for name, expected in theirs.named_buffers():
        assert torch.equal(buffers[name], expected), name


def test_fresh_weights_are_the_same_on_every_layout(tmp_path):
    # The only step's rate is zero, so the finished model is the fresh one.
    tiny = Tiny(tmp_path, model={"path": None, "config": TINY}, train={"steps": 1}, schedule={"warmup": 0})
    found = []
    for layout, ranks in (("ddp", 1), ("bmtrain3", 2), ("deepspeed3", 3), ("fsdp+tp", 4)):
        tiny.fit(ranks, fresh=True, **layout_keys(layout))
        found.append(load_file(tiny.run / "model/model.safetensors"))
    for weights in found[1:]:
        torch.testing.assert_close(weights, found[0], rtol=0, atol=0)
    assert not torch.equal(*(found[0][f"model.layers.{layer}.mlp.up_proj.weight"] for layer in (0, 1)))
