"""Nodes that come and go. benchmarks/elastic.py does the same at length, through a bucket."""

import json
import os
import signal
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.harness.runs import FAULTS, Tiny, free_port, records, wait_until
from trainer_core import UserError
from trainer_core.api import Step
from trainer_core.cli import main
from trainer_core.conformance.reference import bits_of
from trainer_core.launch.topology import find_topology
from trainer_core.run.launches import best_interval
from trainer_core.run.records import read_records
from trainer_core.run.run_folder import RunFolder
from trainer_core.train.callbacks import stragglers

REFUSING = """
import os
from trainer_core import UserError, hookimpl

@hookimpl
def trainer_before_update():
    if os.environ["RANK"] == "1":
        raise UserError("the true cause")
"""
HUNGRY = """
import torch
from trainer_core import hookimpl

@hookimpl
def trainer_before_update():
    if torch.distributed.get_world_size() == 1:
        torch.empty(1 << 50)
"""


class Job:
    """An exact run that goes on until it is stopped. Each node has its own copies of some of the recipe's files."""

    def __init__(self, folder, run_dir, request):
        phases = [{"after": 1900, "data": {"train": "later.jsonl"}}]
        train = {"steps": 2000, "exact": True, "hang_timeout": "5m"}
        self.tiny = Tiny(folder, plugins=[FAULTS, "own.py"], train=train, phases=phases, checkpoint={"every": "auto"})
        self.run, self.nodes, self._request = RunFolder(run_dir), [], request
        self.tiny.file(run_dir=run_dir, checkpoint={"every": 4})

    def home(self, plugin="", later="other text "):
        (home := self.tiny.folder / f"node{len(self.nodes)}").mkdir()
        (home / "own.py").write_text(plugin)
        (home / "later.jsonl").write_text(f'{{"text": "{later * 30}"}}\n' * 20)
        return home

    def arrive(self, *flags, **files):
        own = os.environ | {"TEST_FAULT": '{"pause": 0.05}'}
        words = ("--nnodes=1:2", f"--rendezvous=127.0.0.1:{free_port()}")
        self.nodes.append(node := self.tiny.start(*words, *flags, env=own, cwd=self.home(**files)))
        self._request.addfinalizer(lambda: node.poll() is None and os.killpg(node.pid, signal.SIGKILL))
        return node

    def launches(self):
        return (self.run.state() or {"launches": []})["launches"]

    def reaches(self, *sizes):
        """Waits until the job has had teams of these sizes, and the last has saved a checkpoint."""

        def has_saved():
            time.sleep(0.2)
            found = [launch["ranks"] for launch in self.launches()]
            assert found == list(sizes[: len(found)]), [node.output() for node in self.nodes]
            return len(found) == len(sizes) and max(self.run.standing(), default=0) > self.launches()[-1]["step"]

        wait_until(has_saved, f"teams of {sizes}", 100)

    def assert_undisturbed(self, monkeypatch):
        done = [record for record in read_records(self.run.path) if record["kind"] == "train"]
        monkeypatch.chdir(self.home())
        assert bits_of(done) == bits_of(self.tiny.fit(run_dir=str(self.tiny.folder / "alone"), stop_at=len(done)))


