"""Turning a batch of records into the bytes of a `.bin`. This is the work that is spread over the cores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from indexed_data.errors import DataError
from indexed_data.idx_format import token_type
from indexed_data.readers.fields import text_of
from indexed_data.readers.records import BadRow, Content
from indexed_data.readers.source_file import fields_of
from indexed_data.tokenizer import Tokenizer


class Encoded(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray
    empty: int
    faults: list[tuple[int, str]]  # the position in the batch, and the cause


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    field: str
    bos_id: int | None
    eos_id: int | None

    def __call__(self, contents: Sequence[Content]) -> Encoded:
        texts, faults = [], []
        for position, content in enumerate(contents):
            try:
                text = text_of(fields_of(content), self.field)
            except BadRow as fault:
                faults.append((position, str(fault)))
            else:
                if text and not text.isspace():
                    texts.append(text)
        try:
            documents = [ids for ids in self.tokenizer.encode_batch(texts) if len(ids)]
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise DataError(
                f"The tokenizer {self.tokenizer.name} failed on the text ({error!r}). Check that it is complete."
            ) from error
        before, after = (np.array([] if mark is None else [mark], np.int32) for mark in (self.bos_id, self.eos_id))
        tokens = np.concatenate([before[:0], *(piece for ids in documents for piece in (before, ids, after))])
        if tokens.size and not 0 <= tokens.min() <= tokens.max() < self.tokenizer.vocab_size:
            raise DataError(
                f"The tokenizer {self.tokenizer.name} gave ids from {tokens.min()} to {tokens.max()}, outside its own "
                f"vocabulary of {self.tokenizer.vocab_size:,}. Check that its files belong together."
            )
        lengths = np.array([len(before) + len(ids) + len(after) for ids in documents], "<i4")
        empty = len(contents) - len(faults) - len(documents)
        return Encoded(tokens.astype(token_type(self.tokenizer.vocab_size)), lengths, empty, faults)
