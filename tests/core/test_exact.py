"""Exact runs have the same bits on any layout, and `trainer replay` shows a step that has not."""

import json
import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.finetuning.support import TINY_T5, Job
from tests.harness.layouts import layout_keys
from tests.harness.runs import FAULTS, TINY, Tiny, merged, records
from trainer_core import UserError
from trainer_core.cli import main
from trainer_core.conformance.reference import bits_of
from trainer_core.model.weights.slices import Box, Flat, Slice, cut
from trainer_core.parallel.totals import sums
from trainer_core.parallel.world import World
from trainer_core.train.fingerprint import sum_of

EXACT = {"train": {"exact": True}, "observers": {"tensorboard": False}}
DROPPING = TINY | {"attention_dropout": 0.1, "tie_word_embeddings": True}
TOUR = [("bmtrain3", 2), ("fsdp", 3), ("hybrid", 4), ("bmtrain2-offload", 3), ("ddp", 2)]


def weights_of(folder):
    [file] = (folder / "model").glob("*.safetensors")
    return {name: tensor.tolist() for name, tensor in load_file(file).items()}


def assert_a_tour_equals_one_rank(job, tour, every, **changes):
    """Each layout takes `every` steps of one run."""
    changes = merged(EXACT, merged({"train": {"steps": every * len(tour)}}, changes))
    for number, (layout, ranks) in enumerate(tour, 1):
        recomputing = {"model": {"activation_checkpointing": number % 2 == 0}}
        moved = job.fit(ranks, stop_at=number * every, **merged(merged(changes, layout_keys(layout)), recomputing))
    alone = job.fit(run_dir=str(job.folder / "alone"), **changes)
    assert bits_of(moved) == bits_of(alone)
    assert records(job.run, "eval") == records(job.folder / "alone", "eval") != []
    assert weights_of(job.run) == weights_of(job.folder / "alone")
    return alone


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.exhaustive), "fp16"])
def test_pretraining_through_every_layout(tmp_path, precision):
    train = {"precision": precision, "loss_scale": 2**19, "loss_scale_window": 2}
    found = assert_a_tour_equals_one_rank(Tiny(tmp_path, DROPPING), TOUR, 4, train=train)
    assert any(record["skipped"] for record in found) == (precision == "fp16")
    moving = [record["fingerprint"] for record in found if record["lr"] and not record["skipped"]]
    assert len(set(moving)) == len(moving) > 9


@pytest.mark.parametrize(
    ("task", "config", "model", "precision"),
    [
        ("sft", DROPPING, {"lora": {"dropout": 0.1}}, "bf16"),
        ("dpo", TINY, {}, "fp32"),
        ("reward", TINY_T5 | {"dropout_rate": 0.1}, {}, "fp32"),
        pytest.param("sft", DROPPING, {}, "fp16", marks=pytest.mark.exhaustive),
        pytest.param(
            "sft", DROPPING, {"config": {"attn_implementation": "eager"}}, "fp32", marks=pytest.mark.exhaustive
        ),
        pytest.param(
            "sft", TINY | {"model_type": "mixtral", "num_local_experts": 4}, {}, "fp32", marks=pytest.mark.exhaustive
        ),
        pytest.param("dpo", TINY, {"lora": {"dropout": 0.1}}, "bf16", marks=pytest.mark.exhaustive),
        pytest.param("reward", DROPPING, {"lora": {}}, "fp16", marks=pytest.mark.exhaustive),
        pytest.param("reward", TINY_T5 | {"dropout_rate": 0.1}, {}, "bf16", marks=pytest.mark.exhaustive),
    ],
)
def test_fine_tuning(tmp_path, task, config, model, precision):
    job = Job(tmp_path, task, config, model=model, train={"precision": precision})
    assert_a_tour_equals_one_rank(job, TOUR[:2], 3)


def test_experts_that_do_not_divide_among_the_ranks_are_not_padded(tmp_path):
    job = Job(tmp_path, "sft", TINY | {"model_type": "mixtral", "num_local_experts": 3}, checkpoint={"keep": 9})
    assert_a_tour_equals_one_rank(job, [("fsdp", 2), ("hybrid", 4)], 2)
    for rank in (0, 1):
        stored = load_file(job.run / f"checkpoints/step-00000002/rank-{rank:05d}.safetensors")
        assert stored["model.layers.0.mlp.experts.down_proj:exp_avg:0"].shape == (3, 16, 48)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.floats(-1e300, 1e300) | st.sampled_from([math.inf, 5e-324, 0.1]), max_size=6))