def test_nodes_die_arrive_differ_and_leave(tmp_path, request, monkeypatch, capsys):
    job = Job(tmp_path, str(tmp_path / "run"), request)
    first = job.arrive()
    job.reaches(1)
    edited, stale = job.arrive(plugin="EDITED = True"), job.arrive(later="stale text ")
    assert [edited.wait(100), stale.wait(100)] == [2, 2]
    assert "differs from node" in edited.output() and "in the plugin own.py;" in edited.output()
    assert "in the training data of phases.0;" in stale.output()
    second = job.arrive()
    job.reaches(1, 2)
    ranks = (child for child in psutil.Process(second.pid).children(recursive=True) if child.open_files())
    next(rank for rank in ranks if any(file.path.endswith("rank-1.log") for file in rank.open_files())).kill()
    job.reaches(1, 2, 2)
    assert "rank 1 was killed by SIGKILL" in first.output() and "too little memory" not in second.output()
    spare = job.arrive()
    wait_until(lambda: "Waiting as a spare" in spare.output(), "the spare's message")
    os.killpg(first.pid, signal.SIGKILL)
    job.reaches(1, 2, 2, 2)
    second.terminate()
    job.reaches(1, 2, 2, 2, 1)
    spare.terminate()
    assert [node.wait(60) for node in (first, second, spare)] == [-9, 143, 143]
    job.assert_undisturbed(monkeypatch)
    capsys.readouterr()
    assert main(["inspect", str(job.run.path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [event["kind"] for event in found["events"]] == ["arrived", "lost", "arrived", "lost"]
    assert 0 < found["kept_share"] < 1


@pytest.mark.parametrize("place", ["bucket", pytest.param("folder", marks=pytest.mark.exhaustive)])
def test_the_first_node_freezes_and_wakes(tmp_path, request, monkeypatch, place):
    if place == "bucket":
        request.getfixturevalue("store")
    job = Job(tmp_path, "s3://runs/freezing" if place == "bucket" else str(tmp_path / "run"), request)
    first = job.arrive()
    job.reaches(1)
    second = job.arrive()
    job.reaches(1, 2)
    os.killpg(first.pid, signal.SIGSTOP)
    job.reaches(1, 2, 1)
    assert "has been silent for 15 s" in second.output()
    os.killpg(first.pid, signal.SIGCONT)
    job.reaches(1, 2, 1, 2)
    for node in (first, second):
        node.terminate()
    assert [first.wait(60), second.wait(60)] == [143, 143], [first.output(), second.output()]
    job.assert_undisturbed(monkeypatch)


@pytest.mark.exhaustive
def test_one_nodes_flags_do_not_end_the_job(tmp_path, request):
    job = Job(tmp_path, str(tmp_path / "run"), request)
    first = job.arrive()
    job.reaches(1)
    early, borrowed = job.arrive("--stop-at=2"), job.arrive("--stop-after=45s")
    job.reaches(1, 2)
    assert [early.wait(100), borrowed.wait(100)] == [2, 0] and "in --stop-at;" in early.output()
    job.reaches(1, 2, 1)
    assert "has left the job" in borrowed.output() and "Launch the recipe again" not in first.output()


@pytest.mark.exhaustive
def test_a_signal_ends_a_node_whose_leader_is_frozen(tmp_path, request):
    job = Job(tmp_path, str(tmp_path / "run"), request)
    first = job.arrive()
    job.reaches(1)
    second = job.arrive()
    job.reaches(1, 2)
    os.killpg(first.pid, signal.SIGSTOP)
    second.terminate()
    assert second.wait(60) == 1 and "has been silent" in second.output()


def test_a_permanent_error_on_one_node_ends_all_with_its_cause(tmp_path, request):
    tiny, nodes = Tiny(tmp_path), []
    (tmp_path / "bad.py").write_text(REFUSING)
    tiny.file(plugins=[str(tmp_path / "bad.py")])
    for _ in range(2):
        nodes.append(tiny.start("--nnodes=2:2", f"--rendezvous=127.0.0.1:{free_port()}"))
        request.addfinalizer(nodes[-1].kill)
    assert [node.wait(100) for node in nodes] == [2, 2]
    assert all("the true cause" in node.output() and "restarting" not in node.output() for node in nodes)


@pytest.mark.exhaustive
def test_a_node_that_lacks_the_memory_alone_waits_for_another(tmp_path):
    (plugin := tmp_path / "hungry.py").write_text(HUNGRY)
    tiny, nodes = Tiny(tmp_path, train={"hang_timeout": "5m"}), []
    tiny.file(plugins=[str(plugin)])
    try:
        nodes.append(tiny.start("--nnodes=1:2", f"--rendezvous=127.0.0.1:{free_port()}"))
        wait_until(lambda: "the job waits for 2" in nodes[0].output() or nodes[0].poll(), "its message", 200)
        nodes.append(tiny.start("--nnodes=1:2", f"--rendezvous=127.0.0.1:{free_port()}"))
        assert [node.wait(200) for node in nodes] == [0, 0], [node.output() for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    tiny.assert_equals(tiny.plain(), records(tiny.run))


def test_the_interval_follows_youngs_rule():
    launches = [{"time": time.time() - 7200}, {"time": 0, "stopped": True}, {"time": 0}, {"time": 0}]
    assert best_interval(launches, 8) == pytest.approx((2 * 8 * 7200 / 2) ** 0.5, rel=0.01)
    assert best_interval([{"time": time.time()}], 8) == pytest.approx((2 * 8 * 3600) ** 0.5)


def test_a_rank_that_lags_twice_in_a_row_is_named_once():
    paces = iter([[1, 5, 1], [1, 1, 5], [1, 1, 5], [1, 1, 5]])
    world = SimpleNamespace(
        size=3, device=torch.device("cpu"), gather=lambda _: [["host", one, 0] for one in next(paces)]
    )
    watch, said = stragglers.Stragglers(), {}
    for number in range(1, 4 * stragglers.EVERY + 1):
        trainer = SimpleNamespace(world=world, notice=partial(said.__setitem__, number))
        watch.after_step(trainer, Step(number=number, lr=0, seconds=1))
    assert {step: text[:14] for step, text in said.items()} == {3 * stragglers.EVERY: "rank 2 on host"}


@pytest.mark.parametrize(("nnodes", "node_rank"), [("3:2", 0), ("1:2", 1), ("1-2", 0), ("0:2", 0)])
def test_a_range_of_nodes_that_makes_no_sense_is_refused(nnodes, node_rank):
    with pytest.raises(UserError, match="--nnodes"):
        find_topology(None, nnodes, node_rank, None, 0)
