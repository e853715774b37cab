"""8-bit AdamW, against bitsandbytes' own."""

import json
import warnings
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.core.test_exact import assert_a_tour_equals_one_rank
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, Tiny
from trainer_core.conformance.reference import ChainedOptimizer
from trainer_core.model.quiet import import_bitsandbytes
from trainer_core.optim.adamw_8bit import AdamW8bit

# Neither a row nor a shard ends with a block, and the keys and values are too small to be quantised.
WIDE = TINY | {"hidden_size": 72, "intermediate_size": 100}
EIGHT_BITS = {"name": "adamw_8bit"}


def theirs_for(groups, lr):
    import_bitsandbytes(is_used=True)
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(groups, lr, (0.9, 0.95), weight_decay=0.1)


@pytest.fixture
def nearest_levels():
    """Gives bitsandbytes its portable quantiser. Its CPU kernel uses a table that is too coarse for small levels."""
    import_bitsandbytes(is_used=True)
    operator = torch.ops.bitsandbytes.quantize_blockwise.default
    portable = partial(operator._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)
    with torch.library._scoped_library("bitsandbytes", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # about overriding a kernel
            library.impl("quantize_blockwise", portable, "CPU", allow_override=True)
        yield


def after_twenty_steps():
    """Returns our weight and state, those of bitsandbytes, and those of fp32 AdamW."""
    torch.manual_seed(0)
    start, sizes = torch.randn(301, 257), torch.randn(301, 257).exp()
    weights = [nn.Parameter(start.clone()) for _ in range(3)]
    optimizers = (
        AdamW8bit([{"params": weights[:1], "weight_decay": 0.1}], 1e-2),
        theirs_for(weights[1:2], 1e-2),
        torch.optim.AdamW(weights[2:], 1e-2, (0.9, 0.95), weight_decay=0.1),
    )
    for _ in range(20):
        gradient = torch.randn_like(start) * sizes
        gradient[:2] = 0  # whole blocks without a gradient
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = gradient.clone()
            optimizer.step()
    return [(weight.detach(), one.state[weight]) for weight, one in zip(weights, optimizers, strict=True)]


def test_weights_codes_and_scales_are_those_of_bitsandbytes(nearest_levels):
    (ours, state), (theirs, expected), _ = after_twenty_steps()
    # A moment that lies between two levels may round either way.
    assert ((ours - theirs).abs() > 1e-6).float().mean() < 1e-3
    for kind, number in (("exp_avg", 1), ("exp_avg_sq", 2)):
        assert (state[f"{kind}_codes"] != expected[f"state{number}"]).float().mean() < 1e-3
        torch.testing.assert_close(state[f"{kind}_scales"], expected[f"absmax{number}"])


def test_it_stays_as_close_to_adamw_as_the_cpu_kernel_of_bitsandbytes():
    (ours, _), (theirs, _), (full, _) = after_twenty_steps()
    assert 0 < (ours - full).norm() <= (theirs - full).norm()


def as_transformers_trains(model):
    """Its Trainer gives the embeddings 32-bit state."""
    table = model.get_input_embeddings().weight
    others = [{"params": [one], "weight_decay": 0.1 * (one.ndim > 1)} for one in model.parameters() if one is not table]
    return ChainedOptimizer(theirs_for(others, 2e-3), torch.optim.AdamW([table], 2e-3, (0.9, 0.95), weight_decay=0.1))


@pytest.mark.parametrize(
    "tour",
    [
        [("bmtrain3", 3), ("deepspeed2", 2), ("tp", 2), ("ddp", 1)],
        pytest.param(
            [("ddp", 2), ("deepspeed3", 3), ("fsdp", 3), ("bmtrain2-offload", 2), ("deepspeed3-offload", 1)],
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_run_across_engines_follows_bitsandbytes(tmp_path, nearest_levels, tour):
    tiny = Tiny(tmp_path, WIDE, optimizer=EIGHT_BITS)
    for number, (layout, ranks) in enumerate(tour, 1):
        found = tiny.fit(ranks, stop_at=20 * number // len(tour), **layout_keys(layout))
    tiny.assert_equals(tiny.plain(as_transformers_trains), found)


def test_it_is_exact_and_each_rank_saves_a_share_of_two_bytes_a_weight(tmp_path):
    tiny = Tiny(tmp_path, WIDE, optimizer=EIGHT_BITS, train={"precision": "bf16"}, schedule={"warmup": 0})
    assert_a_tour_equals_one_rank(tiny, [("fsdp", 3), ("bmtrain3", 2)], 2)
    folder = tiny.run / "checkpoints/step-00000004"
    kinds = json.loads((folder / "manifest.json").read_text())["tensors"]["lm_head.weight"]
    assert {kind: one["dtype"] for kind, one in kinds.items() if one["shape"] == [257, 72]} == {
        "weight": "float32",
        "exp_avg_codes": "uint8",
        "exp_avg_sq_codes": "uint8",
    }
    saved = [load_file(file).values() for file in folder.glob("rank-*")]
    first, second = (sum(one.numel() for one in own if one.dtype == torch.uint8) for own in saved)
    assert first + second == 2 * (257 * 72 + 2 * (2 * 72 * 72 + 3 * 72 * 100))
    assert first == pytest.approx(second, rel=0.3)
