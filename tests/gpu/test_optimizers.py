"""Muon, and other optimizers that need whole tensors, on one GPU and over NCCL."""

import pytest
import torch

from tests.core.test_callbacks import EMA, exported_average, plain_average
from tests.core.test_exact import DROPPING, assert_a_tour_equals_one_rank
from tests.core.test_fused import FUSED, HeldApart
from tests.core.test_optimizers import MIXED, plain_mixed, torch_muon
from tests.gpu.test_exact import TOUR
from tests.gpu.test_two_ranks import on_two_nodes
from tests.harness.layouts import layout_keys
from tests.harness.runs import Tiny

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_muon_follows_torch_across_engines(tmp_path, precision):
    tiny = Tiny(tmp_path, device="cuda", optimizer={"name": "muon"}, train={"precision": precision})
    for number, layout in enumerate(("bmtrain3", "deepspeed3", "fsdp", "deepspeed2-offload", "ddp"), 1):
        found = tiny.fit(stop_at=4 * number, **layout_keys(layout))
    tiny.assert_equals(tiny.plain(torch_muon), found, precision)


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "bmtrain3-offload", "deepspeed2"])
def test_tensors_reach_their_owners_over_nccl(tmp_path, layout):
    tiny = Tiny(tmp_path, optimizer=MIXED, train={"steps": 12, "precision": "fp32", "hang_timeout": "4m"})
    tiny.fit(stop_at=2, device="cuda")
    tiny.file(device="cuda", **layout_keys(layout))
    assert "2 GPU ranks" in on_two_nodes(tiny, "--stop-at=10")
    tiny.assert_equals(tiny.plain(plain_mixed), tiny.fit())


@pytest.mark.parametrize(("name", "precision"), [("muon", "bf16"), ("muon", "fp32"), ("adafactor", "fp32")])
def test_fused_tensors_are_updated_apart(tmp_path, name, precision):
    (config, cuts), train = FUSED["Phi-3"], {"steps": 6, "precision": precision}
    tiny = Tiny(tmp_path, config, device="cuda", optimizer={"name": name}, train=train)
    for number, layout in enumerate(("ddp", "bmtrain3-offload", "fsdp"), 1):
        found = tiny.fit(stop_at=2 * number, **layout_keys(layout))
    tiny.assert_equals(tiny.plain(lambda model: HeldApart(model, cuts, name)), found, precision)


def test_the_moving_average_across_engines(tmp_path):
    tiny = Tiny(tmp_path, device="cuda", callbacks=EMA, train={"steps": 8, "precision": "fp32"})
    for number, layout in enumerate(("fsdp", "bmtrain3-offload", "deepspeed3", "ddp"), 1):
        tiny.fit(stop_at=2 * number, **layout_keys(layout))
    torch.testing.assert_close(exported_average(tiny.run), plain_average(tiny)[1], atol=1e-5, rtol=0)


def test_an_exact_run_with_muon(tmp_path):
    tiny = Tiny(tmp_path, DROPPING, device="cuda", optimizer={"name": "muon"}, train={"precision": "bf16"})
    assert_a_tour_equals_one_rank(tiny, TOUR, 3)
