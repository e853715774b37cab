"""A QLoRA adapter merged into either base, against peft with bitsandbytes."""

import json
import re

import peft
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from transformers import AutoModelForCausalLM

from tests.finetuning.support import ROWS, Job, held_out, ids_of
from tests.finetuning.test_qlora import QLORA, WIDE, in_four_bits
from tests.harness.runs import records
from trainer_core.cli import main

FAST = {"train": {"steps": 3}, "optimizer": {"lr": 1e-2}}


def merging(source, output, *flags):
    return main(["export", str(source), "--merge", "--output", str(output), *map(str, flags)])


def losses_in(printed):
    return {name: float(loss) for name, loss in re.findall(r"Held-out loss on the (\S+) base.*: (\S+)", printed)}


def merged_by_peft(job):
    original = AutoModelForCausalLM.from_pretrained(job.start)
    return peft.PeftModel.from_pretrained(original, job.run / "model").merge_and_unload()


def assert_weights_equal(folder, model):
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), model.state_dict())


@pytest.mark.parametrize("dora", [False, True])
def test_both_merges_and_their_losses_equal_pefts(tmp_path, capsys, dora):
    job = Job(tmp_path, "sft", WIDE, model=QLORA | {"lora": {"rank": 4, "dora": dora}}, **FAST)
    job.fit()
    right = {
        "original": merged_by_peft(job),
        # Outside training, bitsandbytes repacks the weights for a bf16 kernel on some CPUs.
        "4-bit": peft.PeftModel.from_pretrained(in_four_bits(job), job.run / "model").train(),
    }
    losses = {name: job.loss(model, None, held_out(ROWS)).item() for name, model in right.items()}
    assert abs(losses["original"] - losses["4-bit"]) > 1e-3
    capsys.readouterr()

    assert merging(job.run, tmp_path / "expanded") == 0
    assert losses_in(capsys.readouterr().out) == pytest.approx({"4-bit": losses["4-bit"]}, abs=1e-4)
    found, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "expanded"), ids_of("#3# why so")
    torch.testing.assert_close(found(ids).logits, right["4-bit"](ids).logits, atol=1e-3, rtol=0)

    assert merging(job.run, tmp_path / "whole", "--base", "original") == 0
    printed = capsys.readouterr().out
    assert "on the original base to" in printed and "Loaded back" in printed and "differs by" not in printed
    assert losses_in(printed) == pytest.approx(losses, abs=1e-4)
    assert_weights_equal(tmp_path / "whole", right["original"])


def test_both_merges_of_adapters_on_fused_experts_equal_pefts(tmp_path, capsys):
    config = WIDE | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    job = Job(tmp_path, "sft", config, model=QLORA, **FAST)
    job.fit()
    rounded = AutoModelForCausalLM.from_pretrained(job.start)
    for name in json.loads((job.run / "model/base_in_nf4.json").read_text()):
        weight = rounded.get_parameter(name)
        weight.data = dequantize_4bit(*quantize_4bit(weight.data, blocksize=64, quant_type="nf4"))
    right = {
        "4-bit": peft.PeftModel.from_pretrained(rounded, job.run / "model").merge_and_unload(),
        "original": merged_by_peft(job),
    }
    for name, flags in {"4-bit": [], "original": ["--base=original"]}.items():
        assert merging(job.run, tmp_path / name, *flags) == 0
        assert_weights_equal(tmp_path / name, right[name])
        loss = job.loss(right[name], None, held_out(ROWS)).item()
        printed = capsys.readouterr().out
        assert losses_in(printed)[name] == pytest.approx(loss, abs=1e-4) and "Loaded back" in printed


@pytest.mark.exhaustive
def test_the_original_may_have_moved_and_the_adapter_may_be_a_folder(tmp_path, capsys):
    job = Job(tmp_path, "sft", WIDE, model=QLORA, **FAST)
    job.fit()
    right, moved = merged_by_peft(job), job.start.rename(tmp_path / "moved")
    assert merging(job.run, tmp_path / "first", "--base=original") == 2
    assert "--base" in capsys.readouterr().err
    assert merging(job.run, tmp_path / "first", "--base=original", "--base", moved) == 0
    assert len(losses_in(capsys.readouterr().out)) == 2
    adapter = (job.run / "model").rename(tmp_path / "adapter")
    assert merging(adapter, tmp_path / "second", "--base", moved, "--base=original") == 0
    printed = capsys.readouterr().out
    assert "Loaded back" in printed and "a folder has no held-out rows" in printed
    for name in ("first", "second"):
        assert_weights_equal(tmp_path / name, right)


def test_a_base_that_was_published_in_four_bits_has_no_original(tmp_path, capsys):
    job = Job(tmp_path, "sft", WIDE, **FAST)
    in_four_bits(job).save_pretrained(tmp_path / "published")
    job.fit(model={"path": str(tmp_path / "published"), "lora": {"rank": 4}})
    assert merging(job.run, tmp_path / "out", "--base=original") == 2
    assert "was published in four bits" in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert merging(job.run, tmp_path / "out") == 0
    printed = capsys.readouterr().out
    assert losses_in(printed) == pytest.approx({"4-bit": records(job.run, "eval")[-1]["loss"]}, abs=1e-4)
    assert "--base original" not in printed


def test_a_run_without_held_out_rows_says_so(tmp_path, capsys):
    job = Job(tmp_path, "sft", WIDE, model=QLORA, data={"split": "100"}, **FAST)
    job.fit()
    assert merging(job.run, tmp_path / "out", "--base=original") == 0
    assert "not reported: the run has no validation data" in capsys.readouterr().out


def test_the_flag_needs_an_adapter_and_a_merge(tmp_path, capsys):
    job = Job(tmp_path, "sft", train={"steps": 1})
    job.fit()
    assert merging(job.run, tmp_path / "out", "--base=original") == 2
    assert main(["export", str(job.run), "--base=original", "--output", str(tmp_path / "out")]) == 2
    assert merging(job.run, tmp_path / "out", "--base=one", "--base=two") == 2
    printed = capsys.readouterr().err
    assert all(text in printed for text in ("trained the whole model", "add --merge", "takes one path"))


@pytest.mark.exhaustive
def test_a_mean_of_adapters_on_the_original_base(tmp_path):
    job, each = Job(tmp_path, "sft", WIDE, model=QLORA, checkpoint={"every": 1, "keep": 3}, **FAST), []
    for steps in (2, 3):
        job.fit(train={"steps": steps})
        each.append(merged_by_peft(job).state_dict())
    assert merging(job.run, tmp_path / "out", "--base=original", "--average=2") == 0
    mean = {name: (each[0][name] + each[1][name]) / 2 for name in each[0]}
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), mean)


@pytest.mark.exhaustive
def test_a_preference_run_compares_with_the_base_that_it_is_merged_into(tmp_path, capsys):
    job = Job(tmp_path, "dpo", WIDE, model=QLORA, **FAST)
    job.fit()
    assert merging(job.run, tmp_path / "out", "--base=original") == 0
    right = job.loss(merged_by_peft(job), AutoModelForCausalLM.from_pretrained(job.start), held_out(ROWS)).item()
    losses = {"original": right, "4-bit": records(job.run, "eval")[-1]["loss"]}
    assert losses_in(capsys.readouterr().out) == pytest.approx(losses, abs=1e-4)
