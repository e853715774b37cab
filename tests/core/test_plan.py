"""`trainer plan`: before the data exists, in hours, and over layouts that cut layers or rows."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.finetuning.support import Job
from tests.harness.families import FAMILIES
from tests.harness.runs import TINY, Tiny
from trainer_core import Recipe, api
from trainer_core.cli import main
from trainer_core.estimate.planner import Planner
from trainer_core.plugins.backend import Layout
from trainer_core.plugins.registry import Registry

LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}
LLAMA_7B |= {"num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 2**18}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("plan"))


@pytest.fixture
def planned(capsys):
    def plan(*words):
        capsys.readouterr()
        assert main(["plan", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


def test_a_plan_without_its_data_is_the_plan_with_it(tiny, planned, capsys):
    absent = str(tiny.folder / "later" / "web")
    present, early = planned(tiny.file()), planned(tiny.file(), f"data.train={absent}")
    assert early == present | {"epochs": None, "sources": [], "absent_data": {"data.train": [absent]}}
    assert main(["plan", tiny.file(), f"data.train={absent}"]) == 0
    assert f"nothing yet at {absent} (data.train).\nNot checked: the data's format" in capsys.readouterr().out
    only_valid = planned(tiny.file(), "data.split=100", f"data.valid={absent}")
    assert only_valid["epochs"] > 0 and only_valid["absent_data"] == {"data.valid": [absent]}


@pytest.mark.parametrize(("task", "sides", "outputs"), [("sft", 1, 257), ("dpo", 2, 257), ("reward", 2, 1)])
def test_absent_examples_are_taken_to_fill_their_rows(tmp_path, planned, task, sides, outputs):
    (recipe := tmp_path / "r.yaml").write_text(json.dumps(Job(tmp_path, task, TINY).values))
    plan = planned(recipe, f"data.train={tmp_path / 'later.jsonl'}", "train.steps=3")
    assert plan["activations_guessed_because"] is None
    # By hand, for each token: the weights that multiply it, and causal attention over a row of 64 in two layers.
    layers = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 2 * 32) + 32
    forward = 2 * (layers + 32 * outputs) + 2 * 2 * 32 * 64
    passes = 4 if task == "dpo" else 3  # a backward pass costs two, and DPO's reference one more
    assert plan["flops"] == 3 * 5 * sides * 64 * passes * forward  # steps, rows and tokens


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.train=later", "train.epochs=1"], "give train.steps or train.tokens"),
        (["data.train=later", "model.path=./gone"], "there is no folder gone"),
        (["--gpu=H10"], "did you mean H100?"),
        (["--gpu=H100", "--mfu=40"], "write it as 40% or 0.4"),
        (["--mfu=40%"], "as in --gpu H100"),
        (["--gpu=V100", "train.precision=bf16"], "a V100 has no bf16"),
    ],
)
def test_what_a_plan_refuses(tiny, capsys, words, message):
    assert main(["plan", tiny.file(), *words]) == 2
    assert message in capsys.readouterr().err


def test_what_a_task_holds_outside_the_engine_is_counted(tiny, planned, monkeypatch):
    without = planned(tiny.file())
    monkeypatch.setattr(api.Task, "held_bytes", lambda _: 2**30)
    assert planned(tiny.file())["memory"] == without["memory"] + 2**30


def test_a_plan_adds_up_its_phases_and_sizes_the_heaviest(tiny, planned):
    longer = {"train": "later", "seq_len": 512}
    first, second = (planned(tiny.file(train={"steps": 10}, data=data)) for data in ({}, longer))
    both = planned(tiny.file(phases=[{"after": "50%", "data": longer}]))
    assert (both["tokens"], both["flops"]) == tuple(first[key] + second[key] for key in ("tokens", "flops"))
    assert both["memory"] == second["memory"] and both["absent_data"] == {"phases.0.data.train": ["later"]}


def test_hours_follow_the_operations_that_torch_counts(tiny, planned):
    model, ids = tiny.finished_model(tiny.folder / "start"), torch.zeros(7, 16, dtype=torch.long)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    plan = planned(tiny.file(), "--gpu=a100", "--mfu=50%")
    # torch also counts the half of attention that is masked.
    assert plan["flops"] == pytest.approx(20 * counter.get_total_flops(), rel=0.05)
    assert plan["gpu_hours"] == pytest.approx(plan["flops"] / 156e12 / 3600) == plan["hours"]
    slow = "--gpu=a100", "--mfu=0.01%"  # at which no link is the limit
    one, idle = (planned(tiny.file(), *slow, f"--nproc={ranks}")["hours"] for ranks in (1, 28))
    assert idle == pytest.approx(one / 7, abs=0)  # the batch has seven rows
    assert planned(tiny.file(), *slow, "model.activation_checkpointing=true")["hours"] == pytest.approx(one * 4 / 3)
    on_four = planned(tiny.file(), "--gpu=a100", "--nproc=4")  # so small a model waits for its all-reduce
    seconds = 20 * 2 * 4 * plan["parameters"] * 3 / 4 / 300e9
    assert on_four["hours"] == pytest.approx(seconds / 3600, abs=0) == on_four["gpu_hours"] / 4
    assert (plan["device_memory"], plan["precision"]) == (80 * 2**30, "bf16")


def test_rows_too_long_for_a_device_are_cut_among_several(tiny, planned, capsys):
    changes = {"model": {"path": None, "config": TINY | LLAMA_7B}, "data": {"train": "later", "seq_len": 2**18}}
    file = tiny.file(**changes, backends={"pytorch": {"tensor_parallel": 2}}, train={"micro_batch": 1})
    assert main(["plan", file, "--gpu=H100", "--nproc=64"]) == 0
    words = capsys.readouterr().out.splitlines()[-1].split()[3:-2]
    options = Recipe.load(file, words).backends["pytorch"]
    assert options["context_parallel"] > 1 and options["tensor_parallel"] == 1
    plan = planned(file, *words, "--gpu=H100", "--nproc=64")
    assert plan["recommended"]["bytes"] == plan["memory"] < 72 * 2**30
    assert {one["options"].get("tensor_parallel") for one in plan["layouts"]} == {None, 2, 4, 8}


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[] if name == "Mixtral" else [pytest.mark.exhaustive])
        for name in ("Mixtral", "Qwen3 MoE", "Qwen3-VL MoE", "Gemma 4 MoE", "gpt-oss", "GLM-4.5")
    ],
)
def test_experts_are_measured_in_every_precision(tmp_path, planned, family):
    (recipe := tmp_path / "r.yaml").write_text(json.dumps(Job(tmp_path, "sft", FAMILIES[family]).values))
    for word in ("train.precision=fp32", "train.precision=fp16", "model.config.experts_implementation=eager"):
        assert planned(recipe, word)["activations_guessed_because"] is None


def test_an_automatic_micro_batch_counts_what_fp32_experts_really_keep(tmp_path, capsys):
    tiny = Tiny(tmp_path, FAMILIES["Mixtral"] | {"intermediate_size": 1024}, train={"micro_batch": "auto"})
    tiny.fit(stop_at=1)
    assert "rough guess" not in capsys.readouterr().err
    model, kept = tiny.finished_model(tmp_path / "start").train(), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.model(torch.arange(16)[None])
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    real = sum(storage.nbytes() for address, storage in kept.items() if address not in weights)
    planner = Planner(tiny.recipe(), Registry(), Layout("cpu", "fp32", 1, 1))
    found = planner.activations(planner.setup.backend)
    assert found.block * found.blocks == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize("task", ["pretrain", "sft"])
def test_a_mistyped_path_is_refused_and_an_absent_one_is_not_recommended(tiny, task, capsys):
    folder, file = tiny.folder / task, tiny.file(task=task)
    folder.mkdir()
    for name in ("train.jsonl", "part1.jsonl"):
        (folder / name).write_text((tiny.folder / "corpus.jsonl").read_text())
    for slip in (folder / "trian.jsonl", folder / "train.json", tiny.folder / f"{task}s" / "train.jsonl"):
        assert main(["plan", file, f"data.train={slip}"]) == 2
        assert f"Did you mean {folder / 'train.jsonl'}?" in capsys.readouterr().err
    in_use = ["data.split=100", f"data.train={folder / 'train.jsonl'}", f"data.valid={folder / 'trainv.jsonl'}"]
    for words in ([f"data.train={folder / 'part2.jsonl'}"], [f"data.train={folder / 'train'}"], in_use):
        assert main(["plan", file, *words]) == 0
        printed = capsys.readouterr().out
        assert "A launch would be refused until" in printed and "Recommended" not in printed


def test_a_plan_refuses_an_evaluation_that_a_launch_would(tiny, capsys):
    assert main(["plan", tiny.file(), "data.split=100", "eval.patience=2"]) == 2
    assert "eval.patience: needs a validation loss" in capsys.readouterr().err
