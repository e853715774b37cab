"""The features, each as a function that runs a cell and compares it with its reference."""

import json
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.harness.runs import TOLERANCES, merged, records
from tests.matrix.tasks import MODEL, STEPS
from trainer_core.cli import main

LORA = {"model": {"lora": {"rank": 4}}}
QLORA = merged(LORA, {"model": {"quantize": "nf4"}})
STEEP_STEP = """
from trainer_core import hookimpl

@hookimpl
def trainer_before_backward(step, loss):
    return loss * 1e6 if step == 3 else None
"""


def logits_of(model):
    """Of an export, as transformers or peft load it."""
    if (model / "adapter_config.json").exists():
        is_causal = json.loads((model / "adapter_config.json").read_text())["task_type"] == "CAUSAL_LM"
        loader = peft.AutoPeftModelForCausalLM if is_causal else peft.AutoPeftModelForSequenceClassification
        heads = (one for name, one in load_file(model / "adapter_model.safetensors").items() if ".score." in name)
        arguments = {} if is_causal else {"num_labels": len(next(heads))}
    else:
        loader = getattr(transformers, transformers.AutoConfig.from_pretrained(model).architectures[0])
        arguments = {}
    with torch.no_grad():
        return loader.from_pretrained(model, **arguments)(input_ids=torch.tensor([[*b"#7# why so on"]])).logits


def assert_close(run, reference, skipped=()):
    """Within the tolerances that the manual gives for fp32."""
    loss_gap, norm_gap = TOLERANCES["fp32"]
    assert [record["step"] for record in records(run)] == list(range(1, STEPS + 1))
    for ours, theirs in zip(records(run), records(reference), strict=True):
        assert bool(ours["skipped"]) == (ours["step"] in skipped), ours
        if not ours["skipped"]:
            assert ours["loss"] == pytest.approx(theirs["loss"], abs=loss_gap, rel=0), ours
            assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=norm_gap), ours
            assert ours["grad_norm"] > 0 and ours["lr"] == theirs["lr"]
    ours, theirs = (records(one, "eval")[-1] for one in (run, reference))
    score = "loss" if "loss" in theirs else "reward"
    assert ours[score] == pytest.approx(theirs[score], abs=loss_gap, rel=0)
    torch.testing.assert_close(logits_of(run / "model"), logits_of(reference / "model"), atol=1e-3, rtol=0)


def assert_same_bits(run, reference):
    ours, theirs = ([(step["loss"], step["grad_norm"]) for step in records(one)] for one in (run, reference))
    assert len(ours) == STEPS and ours == theirs
    ours, theirs = ((one / "model/model.safetensors").read_bytes() for one in (run, reference))
    assert ours == theirs


def assert_differs(run, without):
    """A feature that is ignored on both sides would equal its reference too."""
    ours, theirs = ([step["grad_norm"] for step in records(one)] for one in (run, without))
    assert ours != pytest.approx(theirs, rel=10 * TOLERANCES["fp32"][1])


def as_on_one_rank(keys, without, cell):
    run = cell.on_two_ranks(keys)
    assert_close(run, cell.on_one_plain_rank(keys))
    assert_differs(run, cell.on_one_plain_rank(without))


def exact(cell):
    keys = {"train": {"exact": True}}
    run = cell.on_two_ranks(keys)
    assert_same_bits(run, cell.on_one_plain_rank(keys))
    assert_close(run, cell.on_one_plain_rank({}))


def four_bit_experts(cell):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**MODEL | {"model_type": "mixtral", "num_local_experts": 4})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(cell.folder / "experts")
    keys = merged(QLORA, {"model": {"path": str(cell.folder / "experts")}})
    as_on_one_rank(keys, merged(keys, {"model": {"quantize_experts": False}}), cell)


def offloaded(cell):
    run = cell.on_two_ranks({"model": {"offload_activations": True}})
    assert_same_bits(run, cell.launch({}, f"--env={cell.engine}", "--nproc=2", run="kept"))


def eight_bit_adamw(cell):
    resumed({"optimizer": {"name": "adamw_8bit"}}, cell)
    manifest = max((cell.folder / "run/checkpoints").glob("step-*/manifest.json"))
    assert any("exp_avg_codes" in kinds for kinds in json.loads(manifest.read_text())["tensors"].values())


def phases(cell):
    change = {"train": {"global_batch": 5}, "data": {"seq_len": 56}}
    run = cell.on_two_ranks({"phases": [{"after": 2, **change}]})
    cell.launch({}, "--stop-at=2", run="by-hand")
    by_hand = cell.launch(change, "--allow-change=train.global_batch", "--allow-change=data.seq_len", run="by-hand")
    assert_close(run, by_hand)
    assert_differs(run, cell.on_one_plain_rank({}))


def spikes(rules, skipped, cell):
    (plugin := cell.folder / "steep_step.py").write_text(STEEP_STEP)
    # Two updates give a poor estimate of the spread, so only a far larger value may count as a spike.
    guard = {"spikes": {"window": 4, "sigma": 1000, **rules}}
    run = cell.on_two_ranks({"plugins": [str(plugin)], "train": guard, "checkpoint": {"every": 1}})
    assert_close(run, cell.on_one_plain_rank({"train": {"skip_steps": skipped}}), skipped)
    assert_differs(run, cell.on_one_plain_rank({}))


def bucket(cell):
    store, url = cell.request.getfixturevalue("store"), f"s3://runs/{cell.folder.name}"
    keys = {"env": cell.engine}
    cell.launch(keys, "--stop-at=2", run=url)
    with pytest.MonkeyPatch.context() as patch:  # as another machine, which has no copy of the run
        patch.setenv("ENVTRAINER_CACHE", str(cell.folder / "other-cache"))
        cell.launch(keys, run=url)
    store.get(f"{url}/", str(cell.folder / "copy"), recursive=True)
    assert_same_bits(cell.folder / "copy", cell.launch(keys, run="folder"))


def resumed(keys, cell):
    cell.on_two_ranks(keys, "--stop-at=2")
    run = cell.launch(keys, f"--env={cell.next_engine}")
    assert [launch["step"] for launch in json.loads((run / "run.json").read_text())["launches"]] == [0, 2]
    assert_close(run, cell.on_one_plain_rank(keys))


def moving_average(cell):
    keys = {"callbacks": {"ema": {"decay": 0.5}}}
    resumed(keys, cell)
    runs = {"ours": cell.folder / "run", "theirs": cell.on_one_plain_rank(keys)}
    for name, run in runs.items():
        assert main(["export", str(run), "--ema", "--output", str(cell.folder / name)]) == 0
    ours, theirs = (logits_of(cell.folder / name) for name in runs)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert (ours - logits_of(runs["ours"] / "model")).abs().max() > 1e-3


FEATURES = {
    "lora": partial(as_on_one_rank, LORA, {}),
    "qlora": partial(as_on_one_rank, QLORA, LORA),
    "exact": exact,
    "phases": phases,
    "spikes": partial(spikes, {}, [3]),
    "roll-back": partial(spikes, {"patience": 1}, [2, 3]),
    "muon": partial(as_on_one_rank, {"optimizer": {"name": "muon"}}, {}),
    "bucket": bucket,
    "resume": partial(resumed, {}),
    "ema": moving_average,
    "4-bit-experts": four_bit_experts,
    "offload": offloaded,
    "8-bit-adamw": eight_bit_adamw,
}
