"""The token ids that a model may generate, and how they are decoded to text.

Output layers are often padded beyond the tokenizer, and some tokenizers have gaps between their ids.
"""

from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from indexed_data.tokenizer import Tokenizer
from trainer_core.model.mistral_tokenizer import MistralTokenizer, native_file
from trainer_core.model.processor import Processor
from trainer_core.model.tokenizer import files_of


class Vocabulary:
    def __init__(self, folder: Path, image_token: int | None = None) -> None:
        """Loads the tokenizer in `folder`. An `image_token` is left out, since the model would take it for an image."""
        if (file := native_file(folder)) is not None:
            mistral = MistralTokenizer(file)
            self._ids, self._decode = set(range(mistral.vocab_size)), mistral.decode
            self._unwritten = {mistral.bos_id, mistral.eos_id}
        else:
            from transformers import AutoTokenizer

            theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._ids, self._decode = set(theirs.get_vocab().values()), lambda ids: str(theirs.decode(ids))
            self._unwritten = {theirs.bos_token_id, theirs.eos_token_id, theirs.pad_token_id, theirs.unk_token_id}
        self._ids.discard(image_token)
        self.ids_below = cache(self._ids_below)

    def __contains__(self, token: int) -> bool:
        return token in self._ids

    def text_of(self, ids: Iterable[int]) -> str:
        """Decodes ids without start, end, padding and unknown tokens. Other special tokens, such as `<think>`, stay."""
        return self._decode([token for token in ids if token in self._ids and token not in self._unwritten])

    def _ids_below(self, width: int, device: torch.device) -> Tensor | None:
        """Returns the sorted ids below `width` that have a token, or None if all of them do."""
        ids = [token for token in range(width) if token in self._ids]
        return None if len(ids) == width else torch.tensor(ids).to(device)


def vocabulary_of(tokenizer: Tokenizer | None, processor: Processor | None = None) -> Vocabulary:
    assert tokenizer is not None
    key: Any = tokenizer  # by identity, which its protocol does not promise
    return _remembered(key, processor and processor.token_id)


@lru_cache(maxsize=2)
def _remembered(tokenizer: Any, image_token: int | None) -> Vocabulary:
    return Vocabulary(files_of(tokenizer), image_token)
