"""Mistral's own tokenizer files, run by mistral-common."""

import hashlib
import tempfile
from collections.abc import Iterable, Sequence
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from indexed_data.digests import digest_of
from indexed_data.errors import DataError
from trainer_core.errors import how_to_install

_INSTALL = how_to_install("mistral-common[sentencepiece]")


def native_file(place: Path) -> Path | None:
    """Returns the Mistral tokenizer file at or in `place`. As in transformers, only Tekken overrides tokenizer.json."""
    if place.is_file():
        return place if ".model.v" in place.name or place.match("tekken*.json") else None
    patterns = ["tekken.json"]
    if not (place / "tokenizer.json").is_file():
        patterns += ["tokenizer.model.v*"]
        if (place / "params.json").is_file():
            patterns += ["tokenizer.model"]
    return next((file for pattern in patterns for file in sorted(place.glob(pattern))), None)


class MistralTokenizer:
    adds_bos = True

    def __init__(self, file: Path) -> None:
        try:
            library = version("mistral-common")
        except PackageNotFoundError:
            raise DataError(f"{file} needs the mistral-common package; {_INSTALL}") from None
        self.name, self._content = str(file), file.read_bytes()
        ending = file.suffix if ".model.v" in file.name else ".v1"
        self._file_name = "tekken.json" if file.suffix == ".json" else f"tokenizer.model{ending}"
        self.fingerprint = hashlib.sha256(self._content).hexdigest()[:32]
        self.cache_key = digest_of(self.fingerprint, library)
        self.vocab_size: int = self._text.n_words
        self.bos_id: int | None = self._text.bos_id
        self.eos_id: int | None = self._text.eos_id

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "native"}

    @cached_property
    def native(self) -> Any:
        try:
            from mistral_common.protocol.instruct.validator import ValidationMode
            from mistral_common.tokens.tokenizers import mistral

            with tempfile.TemporaryDirectory() as folder:
                self.save(folder)
                return mistral.MistralTokenizer.from_file(Path(folder, self._file_name), ValidationMode.finetuning)
        except ImportError as error:
            raise DataError(f"Cannot load {self.name} ({error}); {_INSTALL}") from None
        except Exception as error:  # damaged files fail in too many ways to list
            raise DataError(f"Cannot load {self.name} ({error}). Copy it again.") from None

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(self._text.encode(text, bos=False, eos=False), np.int32) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        runs = groupby(map(int, ids), self._text.is_special)
        return "".join(
            "".join(map(self._text.id_to_piece, run)) if special else self._text.decode(list(run))
            for special, run in runs
        )

    def save(self, folder: str | Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, self._file_name).write_bytes(self._content)

    @property
    def _text(self) -> Any:
        return self.native.instruct_tokenizer.tokenizer
