"""What a plugin can do, and what happens when one is broken."""

import sys
from string import Template

import pytest

from tests.harness.runs import ROOT, Tiny, records
from trainer_core import UserError
from trainer_core.cli import main
from trainer_core.conformance.case import TrainingCase
from trainer_core.errors import RunError
from trainer_core.plugins.registry import Registry

EVERY_HOOK = """
import torch
from trainer_core import api

class Tally(api.Observer):
    class Options(api.Options):
        file: str

    @api.hookimpl
    def trainer_checkpoint_saved(self, step):
        with open(self.options.file, "a") as file:
            file.write(f"saved {step};")

@api.hookimpl
def trainer_register_observers():
    return {"tally": Tally}

@api.hookimpl
def trainer_model_built(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 0)

@api.hookimpl
def trainer_extra_metrics(record):
    return {"twice": 2 * record["step"]}

@api.hookimpl
def trainer_should_stop(record):
    return record["step"] == 3
"""


def test_a_plugin_patches_watches_and_stops_a_run(tmp_path):
    (tmp_path / "mine.py").write_text(EVERY_HOOK)
    tiny = Tiny(tmp_path, plugins=[str(tmp_path / "mine.py")])
    with pytest.raises(UserError, match=r"observers.tally.file: is required"):
        tiny.fit(observers={"tally": True})
    found = tiny.fit(2, observers={"tally": {"file": str(tmp_path / "tally")}})
    assert [(record["twice"], record["loss"]) for record in found] == [(n, pytest.approx(5.549076)) for n in (2, 4, 6)]
    assert (tmp_path / "tally").read_text() == "saved 3;"


def test_a_plugin_sets_parameter_groups(tmp_path):
    rule = "[{'match': '*', 'lr': 0}]"
    source = f"from trainer_core import hookimpl\n@hookimpl\ndef trainer_parameter_groups():\n    return {rule}\n"
    (tmp_path / "still.py").write_text(source)
    tiny = Tiny(tmp_path, plugins=[str(tmp_path / "still.py")], train={"steps": 3}, eval={"at_start": True})
    tiny.fit()
    first, last = records(tiny.run, "eval")
    assert (first["step"], last["step"], first["loss"]) == (0, 3, last["loss"])


def install(folder, monkeypatch, name, source):
    (folder / f"{name}.py").write_text(source)
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[envtrainer]\n{name} = {name}\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, name, raising=False)


def test_a_broken_plugin_is_named_and_breaks_no_other(tmp_path, monkeypatch, capsys):
    install(tmp_path, monkeypatch, "cracked", "import not_there")
    install(tmp_path, monkeypatch, "futuristic", "REQUIRES_API = 99")
    assert len(Tiny(tmp_path).fit(stop_at=1)) == 1
    printed = capsys.readouterr().out
    assert "plugin cracked" in printed and "not_there" in printed and "needs plugin API 99" in printed


def test_two_of_one_name_are_both_named(tmp_path, monkeypatch):
    source = "from trainer_core import hookimpl\n@hookimpl\ndef trainer_register_backends():\n    return {'pytorch': 1}"
    install(tmp_path, monkeypatch, "usurper", source)
    with pytest.raises(UserError, match=r"trainer_backends.pytorch and usurper both register pytorch"):
        Registry()


MISTAKES = {
    "mean-of-means": [
        (
            "(loss * self.spec.loss_scale.value).backward()",
            "loss.backward(); self.count = vars(self).get('count', 0) + 1",
        ),
        ("gradient /= self.world.size", "gradient /= self.world.size * self.count"),
        ("        return update", "        self.count = 0\n        return update"),
    ],
    "missed-reduction": [("for gradient in self.gradients:", "for gradient in self.gradients[1:]:")],
    "local-norm": [
        (
            "import torch.distributed as dist\n",
            "import torch.distributed as dist\n\n        update = api.clip_gradients(self.gradients, self.spec)",
        ),
        ("        update = api.clip_gradients(self.gradients, self.spec)\n        if", "        if"),
    ],
}


def broken_backend(folder, name):
    template = Template((ROOT / "trainer_core/cli/templates/backend/backend.py.in").read_text())
    source = template.substitute(name=name, Class="Broken")
    for right, wrong in MISTAKES[name]:
        assert right in source
        source = source.replace(right, wrong)
    (folder / f"{name}.py").write_text(source)
    return str(folder / f"{name}.py")


@pytest.mark.parametrize("name", MISTAKES)
def test_a_backend_broken_on_purpose_fails_the_kit(tmp_path, name):
    case = TrainingCase(folder=tmp_path, backend={"env": name, "plugins": [broken_backend(tmp_path, name)]}, steps=3)
    error, message = AssertionError, "Broken promise: the gradient norm is that of the whole global batch"
    if name == "missed-reduction":  # its replicas drift apart, which stops the run itself
        error, message = RunError, "model.embed_tokens.weight differs between ranks 0 and 1"
    with pytest.raises(error, match=message):
        case.assert_matches_reference(case.launch(2), name)


def test_verify_passes_the_engines_and_fails_the_broken_ones(tmp_path, capsys):
    plugins = [broken_backend(tmp_path, name) for name in MISTAKES]
    tiny = Tiny(tmp_path, plugins=plugins, model={"config": {"attention_dropout": 0.5}})
    assert main(["verify", tiny.file(), "--steps=3"]) == 1
    table = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()[-6:])
    assert table.pop("missed-reduction").startswith("FAILED: the weight of model.embed_tokens.weight differs")
    expected = dict.fromkeys(["mean-of-means", "local-norm"], "DIFFERS")
    expected |= dict.fromkeys(["pytorch", "bmtrain", "deepspeed"], "agrees")
    assert {name: row.split()[-1] for name, row in table.items()} == expected
    assert main(["verify", tiny.file(), "--steps=2", "--layers=1", "--env", "bmtrain", "train.precision=fp16"]) == 0
    assert "in fp16 on 2 cpu ranks, dropout off, using the first 1 of 2 layers" in capsys.readouterr().out
    assert not tiny.run.exists()


def test_a_new_backend_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["new", "backend", "my-engine"]) == 0
    assert main(["new", "backend", "my-engine"]) == 2
    backend = {"env": "my-engine", "plugins": ["my-engine/envtrainer_my_engine.py"]}
    case = TrainingCase(folder=tmp_path, backend=backend, precision="fp16", steps=6, overflow_steps=[2])
    case.assert_matches_reference(case.launch(2), "the template")
