"""The fused loss, packed attention and compilation on a GPU, against transformers in fp32 on the CPU."""

import copy

import pytest
import torch
from torch.nn import functional

from tests.core.test_shared_prompts import WINDOW, assert_equal_each_row_alone, examples
from tests.core.test_speed import FAMILIES, MORE_FAMILIES, family_model
from tests.harness.layouts import layout_keys
from tests.harness.runs import TOLERANCES, Tiny
from trainer_core.model.kernels import masks, output_layer
from trainer_core.model.kernels.compiling import Compiler
from trainer_core.model.losses.next_token import next_token_loss, with_places
from trainer_core.startup.devices import DTYPES

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("as_in_a_run")]


def _on_gpu(**batch):
    return {name: tensor.cuda() for name, tensor in with_places(batch).items()}


def _cases():
    for precision in DTYPES:
        yield from ((family, precision, False) for family in (*FAMILIES, *MORE_FAMILIES) if family != "mixtral")
    yield from [("gemma2", "fp32", True), ("phi", "bf16", True), ("mixtral", "fp32", False)]


@pytest.mark.parametrize(("family", "precision", "compiled"), list(_cases()))
def test_packed_rows_equal_each_example_alone(monkeypatch, family, precision, compiled):
    monkeypatch.setattr("trainer_core.model.kernels.chunked_loss.rows_in_chunk", lambda *_: 7)
    plain, lengths = family_model(family), [[9, 1, 10], [20]]
    ids, labels = torch.randint(0, 257, (2, 2, 20))
    labels[labels % 3 == 0] = -100
    positions = torch.stack([torch.cat([torch.arange(size) for size in row]) for row in lengths])
    output_layer.study_output_layer(model := copy.deepcopy(plain))
    masks.study_masks(model)
    if compiled:
        output_layer.compile_output_layer(model, Compiler(pytest.fail))
    with torch.autocast("cuda", DTYPES[precision], enabled=precision != "fp32"):
        ours = next_token_loss(model.cuda(), _on_gpu(labels=labels, input_ids=ids, position_ids=positions))
    examples = zip(*(tensor.flatten().split([9, 1, 10, 20]) for tensor in (ids, labels)), strict=True)
    theirs = sum(functional.cross_entropy(plain(x[None]).logits[0], y, reduction="sum") for x, y in examples)
    loss_gap, gradient_gap = TOLERANCES[precision]
    assert ours.item() == pytest.approx(theirs.item(), abs=loss_gap * (labels >= 0).sum().item(), rel=0)
    found, expected = (
        torch.cat([gradient.flatten().cpu() for gradient in torch.autograd.grad(loss, list(one.parameters()))])
        for loss, one in ((ours, model), (theirs, plain))
    )
    assert (found - expected).norm() < gradient_gap * expected.norm()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("window", "scale"), [(None, 1), (6, 1), (None, 70), (300, 70)])
def test_shared_prompts_equal_each_row_alone(window, scale, precision):
    assert_equal_each_row_alone(WINDOW | {"sliding_window": window}, examples(scale)[::-1], "cuda", precision)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_packed_rows_in_half_precision_take_one_flash_kernel_for_each_layer(family):
    model, ids = family_model(family).cuda().bfloat16(), torch.randint(0, 257, (2, 20))
    masks.study_masks(model)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        next_token_loss(model, _on_gpu(labels=ids, input_ids=ids, position_ids=torch.arange(20).repeat(2, 1) % 7))
    names = [event.name for event in profiler.events()]
    assert names.count("aten::_flash_attention_forward") == 2 and "aten::scaled_dot_product_attention" not in names


@pytest.mark.parametrize(
    ("layout", "precision", "recompute"),
    [
        ("ddp", "fp32", False),
        ("ddp", "bf16", True),
        ("fsdp", "fp16", True),
        ("deepspeed2", "bf16", False),
        ("deepspeed3", "bf16", False),
        ("bmtrain3", "bf16", False),
        ("bmtrain2", "fp16", True),
    ],
)
def test_compiled_blocks_equal_a_plain_loop(tmp_path, capfd, layout, precision, recompute):
    train = {"compile": True, "precision": precision}
    tiny = Tiny(tmp_path, device="cuda", train=train, model={"activation_checkpointing": recompute})
    tiny.assert_equals(tiny.plain(), tiny.fit(**layout_keys(layout)), precision)
    assert "compiled" in capfd.readouterr().out