def test_exact_sums_are_rounded_once(terms):
    alone = World(rank=0, size=1, local_rank=0, local_size=1, device=torch.device("cpu"), store=None, _group=None)
    assert sums([terms, [-term for term in terms]], alone, exact=True) == [math.fsum(terms), -math.fsum(terms)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_300_steps_in_which_ordinary_layouts_part(tmp_path, precision):
    keys = {"train": {"steps": 300, "precision": precision}, "optimizer": {"lr": 3e-2}, "observers": {"console": False}}
    tiny = Tiny(tmp_path, TINY | {"tie_word_embeddings": True}, **keys)
    one, two = tiny.fit(), tiny.fit(2, fresh=True, env="bmtrain")
    assert max(abs(first["loss"] - second["loss"]) for first, second in zip(one, two, strict=True)) > 1e-3
    expected = bits_of(tiny.fit(fresh=True, **EXACT)), weights_of(tiny.run)
    tour = [("fsdp", 2), ("ddp", 3), ("hybrid", 4), ("bmtrain3", 1), ("bmtrain2", 2), ("bmtrain3-offload", 3)]
    for number, (layout, ranks) in enumerate(tour, 1):
        tiny.fit(ranks, fresh=number == 1, stop_at=45 * number, **EXACT, **layout_keys(layout))
    assert (bits_of(tiny.fit(4, **EXACT, **layout_keys("bmtrain3"))), weights_of(tiny.run)) == expected


def test_verify_compares_bits(tmp_path, capsys):
    assert main(["verify", Tiny(tmp_path, **EXACT).file(), "--steps=2"]) == 0
    output = capsys.readouterr().out
    assert (output.count("agrees, bit-identical to one rank"), output.count("not run: ")) == (2, 1)


def test_threads_change_nothing_in_a_model_whose_sums_they_would_share(tmp_path):
    wide = TINY | {"hidden_size": 256, "intermediate_size": 1100, "num_hidden_layers": 1}
    tiny, found, before = Tiny(tmp_path, wide, data={"seq_len": 256}, train={"steps": 2}), [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(bits_of(tiny.fit(fresh=True, **EXACT)))
            assert (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()) == (threads, False)
    finally:
        torch.set_num_threads(before)
    assert found[0] == found[1] == bits_of(tiny.fit(2, fresh=True, env="bmtrain", **EXACT))


@pytest.mark.parametrize(("layout", "precision"), [("fsdp", "fp32"), ("bmtrain3", "fp16"), ("ddp", "bf16")])
def test_an_exact_run_is_within_the_tolerances_of_the_plain_loop(tmp_path, layout, precision):
    tiny = Tiny(tmp_path, **EXACT)
    tiny.assert_equals(tiny.plain(), tiny.fit(2, train={"precision": precision}, **layout_keys(layout)), precision)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(cuts=st.lists(st.integers(0, 210_000), max_size=4), place=st.integers(0, 209_999), bit=st.integers(0, 30))
def test_a_fingerprint_is_of_every_bit_and_of_no_cut(cuts, place, bit):
    values = torch.randn(700, 300, generator=torch.Generator().manual_seed(0))

    def whole(tensor, name="w"):
        return sum_of(Slice(name, (700, 300), Box.whole((700, 300)), tensor)).item() % 2**64

    edges = sorted({0, *cuts, 210_000})
    parts = [Slice("w", (700, 300), Flat(a, b), values.flatten()[a:b]) for a, b in pairwise(edges)]
    flipped = values.clone()
    flipped.view(torch.int32).view(-1)[place] ^= 1 << bit
    cube, edge = values.view(7, 100, 300), 1 + place % 99
    boxes = [
        Box((0, 0, 0), (7, edge, 300)),
        Box((0, edge, 0), (7, 100 - edge, 9)),
        Box((0, edge, 9), (7, 100 - edge, 291)),
    ]
    for pieces in (parts, [Slice("w", (7, 100, 300), box, cut(cube, box)) for box in boxes]):
        assert sum(sum_of(piece).item() for piece in pieces) % 2**64 == whole(values)
    assert len({whole(values), whole(flipped), whole(values, "other"), whole(values.flip(0))}) == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": "deepspeed"}, "train.exact: DeepSpeed .*--env bmtrain or --env pytorch"),
        (layout_keys("tp"), "train.exact: tensor_parallel"),
        ({"train": {"compile": True}}, "train.compile: an exact run cannot be compiled"),
        ({"optimizer": {"name": "tests.core.test_nothing_lost:GrowingSteps"}}, "optimizer.name: .*cannot be exact"),
    ],
)
def test_what_cannot_be_exact_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        Tiny(tmp_path, **EXACT).fit(2, **changes)


