"""Mixtures of experts, wide heads and 4-bit weights on a GPU."""

import pytest
import torch

from tests.backends.test_expert_parallel import MODELS
from tests.finetuning.support import Job
from tests.gpu.test_two_ranks import on_two_nodes
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, Tiny
from trainer_core.model.adapters.nf4 import packed
from trainer_core.model.quiet import import_bitsandbytes

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("family", "precision"), [*((name, "bf16") for name in MODELS), ("Mixtral", "fp32")])
def test_expert_parallelism_over_nccl(tmp_path, family, precision):
    train = {"steps": 8, "precision": precision, "hang_timeout": "4m", "balance_loss": 0, "balance_bias": 0}
    tiny = Tiny(tmp_path, MODELS[family] | {"initializer_range": 0.02}, train=train)
    tiny.file(device="cuda", **layout_keys("ep"))
    assert "expert-parallel over 2" in on_two_nodes(tiny, "--stop-at=6")
    tiny.assert_equals(tiny.plain(), tiny.fit(), precision)


def test_experts_under_autocast_and_their_biases(tmp_path):
    tiny = Tiny(tmp_path, MODELS["DeepSeek-V3"], train={"steps": 1})
    expected = tiny.fit(run_dir=str(tmp_path / "cpu"))[0]
    found = tiny.fit(device="cuda", train={"precision": "bf16"})[0]
    assert found["loss"] == pytest.approx(expected["loss"], abs=3e-2)
    biases = torch.cat([one for name, one in tiny.finished_model().named_buffers() if "e_score" in name])
    assert biases.abs().max() == torch.tensor(1e-3)


def test_packed_rows_with_heads_of_256(tmp_path):
    job = Job(tmp_path, "sft", TINY | {"head_dim": 256}, device="cuda", train={"precision": "bf16"})
    job.assert_equals_plain_loop(job.kind.from_pretrained(job.start), job.fit(), "bf16")


def test_a_gpu_quantises_to_the_bits_of_a_cpu():
    pytest.importorskip("bitsandbytes")
    import_bitsandbytes(is_used=True)
    weight = torch.randn(2049, 1031)
    assert torch.equal(packed(weight.cuda()).cpu(), packed(weight))
