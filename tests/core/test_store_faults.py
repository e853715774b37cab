"""A bucket behind a proxy that fails in the ways that real stores and networks do."""

import json
import math
import os
import random
import sqlite3
import subprocess
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from tests.core.test_buckets import copied, fit
from tests.harness.layouts import layout_keys
from tests.harness.proxy import CUT_REPLY, DROP, LOSE_REPLY
from tests.harness.runs import TINY, Tiny, records
from tests.switching.test_trackers import logged, values_of, wandb_entries
from trainer_core import EnvTrainer, UserError, hookimpl
from trainer_core.cli import main
from trainer_core.conformance.reference import bits_of
from trainer_core.errors import RankFailure, RunError
from trainer_core.run.mirror import Mirror
from trainer_core.run.records import read_records
from trainer_core.stores import Changed, bucket, client, s3, store_path

MIB = 1 << 20
PASSING = [
    *((403, "ExpiredToken"), (400, "ExpiredToken"), (403, "RequestTimeTooSkewed"), (400, "RequestTimeout")),
    *((500, "InternalError"), (503, "SlowDown"), DROP, LOSE_REPLY, CUT_REPLY),
]


WIPE = """
import shutil
from trainer_core import hookimpl

@hookimpl
def trainer_before_update():
    shutil.rmtree({cache!r}, ignore_errors=True)
"""


def any_request(_):
    return True


def rank_file(request):
    return request.method == "GET" and "/rank-0" in request.path and request.path.endswith(".safetensors")


@pytest.fixture(autouse=True)
def _as_a_new_command(store, monkeypatch):
    monkeypatch.setattr(client, "_outages", {})
    store.proxy.reset()
    monkeypatch.setattr(client, "deadline", 20.0)


@pytest.fixture
def tiny(tmp_path):
    return Tiny(tmp_path, train={"steps": 4, "exact": True}, checkpoint={"every": 2})


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_a_folder_and_a_bucket_behave_alike(place, tmp_path):
    folder = store_path(tmp_path / "alike" if place == "folder" else "s3://runs/alike")
    file = folder / "a b" / "c=1,%41.txt"
    assert not (folder.exists() or file.is_file() or folder.names())
    first = file.put_if(b"0123456789", None)
    second = file.put_if(b"abcdefghij", first)
    for stale in (None, first):
        with pytest.raises(Changed):
            file.put_if(b"lost", stale)
    assert (file.read_version(), file.read_range(3, 4), file.size()) == ((b"abcdefghij", second), b"defg", 10)
    (folder / "a b").move_to(folder / "moved")
    assert (folder.names(), b"".join((folder / "moved" / file.name).blocks())) == (["moved"], b"abcdefghij")
    folder.delete()
    with pytest.raises(FileNotFoundError):
        (folder / "moved" / file.name).read()


def test_each_passing_failure_costs_a_retry(store, tiny, tmp_path):
    """Each outcome meets the first requests for the lease, run.json, the records, the manifest and the weights."""
    expected, url = tiny.fit(run_dir=str(tmp_path / "alone")), "s3://runs/passing"
    kinds = [("PUT", name) for name in (".lease", "run.json", "manifest.json", "rank-0000", "metrics.jsonl")]
    coming = {kind: iter(PASSING[place % 2 :: 2]) for place, kind in enumerate([*kinds, ("GET", "rank-0000")])}

    def fault(request):
        found = (
            outcomes for (method, name), outcomes in coming.items() if method == request.method and name in request.path
        )
        return next(next(found, iter(())), None)

    store.proxy.fault = fault
    fit(tiny, url, stop_at=2)
    assert fit(tiny, url).finished and not any(next(outcomes, None) for outcomes in coming.values())
    assert bits_of(records(copied(store, url, tiny.run))) == bits_of(expected)


def test_a_look_up_of_the_machines_role_may_time_out(store, monkeypatch, request):
    asked = []

    class Role(BaseHTTPRequestHandler):
        def do_PUT(self):
            asked.append(self.path)
            if len(asked) <= 4:
                return time.sleep(1.2)
            keys = {
                "AccessKeyId": "of-the-role",
                "SecretAccessKey": "b",
                "Token": "c",
                "Expiration": "2100-01-01T00:00Z",
            }
            text = json.dumps(keys) if self.path.endswith("/role") else "role"
            self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{text}".encode())

        do_GET = do_PUT

    def forget():
        s3.session.cache_clear()
        client._client.cache_clear()

    with ThreadingHTTPServer(("127.0.0.1", 0), Role) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        request.addfinalizer(forget)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        forget()
        store_path("s3://runs/by-role").put(b"saved")
        server.shutdown()
    assert store.cat("runs/by-role") == b"saved" and "of-the-role" in store.proxy.log[-1].headers["Authorization"]


