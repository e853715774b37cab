"""`trainer export --average`, against the mean of what transformers and peft load."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.finetuning.support import Job
from tests.finetuning.test_gguf import SHAPE, tokenizer_in
from tests.harness.layouts import layout_keys
from tests.harness.runs import Tiny
from trainer_core.cli import main


def export(source, output, *flags):
    assert main(["export", str(source), "--output", str(output), *flags]) == 0
    return output


def weights_in(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def mean(states):
    return {name: torch.stack([state[name] for state in states]).mean(0) for name in states[0]}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    checkpoint = {"every": 1, "keep": 4, "snapshot_every": 1}
    tiny = Tiny(tmp_path_factory.mktemp("run"), train={"steps": 6}, checkpoint=checkpoint)
    tiny.fit(2, stop_at=4, **layout_keys("fsdp"))
    tiny.fit()
    return tiny


def snapshots(job, *steps):
    return [weights_in(job.run / "snapshots" / f"step-{step:08d}") for step in steps]


def test_the_newest_checkpoints_are_averaged_however_they_were_sharded(tiny, tmp_path, capsys):
    found = weights_in(export(tiny.run, tmp_path / "mean", "--average=3"))
    torch.testing.assert_close(found, mean(snapshots(tiny, 4, 5, 6)), atol=2e-7, rtol=0)
    output = capsys.readouterr().out
    assert "Wrote the mean of steps 4, 5 and 6" in output and "Loaded back with transformers" in output
    named = export(tiny.run / "checkpoints" / "step-00000004", tmp_path / "earlier", "--average=2", "--no-check")
    torch.testing.assert_close(weights_in(named), mean(snapshots(tiny, 3, 4)), atol=2e-7, rtol=0)


@pytest.mark.exhaustive
def test_gguf_holds_the_mean(tmp_path):
    gguf = pytest.importorskip("gguf")
    model, checkpoint = {"tokenizer": tokenizer_in(tmp_path / "tokenizer", "gpt2")}, {"every": 1, "snapshot_every": 1}
    job = Job(tmp_path, "sft", SHAPE | {"eos_token_id": 0}, model=model, train={"steps": 2}, checkpoint=checkpoint)
    job.fit()
    file = export(job.run, tmp_path / "mean.gguf", "--average=2", "--format=gguf", "--precision=fp32")
    [found] = [tensor.data for tensor in gguf.GGUFReader(file).tensors if tensor.name == "output.weight"]
    torch.testing.assert_close(torch.tensor(found), mean(snapshots(job, 1, 2))["lm_head.weight"], atol=2e-7, rtol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--average=5"], "has kept 4"), (["--average=0"], "1 or more"), (["--average=2", "--best"], "--best")],
)
def test_what_cannot_be_averaged_is_refused(tiny, tmp_path, capsys, flags, message):
    assert main(["export", str(tiny.run), "--output", str(tmp_path / "mean"), *flags]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "mean").exists()


def test_adapters_are_merged_and_then_averaged(tmp_path, capsys):
    from peft import PeftModel

    job = Job(tmp_path, "sft", model={"lora": {"rank": 4}}, train={"steps": 3}, checkpoint={"every": 1})
    job.fit(optimizer={"lr": 5e-2})
    assert main(["export", str(job.run), "--output", str(tmp_path / "mean"), "--average=3"]) == 2
    assert "add --merge" in capsys.readouterr().err
    adapters = [export(one, tmp_path / one.name, "--no-check") for one in sorted(job.run.glob("checkpoints/step-*"))]
    each = [PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(job.start), one) for one in adapters]
    found = weights_in(export(job.run, tmp_path / "mean", "--average=3", "--merge"))
    torch.testing.assert_close(found, mean([one.merge_and_unload().state_dict() for one in each]), atol=1e-6, rtol=0)
