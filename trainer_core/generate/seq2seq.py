"""The batch that an encoder-decoder is decoding: the prompts' hidden states, and the decoder's cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainer_core.generate.sequences import cache_argument
from trainer_core.model.kernels.attention import without_cudnn_attention


class EncodedSequences:
    """Has the methods of `Sequences` that a batch needs if no rows join it."""

    is_plain = False

    def __init__(self, prompts: Sequence[Sequence[int]], device: torch.device, start: int) -> None:
        """`start` is the token that the decoder reads first."""
        width = max(map(len, prompts))
        # On the right, since BART's encoder has absolute positions.
        self._prompts = torch.tensor([[*prompt, *[0] * (width - len(prompt))] for prompt in prompts]).to(device)
        self._mask = torch.tensor([[1] * len(prompt) + [0] * (width - len(prompt)) for prompt in prompts]).to(device)
        self._last = torch.full_like(self._prompts[:, :1], start)
        self._hidden: Tensor | None = None
        self._cache: Any = None

    @property
    def encodes(self) -> bool:
        return self._hidden is None

    def encode(self, model: Any) -> None:
        with without_cudnn_attention():
            self._hidden = model.get_encoder()(input_ids=self._prompts, attention_mask=self._mask).last_hidden_state

    def skip_encoder(self, model: Any) -> None:
        """For a pass whose result is not used."""
        self._hidden = torch.zeros(
            *self._mask.shape, model.config.hidden_size, dtype=model.dtype, device=self._mask.device
        )

    def next_logits(self, model: Any) -> Tensor:
        if self.encodes:
            self.encode(model)
        name = cache_argument(model)
        with without_cudnn_attention():
            output = model(
                encoder_outputs=(self._hidden,),
                attention_mask=self._mask,
                decoder_input_ids=self._last,
                use_cache=True,
                **{name: self._cache},
            )
        self._cache = output[name]
        logits: Tensor = output.logits[:, -1].float()
        return logits

    def append(self, tokens: Tensor) -> None:
        self._last = tokens[:, None]

    def spread(self, rows: Tensor, more: int) -> None:
        assert self._hidden is not None
        self._hidden, self._mask, self._last = self._hidden[rows], self._mask[rows], self._last[rows]
        self._cache.reorder_cache(rows)

    def shrink(self, rows: list[int]) -> None:
        self.spread(torch.tensor(rows).to(self._mask.device), 0)
