"""Tokenising raw files into a dataset."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from indexed_data.dataset import IndexedDataset
from indexed_data.description import Description
from indexed_data.errors import DataError
from indexed_data.idx_format import token_type
from indexed_data.prefix import files_of
from indexed_data.readers import ReadOptions, format_of, read_documents
from indexed_data.tokenizer import Tokenizer
from indexed_data.writer import staged, write_pair

# Enough to keep many cores busy, while the tokenizer's working memory stays at a few hundred megabytes.
_BATCH_CHARACTERS = 2_000_000
_BATCH_DOCUMENTS = 16_384


def index_files(
    files: Sequence[Path],
    prefix: Path,
    tokenizer: Tokenizer,
    options: ReadOptions,
    *,
    bos: bool = False,
    eos: bool = True,
) -> Description:
    """Write the documents of `files` as a dataset at `prefix`. After a failure, what was there is unchanged."""
    if bos and tokenizer.bos_id is None:
        raise DataError(f"The tokenizer {tokenizer.name} has no start token. Leave out --bos.")
    if eos and tokenizer.eos_id is None:
        raise DataError(
            f"The tokenizer {tokenizer.name} has no end token to close documents with. "
            "Set its eos_token, or run `trainer index` with --no-eos."
        )
    for path in files:
        format_of(path)  # refuse a file by its name now, not after hours of work on the others
    before = np.array([tokenizer.bos_id] if bos else [], np.int32)
    after = np.array([tokenizer.eos_id] if eos else [], np.int32)
    size = sum(path.stat().st_size for path in files if path.is_file())
    read = 0

    def texts(bar: tqdm) -> Iterator[str]:
        nonlocal read
        for path in files:
            for text in read_documents(path, options, bar.update):
                read += 1
                if text and not text.isspace():
                    yield text

    with (
        staged(prefix) as new,
        tqdm(desc="Indexing", total=size, unit="B", unit_scale=True, delay=1, leave=False, disable=None) as bar,
    ):
        batches = (
            [np.concatenate((before, ids, after)) for ids in batch if len(ids)]
            for batch in _encode(_batches(texts(bar)), tokenizer)
        )
        write_pair(new, batches, token_type(tokenizer.vocab_size))
        dataset = IndexedDataset(new)
        if not len(dataset):
            others = f" or the {len(files) - 1:,} other files" if len(files) > 1 else ""
            raise DataError(f"There is no text in {files[0]}{others}. Check the path, and the field of JSONL rows.")
        description = Description(
            dataset_fingerprint=dataset.fingerprint,
            tokenizer_name=tokenizer.name,
            tokenizer_fingerprint=tokenizer.fingerprint,
            vocab_size=tokenizer.vocab_size,
            bos_id=tokenizer.bos_id if bos else None,
            eos_id=tokenizer.eos_id if eos else None,
            documents=len(dataset),
            tokens=int(dataset.lengths.sum(dtype=np.int64)),
            empty_documents=read - len(dataset),
        )
        description.write(files_of(new).description)
        del dataset  # on NFS, a mapped file keeps the staging folder from being removed
    return description


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for text in texts:
        batch.append(text)
        characters += len(text)
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_DOCUMENTS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _encode(batches: Iterable[list[str]], tokenizer: Tokenizer) -> Iterator[list[np.ndarray]]:
    """Encode in order, a batch ahead: the tokenizer's own threads work while this one reads and writes."""
    with ThreadPoolExecutor(1) as pool:
        previous = None
        for batch in batches:
            current = pool.submit(tokenizer.encode_batch, batch)
            if previous:
                yield previous.result()
            previous = current
        if previous:
            yield previous.result()
