"""Each tracker's own reader must show the losses of metrics.jsonl, once each."""

import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import urllib.request
from contextlib import suppress

import numpy as np
import pytest

from tests.harness.runs import free_port, records, wait_until
from trainer_core import UserError
from trainer_core.observers import tracker

KEY = "0123456789abcdef0123456789abcdef01234567"
SHORT = {"train": {"steps": 9}, "eval": {"every": 3}, "checkpoint": {"every": 3}}


def tensorboard_reader(folder, name=""):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    # Without purging, the reader cannot hide a step that was written twice.
    return EventAccumulator(str(folder / "tensorboard" / name), {"scalars": 0}, purge_orphaned_data=False).Reload()


def wandb_entries(folder):
    """The client's own messages, in LevelDB's log format: blocks of 32 KiB, and a 7-byte header to each fragment."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, at, message = path.read_bytes(), 7, b""
        while at < len(data):
            if (left := -at % 32768) < 7:
                at += left
            _, size, part = struct.unpack_from("<IHB", data, at)
            message, at = message + data[at + 7 : at + 7 + size], at + 7 + size
            if part in (1, 4):
                yield Record.FromString(message)
                message = b""


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def logged(folder, kind):
    return [(record["step"], record["loss"]) for record in records(folder, kind)]


def test_every_tracker_has_each_loss_once_across_a_crash_and_a_resume(tiny, monkeypatch, capfd):
    from mlflow import MlflowClient

    monkeypatch.setenv("WANDB_API_KEY", KEY)
    names = {"project": "switching", "run_name": "first try"}
    keys = SHORT | {"observers": {"wandb": names, "mlflow": names, "tensorboard": names}}
    tiny.fit(stop_at=5, **keys)
    shutil.rmtree(tiny.run / "checkpoints" / "step-00000005")  # as if it had died before saving: 4 and 5 come again
    tiny.fit(**keys, model={"load_at_once": 1})
    train, valid = logged(tiny.run, "train"), logged(tiny.run, "eval")
    assert [step for step, _ in train] == list(range(1, 10))
    best = min(loss for _, loss in valid)
    parameters = sum(parameter.numel() for parameter in tiny.finished_model().parameters())
    assert "failed" not in (printed := "".join(capfd.readouterr()))

    board = tensorboard_reader(tiny.run, "switching/first try")
    for tag, expected in (("train/loss", train), ("valid/loss", valid)):
        assert [(e.step, e.value) for e in board.Scalars(tag)] == [(s, np.float32(loss)) for s, loss in expected]
    assert board.Scalars("best/valid/loss")[-1].value == np.float32(best)
    assert f"count.parameters: {parameters}" in board.Tensors("recipe")[0].tensor_proto.string_val[0].decode()

    entries = list(wandb_entries(tiny.run))
    rows = [values_of(entry.history.item) for entry in entries if entry.HasField("history")]
    for tag, expected in (("train/loss", train), ("valid/loss", valid)):
        assert [(row["step"], row[tag]) for row in rows if tag in row] == expected
    started = {(e.run.run_id, e.run.project, e.run.display_name) for e in entries if e.HasField("run")}
    assert [names for _, *names in started] == [["switching", "first try"]]
    config = values_of(item for entry in entries for item in entry.config.update)
    assert (config["optimizer.lr"], config["count.parameters"]) == (2e-3, parameters)
    assert values_of(item for entry in entries for item in entry.summary.update)["best/valid/loss"] == best

    client = MlflowClient(f"sqlite:///{tiny.folder / 'mlflow.db'}")
    (run,) = client.search_runs([client.get_experiment_by_name("switching").experiment_id])
    for tag, expected in (("train/loss", train), ("valid/loss", valid)):
        assert sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, tag)) == expected
    assert (run.info.run_name, run.info.status, run.data.metrics["best/valid/loss"]) == ("first try", "FINISHED", best)
    assert (run.data.params["optimizer.lr"], run.data.params["count.parameters"]) == ("0.002", str(parameters))
    assert run.data.params["count.valid_rows"] == str(len(tiny.rows(1)))
    assert run.data.tags["changed.model.load_at_once"] == "1"

    assert KEY not in printed
    assert not [path for path in tiny.folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_failing_tracker_never_stops_training_and_catches_up_later(tiny, capfd):
    from mlflow import MlflowClient

    tiny.fit(stop_at=1, **SHORT, observers={"tensorboard": False})
    (tiny.run / "tensorboard").write_text("in the way")
    broken = {"mlflow": {"tracking_uri": "nonsense://me:hunter2hunter2@store"}}
    assert len(tiny.fit(stop_at=4, **SHORT, observers=broken)) == 4
    printed = capfd.readouterr().err
    assert printed.count("mlflow failed") == printed.count("tensorboard failed") == 1
    assert "hunter2" not in printed
    assert not [path for path in tiny.run.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]

    tiny.fit(**SHORT, observers={"mlflow": True})
    client = MlflowClient(f"sqlite:///{tiny.folder / 'mlflow.db'}")
    (run,) = client.search_runs([client.get_experiment_by_name("envtrainer").experiment_id])
    found = sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, "train/loss"))
    assert found == logged(tiny.run, "train")


def test_a_missing_client_names_its_install_command(tiny, monkeypatch):
    monkeypatch.setattr(tracker, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"observers\.wandb: wandb is not installed; run: .* -m pip install wandb"):
        tiny.fit(observers={"wandb": True})


@pytest.fixture
def mlflow_server(tmp_path):
    port = free_port()
    store = ["--backend-store-uri", f"sqlite:///{tmp_path / 'server.db'}", "--no-serve-artifacts", "--workers", "1"]
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), *store]
    quiet = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, cwd=tmp_path, env=quiet, start_new_session=True) as server:

        def answers():
            assert server.poll() is None
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                return True

        try:
            wait_until(answers, "the MLflow server")
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@pytest.mark.exhaustive
def test_a_name_that_an_mlflow_server_refuses_holds_up_nothing(tiny, mlflow_server, monkeypatch, capfd):
    from mlflow import MlflowClient

    from trainer_core.observers import mlflow

    allowed = mlflow._allowed
    monkeypatch.setattr(mlflow, "_allowed", lambda name: name if "../" in name else allowed(name))
    blend = [{"path": tiny.values["data"]["train"], "weight": 1, "name": name} for name in ("web/", "../up", "é" * 300)]
    tiny.fit(**SHORT, data={"train": blend}, observers={"mlflow": {"tracking_uri": mlflow_server}})
    client = MlflowClient(mlflow_server)
    [run] = client.search_runs([client.get_experiment_by_name("envtrainer").experiment_id])
    steps = {
        name: sorted(m.step for m in client.get_metric_history(run.info.run_id, name)) for name in run.data.metrics
    }
    assert (steps["train/loss"], steps["valid/web/loss"]) == (list(range(1, 10)), [3, 6, 9])
    assert sum(name.startswith("valid/é") for name in steps) == 2
    assert capfd.readouterr().err.count("mlflow refuses the metric valid/../up/loss") == 1


def test_wandb_that_the_environment_disables_writes_nothing(tiny, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    tiny.fit(stop_at=2, observers={"wandb": True})
    assert not [*tiny.run.glob("wandb"), *tiny.run.glob("logs/wandb*")]
