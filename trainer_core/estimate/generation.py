"""The memory that writing answers takes on one device, beside the engine's own."""

import math

from trainer_core.generate.caches import cache_bytes_per_token
from trainer_core.model.reference import is_reference
from trainer_core.startup.setup import Setup

_BYTES_FOR_A_LOGIT = 24  # as it comes, scaled, as odds, and in fp64 in their running sum
_WIDTHS_IN_A_BLOCK = 16


def writing_bytes(
    setup: Setup, prompts: int, answers: int, prompt_length: int, new_tokens: int, ways: int = 1
) -> float:
    """For one batch: the key-value cache, which `ways` ranks divide, the prompts' pass, and a token's logits."""
    config, size = setup.task.config.get_text_config(), setup.spec.dtype.itemsize
    cache = answers * (prompt_length + new_tokens) * cache_bytes_per_token(config, size) / ways
    reading = prompts * prompt_length * _WIDTHS_IN_A_BLOCK * config.hidden_size * size
    return float(cache + reading + answers * config.vocab_size * _BYTES_FOR_A_LOGIT)


def gathered_bytes(setup: Setup) -> int:
    """The whole model, without a frozen twin."""
    weights = sum(math.prod(shape) for name, shape in setup.blueprint.shapes.items() if not is_reference(name))
    return weights * setup.spec.dtype.itemsize