def test_the_micro_batch_is_settled_once_and_another_machine_is_noted(tmp_path, monkeypatch, capsys):
    tiny = Tiny(tmp_path, **EXACT)
    auto = {"train": {"micro_batch": "auto"}}
    tiny.fit(2, stop_at=1, **auto)
    monkeypatch.setattr(torch.version, "git_version", "12345678")
    tiny.fit(1, stop_at=2, **auto)
    assert "from here on the bits will differ" in capsys.readouterr().out
    manifest = json.loads((tiny.run / "checkpoints" / "step-00000002" / "manifest.json").read_text())
    assert (manifest["recipe"]["train"]["micro_batch"], manifest["recipe"]["train"]["compile"]) == (4, False)
    assert manifest["fingerprint"] == records(tiny.run)[-1]["fingerprint"]
    with pytest.raises(UserError, match=r"--allow-change train\.micro_batch"):
        tiny.fit()
    tiny.fit(stop_at=3, train={"exact": False})
    assert ["fingerprint" in record for record in tiny.fit(stop_at=4)] == [True, True, False, True]


def replayed(capsys, run, step, *words):
    capsys.readouterr()
    status = main(["replay", str(run), "--step", str(step), "--json", *words])
    return status, json.loads(capsys.readouterr().out)


def test_replay_catches_one_flipped_bit_at_its_step_and_changes_nothing(tmp_path, monkeypatch, capsys):
    tiny = Tiny(tmp_path, DROPPING, plugins=[FAULTS], checkpoint={"every": 5, "keep": "all"}, **EXACT)
    monkeypatch.setenv("TEST_FAULT", json.dumps({"rank": 1, "passes": [15], "do": "flip"}))
    tiny.fit(2, env="bmtrain", stop_at=12)
    monkeypatch.delenv("TEST_FAULT")
    before = {path: path.read_bytes() for path in tiny.run.rglob("*") if path.is_file()}
    outcomes = [replayed(capsys, tiny.run, step, "--env", "pytorch") for step in (4, 7, 10, 12)]
    summary = [(status, found["from_step"], found["first_difference"]) for status, found in outcomes]
    assert summary == [(0, 0, None), (0, 5, None), (1, 5, 8), (0, 10, None)]
    assert main(["replay", str(tiny.run), "--step", "9", "--nproc", "3"]) == 1
    assert "The fingerprints differ first at step 8" in capsys.readouterr().out
    assert main(["replay", str(tiny.run), "--step", "13"]) == 2
    assert before == {path: path.read_bytes() for path in tiny.run.rglob("*") if path.is_file()}


def test_replay_follows_a_recipe_that_changed_since_the_checkpoint(tmp_path, capsys):
    tiny = Tiny(tmp_path, checkpoint={"keep": 1}, **EXACT)
    tiny.fit(4, stop_at=3, **layout_keys("hybrid"))
    tiny.fit(stop_at=6, optimizer={"lr": 5e-3}, train={"steps": 30}, allow_change=["optimizer.lr"])
    status, found = replayed(capsys, tiny.run, 5)
    assert (status, found["exact"], found["compared"]) == (0, True, [1, 2, 3, 4, 5])


def test_replay_of_an_ordinary_run_shows_the_worst_rows_and_the_largest_gradients(tmp_path, capsys):
    from transformers import AutoModelForCausalLM

    tiny = Tiny(tmp_path)
    tiny.fit(2, stop_at=2, env="deepspeed")
    status, found = replayed(capsys, tiny.run, 1, "--env", "pytorch", "--nproc", "3")
    assert (status, found["exact"], found["matches"]) == (0, False, True)
    model = AutoModelForCausalLM.from_pretrained(tiny.folder / "start")
    ids = torch.stack([torch.tensor(tiny.rows()[row]["input_ids"]) for row in range(7)])
    losses = torch.stack([model(row[None], labels=row[None]).loss for row in ids])
    losses.mean().backward()
    assert [row["row"] for row in found["rows"]] == losses.topk(5).indices.tolist()
    worst = found["rows"][0]
    assert (worst["loss"], worst["corpus"]) == (pytest.approx(losses.max().item()), "corpus")
    assert (
        worst["text"].replace("<|endoftext|>", "") == bytes(t for t in ids[worst["row"]].tolist() if t < 256).decode()
    )
    norms = sorted(((p.grad.norm().item(), name) for name, p in model.named_parameters()), reverse=True)[:5]
    assert [(one["norm"], one["name"]) for one in found["gradients"]] == [
        (pytest.approx(n, rel=1e-4), k) for n, k in norms
    ]
    assert main(["replay", str(tiny.run), "--step", "2"]) == 0
    assert "since the run was not exact" in capsys.readouterr().out
