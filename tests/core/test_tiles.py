"""Long rows in tiles, against transformers' whole rows."""

import weakref

import pytest
import torch

from tests.harness.families import FAMILIES, tiny_model
from tests.harness.layouts import layout_keys
from tests.harness.runs import TINY, Tiny
from trainer_core import UserError
from trainer_core.model import tiles
from trainer_core.model.blocks import recompute_activations
from trainer_core.model.losses.balance import watch_routers

OFFLOAD = {"offload_activations": True}
SHORT_TILES = "from trainer_core.model import tiles\n\ntiles.TILE = 6\n"


@pytest.mark.parametrize(
    ("family", "tour"),
    [
        ("Qwen3 MoE", [("ep", 2), ("ddp", 1)]),
        pytest.param("Qwen3", [("tp", 2), ("deepspeed3", 2), ("bmtrain3", 2), ("cp", 2)], marks=pytest.mark.exhaustive),
        *(
            pytest.param(name, [("ddp", 1)] * 2, marks=pytest.mark.exhaustive)
            for name in ("gpt-oss", "Gemma 4 MoE", "GLM-4.5", "Phi-3, Phi-4", "LFM2")
        ),
    ],
)
def test_a_run_in_tiles_may_start_offloading_when_it_resumes(tmp_path, monkeypatch, family, tour):
    monkeypatch.setattr(tiles, "TILE", 6)
    (tmp_path / "short_tiles.py").write_text(SHORT_TILES)
    train = {"steps": 8, "balance_loss": 0, "balance_bias": 0}
    config = FAMILIES[family] | {"initializer_range": 0.02}
    tiny = Tiny(tmp_path, config, train=train, plugins=[str(tmp_path / "short_tiles.py")])
    for number, (layout, ranks) in enumerate(tour, 1):
        model = OFFLOAD if number % 2 else {}
        found = tiny.fit(ranks, stop_at=8 * number // len(tour), model=model, **layout_keys(layout))
    tiny.assert_equals(tiny.plain(), found)


def test_offloading_with_every_other_block_recomputed_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"recomputes every block; remove model\.activation_checkpointing"):
        Tiny(tmp_path, TINY).recipe(model=OFFLOAD | {"activation_checkpointing": 2})


def test_a_watched_router_does_not_keep_its_recomputed_blocks_activations():
    model, seen = tiny_model(FAMILIES["Qwen3 MoE"]).train(), []
    watch_routers(model)
    for block in model.model.layers:
        recompute_activations(block)
        block.self_attn.o_proj.register_forward_pre_hook(
            lambda _, args: seen.append(weakref.ref(args[0].untyped_storage()))
        )
    model(torch.arange(9)[None], use_cache=False).logits.sum().backward()
    assert [storage() for storage in seen] == [None] * 4
