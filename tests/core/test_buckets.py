"""Runs, data and models in a real S3 server, against the same in local folders."""

import json
import math
import os
import random
import signal
import threading

import pytest

from tests.harness.layouts import layout_keys
from tests.harness.runs import FAULTS, Tiny, records, wait_until
from trainer_core import EnvTrainer, UserError
from trainer_core.cli import main
from trainer_core.conformance.reference import bits_of
from trainer_core.errors import RunError
from trainer_core.stores import store_path
from trainer_core.stores.lease import Lease

MORE = pytest.mark.exhaustive


def fit(tiny, url, nproc=1, stop_at=None, start_from=None, allow_change=(), **changes):
    trainer = EnvTrainer(tiny.recipe(run_dir=url, **changes), nproc=nproc)
    return trainer.fit(stop_at=stop_at, start_from=start_from, allow_change=allow_change)


def copied(store, url, folder):
    store.get(f"{url}/", str(folder), recursive=True)
    return folder


def test_a_run_moves_between_a_folder_and_a_bucket(store, tmp_path, capsys):
    tiny, url = (
        Tiny(tmp_path, train={"steps": 8, "exact": True}, checkpoint={"every": 1, "keep": 2}),
        "s3://runs/moving",
    )
    expected = tiny.fit(run_dir=str(tmp_path / "alone"))
    tiny.fit(stop_at=2)
    store.put(f"{tiny.run}/", url, recursive=True)
    store.pipe(f"{url}/checkpoints/step-00000003/rank-00000-dead.safetensors", b"of a killed upload")
    fit(tiny, url, 2, stop_at=4, env="bmtrain")
    capsys.readouterr()
    assert fit(tiny, url, stop_at=6).step == 6
    assert "saved s3://runs/moving/checkpoints/step-00000006" in capsys.readouterr().out
    assert [name[-1] for name in store.ls(f"{url}/checkpoints")] == ["5", "6"]
    assert bits_of(tiny.fit(run_dir=str(copied(store, url, tmp_path / "back")))) == bits_of(expected)

    assert fit(tiny, url).finished and fit(tiny, url).finished
    finished = (tmp_path / "alone/model/model.safetensors").read_bytes()
    assert store.cat(f"{url}/model/model.safetensors") == finished
    assert not any(b"test-secret" in content for content in store.cat(url, recursive=True, on_error="omit").values())
    assert main(["export", url, "--output", str(tmp_path / "export")]) == 0
    assert (tmp_path / "export/model.safetensors").read_bytes() == finished
    assert main(["report", url, "--output", str(tmp_path / "report.html")]) == main(["replay", url, "--step=8"]) == 0
    capsys.readouterr()
    assert main(["inspect", url, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["path"], found["live"], [one["whole"] for one in found["checkpoints"]]) == (url, False, [True, True])
    assert main(["eval", f"{url}/checkpoints/step-00000008", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["valid"]["loss"] == records(tmp_path / "alone", "eval")[-1]["loss"]


def test_data_a_model_and_a_checkpoint_come_from_urls(store, tmp_path):
    tiny = Tiny(tmp_path, train={"steps": 4})
    expected = [record["loss"] for record in tiny.fit(run_dir=str(tmp_path / "alone"))]
    assert main(["index", str(tmp_path / "corpus.jsonl"), "--output=s3://runs/data/corpus", "--tokenizer=bytes"]) == 0
    assert main(["inspect", "s3://runs/data/corpus"]) == 0
    store.put(f"{tmp_path}/start/", "s3://runs/base", recursive=True)
    store.put(str(tmp_path / "corpus.jsonl"), "s3://runs/raw/a.jsonl")
    tiny.values["model"]["path"] = "s3://runs/base"
    fit(tiny, "s3://runs/first", stop_at=2, data={"train": "s3://runs/data/corpus"})
    branch = tiny.fit(start_from="s3://runs/first", data={"train": "s3://runs/raw/*.jsonl"})
    assert [record["loss"] for record in branch] == expected[2:]
    assert json.loads((tiny.run / "run.json").read_text())["origin"] == "s3://runs/first/checkpoints/step-00000002"


@MORE
def test_a_store_that_answers_503_costs_retries_and_a_run_can_go_back(store, tmp_path):
    tiny, url = Tiny(tmp_path, train={"steps": 6}, checkpoint={"every": 2, "snapshot_every": 4}), "s3://runs/flaky"
    luck = random.Random(0)
    with store.proxy.failing(lambda _: luck.random() < 1 / 3, (503, "SlowDown"), times=math.inf):
        fit(tiny, url, 2, **layout_keys("fsdp"))
    again = {"train": {"skip_steps": [3]}, "allow_change": ["train.skip_steps"]}
    fit(tiny, url, start_from=f"{url}/checkpoints/step-00000002", **again)
    copied(store, url, tiny.run)
    tiny.assert_equals(tiny.plain(skip=[3]), records(tiny.run))
    assert main(["inspect", str(tiny.run / "abandoned/after-step-00000002/checkpoints/step-00000006")]) == 0
    tiny.finished_model(tiny.run / "snapshots/step-00000004")


def test_a_lease_keeps_a_second_job_out_until_it_lapses(store):
    with (first := Lease(store_path("s3://runs/leased"), "one", 0)).held():
        with (
            pytest.raises(UserError, match="the run in s3://runs/leased is live"),
            Lease(store_path("s3://runs/leased"), "two", 0).held(),
        ):
            pass
        with first._writing:  # frozen
            second = Lease(store_path("s3://runs/leased"), "two", 0)
            taking = threading.Thread(target=second._take)
            taking.start()
            taking.join()
        with pytest.raises(RunError, match="another job has taken over"):
            first.confirm(afresh=True)
    second.confirm(afresh=True)


@MORE
def test_a_job_frozen_past_its_lease_damages_nothing(store, tmp_path, monkeypatch):
    tiny, url = (
        Tiny(tmp_path, plugins=[FAULTS], train={"exact": True}, checkpoint={"every": 1, "keep": 2}),
        "s3://runs/frozen",
    )
    expected = tiny.fit(run_dir=str(tmp_path / "alone"))
    tiny.file(run_dir=url)
    sleeper = tiny.start(env=os.environ | {"TEST_FAULT": '{"pause": 1.0}'})
    try:
        wait_until(lambda: "saved" in sleeper.output(), "a checkpoint", 300)
        with pytest.raises(UserError, match="is live"):
            fit(tiny, url)
        os.killpg(sleeper.pid, signal.SIGSTOP)
        assert fit(tiny, url).finished
        before = {name: one["ETag"] for name, one in store.find(url, detail=True).items()}
        os.killpg(sleeper.pid, signal.SIGCONT)
        assert sleeper.wait(120) == 1 and "another job has taken over" in sleeper.output()
    finally:
        sleeper.kill()
    after = {name: one["ETag"] for name, one in store.find(url, detail=True).items()}
    assert before.items() <= after.items() and all(
        name.endswith(".safetensors") for name in after.keys() - before.keys()
    )
    assert bits_of(records(copied(store, url, tiny.run))) == bits_of(expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"run_dir": "s3://absent/run"}, "there is no bucket absent"),
        ({"run_dir": "s3://key:secret@runs/run"}, "credentials go in AWS_ACCESS_KEY_ID"),
        ({"run_dir": "s3://runs/taken"}, "holds 'notes.txt' but no run"),
        ({"data": {"train": "s3://runs/nothing"}}, "there is nothing at s3://runs/nothing"),
        ({"model": {"path": "ftp://runs/model"}}, "ftp:// is not supported"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused(store, tmp_path, changes, message):
    store.pipe("runs/taken/notes.txt", b"mine")
    with pytest.raises(UserError, match=message):
        Tiny(tmp_path).fit(**changes)


@MORE
def test_a_merged_model_goes_to_the_bucket_with_its_adapter(store, tmp_path):
    model = {"lora": {}, "config": {"rms_norm_eps": 0.01}}
    tiny, url = Tiny(tmp_path, model=model, train={"steps": 2}), "s3://runs/merging"
    assert fit(tiny, url, 2).merged
    weights = store.cat(f"{url}/merged/model.safetensors")
    store.rm(f"{url}/merged", recursive=True)
    assert fit(tiny, url).merged
    assert store.cat(f"{url}/merged/model.safetensors") == weights
    assert tiny.finished_model(copied(store, f"{url}/merged", tmp_path / "copy")).config.rms_norm_eps == 0.01
