"""Rows cut among ranks, against plain loops on whole rows."""

import json

import pytest
import torch

from tests.finetuning.support import Job
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, Tiny
from trainer_core import UserError
from trainer_core.model.kernels.masks import Spans
from trainer_core.model.kernels.packed_attention import maskless_attention

MORE = pytest.mark.exhaustive
ONE_KEY_HEAD = TINY | {"num_key_value_heads": 1, "initializer_range": 0.1}
WINDOWED = ONE_KEY_HEAD | {"model_type": "mistral", "sliding_window": 5}
WEIGHS = """
import json, os
from pathlib import Path
import torch
from trainer_core.tasks.pretrain import Pretrain

def loss(self, model, batch, loss=Pretrain.loss):
    kept, widest = {}, 0
    def note(tensor):
        nonlocal widest
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        widest = max(widest, tensor.numel())
        return tensor
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = loss(self, model, batch)
    found = [sum(storage.nbytes() for storage in kept.values()), widest]
    Path(self.recipe.run_dir, f"kept-{os.environ['RANK']}").write_text(json.dumps(found))
    return output

Pretrain.loss = loss
"""


@pytest.mark.parametrize(
    ("config", "layout", "ranks", "precision"),
    [
        (WINDOWED, "cp4", 4, "fp32"),
        pytest.param(ONE_KEY_HEAD, "cp", 2, "fp32", marks=MORE),
        pytest.param(TINY, "cp4", 4, "bf16", marks=MORE),
        pytest.param(WINDOWED | {"initializer_range": 0.02}, "fsdp+cp", 4, "fp16", marks=MORE),
    ],
)
def test_pretraining_equals_a_plain_loop(tmp_path, config, layout, ranks, precision):
    tiny = Tiny(tmp_path, config, data={"seq_len": 18}, train={"precision": precision, "micro_batch": 4})
    tiny.assert_equals(tiny.plain(), tiny.fit(ranks, **layout_keys(layout)), precision)


@pytest.mark.parametrize(
    ("task", "layout", "ranks"),
    [("sft", "fsdp+cp", 4), pytest.param("sft", "cp4", 4, marks=MORE), pytest.param("dpo", "cp", 2, marks=MORE)],
)
def test_fine_tuning_equals_a_plain_loop(tmp_path, task, layout, ranks):
    job = Job(tmp_path, task, WINDOWED, model={"activation_checkpointing": 2}, train={"steps": 4})
    job.fit(ranks, stop_at=3, **layout_keys(layout))
    job.assert_equals_plain_loop(job.kind.from_pretrained(job.start), job.fit(env="bmtrain"))


@pytest.mark.parametrize("window", [None, 1, 100, 300])
def test_long_examples_are_attended_to_in_pieces(window):
    torch.manual_seed(0)
    tensors = [torch.randn(2, heads, 700, 4, requires_grad=True) for heads in (4, 2, 2)]
    spans = Spans(torch.tensor([0, 30, 700, 1400], dtype=torch.int32), window)
    ours = maskless_attention(spans, tensors, {}).transpose(1, 2)
    plain = torch.nn.functional.scaled_dot_product_attention(*tensors, spans.dense(2, 700, "cpu"), enable_gqa=True)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(one.square().sum(), tensors) for one in (ours, plain)), atol=1e-4, rtol=1e-4
    )


@MORE
@pytest.mark.parametrize("window", [None, 1024])
def test_at_16384_tokens_a_rank_keeps_under_035_of_the_activations(tmp_path, window, monkeypatch):
    from trainer_core.tasks.pretrain import Pretrain

    monkeypatch.setattr(Pretrain, "loss", Pretrain.loss)
    (tmp_path / "weighs.py").write_text(WEIGHS + f"# {window}")
    (tmp_path / "long.txt").write_text("a long row " * 4000)
    config = TINY | {"model_type": "mistral", "sliding_window": window, "max_position_embeddings": 16384}
    keys = {"data": {"train": str(tmp_path / "long.txt"), "split": "100", "seq_len": 16384}}
    tiny = Tiny(tmp_path, config, plugins=[str(tmp_path / "weighs.py")], train={"steps": 1, "global_batch": 1}, **keys)
    # With no window, since one process would keep a mask for it.
    tiny.fit(run_dir=str(tmp_path / "alone"), model={"config": {"sliding_window": None}})
    tiny.fit(4, **layout_keys("cp4"))
    whole, _ = json.loads((tmp_path / "alone/kept-0").read_text())
    kept, widest = zip(*(json.loads((tiny.run / f"kept-{rank}").read_text()) for rank in range(4)), strict=True)
    assert max(kept) < 0.35 * whole and max(widest) < 16384**2 / 100


@pytest.mark.parametrize(
    ("task", "ranks", "changes", "message"),
    [
        ("sft", 3, {}, "3 ranks do not divide into groups of 2"),
        ("sft", 2, {"train": {"exact": True}}, "train.exact: context_parallel"),
        (
            "sft",
            3,
            {"backends": {"pytorch": {"context_parallel": 3}}},
            "3 does not divide the model's 4 attention heads",
        ),
        ("sft", 2, {"model": {"attention": "eager"}}, "does not support context parallelism"),
        ("reward", 2, {}, "next-token loss"),
    ],
)
def test_what_cannot_be_cut_is_refused(tmp_path, task, ranks, changes, message):
    with pytest.raises(UserError, match=message):
        Job(tmp_path, task, **layout_keys("cp")).fit(ranks, **changes)
