"""Decides about each document with datatrove's filters, and computes its signatures for finding duplicates."""

import hashlib
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from indexed_data.digests import digest_of
from indexed_data.errors import DataError
from indexed_data.indexing.encoder import Failed, Removed
from indexed_data.prefix import names_dataset
from indexed_data.readers import ReadOptions, read_rows
from indexed_data.sources import find_files, matching_files
from indexed_data.streams import tell
from trainer_core.data.shards.finding import find_shards
from trainer_core.errors import UserError, choose_from, how_to_install
from trainer_core.index.duplicates import minhash_config, quiet_datatrove
from trainer_core.recipe.functions import file_and_name, function_of, load_module, names_a_function
from trainer_core.recipe.hub_datasets import PREFIX, local_corpus_paths
from trainer_core.stores import is_url

FILTERS = {
    "gopher_quality": "GopherQualityFilter",
    "gopher_repetition": "GopherRepetitionFilter",
    "fineweb": "FineWebQualityFilter",
    "c4": "C4QualityFilter",
}
CONTAMINATED = "contaminated"
_RUN_OF_WORDS, _SAMPLE_CHARACTERS = 12, 2000


@dataclass(frozen=True)
class Curator:
    """It is sent to the workers, so it holds the code of users' filters and the benchmarks' hashes, and no paths."""

    filters: tuple[tuple[str, bytes | None], ...]
    benchmarks: dict[str, np.ndarray]
    dedup: str | None

    def __reduce__(self) -> tuple[Any, ...]:
        # Each process builds its own stages, which cannot be pickled.
        return Curator, (self.filters, self.benchmarks, self.dedup)

    @property
    def needs_all_fields(self) -> bool:
        return any(code is not None for _, code in self.filters)

    @property
    def digest(self) -> str:
        code = [(name, code and hashlib.sha256(code).hexdigest()) for name, code in self.filters]
        hashes = {name: hashlib.sha256(values.tobytes()).hexdigest() for name, values in self.benchmarks.items()}
        return digest_of(code, hashes, self.dedup)

    def __call__(self, text: str, fields: dict[str, Any]) -> tuple[str, bytes]:
        """Returns the text to keep and its signatures, or raises Removed."""
        from datatrove.data import Document

        document = Document(text, id="", metadata=fields)
        for stage, judge in self._stages:
            try:
                verdict = judge(document)
            except Exception as error:
                raise Failed(f"the filter {stage} raised {error!r:.300}. Fix it, and run the command again.") from None
            keeps, reason = verdict if isinstance(verdict, tuple) and len(verdict) == 2 else (verdict, "")
            if not isinstance(keeps, bool | np.bool_) or not isinstance(document.text, str):
                raise Failed(f"the filter {stage} returned {verdict!r:.80}. Return True, False or (False, reason).")
            if stage == CONTAMINATED and not keeps:
                reason = list(self.benchmarks)[int(document.metadata["contaminated_task"])]
            if not keeps:
                raise Removed(stage, str(reason or ""), text[:_SAMPLE_CHARACTERS])
        return document.text, self._signatures(document.text) if self.dedup else b""

    def _signatures(self, text: str) -> bytes:
        # The first band is a hash of the whole text, so one search finds exact copies and near ones.
        bands = [np.frombuffer(hashlib.sha256(text.encode()).digest(), "<u4") >> 1]
        if self.dedup == "near":
            shingles = self._minhash.get_shingles(text)
            # A text of under five words has no shingles, and can only be an exact copy.
            bands += (
                self._minhash.get_signature(shingles) if shingles.size else bands * self._minhash.config.num_buckets
            )
        return np.array(bands, "<u4").tobytes()

    @cached_property
    def _minhash(self) -> Any:
        from datatrove.pipeline.dedup import MinhashDedupSignature

        return MinhashDedupSignature(tempfile.gettempdir(), minhash_config(), language=_words())

    @cached_property
    def _stages(self) -> list[tuple[str, Callable[[Any], Any]]]:
        quiet_datatrove()
        stages = [(name, _filter(name, code)) for name, code in self.filters]
        if self.benchmarks:
            from datatrove.pipeline.decont import NGramsDecontFilter

            with tempfile.TemporaryDirectory() as folder:
                for number, hashes in enumerate(self.benchmarks.values()):
                    hashes.tofile(Path(folder, f"{number}.index.hashes"))
                (search := NGramsDecontFilter(folder, _decontamination_config(), language=_words())).load_index_hashes()
            stages.append((CONTAMINATED, search.filter))
        return stages


