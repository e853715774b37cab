"""What keeps the costs of a step, a save and a start from growing with the number of ranks."""

import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.scale import jobs
from benchmarks.scale.__main__ import alone
from benchmarks.scale.traffic import counted_and_planned
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, Tiny
from trainer_core.api import Box, Flat
from trainer_core.cli import main
from trainer_core.model.weights.slices import cut
from trainer_core.run.checkpoints.pieces import as_runs, file_of, pieces_over, with_files

SHAPE = (12, 6)
PLUGIN = """
import math
from trainer_core import hookimpl

@hookimpl
def trainer_initialize(name):
    with open("drawn.txt", "a") as file:
        print(name, file=file)

@hookimpl
def trainer_before_update(tensors):
    world = tensors._world
    assert world.sum([2.0**world.rank, -1]) == [2**world.size - 1, -world.size]
    assert world.max([world.rank, -world.rank]) == [world.size - 1, 0]
    assert math.isnan(world.max([math.nan if world.rank == world.size - 1 else 1])[0])
    assert len(set(world.gather(world.sum([0.1 ** (world.rank + 1)])[0]))) == 1
"""


@st.composite
def regions(draw):
    if draw(st.booleans()):
        return Flat(*sorted(draw(st.tuples(*[st.integers(0, math.prod(SHAPE))] * 2))))
    sides = [sorted(draw(st.tuples(*[st.integers(0, size)] * 2))) for size in SHAPE]
    return Box(tuple(start for start, _ in sides), tuple(stop - start for start, stop in sides))


@st.composite
def tilings(draw):
    rows, columns = draw(st.integers(1, 12)), draw(st.integers(1, 6))
    if draw(st.booleans()):
        return [Flat(at, min(at + rows, 72)) for at in range(0, 72, rows)]
    corners = [(row, column) for row in range(0, 12, rows) for column in range(0, 6, columns)]
    return [Box(at, (min(rows, 12 - at[0]), min(columns, 6 - at[1]))) for at in corners]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(tilings(), regions(), st.randoms(use_true_random=False), st.booleans())
def test_runs_of_pieces_give_each_ranks_piece_back(tiles, wanted, luck, is_shuffled):
    ranks = luck.sample(range(200), len(tiles)) if is_shuffled else range(7, 7 + 2 * len(tiles), 2)
    written = list(zip(tiles, ranks, ["key"] * len(tiles), strict=True))
    stored = json.loads(json.dumps([with_files(piece, "-0a1") for piece in as_runs(written)]))
    numbers = torch.arange(72).view(SHAPE)
    expected = {
        (tile, file_of(rank, "-0a1"), key)
        for tile, rank, key in written
        if torch.isin(cut(numbers, tile).flatten(), cut(numbers, wanted).flatten()).any()
    }
    assert len(found := list(pieces_over(stored, SHAPE, wanted))) == len(expected) and set(found) == expected


def test_evenly_sharded_tensors_take_one_piece():
    assert len(as_runs((Box((4 * rank, 0), (4, 8)), rank, "key") for rank in range(4096))) == 1


def test_each_fresh_tensor_is_drawn_once_and_sums_are_right_on_five_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plugin.py").write_text(PLUGIN)
    tiny = Tiny(tmp_path, model={"path": None, "config": TINY}, train={"steps": 1}, optimizer={"lr": 1e-30})
    tiny.fit(run_dir="alone")
    tiny.fit(5, plugins=["plugin.py"], **layout_keys("fsdp"))
    expected, found = (tiny.finished_model(folder / "model").state_dict() for folder in (tmp_path / "alone", tiny.run))
    torch.testing.assert_close(found, expected, atol=1e-20, rtol=0)
    assert sorted((tmp_path / "drawn.txt").read_text().split()) == sorted(expected)


@pytest.mark.exhaustive
def test_the_plan_has_the_bytes_that_the_collectives_move():
    (sharded, _), (counted, planned) = (alone(counted_and_planned, jobs.Layout("30B", 256, ways)) for ways in (1, 8))
    assert planned == pytest.approx(counted, rel=0.1) and sum(counted) < sum(sharded) / 3


def test_the_plan_counts_a_slow_network_and_recommends_by_time(tmp_path, capsys):
    recipe = jobs.Layout("30B", 256, 1).recipe(data={"train": "later"}).model_dump(mode="json", exclude_unset=True)
    recipe["data"]["seq_len"], recipe["train"]["global_batch"], recipe["device"] = 4096, 1024, "auto"
    recipe["model"]["config"]["num_hidden_layers"] = 4
    (file := tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    assert main(["plan", str(file), "--gpu=H100", "--nproc=256", "--network=100", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    # Each micro-batch gathers bf16 weights twice and scatters fp32 gradients, and the embeddings are gathered once.
    sent = 4 * (8 * plan["parameters"] - 2 * 2 * 151936 * 2048) * 255 / 256
    assert list(plan["traffic"].values()) == pytest.approx([sent * 7 / 8, sent / 8], rel=1e-3)
    assert plan["hours"] == pytest.approx(100 * sent / 12.5e9 / 3600, rel=1e-3)
    assert plan["recommended"]["slowdown"] < plan["slowdown"] / 2
