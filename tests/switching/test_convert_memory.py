"""`trainer convert` keeps the keys with which other trainers save memory."""

import pytest

from tests.switching.test_convert_defaults import converted  # noqa: F401
from tests.switching.test_convert_finetuners import AXOLOTL, FACTORY

QLORA = {"adapter": "qlora", "load_in_4bit": True, "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}


@pytest.mark.parametrize(("config", "key"), [(AXOLOTL, "optimizer"), (FACTORY, "optim")])
def test_8_bit_adamw_is_kept(converted, config, key):  # noqa: F811
    for theirs in ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"):
        assert converted(config | {key: theirs})["optimizer.name"] == "adamw_8bit"
    assert "optimizer.name" not in converted(config | {key: "paged_adamw_32bit"})


@pytest.mark.parametrize(
    ("keys", "ours", "expected"),
    [
        ({"gradient_checkpointing": "offload"}, "model.offload_activations", True),
        ({"activation_offloading": True}, "model.offload_activations", True),
        ({"gradient_checkpointing": True}, "model.offload_activations", None),
        (QLORA | {"quantize_moe_experts": True}, "model.quantize_experts", True),
        (QLORA, "model.quantize_experts", False),
    ],
)
def test_axolotls_offloading_and_4_bit_experts_are_kept(converted, keys, ours, expected):  # noqa: F811
    assert converted(AXOLOTL | keys).get(ours) is expected
