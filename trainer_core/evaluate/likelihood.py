"""Computes the log-likelihood of given continuations, for benchmarks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer_core.model.kernels.attention import faster_attention, without_cudnn_attention
from trainer_core.model.kernels.chunked_loss import rows_in_chunk
from trainer_core.model.kernels.output_layer import is_fused, logits_on_demand
from trainer_core.model.rotary import own_frequencies

Row = tuple[Sequence[int], Sequence[Sequence[int]]]
"""The tokens to read, and some endings. An ending of n tokens is what the last n positions should predict."""
Likelihood = tuple[float, bool]
"""An ending's log-probability, and whether greedy decoding would give it."""


def likelihoods(
    run: Callable[[Callable[[Any], Tensor]], Tensor], rows: Sequence[Row], device: torch.device
) -> list[list[Likelihood]]:
    """Scores each row's endings in one forward pass through `run`. A rank with no rows makes the pass too."""
    read = rows or [([0], [[0]])]
    width = max(len(ids) for ids, _ in read)
    padded = [[*ids, *[0] * (width - len(ids))] for ids, _ in read]  # on the right, where a causal model never looks
    ends = [(number * width + len(ids), ending) for number, (ids, endings) in enumerate(read) for ending in endings]
    places = [place for end, ending in ends for place in range(end - len(ending), end)]
    wanted = [token for _, ending in ends for token in ending]
    lengths = [[len(ids)] for ids, _ in read]
    found = run(partial(_scores, *(torch.tensor(values).to(device) for values in (padded, lengths, places, wanted))))
    parts = iter(found.cpu().double().split([len(ending) for _, ending in ends]))
    each = [[next(parts) for _ in endings] for _, endings in rows]
    return [[(part[:, 0].sum().item(), bool(part[:, 1].all())) for part in row] for row in each]


@without_cudnn_attention()
def _scores(input_ids: Tensor, lengths: Tensor, places: Tensor, wanted: Tensor, model: Any) -> Tensor:
    """Returns two columns: each wanted token's log-probability, and whether it is the likeliest token."""

    def by_chunks(logits_at: Callable[[Tensor], Tensor]) -> Tensor:
        size, chunks = rows_in_chunk(input_ids.device.type, model.config.get_text_config().vocab_size), []
        for some, tokens in zip(places.split(size), wanted.split(size), strict=True):
            logits = logits_at(some)
            chances = logits.gather(1, tokens[:, None])[:, 0] - logits.logsumexp(-1)
            chunks.append(torch.stack([chances, (logits.argmax(-1) == tokens).float()], 1))
        return torch.cat(chunks)

    with faster_attention(model, input_ids) as arguments, own_frequencies(model, lambda: lengths):
        inputs = {"input_ids": input_ids, "use_cache": False, **arguments}
        if is_fused(model):
            return by_chunks(logits_on_demand(model, inputs))
        whole = model(**inputs).logits.flatten(0, 1)
    return by_chunks(lambda some: whole[some].float())
