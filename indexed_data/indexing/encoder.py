"""Turning a batch of records into the bytes of a `.bin`. This is the work that is spread over the cores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from indexed_data.errors import DataError
from indexed_data.idx_format import token_type
from indexed_data.readers.fields import document_of
from indexed_data.readers.records import BadRow, Content
from indexed_data.readers.source_file import fields_of
from indexed_data.tokenizer import Tokenizer

_NO_IDS = np.empty(0, np.int32)


class Encoded(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray
    empty: int
    faults: list[tuple[int, str]]  # the position in the batch, and the cause
    kept: list[int]  # the position of each document in the batch
    signatures: list[bytes]  # each document's, for finding duplicates
    removed: list[tuple[int, str, str, str]]  # the position, the stage, its reason, and the start of the text
    failure: tuple[int, str] | None


class Removed(Exception):
    """Raised with the stage of the curation that leaves a document out, its reason, and the start of the text."""


class Failed(Exception):
    """Raised when a stage of the curation cannot judge a document, which ends the job."""


class Curate(Protocol):
    @property
    def needs_all_fields(self) -> bool: ...

    @property
    def digest(self) -> str: ...

    def __call__(self, text: str, fields: dict[str, Any]) -> tuple[str, bytes]: ...


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    fields: tuple[str, ...]
    bos_id: int | None
    eos_id: int | None
    curate: Curate | None = None

    @property
    def needs_all_fields(self) -> bool:
        return self.curate is not None and self.curate.needs_all_fields

    def __call__(self, contents: Sequence[Content]) -> Encoded:
        texts, faults, removed, failure = dict[int, tuple[str, bytes]](), [], [], None
        for position, content in enumerate(contents):
            try:
                text, signature = document_of(fields := fields_of(content), self.fields), b""
                if text and self.curate:
                    text, signature = self.curate(text, fields)
            except BadRow as fault:
                faults.append((position, str(fault)))
            except Removed as removal:
                stage, reason, start = removal.args
                removed.append((position, stage, reason, start))
            except Failed as error:
                failure = position, str(error)
                break
            else:
                if text:
                    texts[position] = self._trimmed(text), signature
        try:
            encoded = zip(texts, self.tokenizer.encode_batch([text for text, _ in texts.values()]), strict=True)
            by_position = {position: self._marked(ids) for position, ids in encoded if len(ids)}
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise DataError(
                f"The tokenizer {self.tokenizer.name} failed on the text ({error!r}). Check that it is complete."
            ) from error
        documents = by_position.values()
        tokens = np.concatenate([_NO_IDS, *(piece for pieces in documents for piece in pieces)])
        if tokens.size and not 0 <= tokens.min() <= tokens.max() < self.tokenizer.vocab_size:
            raise DataError(
                f"The tokenizer {self.tokenizer.name} gave ids from {tokens.min()} to {tokens.max()}, outside its own "
                f"vocabulary of {self.tokenizer.vocab_size:,}. Check that its files belong together."
            )
        lengths = np.array([len(before) + len(ids) + len(after) for before, ids, after in documents], "<i4")
        empty = len(contents) - len(faults) - len(removed) - len(documents)
        tokens = tokens.astype(token_type(self.tokenizer.vocab_size))
        signatures = [texts[position][1] for position in by_position]
        return Encoded(tokens, lengths, empty, faults, list(by_position), signatures, removed, failure)

    def _marked(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the start token, `ids` and the end token, leaving out either token if `ids` already has it."""
        before, after = self._marks
        if int(ids[0]) == self.bos_id:
            before = _NO_IDS
        if int(ids[-1]) == self.eos_id:
            after = _NO_IDS
        return before, ids, after

    def _trimmed(self, text: str) -> str:
        """Strip white space outside the text's own start and end tokens, such as a file's final newline."""
        start, end = self._spellings
        if start and text[0].isspace() and text.lstrip().startswith(start):
            text = text.lstrip()
        if end and text[-1].isspace() and text.rstrip().endswith(end):
            text = text.rstrip()
        return text

    @cached_property
    def _marks(self) -> list[np.ndarray]:
        return [_NO_IDS if mark is None else np.array([mark], np.int32) for mark in (self.bos_id, self.eos_id)]

    @cached_property
    def _spellings(self) -> list[str]:
        """The text of the start token and of the end token. Each is empty if no text encodes to that token."""

        def spelling(mark: int | None) -> str:
            if mark is None:
                return ""
            text = self.tokenizer.decode([mark])
            return text if mark in self.tokenizer.encode_batch([text])[0] else ""

        return [spelling(self.bos_id), spelling(self.eos_id)]
