"""Roll-backs and returns by hand, where they meet changes, phases, branches and kills."""

import json
import shutil
import signal

import pytest

from tests.core.test_spikes import _harmless_afterwards, harmed  # noqa: F401
from tests.harness.layouts import layout_keys
from tests.harness.runs import records
from tests.history.support import flip_a_bit
from trainer_core.cli import main

GUARD = {"spikes": {"window": 8, "patience": 2, "sigma": 1e4}}


def harder_data(life):
    """A model that has learnt to repeat itself does badly on it."""
    texts = ("".join(chr(33 + (number * 7 + place * place) % 90) for place in range(40)) for number in range(40))
    (file := life.folder / "hard.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return {"train": str(file)}


@pytest.mark.parametrize("is_branch", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_harder_data_by_hand_is_no_spike(life_of, is_branch):
    spikes = {"window": 8, "patience": 2, "sigma": 6}
    life = life_of(train={"steps": 72, "global_batch": 16, "spikes": spikes}, optimizer={"lr": 5e-2}, eval={"every": 0})
    life.values["data"]["train"] = life.file("rows", [48, 52] * 60 + [56] * 30)
    life.launch("--stop-at", 60)
    run, words = (life.folder / "branch", ["--from", life.run]) if is_branch else (life.run, [])
    did = life.launch(*words, allow=["data.train"], data=harder_data(life), run_dir=str(run))
    assert did.starts == [60] and life.checkpoint(60).is_dir()
    assert not [step for step in life.skipped(run) if step > 60]
    assert records(run)[-12]["loss"] > 3 * records(life.run)[59]["loss"]


def test_a_branch_that_applies_no_step_fails(life_of, capsys):
    life = life_of()
    life.launch("--stop-at", 10)
    life.launch("--from", life.run, run_dir=str(life.folder / "branch"), train={"skip_steps": ["11-12"]}, status=1)
    assert "all 2 steps were skipped" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer": {"lr": 1e-3}},
        {"optimizer": {"weight_decay": 0.9, "betas": [0.5, 0.6]}},
        {"optimizer": {"name": "sgd"}},
        {"train": {"steps": 24}},
    ],
)
def test_a_roll_back_across_a_change_retakes_steps_as_they_were(life_of, change):
    life = life_of(train=GUARD | {"steps": 20}, checkpoint={"every": 8}, schedule={"name": "linear"})
    plain = {"run_dir": str(life.folder / "plain")}
    life.values["train"]["skip_steps"] = ["12-15"]
    life.launch("--stop-at", 12, **plain)
    life.launch(allow=["optimizer"], **plain, **change)
    life.values["train"]["skip_steps"] = []
    life.harm(14, 15)
    life.launch("--stop-at", 12)
    assert life.launch(allow=["optimizer"], **change).starts == [12, 8, 12]
    found, expected = ([(one["lr"], one["loss"]) for one in records(run)] for run in (life.run, plain["run_dir"]))
    assert found == expected
    assert main(["replay", str(life.run), "--step", "17"]) == 0


def test_a_roll_back_stops_short_of_a_validation_file_that_is_gone(life_of):
    life = life_of(train=GUARD | {"steps": 20}, checkpoint={"every": 8}, data={"split": "100"})
    life.harm(14, 15)
    life.launch("--stop-at", 12, data={"valid": life.file("first", range(100, 110))})
    (life.folder / "first.jsonl").unlink()
    assert life.launch(allow=["data.valid"], data={"valid": life.file("second", range(110, 120))}).starts == [12, 12]
    assert life.skipped() == [13, 14, 15]


