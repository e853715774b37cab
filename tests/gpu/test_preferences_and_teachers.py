"""The further preference losses, KTO and distillation on one GPU."""

import pytest

from tests.finetuning.test_distill import Distilling
from tests.finetuning.test_engines import LORA, starting_model
from tests.finetuning.test_preferences import Preferring
from tests.harness.layouts import layout_keys

pytestmark = pytest.mark.gpu


def job_for(folder, kind, **changes):
    return Distilling(folder, **changes) if kind == "distill" else Preferring(folder, kind, **changes)


@pytest.mark.parametrize(("section", "precision"), [({}, "fp32"), (LORA, "bf16")])
@pytest.mark.parametrize("kind", ["ipo", "simpo", "orpo", "kto", "distill"])
def test_a_run_across_engines_equals_a_plain_loop(tmp_path, kind, section, precision):
    job = job_for(tmp_path, kind, model=section, device="cuda", train={"steps": 4, "precision": precision})
    for step, layout in enumerate(("bmtrain3", "deepspeed3", "fsdp", "ddp"), 1):
        found = job.fit(stop_at=step, **layout_keys(layout))
    job.assert_equals_plain_loop(starting_model(job, section), found, precision)


@pytest.mark.parametrize("kind", ["kto", "distill"])
def test_an_exact_run_has_the_same_bits_on_another_engine(tmp_path, kind):
    job = job_for(
        tmp_path, kind, device="cuda", train={"steps": 4, "precision": "bf16", "exact": True}, log={"every": 1}
    )
    whole = job.fit(run_dir=str(tmp_path / "whole"))
    job.fit(stop_at=2, **layout_keys("bmtrain3"))
    moved = job.fit(**layout_keys("fsdp"))
    assert [record["fingerprint"] for record in moved] == [record["fingerprint"] for record in whole]
