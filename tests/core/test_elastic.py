"""Nodes that come and go. benchmarks/elastic.py does the same at length, through a bucket."""

import json
import os
import signal
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.harness.runs import FAULTS, Tiny, free_port, records, wait_until
from trainer_core import UserError
from trainer_core.api import Step
from trainer_core.cli import main
from trainer_core.conformance.reference import bits_of
from trainer_core.launch.topology import find_topology
from trainer_core.run.launches import best_interval
from trainer_core.train.callbacks import stragglers

HUNGRY = """
import torch
from trainer_core import hookimpl

@hookimpl
def trainer_before_update():
    if torch.distributed.get_world_size() == 1:
        torch.empty(1 << 50)
"""


def test_the_first_node_dies_another_arrives_and_one_is_told_to_leave(tmp_path, capsys):
    tiny = Tiny(
        tmp_path,
        plugins=[FAULTS],
        train={"steps": 2000, "exact": True, "hang_timeout": "5m"},
        checkpoint={"every": "auto"},
    )
    tiny.file()
    nodes = []

    def arrive():
        nodes.append(
            tiny.start(
                "--nnodes=1:2",
                f"--rendezvous=127.0.0.1:{free_port()}",
                env=os.environ | {"TEST_FAULT": '{"pause": 0.1}'},
            )
        )

    def launches():
        state = tiny.run / "run.json"
        return json.loads(state.read_text())["launches"] if state.exists() else []

    def sizes():
        return [launch["ranks"] for launch in launches()]

    try:
        for act, expected in [
            (arrive, [1]),
            (arrive, [1, 2]),
            (lambda: os.killpg(nodes[0].pid, signal.SIGKILL), [1, 2, 1]),
            (arrive, [1, 2, 1, 2]),
            (lambda: nodes[1].terminate(), [1, 2, 1, 2, 1]),
        ]:
            act()
            wait_until(lambda expected=expected: sizes() == expected, f"teams of {expected}", 200)
            wait_until(lambda: tiny.last_step() > launches()[-1]["step"] + 1, "two steps of the new team")
        nodes[2].terminate()
        assert [node.wait(60) for node in nodes] == [-9, 143, 143], [node.output() for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    done = records(tiny.run)
    assert bits_of(done) == bits_of(tiny.fit(run_dir=str(tmp_path / "alone"), stop_at=len(done)))
    capsys.readouterr()
    assert main(["inspect", str(tiny.run), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [event["kind"] for event in found["events"]] == ["arrived", "lost", "arrived", "lost"]
    assert 0 < found["kept_share"] < 1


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
