"""Exact runs on GPUs, on as many of them as there are."""

import pytest
import torch

from tests.core.test_exact import DROPPING, EXACT, assert_a_tour_equals_one_rank, replayed
from tests.finetuning.support import Job
from tests.harness.runs import Tiny

pytestmark = pytest.mark.gpu
TOUR = [
    (layout, min(ranks, torch.cuda.device_count()))
    for layout, ranks in [("bmtrain3", 2), ("fsdp", 3), ("bmtrain2-offload", 4), ("ddp", 2)]
]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_pretraining(tmp_path, precision):
    wide = DROPPING | {"hidden_size": 256, "intermediate_size": 688}
    tiny = Tiny(tmp_path, wide, device="cuda", data={"seq_len": 256}, train={"precision": precision})
    assert_a_tour_equals_one_rank(tiny, TOUR, 5)


@pytest.mark.parametrize(("task", "lora"), [("sft", None), ("sft", {"dropout": 0.1}), ("dpo", None), ("reward", {})])
def test_fine_tuning(tmp_path, task, lora):
    job = Job(tmp_path, task, DROPPING, device="cuda", model={"lora": lora}, train={"precision": "bf16"})
    assert_a_tour_equals_one_rank(job, TOUR, 2)


def test_replay_has_the_bits_on_a_gpu_and_is_within_rounding_on_a_cpu(tmp_path, capsys):
    tiny = Tiny(tmp_path, device="cuda", **EXACT)
    tiny.fit(stop_at=4, env="bmtrain")
    for words, exact in (([], True), (["device=cpu"], False)):
        status, found = replayed(capsys, tiny.run, 4, "--env", "pytorch", "--nproc", "1", *words)
        assert (status, found["exact"], found["matches"]) == (0, exact, True)