def make_curator(filters: Sequence[str], benchmarks: Sequence[str], dedup: str | None) -> Curator | None:
    """Checks the flags, and reads the filters' files and the benchmarks."""
    if not (filters or benchmarks or dedup):
        return None
    for package in ("datatrove", "regex", *(["spacy"] if FILTERS.keys() & filters else [])):
        if find_spec(package) is None:
            raise UserError(f"curation needs the {package} package; {how_to_install(package)}")
    named: list[tuple[str, bytes | None]] = []
    for name in dict.fromkeys(filters):
        if names_a_function(name):
            file, function = file_and_name(name)
            function_of(load_module(file), function)
            named.append((name, file.read_bytes()))
        elif name in FILTERS:
            named.append((name, None))
        else:
            raise UserError(f"--filter {name} is neither file.py:function nor a filter; {choose_from(name, FILTERS)}")
    return Curator(tuple(named), {name: _hashes_of(name) for name in benchmarks}, dedup)


def _filter(name: str, code: bytes | None) -> Callable[[Any], Any]:
    if code is None:
        from datatrove.pipeline import filters

        return getattr(filters, FILTERS[name])().filter
    file, _, function = name.rpartition(":")
    module = sys.modules[f"filter_{digest_of(name)}"] = ModuleType(f"filter_{digest_of(name)}")
    module.__file__ = file
    try:
        exec(compile(code, file, "exec"), vars(module))
    except Exception as error:
        raise DataError(f"Running {file} on a worker raised {error!r:.300}. Install what it imports there.") from None
    return function_of(module, function)


def _words() -> Any:
    """datatrove has removed the punctuation by then, so spaces divide the words, many times faster than spaCy does."""
    from datatrove.utils.word_tokenizers import WordTokenizer

    methods = {"word_tokenize": staticmethod(str.split), "sent_tokenize": None, "span_tokenize": None}
    return type("Words", (WordTokenizer,), methods)()


def _decontamination_config() -> Any:
    from datatrove.pipeline.decont import NGramsDecontConfig
    from datatrove.utils.hashing import HashConfig

    return NGramsDecontConfig(
        _RUN_OF_WORDS, norm_config=minhash_config().norm_config, hash_config=HashConfig(64, "sha1")
    )


def _hashes_of(benchmark: str) -> np.ndarray:
    """Returns datatrove's hashes of every run of words in a benchmark. Its own indexer reads only lighteval's tasks."""
    from datatrove.utils.hashing import create_hash_func
    from datatrove.utils.text import ngrams, simplify_text

    config, hashes, rows, short = _decontamination_config(), set[int](), 0, 0
    hashed = create_hash_func(config.hash_config)
    for row in _rows_of(benchmark):
        texts = [simplify_text(text, config.norm_config).split() for text in _texts_in(row)]
        runs = [hashed(" ".join(run)) for words in texts for run in ngrams(words, _RUN_OF_WORDS)]
        hashes.update(runs)
        rows, short = rows + 1, short + (not runs)
    if not hashes:
        raise UserError(f"--decontaminate {benchmark} has no text of {_RUN_OF_WORDS} words, so nothing could be found")
    if short:
        tell(
            f"note: {short:,} of the {rows:,} rows of {benchmark} have under {_RUN_OF_WORDS} words, and are not sought"
        )
    return np.array(sorted(hashes), "<u8")


def _rows_of(benchmark: str) -> Iterator[Any]:
    if names_dataset(benchmark) or find_shards([benchmark]):
        raise UserError(f"--decontaminate {benchmark} is indexed; name the raw files that it was made from")
    is_data = benchmark.startswith(PREFIX) or is_url(benchmark) or next(matching_files(benchmark), None)
    if is_data and not benchmark.endswith((".yaml", ".yml")):
        for file in find_files(local_corpus_paths([benchmark])):
            yield from (row.fields for row in read_rows(file, ReadOptions(text_unit="paragraph")))
        return
    if find_spec("lm_eval") is None:
        raise UserError(f"there is no file {benchmark}, and tasks need lm-eval; {how_to_install('lm-eval')}")
    from trainer_core.evaluate.benchmarks.loading import load_benchmark

    try:
        tasks = load_benchmark(benchmark)[1]["tasks"].values()
    except Exception as error:  # lm-eval, the hub's client and Arrow each raise their own
        raise UserError(f"--decontaminate {benchmark} is no data file, and as a task: {error!s:.400}") from None
    for task in tasks:
        yield from task.eval_docs


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(inner)
    elif isinstance(value, str):
        yield value
