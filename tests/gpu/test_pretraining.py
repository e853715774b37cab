"""Auxiliary losses, phases, spikes and rotary frequencies, on one GPU."""

import pytest
from transformers import AutoModelForCausalLM

from tests.core.test_rotary import LONGROPE
from tests.core.test_spikes import _harmless_afterwards, harmed  # noqa: F401
from tests.finetuning.support import Job
from tests.harness.families import FAMILIES
from tests.harness.layouts import layout_keys
from tests.harness.runs import TOLERANCES, Tiny

pytestmark = pytest.mark.gpu
LAYOUTS = ["ddp", "fsdp", "bmtrain3", "deepspeed3"]


@pytest.mark.parametrize(
    ("layout", "precision", "compiled"), [*((one, "fp32", False) for one in LAYOUTS), ("ddp", "bf16", True)]
)
def test_auxiliary_losses_through_phases_are_as_on_a_cpu(tmp_path, layout, precision, compiled):
    phases = [{"after": 2, "train": {"global_batch": 4}, "data": {"seq_len": 24}}]
    tiny = Tiny(tmp_path, FAMILIES["Mixtral"], train={"steps": 4, "z_loss": 0.01, "balance_loss": 0.1}, phases=phases)
    expected = tiny.fit(run_dir=str(tmp_path / "cpu"))
    train = {"precision": precision, "compile": compiled}
    found = tiny.fit(device="cuda", train=train, log={"layers": True}, **layout_keys(layout))
    for name in ("loss", "z_loss", "balance_loss"):
        wanted = [record[name] for record in expected]
        assert [record[name] for record in found] == pytest.approx(wanted, abs=TOLERANCES[precision][0])


@pytest.mark.parametrize("pack", [False, True])
def test_a_gpus_padded_widths_do_not_choose_the_rotary_frequencies(tmp_path, pack):
    job = Job(tmp_path, "sft", LONGROPE, device="cuda", train={"steps": 4, "precision": "fp32"}, data={"pack": pack})
    job.assert_equals_plain_loop(AutoModelForCausalLM.from_pretrained(job.start), job.fit())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ruined_weights_go_back(tmp_path, layout):
    tiny = harmed(tmp_path, rates=[12])
    found = tiny.fit(device="cuda", train={"precision": "fp32"}, checkpoint={"every": 3}, **layout_keys(layout))
    tiny.assert_equals(tiny.plain(skip=range(11, 15)), found)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_roll_back_across_a_change_builds_each_periods_engine(tmp_path, layout):
    tiny = harmed(tmp_path, {"precision": "fp32"}, rates=[12])
    tiny.fit(stop_at=11, device="cuda", **layout_keys(layout))
    found = tiny.fit(device="cuda", allow_change=["optimizer.eps"], optimizer={"eps": 1.0001e-8}, **layout_keys(layout))
    tiny.assert_equals(tiny.plain(skip=range(11, 15)), found)