@pytest.mark.parametrize("layout", ["bmtrain3", pytest.param("deepspeed2", marks=pytest.mark.exhaustive)])
def test_two_ranks_branch_roll_back_and_cross_a_change(tmp_path, layout):
    tiny = harmed(tmp_path, rates=[12])
    tiny.fit(stop_at=6, run_dir=str(tmp_path / "parent"))
    keys = {"start_from": tmp_path / "parent", **layout_keys(layout)}
    tiny.fit(2, stop_at=11, **keys)
    found = tiny.fit(2, allow_change=["optimizer.eps"], optimizer={"eps": 1.0001e-8}, **keys)
    tiny.assert_equals(tiny.plain(skip=range(11, 15)), records(tmp_path / "parent") + found)
    assert [one["step"] for one in json.loads((tiny.run / "run.json").read_text())["launches"]] == [6, 11, 6, 11]


def test_a_stop_among_retaken_steps_keeps_the_later_change(life_of):
    life = life_of(checkpoint={"every": 4, "keep": "all"})
    faster = {
        "optimizer": {"lr": 0.1},
        "train": {"global_batch": 3},
        "data": {"train": life.file("other", range(90, 120))},
    }
    life.launch("--stop-at", 7)
    life.launch("--stop-at", 8, allow=["optimizer", "train", "data"], **faster)
    flip_a_bit(life.checkpoint(7)), flip_a_bit(life.checkpoint(8))
    did = life.launch("--stop-at", 6, **faster).of("step") + life.launch("--stop-at", 9, **faster).of("step")
    expected = [(0.01, 2, False)] * 3 + [(0.1, 3, True)] * 2
    assert [(one["lr"], one["rows"], min(one["tokens"]) >= 90) for one in did] == expected


def test_retaken_steps_whose_data_is_gone_are_refused_with_a_way_on(life_of, capsys):
    life = life_of(checkpoint={"every": 4}, data={"split": "100"})
    other = {"data": {"train": life.file("other", range(90, 120))}, "allow": ["data.train"]}
    life.launch("--stop-at", 7)
    life.launch("--stop-at", 8, **other)
    shutil.rmtree(life.checkpoint(7)), shutil.rmtree(life.checkpoint(8))
    (life.folder / "rows.jsonl").unlink()
    life.launch(status=2, **other)
    assert f"--from {life.checkpoint(4)}" in capsys.readouterr().err
    assert life.launch("--from", life.checkpoint(4), **other).starts == [4]


def test_a_branch_rolls_back_after_its_origin_was_pruned(life_of):
    life = life_of(train=GUARD | {"steps": 20}, checkpoint={"keep": 2})
    life.launch("--stop-at", 10)
    branch = {"run_dir": str(life.folder / "branch")}
    life.launch("--from", life.checkpoint(10), "--stop-at", 12, **branch)
    shutil.rmtree(life.run)
    life.harm(13, 14)
    assert life.launch(**branch).starts == [12, 10]
    assert life.skipped(branch["run_dir"]) == [11, 12, 13, 14]


def test_a_roll_back_passes_a_damaged_checkpoint_and_deletes_none(life_of):
    life = life_of(train=GUARD | {"steps": 24}, checkpoint={"every": 2, "keep": "all"})
    life.launch("--stop-at", 10)
    flip_a_bit(life.checkpoint(8))
    life.harm(11, 12, 19, 20)
    assert life.launch().starts == [10, 6, 16]
    assert sorted(int(path.name[5:]) for path in life.run.glob("abandoned/*/checkpoints/*")) == [8, 10, 18]


def test_a_spike_straight_after_a_roll_back_is_skipped(life_of):
    life = life_of(train=GUARD)
    life.harm(5, 6, 7)
    life.launch("--stop-at", 6)
    life.launch()
    assert life.skipped() == [3, 4, 5, 6, 7]


@pytest.mark.parametrize("skips", [GUARD, {"skip_steps": ["7-10"]}])
def test_steps_that_are_passed_over_use_no_patience(life_of, skips):
    life = life_of(train=skips | {"steps": 14, "global_batch": 32}, eval={"every": 1, "patience": 3})
    life.values["data"] |= {"split": "100", "valid": life.values["data"]["train"]}
    life.harm(9, 10)
    life.launch()
    assert life.skipped() == [7, 8, 9, 10] and records(life.run)[-1]["step"] == 14


