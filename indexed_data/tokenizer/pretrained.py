"""Any transformers tokenizer, run by the `tokenizers` library alone wherever that gives the same ids.

transformers' classes rebuild the pipeline in tokenizer.json by their own rules, so loading that file directly
can give other ids. transformers therefore loads each tokenizer once, in a child process, and we cache the result.
"""

import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from indexed_data.cache import cached_folder
from indexed_data.digests import digest_of
from indexed_data.errors import DataError
from indexed_data.tokenizer import resolve
from indexed_data.tokenizer.location import Location, locate

_VERSION = 2


class PretrainedTokenizer:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        location = locate(name, revision)
        key = digest_of(_VERSION, location.state, version("transformers"), version("tokenizers"))
        self._folder = cached_folder("tokenizers", key, lambda folder: _resolve(name, location, folder))
        facts = json.loads((self._folder / resolve.FACTS).read_bytes())
        self.vocab_size: int = facts["vocab_size"]
        self.bos_id: int | None = facts["bos_id"]
        self.eos_id: int | None = facts["eos_id"]
        self.adds_bos: bool = facts["adds_bos"]
        self.fingerprint: str = facts["fingerprint"]
        self.cache_key: str = facts["pipeline_digest"] or key
        self._needs_transformers = facts["pipeline_digest"] is None
        self._split_special_tokens: bool = facts["split_special_tokens"]
        # Held in memory: a run saves its tokenizer weeks later, when the cache may have been cleaned.
        saved = self._folder / resolve.SAVED
        self._saved_files = {path.relative_to(saved): path.read_bytes() for path in saved.rglob("*") if path.is_file()}
        self._pipeline_json = "" if self._needs_transformers else (self._folder / resolve.PIPELINE).read_text("utf-8")

    def __getstate__(self) -> dict[str, Any]:
        # A pickled pipeline would lose the setting that `_pipeline` adds.
        return {name: value for name, value in vars(self).items() if name not in ("_pipeline", "_transformers")}

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self._needs_transformers:
            rows = (
                self._transformers(list(texts), add_special_tokens=False, verbose=False)["input_ids"] if texts else []
            )
        else:
            rows = (row.ids for row in self._pipeline.encode_batch_fast(list(texts), add_special_tokens=False))
        return [np.array(ids, np.int32) for ids in rows]

    def decode(self, ids: Iterable[int]) -> str:
        decoder = self._transformers if self._needs_transformers else self._pipeline
        return decoder.decode([int(token) for token in ids], skip_special_tokens=False)

    def save(self, folder: str | Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in self._saved_files.items():
            target = Path(folder, name)
            target.parent.mkdir(exist_ok=True)
            target.write_bytes(content)

    @cached_property
    def _pipeline(self) -> tokenizers.Tokenizer:
        pipeline = tokenizers.Tokenizer.from_str(self._pipeline_json)
        pipeline.encode_special_tokens = self._split_special_tokens  # the one setting that its file does not hold
        return pipeline

    @cached_property
    def _transformers(self) -> Any:
        from transformers import AutoTokenizer

        # From the files in memory, since this may be another machine than the one that has them in its cache.
        saved = cached_folder("tokenizers", digest_of(self.cache_key, "saved"), self.save)
        return AutoTokenizer.from_pretrained(saved, trust_remote_code=False)


def _resolve(name: str, location: Location, folder: Path) -> None:
    # -P: a user's tokenizers.py or json.py in the working directory must not be imported.
    command = [
        sys.executable,
        "-P",
        "-c",
        f"from {resolve.__name__} import main; main()",
        location.source,
        location.revision or "",
        str(folder),
    ]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if child.returncode:
        failure = folder / resolve.FAILURE
        cause = failure.read_text(encoding="utf-8") if failure.exists() else child.stderr[-500:]
        raise DataError(
            f"Cannot load the tokenizer {name}: {' '.join(cause.split()).rstrip('.') or 'its loader was killed'}. "
            "Give a folder or hub name that AutoTokenizer loads without remote code, or `bytes`."
        )
