"""`model/`, `export`, `eval` and `chat` take the same step, and only from a whole checkpoint."""

import io
import json
import shutil
import sys

import pytest

from tests.harness.runs import records
from tests.history.support import flip_a_bit
from trainer_core.cli import main


@pytest.fixture
def life(life_of):
    """Its validation loss falls and then rises, since the held-out answer only begins like the others."""
    life = life_of("sft", checkpoint={"ship": "best", "every": 1, "keep": 2}, eval={"every": 1}, optimizer={"lr": 0.1})
    (valid := life.folder / "valid.jsonl").write_text(json.dumps({"prompt": "0", "response": "00z"}))
    life.values["data"] |= {"train": life.file("rows", [48] * 9), "split": "100", "valid": str(valid)}
    life.values["train"]["steps"] = 20
    return life


def by_loss(life):
    steps = [record["step"] for record in sorted(records(life.run, "eval"), key=lambda record: record["loss"])]
    assert 1 < steps[0] < 15
    return steps


@pytest.mark.parametrize("words", [[], ["--stop-at", 18]])
def test_every_command_takes_the_best_and_last_takes_the_last(life, capsys, monkeypatch, words):
    life.launch(*words)
    best, last = by_loss(life)[0], life.kept()[-1]
    assert words or life.exported(capsys)[1] == (life.run / "model/model.safetensors").read_bytes()
    for flags, step in (([], best), (["--last"], last), (["--best"], best)):
        assert life.exported(capsys, *flags)[0] == step
        assert main(["eval", str(life.run), "--json", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["step"] == step
        monkeypatch.setattr(sys, "stdin", io.StringIO(""))
        assert main(["chat", str(life.run), *flags]) == 0
        assert f"the model of step {step}," in capsys.readouterr().err


def test_a_damaged_best_is_not_shipped(life, capsys):
    life.values["checkpoint"]["keep"] = "all"
    life.launch("--stop-at", 18)
    best, second, third = by_loss(life)[:3]
    flip_a_bit(life.checkpoint(best)), flip_a_bit(life.checkpoint(second))
    life.launch(status=1)
    assert main(["export", str(life.run), "--output", str(life.folder / "out")]) == main(["eval", str(life.run)]) == 1
    errors = capsys.readouterr().err
    assert errors.count("rank-00000.safetensors does not match its checksum") == 3
    assert errors.count(f"The best intact one is {life.checkpoint(third)}") == 3
    assert not (life.run / "model").exists() and not (life.folder / "out").exists()
    shutil.rmtree(life.checkpoint(best)), shutil.rmtree(life.checkpoint(second))
    life.launch()
    assert f"The model of step {third} is" in capsys.readouterr().out
    assert life.exported(capsys) == (third, (life.run / "model/model.safetensors").read_bytes())


def test_the_model_follows_ship_there_and_back(life, capsys):
    for ship in ("best", "last", "best", "last"):
        life.launch(checkpoint={"ship": ship})
        step = by_loss(life)[0] if ship == "best" else 20
        assert life.exported(capsys) == (step, (life.run / "model/model.safetensors").read_bytes())


@pytest.mark.parametrize(
    ("rules", "count", "steps"),
    [
        ({"keep_best": True}, 3, None),
        ({"keep_best": True, "keep": 1}, 2, None),
        ({"keep_every": 8}, 3, None),
        ({"keep_every": 8, "keep": 1}, 2, None),
        ({"keep_every": 5, "keep": 1}, 3, "10, 15 and 20"),
        ({"ship": "best"}, 2, "19 and 20"),
    ],
)
def test_only_evenly_spaced_checkpoints_are_averaged(life, capsys, rules, count, steps):
    life.launch(checkpoint={"ship": "last"} | rules)
    status = main(["export", str(life.run), "--no-check", f"--average={count}", "--output", str(life.folder / "mean")])
    printed = "".join(capsys.readouterr())
    assert status == (0 if steps else 2)
    assert (f"the mean of steps {steps}" if steps else ", ".join(map(str, life.kept()))) in printed
