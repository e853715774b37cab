"""The same command continues the same run, whatever happened to the last one."""

import errno
import json
import os
import resource
import shutil
import signal
import stat

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, Tiny, records
from trainer_core import EnvTrainer, Recipe, RunError, UserError
from trainer_core.cli import main


def saved_steps(tiny):
    return sorted(int(path.name[5:]) for path in (tiny.run / "checkpoints").glob("step-*"))


def printed_json(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main([*map(str, arguments), "--json"]) == status
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.exhaustive)])
def test_one_run_through_six_layouts(tmp_path, precision):
    tiny = Tiny(tmp_path, TINY | {"tie_word_embeddings": True}, train={"precision": precision})
    legs = [
        ("bmtrain3", 2, 3),
        ("deepspeed3", 3, 6),
        ("ddp", 1, 10),
        ("fsdp", 2, 13),
        ("tp", 2, 16),
        ("bmtrain3", 3, None),
    ]
    for layout, ranks, stop_at in legs:
        found = tiny.fit(ranks, stop_at=stop_at, **layout_keys(layout))
        assert len(found) == (stop_at or 20)
    tiny.assert_equals(tiny.plain(), found, precision)
    assert not any(record["skipped"] for record in found)


def _flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("rank-00000.safetensors", _flip),
        ("rank-00000.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-1])),
        ("rank-00000.safetensors", lambda path: path.unlink()),
        ("manifest.json", _flip),
        ("manifest.json", lambda path: path.unlink()),
    ],
    ids=["flipped", "cut", "missing", "flipped manifest", "missing manifest"],
)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_used(tmp_path, capsys, file, damage):
    tiny = Tiny(tmp_path, train={"steps": 8}, checkpoint={"every": 3}, eval={"every": 2})
    before = tiny.fit(stop_at=6)
    damage(tiny.run / "checkpoints/step-00000006" / file)
    report = printed_json(capsys, "inspect", tiny.run, status=2)
    assert [found["whole"] for found in report["checkpoints"]] == [True, False] and report["step"] == 3
    found = tiny.fit()
    assert f"step-00000006 is damaged: {file}" in capsys.readouterr().out
    assert (tiny.run / "checkpoints/damaged/step-00000006").is_dir()
    assert [record["loss"] for record in found[:6]] == [record["loss"] for record in before]
    tiny.assert_equals(tiny.plain(), found)
    assert [record["step"] for record in records(tiny.run, "eval")] == [2, 4, 6, 8]
    board = EventAccumulator(str(tiny.run / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [(event.step, event.value) for event in board.Scalars("train/loss")] == [
        (record["step"], pytest.approx(record["loss"])) for record in found
    ]


@pytest.mark.parametrize("loss", ["damaged", "deleted"])
def test_with_no_whole_checkpoint_it_never_starts_afresh(tmp_path, loss):
    tiny = Tiny(tmp_path)
    before = tiny.fit(stop_at=2)
    folder = tiny.run / "checkpoints/step-00000002"
    _flip(folder / "rank-00000.safetensors") if loss == "damaged" else shutil.rmtree(folder)
    for _ in range(2):
        with pytest.raises(UserError, match="no intact checkpoint"):
            tiny.fit()
    assert records(tiny.run) == before


def test_a_full_disk_keeps_the_earlier_checkpoint(tmp_path):
    tiny = Tiny(tmp_path, train={"steps": 8}, checkpoint={"every": 2, "keep": 1})
    tiny.fit(stop_at=2)
    # The system refuses to write past this size, as it does on a full disk.
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(RunError, match=r"cannot save .*step-00000004.*earlier checkpoints are intact"):
            tiny.fit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.name for path in (tiny.run / "checkpoints").iterdir()] == ["step-00000002"]
    tiny.assert_equals(tiny.plain(), tiny.fit())


def test_what_is_kept(tmp_path):
    rules = {"every": 3, "keep": 2, "keep_every": 4, "keep_best": True, "snapshot_every": 7}
    # So high a rate makes the validation loss go up again.
    tiny = Tiny(tmp_path, checkpoint=rules, eval={"every": 1}, optimizer={"lr": 0.3}, train={"steps": 10})
    tiny.fit(schedule={"name": "constant", "warmup": 40})
    valid = records(tiny.run, "eval")
    best = min(valid, key=lambda record: record["loss"])["step"]
    assert best == 6 and saved_steps(tiny) == [4, 6, 8, 9, 10]
    ids = torch.stack([torch.tensor(tiny.rows(1)[row]["input_ids"]) for row in range(5)])
    snapshot = tiny.finished_model(tiny.run / "snapshots/step-00000007")
    assert snapshot(ids, labels=ids).loss.item() == pytest.approx(valid[6]["loss"], abs=1e-5)


def test_saving_and_stopping_by_the_clock(tmp_path):
    tiny = Tiny(tmp_path, checkpoint={"every_minutes": 1e-9, "keep": "all"}, train={"steps": 3})
    assert EnvTrainer(tiny.recipe()).fit(stop_after="0s").step == 0
    tiny.fit()
    assert saved_steps(tiny) == [1, 2, 3]


def test_changes_are_refused_by_key_unless_allowed(tmp_path):
    tiny = Tiny(tmp_path)
    tiny.fit(stop_at=4)
    with pytest.raises(UserError, match=r"optimizer.lr: .* has 0.002, not 0.001.*--allow-change optimizer.lr"):
        tiny.fit(optimizer={"lr": 1e-3})
    with pytest.raises(UserError, match=r"train.steps: .*has 20 steps, not 10"):
        tiny.fit(train={"steps": 10})
    found = tiny.fit(stop_at=5, optimizer={"lr": 1e-3}, train={"micro_batch": 1}, allow_change=["optimizer.lr"])
    assert found[-1]["lr"] == pytest.approx(1e-3 * 15 / 16)
    assert EnvTrainer(Recipe.load(tiny.run / "recipe.yaml")).fit(stop_at=6).step == 6


def test_changed_data_under_the_same_path_is_noticed(tmp_path, capsys):
    tiny = Tiny(tmp_path, data={"train": str(tmp_path / "corpus.jsonl")})
    tiny.fit(stop_at=2)
    (tmp_path / "corpus.jsonl").write_text((tmp_path / "corpus.jsonl").read_text().replace("1", "x"))
    with pytest.raises(UserError, match=r"--allow-change data.train"):
        tiny.fit()
    tiny.fit(stop_at=3, allow_change=["data.train"])
    assert len(tiny.fit(stop_at=4)) == 4
    assert "x" in "".join(row["text"] for row in printed_json(capsys, "batch", tiny.file(), "--step=3")["rows"])
    assert main(["batch", tiny.file(), "--step=2"]) == 2


def test_a_finished_run_says_so_and_a_greater_length_keeps_its_rows(tmp_path, capsys):
    tiny = Tiny(tmp_path, train={"steps": 5})
    before, rows = tiny.fit(), tiny.rows()
    assert tiny.fit() == before and "--fresh" in capsys.readouterr().out
    assert printed_json(capsys, "inspect", tiny.run)["finished"] is True
    found = tiny.fit(train={"steps": 60}, stop_at=7)
    assert found[:5] == before and len(found) == 7
    assert "the learning rate jumps from 0 to" in capsys.readouterr().out
    assert printed_json(capsys, "inspect", tiny.run)["finished"] is False
    shown = printed_json(capsys, "batch", "train.steps=60", tiny.file(), "--step=2")["rows"]
    assert [row["input_ids"] for row in shown] == [rows[row]["input_ids"].tolist() for row in range(7, 14)]
    assert main(["export", str(tiny.run), "--output", str(tmp_path / "at-7")]) == 0
    ids = torch.tensor(
        [row["input_ids"] for row in printed_json(capsys, "batch", tiny.run / "recipe.yaml", "--step=8")["rows"]]
    )
    expected = tiny.finished_model(tmp_path / "at-7")(ids, labels=ids).loss.item()
    assert tiny.fit(train={"steps": 60}, stop_at=8)[-1]["loss"] == pytest.approx(expected, abs=1e-5)


def test_fresh_moves_the_old_run_aside(tmp_path):
    tiny = Tiny(tmp_path)
    before = tiny.fit(stop_at=3)
    assert len(tiny.fit(stop_at=1, fresh=True, seed=1)) == 1
    assert records(tmp_path / "run.old") == before


def test_a_branch_takes_the_optimizer_and_leaves_its_origin(tmp_path):
    tiny = Tiny(tmp_path, train={"steps": 10}, checkpoint={"every": 4})
    trunk, origin = tiny.fit(), tiny.run / "checkpoints/step-00000004"
    branch = {"run_dir": str(tmp_path / "branch"), "start_from": origin}
    tiny.fit(stop_at=6, **branch)
    assert [(r["step"], r["loss"]) for r in tiny.fit(**branch)] == [(r["step"], r["loss"]) for r in trunk[4:]]
    with pytest.raises(UserError, match="set run_dir to a new folder"):
        tiny.fit(start_from=tmp_path / "branch")
    cooled = tiny.fit(run_dir=str(tmp_path / "cooled"), start_from=origin, train={"steps": 6, "global_batch": 3})
    assert [(record["step"], record["lr"], record["tokens"]) for record in cooled] == [(5, 1e-3, 496), (6, 0, 544)]


def test_export_and_eval(tmp_path, capsys):
    tiny = Tiny(tmp_path, train={"steps": 2})
    tiny.fit()
    output = tmp_path / "exported"
    assert main(["export", str(tiny.run), "--output", str(output), "--precision=bf16", "--shard-size=30KB"]) == 0
    assert len(list(output.glob("*.safetensors"))) > 2
    expected = {name: tensor.bfloat16() for name, tensor in load_file(tiny.run / "model/model.safetensors").items()}
    torch.testing.assert_close(dict(tiny.finished_model(output).state_dict()), expected, rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained(output)("hi", add_special_tokens=False).input_ids == [104, 105]
    assert main(["export", str(tiny.run), "--output", str(output)]) == 2
    scores = printed_json(capsys, "eval", tiny.run, "--env=bmtrain", "--nproc=2")
    assert scores["valid"]["loss"] == pytest.approx(records(tiny.run, "eval")[-1]["loss"], abs=1e-5)


def test_no_secret_is_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    tiny = Tiny(tmp_path, backends={"elsewhere": {"api_key": "hunter2", "url": "https://me:hunter2@example.com"}})
    tiny.fit(stop_at=1)
    assert not [path for path in tiny.run.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_file_system_that_cannot_sync_a_folder_holds_a_run(tmp_path, monkeypatch):
    def fsync(descriptor, real=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    tiny = Tiny(tmp_path)
    tiny.fit(stop_at=3)
    tiny.assert_equals(tiny.plain(), tiny.fit())
