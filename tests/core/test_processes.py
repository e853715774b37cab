"""Signals, deaths and hangs, with real processes."""

import ipaddress
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.harness.runs import FAULTS, TRAINER, Tiny, all_ended, records, wait_until
from trainer_core import RunError, UserError


@pytest.fixture
def tiny(tmp_path):
    return Tiny(tmp_path, plugins=[FAULTS], train={"steps": 10}, checkpoint={"every": 2})


@pytest.fixture
def fault(monkeypatch):
    return lambda **keys: monkeypatch.setenv("TEST_FAULT", json.dumps(keys))


def ranks_left():
    """This process's children are the template and a resource tracker; ranks are the template's."""
    return [rank for child in psutil.Process().children() for rank in child.children() if not all_ended([rank])]


@pytest.mark.parametrize(("name", "ranks"), [("SIGTERM", 2), ("SIGUSR1", 1), ("SIGINT", 1)])
def test_a_signal_to_one_rank_saves_at_the_end_of_the_step(tiny, fault, name, ranks):
    fault(rank=ranks - 1, passes=[3], do=name)
    assert len(tiny.fit(ranks, train={"micro_batch": 7})) == 3
    assert (tiny.result.signal, tiny.result.finished) == (signal.Signals[name], False)
    assert (tiny.run / "checkpoints/step-00000003/manifest.json").exists()


@pytest.mark.parametrize(
    ("ranks", "nohup"), [(2, False), *(pytest.param(1, nohup, marks=pytest.mark.exhaustive) for nohup in (False, True))]
)
def test_a_closed_terminal_saves_and_stops_the_run_unless_under_nohup(tiny, fault, ranks, nohup):
    fault(pause=0.1)
    recipe, (ours, theirs) = tiny.file(checkpoint={"every": 0}, train={"steps": 10 if nohup else 100}), os.openpty()
    command = ["setsid", "--ctty", *["nohup"] * nohup, *TRAINER, "launch", recipe, f"--nproc={ranks}"]
    launcher = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=tiny.folder)
    os.close(theirs)
    try:
        wait_until(lambda: tiny.last_step() >= 2, "two steps")
        os.close(ours)
        launcher.wait(120)
    finally:
        launcher.kill()
    assert (tiny.run / f"checkpoints/step-{tiny.last_step():08d}/manifest.json").exists()
    assert (tiny.run / "model").exists() == nohup


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("raise", r"(?s)^rank 1 failed first:.*ValueError: a fault made by the test$"),
        ("SIGKILL", r"^rank 1 was killed by SIGKILL"),
        ("hang", r"(?s)^no progress for 5 s.*rank 1 was here.*hang_in_a_named_place"),
    ],
)
def test_a_failed_rank_is_named_first_and_none_is_left(tiny, fault, action, expected):
    fault(rank=1, passes=[3], do=action)
    with pytest.raises(RunError, match=expected):
        tiny.fit(2, train={"hang_timeout": "5s" if action == "hang" else "2m"})
    assert not ranks_left()


def test_a_restart_continues_from_the_last_checkpoint(tiny, fault):
    fault(rank=1, passes=[13], do="SIGKILL", once=True)
    found = tiny.fit(2, restarts=1, fresh=True)
    launches = json.loads((tiny.run / "run.json").read_text())["launches"]
    assert len(launches) == 2 and launches[1]["step"] in (4, 6)
    tiny.assert_equals(tiny.plain(), found)


@pytest.mark.exhaustive
def test_a_closed_pipe_loses_no_run_and_ends_other_commands_quietly(tiny, fault, monkeypatch):
    fault(rank=1, passes=[13], do="SIGKILL", once=True)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        launch = [*TRAINER, "launch", tiny.file(), "--nproc=2", "--max-restarts=1"]
        assert subprocess.run(launch, stdout=pipe, stderr=pipe).returncode == 0
        assert (tiny.folder / "fault-happened").exists() and (tiny.run / "model").exists()
        for words, status in ((["inspect", tiny.run], 0), (["schema"], 128 + signal.SIGPIPE)):
            done = subprocess.run([*TRAINER, *words], stdout=pipe, stderr=subprocess.PIPE)
            assert (done.returncode, done.stderr) == (status, b"")


def test_the_command_under_signals_and_kills(tiny, fault):
    """One run lives through each way of ending it, and ends with an untouched run's exact losses."""
    tiny.values["train"]["steps"] = 40
    tiny.file(checkpoint={"every": 1, "keep": 2})
    fault(pause=0.1)

    def started(after):
        process = tiny.start("--nproc=2")
        wait_until(lambda: tiny.last_step() > after or process.poll() is not None, "a step")
        assert process.poll() is None, process.output()
        return process, psutil.Process(process.pid).children(recursive=True)

    process, family = started(0)
    for member in (psutil.Process(process.pid), *family):
        for listening in (found for found in member.net_connections() if found.status == "LISTEN"):
            assert ipaddress.ip_address(listening.laddr.ip).is_loopback
    os.killpg(process.pid, signal.SIGSTOP)
    with pytest.raises(UserError, match="is live"):
        tiny.fit()
    os.killpg(process.pid, signal.SIGCONT)
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM, process.output()
    assert (tiny.run / f"checkpoints/step-{tiny.last_step():08d}/manifest.json").exists()
    wait_until(lambda: all_ended(family), "the ranks to end")

    process, family = started(tiny.last_step() + 1)
    process.kill()
    process.wait()
    wait_until(lambda: all_ended(family), "the ranks to die with their launcher", seconds=20)

    fault(rank=1, passes=[7], do="hang")
    (tiny.folder / "fault-happened").unlink(missing_ok=True)
    process = tiny.start("--nproc=2")
    wait_until((tiny.folder / "fault-happened").exists, "the hang")
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    wait_until(lambda: "saving at the end" in process.output(), "the first Ctrl-C")
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(20) == 128 + signal.SIGINT
    wait_until(lambda: all_ended(family), "the ranks to end", seconds=20)

    fault()
    found, untouched = tiny.fit(2), tiny.fit(2, run_dir=str(tiny.folder / "untouched"))
    assert [(r["step"], r["loss"]) for r in found] == [(r["step"], r["loss"]) for r in untouched]
    assert not list(tiny.run.rglob(".partial*"))


def test_under_torchrun(tiny):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*command, "--nproc-per-node=2", "-m", "trainer_core", "launch", tiny.file()], check=True)
    tiny.assert_equals(tiny.plain(), records(tiny.run))
    assert json.loads((tiny.run / "run.json").read_text())["launches"][0]["ranks"] == 2