@pytest.mark.parametrize(
    ("change", "goes_back"),
    [
        ({"train": {"precision": "bf16"}}, True),
        ({"model": {"freeze": ["lm_head"]}}, True),
        ({"data": {"seq_len": 12}}, True),
        ({"train": {"steps": 10}}, True),
        ({"train": {"steps": 14, "micro_batch": 1}, "checkpoint": {"keep": 5}}, False),
        ({}, False),
    ],
)
def test_a_second_from_goes_back_only_for_a_key_that_needs_leave(life_of, change, goes_back):
    life = life_of(checkpoint={"every": 4})
    back, allow = ["--from", life.checkpoint(4)], ["train", "model", "data"]
    life.launch("--stop-at", 6)
    life.launch(*back, "--stop-at", 6)
    assert life.launch(*back, "--stop-at", 7, allow=allow, **change).starts == [4 if goes_back else 6]
    assert life.launch(*back, "--stop-at", 8, allow=allow, **change).starts == [7]


def test_a_second_from_goes_back_for_edited_data_and_continues_when_its_checkpoint_is_pruned(life_of):
    life = life_of(checkpoint={"every": 2, "keep": 2})
    back = ["--from", life.checkpoint(4)]
    life.launch("--stop-at", 6)
    life.launch(*back, "--stop-at", 6)
    life.file("rows", range(48, 100))
    assert life.launch(*back, "--stop-at", 10, allow=["data.train"]).starts == [4]
    assert life.launch(*back, allow=["data.train"]).starts == [10]


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_the_same_command_completes_a_return_that_was_killed(life_of, trainer, request, place):
    import fsspec

    life = life_of(train={"steps": 4}, checkpoint={"every": 2})
    files = request.getfixturevalue("store") if place == "bucket" else fsspec.filesystem("file")
    run = "s3://runs/killed" if place == "bucket" else str(life.run)
    life.launch(run_dir=run)
    back = ["launch", life.recipe(run_dir=run), "--from", f"{run}/checkpoints/step-00000002"]
    back += ["train.skip_steps=[3]", "--allow-change", "train.skip_steps"]
    # Each kill leaves the next try less to do, so these fall at other points of the return.
    for write in (3, 2, 3, 9, 16, 5) if place == "bucket" else (2, 4, 4, 4):
        assert trainer(back, write)[0] == -signal.SIGKILL
        if files.exists(f"{run}/.lease"):
            files.rm(f"{run}/.lease")
    assert trainer(back)[0] == 0
    files.get(f"{run}/", str(copy := life.folder / "copy"), recursive=True)
    assert life.skipped(copy) == [3]
    [aside] = copy.glob("abandoned/*")
    assert main(["inspect", str(aside / "checkpoints/step-00000004")]) == 0
    assert {path.name for path in aside.glob("model/*")} == {path.name for path in copy.glob("model/*")}


@pytest.mark.parametrize("is_branch", [False, True])
def test_a_ramp_that_has_begun_stays_when_the_run_is_longer(life_of, is_branch):
    life = life_of(train={"steps": 10}, phases=[{"after": "30%", "train": {"global_batch": 5}}])
    life.launch("--stop-at", 4)
    words = ["--from", life.run, f"run_dir={life.folder}/branch"] if is_branch else []
    did = life.launch(*words, "--stop-at", 6, train={"steps": 40})
    assert [one["rows"] for one in did.of("step")] == [5, 5]


def test_a_checkpoint_that_is_moved_back_brings_its_own_history(life_of, capsys):
    life = life_of(checkpoint={"every": 4})
    life.launch("--stop-at", 8)
    life.launch("--from", life.checkpoint(4), "--stop-at", 5, allow=["optimizer.lr"], optimizer={"lr": 0.1})
    shutil.move(next(life.run.glob("abandoned/*/checkpoints/*")), life.checkpoint(8))
    life.launch(optimizer={"lr": 0.1}, status=2)
    assert "has 0.01, not 0.1" in capsys.readouterr().err
    assert life.launch().starts == [8]
