"""Checks each cell of docs/reference/models.md on a tiny model of that family, against transformers and peft."""

import json
from functools import partial

import peft
import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file

from tests.finetuning.support import Job, ids_of, task_of
from tests.finetuning.test_quantized_experts import expanded_by_bitsandbytes
from tests.harness.families import FAMILIES
from tests.harness.layouts import layout_keys
from tests.harness.runs import ROOT
from trainer_core import UserError
from trainer_core.cli import main

IDS = ids_of("#3# why why so on")
TOUR = [("fsdp", 2), ("bmtrain3", 2), ("deepspeed3", 2), ("ddp", 1)]
TOWERS = ("visual", "vision", "multi_modal", "connector")


def toured(job, tour=TOUR):
    for step, (layout, ranks) in enumerate(tour, 1):
        recomputing = {"activation_checkpointing": 2 * (ranks > 1) or False}
        found = job.fit(ranks, stop_at=step if step < len(tour) else None, model=recomputing, **layout_keys(layout))
        if step == 1 and is_gemma_4(job):
            assert main(["export", str(job.run), "--output", str(job.folder / "first")]) == 0
    return found


def is_gemma_4(job):
    """Its attention scores are not scaled down, so it magnifies a difference in one weight the most."""
    return transformers.AutoConfig.from_pretrained(job.start).model_type.startswith("gemma4")


def assert_same_logits(first, second):
    torch.testing.assert_close(first(IDS).logits, second(IDS).logits, atol=1e-3, rtol=0)


def in_full(job, tour=TOUR):
    (job.start / "preprocessor_config.json").write_text('{"do_resize": false}')
    found, model = toured(job, tour), job.kind.from_pretrained(job.start)
    after_first = job.kind.from_pretrained(job.folder / "first") if is_gemma_4(job) else None
    job.assert_equals_plain_loop(model, found, after_first=after_first)
    exported, report = type(model).from_pretrained(job.run / "model", output_loading_info=True)
    assert not any(report.values()) and exported.config.architectures == [type(model).__name__]
    assert_same_logits(exported, model)
    before, after = (load_file(folder / "model.safetensors") for folder in (job.start, job.run / "model"))
    assert before.keys() == after.keys()
    towers = [name for name in before if any(word in name for word in TOWERS)]
    assert all(torch.equal(before[name], after[name]) for name in towers)
    assert (job.run / "model/preprocessor_config.json").exists() == bool(towers)
    return "yes, tower frozen" if towers else "yes"


def with_lora(job, tour=TOUR, load=lambda job: job.kind.from_pretrained(job.start)):
    job.values["model"] |= {"lora": {"rank": 2}} | job.values["model"]
    job.fit(run_dir=str(job.folder / "fresh"), train={"steps": 1}, optimizer={"lr": 1e-30})
    adapter = job.folder / "fresh/model"

    def by_peft(folder):
        return peft.PeftModel.from_pretrained(load(job), folder, is_trainable=True).train()

    model = by_peft(adapter)
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert len(trained) == len(load_file(adapter / "adapter_model.safetensors"))
    assert not any(word in name for name in trained for word in TOWERS)
    found = toured(job, tour)
    job.assert_equals_plain_loop(model, found, after_first=by_peft(job.folder / "first") if is_gemma_4(job) else None)
    assert_same_logits(by_peft(job.run / "model"), model)
    assert main(["export", str(job.run), "--merge", "--output", str(job.folder / "merged")]) == 0
    assert_same_logits(job.kind.from_pretrained(job.folder / "merged"), model)
    return (
        "yes, experts too"
        if json.loads((adapter / "adapter_config.json").read_text()).get("target_parameters")
        else "yes"
    )


def with_qlora(job):
    job.values["model"]["quantize"] = "nf4"
    return with_lora(job, [("bmtrain3", 2), ("ddp", 1)], expanded_by_bitsandbytes)


def packing(job):
    task = task_of(job.values)
    fullest = max(map(len, task.datasets().train(5, 0)))
    return "yes" if fullest > 1 else "by length" if any("by length" in line for line in task.notices()) else "no"


def split_in_two(layout, key, job):
    try:
        in_full(job, [(layout, 2), ("ddp", 1)])
    except UserError as error:
        assert error.problems[0].key == f"backends.pytorch.{key}"
        return "refused"
    return "yes"


FEATURES = {
    "Full": in_full,
    "LoRA": with_lora,
    "QLoRA": with_qlora,
    "Packing": packing,
    "Tensor parallel": partial(split_in_two, "tp", "tensor_parallel"),
    "Context parallel": partial(split_in_two, "cp", "context_parallel"),
}
ALWAYS = {
    ("Qwen3.5", "Full"),
    ("gpt-oss", "LoRA"),
    *((family, "Packing") for family in FAMILIES),
}


def documented():
    lines = (line for line in (ROOT / "docs/reference/models.md").read_text().splitlines() if line.startswith("| "))
    head, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {(row[0], feature): cell for row in rows for feature, cell in zip(head, row, strict=False)}


@pytest.mark.parametrize(
    ("family", "feature"),
    [
        pytest.param(family, feature, marks=() if (family, feature) in ALWAYS else pytest.mark.exhaustive)
        for family in FAMILIES
        for feature in FEATURES
    ],
)
def test_the_table(tmp_path, family, feature):
    job = Job(tmp_path, "sft", FAMILIES[family], train={"steps": 5})
    is_too_old = (family, feature) == ("gpt-oss", "Packing") and Version(transformers.__version__) < Version("5.27")
    assert FEATURES[feature](job) == ("by length" if is_too_old else documented()[family, feature])
