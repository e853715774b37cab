"""Helpers for the data tests."""

import json
import struct
import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from indexed_data import IndexedDataset

ROOT = Path(__file__).resolve().parents[2]
END = 256


def shared(name: str) -> Path:
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"../shared/data/{name} is absent")
    return path


@cache
def megatron() -> SimpleNamespace:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the GPU libraries that it can do without
        pytest.importorskip("megatron.core", reason="megatron-core is not installed")
        names = ("indexed_dataset", "gpt_dataset", "helpers", "utils", "blended_megatron_dataset_builder")
        return SimpleNamespace(**{name: import_module(f"megatron.core.datasets.{name}") for name in names})


def write_with_megatron(prefix: Path, documents: Iterable[Sequence[int]], dtype: type = np.uint16) -> Path:
    builder = megatron().indexed_dataset.IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for ids in documents:
        builder.add_document(np.asarray(ids, dtype), [len(ids)])
    builder.finalize(f"{prefix}.idx")
    return prefix


def write_sparse(prefix: Path, lengths: np.ndarray) -> Path:
    """A dataset of 16-bit zeros that takes no room, written straight from the format's description."""
    count = len(lengths)
    ends = np.cumsum(lengths, dtype="<i8") * 2
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1)
    arrays = (lengths.astype("<i4"), ends - 2 * lengths.astype("<i8"), np.arange(count + 1, dtype="<i8"))
    Path(f"{prefix}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    with Path(f"{prefix}.bin").open("wb") as file:
        file.truncate(ends[-1])
    return prefix


def write_jsonl(path: Path, texts: Iterable[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def texts_of(dataset: IndexedDataset | Path) -> list[str]:
    """Decode a dataset of the `bytes` tokenizer without using that tokenizer."""
    dataset = IndexedDataset(dataset) if isinstance(dataset, Path) else dataset
    rows = [dataset[number].tolist() for number in range(len(dataset))]
    assert all(row[-1] == END for row in rows)
    return [bytes(row[:-1]).decode() for row in rows]


def pair_bytes(prefix: Path) -> tuple[bytes, bytes]:
    return Path(f"{prefix}.bin").read_bytes(), Path(f"{prefix}.idx").read_bytes()


def random_texts(seed: int, count: int) -> list[str]:
    random = np.random.default_rng(seed)
    words = ["the", "of", "naïve", "中文", "🙂", '"quoted"', "a,b", "x;y", "tab\there", "two\nlines", "back\\slash"]
    return [f"{number} " + " ".join(random.choice(words, random.integers(1, 30))) for number in range(count)]


def save_word_tokenizer(folder: Path, start: str = "<s>", adds: bool = True) -> str:
    """Its ids are <s>, </s>, anything else, a and b. A line feed is a word too."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: number for number, word in enumerate(["<s>", "</s>", "?", "a", "b"])}
    pipeline = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    if adds:
        marks = [(start, vocabulary[start])]
        pipeline.post_processor = tokenizers.processors.TemplateProcessing(single=f"{start} $A", special_tokens=marks)
    PreTrainedTokenizerFast(tokenizer_object=pipeline, bos_token=start, eos_token="</s>").save_pretrained(folder)
    return str(folder)