def test_a_late_failure_repeats_one_part_of_a_transfer(store, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket, "BLOCK", 3 * MIB)
    (source := tmp_path / "large").write_bytes(random.Random(0).randbytes(15 * MIB))
    with store.proxy.failing(lambda request: "partNumber=3" in request.query, (500, "InternalError")):
        (file := store_path("s3://runs/large")).put(source)
    assert sorted(request.sent // MIB for request in store.proxy.log if request.method == "PUT") == [3, 3, 6, 6]

    client.deadline, store.proxy.delay = 0.2, 0.3  # the download lasts longer than any outage may
    with store.proxy.failing(lambda request: f"={12 * MIB}-" in request.headers.get("Range", ""), (503, "SlowDown")):
        file.download(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == source.read_bytes()
    assert sum(request.received for request in store.proxy.log if request.status == 206) == 15 * MIB


@pytest.mark.parametrize(
    ("outcome", "error", "most_requests"),
    [
        ((501, "NotImplemented"), RunError, 7),
        ((405, "MethodNotAllowed"), RunError, 1),
        ((403, "AccessDenied"), UserError, 3),
    ],
)
def test_a_permanent_error_is_not_waited_out(store, outcome, error, most_requests):
    client.deadline = 1800
    with store.proxy.failing(any_request, outcome, math.inf) as met, pytest.raises(error, match=outcome[1]) as raised:
        store_path("s3://runs/refused").put(b"")
    assert len(met) <= most_requests and "test-secret" not in str(raised.value)
    with pytest.raises(TypeError):
        store_path("s3://runs/refused").put_if(b"", {"e_tag": 1})


def test_an_outage_ends_at_the_deadline_with_its_cause(store):
    client.deadline = 0.1
    with store.proxy.failing(any_request, (503, "SlowDown"), math.inf), pytest.raises(RunError, match=r"503.*SlowDown"):
        store_path("s3://runs/down").read()


@pytest.mark.parametrize("header", ["If-None-Match", "If-Match"])
def test_a_store_that_ignores_conditions_is_refused(store, tiny, header):
    store.proxy.fault = lambda request: request.headers.__delitem__(header)
    with pytest.raises(UserError, match=f"ignores {header} on writes"):
        fit(tiny, "s3://runs/careless")
    assert not store.find("runs/careless")


@pytest.mark.parametrize("ending", ["stop", pytest.param("kill", marks=pytest.mark.exhaustive)])
def test_the_default_trackers_keep_every_step(store, tiny, ending):
    url, keys = f"s3://runs/tracked-{ending}", {"observers": {"wandb": True, "mlflow": True}}

    def copy_before_the_end(request):
        if "step-00000002/assets/config.json" in request.path and request.method == "PUT":
            time.sleep(3)  # the trackers are sent both steps
        is_saved = request.path.endswith("run.json") and store.exists(f"{url}/checkpoints/step-00000002/manifest.json")
        if is_saved and not store.exists(f"{url}-killed/run.json"):
            store.copy(f"{url}/", f"{url}-killed", recursive=True)
            store.rm(f"{url}-killed/.lease")

    if ending == "kill":
        store.proxy.fault = copy_before_the_end
    fit(tiny, url, stop_at=2, **keys)
    store.proxy.reset()
    fit(tiny, last := url if ending == "stop" else f"{url}-killed", **keys)
    with sqlite3.connect(copied(store, last, tiny.run) / "mlflow.db") as database:
        rows = database.execute("select step, value from metrics where key = 'train/loss' order by step").fetchall()
    history = [values_of(entry.history.item) for entry in wandb_entries(tiny.run) if entry.HasField("history")]
    in_wandb = [(row["step"], row["train/loss"]) for row in history if "train/loss" in row]
    assert rows == in_wandb == logged(tiny.run, "train") and len(rows) == 4


@pytest.mark.parametrize("command", ["eval", "export", "inspect"])
def test_a_reader_outlives_the_pruning_of_its_checkpoint(store, tiny, tmp_path, capsys, command):
    tiny.fit()
    url, newest = f"s3://runs/pruning-{command}", "checkpoints/step-00000004"
    store.put(f"{tiny.run}/", url, recursive=True)
    store.rm(f"{url}/{newest}", recursive=True)

    def train_on(request):
        """The run saves step 4 and prunes step 2."""
        if rank_file(request) and not store.exists(f"{url}/{newest}"):
            store.put(f"{tiny.run}/{newest}/", f"{url}/{newest}", recursive=True)
            store.rm(f"{url}/checkpoints/step-00000002", recursive=True)

    store.proxy.fault = train_on
    capsys.readouterr()
    assert main([command, url, f"--output={tmp_path}/out" if command == "export" else "--json"]) == 0
    if command == "export":
        assert (tmp_path / "out/model.safetensors").read_bytes() == (tiny.run / "model/model.safetensors").read_bytes()
    elif command == "eval":
        assert json.loads(capsys.readouterr().out)["valid"]["loss"] == records(tiny.run, "eval")[-1]["loss"]
    else:
        assert not any(one["fault"] for one in json.loads(capsys.readouterr().out)["checkpoints"])
    # Nothing is fetched after the verification, so a later pruning cannot matter.
    assert sum(rank_file(request) and request.status == 206 for request in store.proxy.log) <= 1


@pytest.mark.parametrize(("ranks", "layout"), [pytest.param(1, "ddp", marks=pytest.mark.exhaustive), (2, "fsdp")])
def test_a_resume_downloads_each_byte_once(store, tmp_path, ranks, layout):
    config = TINY | {"hidden_size": 256, "intermediate_size": 1024}  # a file of several blocks
    tiny, url = Tiny(tmp_path, config, train={"steps": 3}), f"s3://runs/once-{ranks}"
    expected = tiny.fit(run_dir=str(tmp_path / "alone"), stop_at=2)
    tiny.fit(stop_at=1)
    store.put(f"{tiny.run}/", url, recursive=True)
    fit(tiny, url, ranks, stop_at=2, **layout_keys(layout))
    (file,) = tiny.run.glob("checkpoints/*/rank-*")
    assert sum(request.received for request in store.proxy.log if rank_file(request)) == file.stat().st_size > 16 * MIB
    assert list(read_records(url))[-1]["loss"] == pytest.approx(expected[-1]["loss"], abs=1e-5)
    assert store.exists(f"{url}/logs/rank-{ranks - 1}.log")


def test_a_full_cache_disk_is_named(store, tiny, tmp_path, monkeypatch, request):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200k", "none", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    request.addfinalizer(lambda: subprocess.run(["umount", "--lazy", disk], check=True))
    fit(tiny, url := "s3://runs/cramped", stop_at=2)
    monkeypatch.setenv("ENVTRAINER_CACHE", str(disk))
    with pytest.raises(RunError, match=f"cannot write to this node's cache, {disk} .*No space.*set ENVTRAINER_CACHE"):
        fit(tiny, url)  # it has resumed without room for the checkpoint, and cannot stage the next one
    assert [record["step"] for record in read_records(url) if record["kind"] == "train"] == [1, 2, 3, 4]


def test_a_cache_that_is_deleted_takes_no_records_with_it(store, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("ENVTRAINER_CACHE", str(cache := tmp_path / "own-cache"))
    fit(tiny, url := "s3://runs/wiped", stop_at=2)
    (plugin := tmp_path / "wipe.py").write_text(WIPE.format(cache=str(cache)))
    with pytest.raises(RankFailure, match=r"cache in .* was deleted during the run"):
        fit(tiny, url, plugins=[str(plugin)], allow_change=["plugins"])
    assert [record["step"] for record in read_records(url) if record["kind"] == "train"] == [1, 2]
    assert {"recipe.yaml", "logs"} <= set(store_path(url).names())


def test_requests_in_one_outage_share_its_deadline(store, monkeypatch):
    client.deadline = 3
    with store.proxy.failing(any_request, (503, "SlowDown"), math.inf) as met:
        for _ in range(2):
            met.clear()
            with pytest.raises(RunError, match="SlowDown"):
                store_path("s3://runs/down").read()
    assert len(met) <= 7  # one round of obstore's retries


def test_missing_settings_are_the_users_to_fix(monkeypatch, capsys):
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME", raising=False)
    assert main(["inspect", "az://runs/none"]) == 2 and "AZURE_STORAGE_ACCOUNT_NAME" in capsys.readouterr().err


def test_datasets_merge_from_and_to_a_bucket(store, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"text": "one"}\n{"text": "two"}\n')
    for share in range(2):
        words = [f"--output=s3://runs/halves/part-{share}", f"--shard={share}/2"]
        assert main(["index", str(rows), "--tokenizer=bytes", "--no-eos", *words]) == 0
    assert main(["merge", "s3://runs/halves/part-*", "--output=s3://runs/whole"]) == 0
    assert store_path("s3://runs/whole.bin").read() == "onetwo".encode("utf-16-le")


def test_a_sweep_goes_to_a_bucket(store, tiny, capsys):
    assert (
        main(
            [
                "sweep",
                tiny.file(train={"steps": 2}, schedule={"warmup": 0}),
                "optimizer.lr=1e-3,1e-2",
                "run_dir=s3://runs/sweep",
            ]
        )
        == 0
    )
    assert "in s3://runs/sweep/optimizer.lr=1e-2" in capsys.readouterr().out
    assert b"optimizer.lr=1e-3" in store.cat("runs/sweep/report.html")


def test_a_save_uploads_only_the_new_records(store, tmp_path):
    folder, lines = (
        store_path("s3://runs/records"),
        [b'{"step": %d, "loss": 1.0}%200s\n' % (n, b"") for n in range(30000)],
    )
    mirror = Mirror(folder, lambda file, content: file.put(content))

    def append(start, stop):
        with (mirror.local / "metrics.jsonl").open("ab") as file:
            file.writelines(lines[start:stop])
        store.proxy.log.clear()
        mirror.upload()
        return sum(request.sent for request in store.proxy.log)

    assert append(0, 15000) > 3 * MIB
    assert max(append(start, start + 1500) for start in range(15000, 30000, 1500)) < 1.5 * MIB
    for place in (folder, copied(store, str(folder), tmp_path / "copy")):  # as after a kill
        assert [record["step"] for record in read_records(place)] == list(range(30000))
    mirror = Mirror(folder, lambda file, content: file.put(content))
    mirror.download(any_request)
    (mirror.local / "metrics.jsonl").write_bytes(b"".join(lines[:22000]))  # a resume cuts the steps that it repeats
    assert append(22000, 22001) < 1.5 * MIB and len(list(read_records(folder))) == 22001
    mirror.upload(is_last=True)
    assert store.cat("runs/records", recursive=True, on_error="omit") == {
        "runs/records/metrics.jsonl": b"".join(lines[:22001])
    }


def test_a_roll_back_copies_beside_training_and_leaves_no_parts(store, tiny, monkeypatch, capsys):
    url, steps_at_copy, running = "s3://runs/back", [], Counter()
    fit(tiny, url, checkpoint={"every": 1, "keep": "all"})
    store.call_s3("create_multipart_upload", Bucket="runs", Key="back/checkpoints/step-00000005/rank-00000-dead")
    monkeypatch.setattr(s3, "LARGEST_PLAIN_COPY", 100_000)
    has_trained = threading.Event()

    class Watcher:
        @hookimpl
        def trainer_step_finished(self):
            has_trained.set()

    def copying(request):
        if "x-amz-copy-source" in request.headers:
            running["now"] += 1
            steps_at_copy.append(has_trained.wait(60))
            running["most"] = max(running["most"], running["now"])
            running["now"] -= 1

    store.proxy.fault = copying
    recipe = tiny.recipe(run_dir=url, train={"skip_steps": [3]})
    trainer = EnvTrainer(recipe, plugins=[Watcher()])
    trainer.fit(start_from=f"{url}/checkpoints/step-00000002", allow_change=["train.skip_steps"])
    assert all(steps_at_copy) and running["most"] > 1
    assert "Uploads" not in store.call_s3("list_multipart_uploads", Bucket="runs")
    assert main(["inspect", f"{url}/abandoned/after-step-00000002/checkpoints/step-00000004"]) == 0


def test_pickled_weights_in_a_bucket_are_refused(store, tiny, tmp_path):
    torch.save({}, tmp_path / "pytorch_model.bin")
    for file in (tmp_path / "pytorch_model.bin", tmp_path / "start/config.json"):
        store.put(str(file), f"runs/pickled/{file.name}")
    with pytest.raises(UserError, match="nothing from a bucket is unpickled"):
        tiny.fit(model={"path": "s3://runs/pickled"})
