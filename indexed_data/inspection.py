"""What a dataset holds, and whether its files are intact. Unlike opening one, this reads all of it."""

import hashlib
from dataclasses import asdict
from typing import Any

import numpy as np

from indexed_data.dataset import IndexedDataset
from indexed_data.digests import whole_digest
from indexed_data.errors import DataError
from indexed_data.idx_format import RECOPY
from indexed_data.indexing.progress import byte_bar
from indexed_data.prefix import files_of
from indexed_data.tokenizer import Tokenizer, load_tokenizer

_PIECE = 1 << 22
_SAMPLE_TOKENS = 64


def inspect(dataset: IndexedDataset) -> dict[str, Any]:
    """Return a JSON-serialisable summary of the dataset. Its `faults` list is empty if the files are intact."""
    tokenizer, why_not = _tokenizer_of(dataset)
    smallest, largest, checksum = _scan(dataset)
    return {
        "prefix": str(dataset.prefix),
        "documents": len(dataset),
        "tokens": len(dataset.tokens),
        "token_type": dataset.tokens.dtype.name,
        "largest_id": largest,
        "lengths": _lengths(dataset.lengths),
        "samples": _samples(dataset, tokenizer),
        "not_decoded_because": why_not,
        "description": asdict(dataset.description) if dataset.description else None,
        "faults": _faults(dataset, smallest, largest, checksum),
    }


def _tokenizer_of(dataset: IndexedDataset) -> tuple[Tokenizer | None, str | None]:
    if dataset.description is None:
        return None, "no description names the tokenizer"
    name = dataset.description.tokenizer_name
    try:
        tokenizer = load_tokenizer(name)
    except DataError:
        return None, f"the tokenizer {name} cannot be loaded from here"
    if tokenizer.fingerprint != dataset.description.tokenizer_fingerprint:
        return None, f"the tokenizer {name} is no longer the one that was used"
    return tokenizer, None


def _scan(dataset: IndexedDataset) -> tuple[int | None, int | None, str]:
    extremes = []
    checksum = hashlib.sha256()
    with byte_bar("Checking", dataset.tokens.nbytes) as bar:
        for first in range(0, len(dataset.tokens), _PIECE):
            piece = dataset.tokens[first : first + _PIECE]
            checksum.update(piece.data)
            extremes += [int(piece.min()), int(piece.max())]
            bar.update(piece.nbytes)
    return min(extremes, default=None), max(extremes, default=None), checksum.hexdigest()


def _faults(dataset: IndexedDataset, smallest: int | None, largest: int | None, checksum: str) -> list[str]:
    files, described = files_of(dataset.prefix), dataset.description
    faults = []
    if smallest is not None and smallest < 0:
        faults.append(f"{files.bin} holds the negative id {smallest}.")
    if described:
        if largest is not None and largest >= described.vocab_size:
            faults.append(f"{files.bin} holds the id {largest}, beyond its vocabulary of {described.vocab_size:,}.")
        if checksum != described.bin_sha256:
            faults.append(f"{files.bin} has changed since it was written: its checksum differs.")
        for file, expected in ((files.idx, described.idx_sha256), (files.origins, described.origins_sha256)):
            if expected and file.exists() and whole_digest(file) != expected:
                faults.append(f"{file} has changed since it was written: its checksum differs.")
    found = [f"{fault} {RECOPY}" for fault in faults]
    try:
        for first in () if found else range(0, len(dataset.tokens), _PIECE):
            dataset.verified([dataset.tokens[first : first + _PIECE]])
    except DataError:
        found.append(f"{files.checksums} does not match the tokens. {RECOPY}")
    return found


def _lengths(lengths: np.ndarray) -> dict[str, Any] | None:
    if not len(lengths):
        return None
    counts = np.zeros(32, np.int64)  # by the number of binary digits
    for first in range(0, len(lengths), _PIECE):
        counts += np.bincount(np.frexp(lengths[first : first + _PIECE])[1], minlength=len(counts))
    used = np.flatnonzero(counts)
    return {
        "min": int(lengths.min()),
        "median": float(np.median(lengths)),
        "mean": float(lengths.mean()),
        "max": int(lengths.max()),
        "histogram": [
            {"from": 2**digits // 2, "to": 2**digits - 1, "documents": int(counts[digits])}
            for digits in range(used[0], used[-1] + 1)
        ],
    }


def _samples(dataset: IndexedDataset, tokenizer: Tokenizer | None) -> list[dict[str, Any]]:
    samples = []
    for document in sorted({0, len(dataset) // 2, len(dataset) - 1}) if len(dataset) else []:
        ids = dataset[document][:_SAMPLE_TOKENS].tolist()
        text = tokenizer.decode(ids) if tokenizer and all(0 <= token < tokenizer.vocab_size for token in ids) else None
        samples.append({"document": document, "tokens": len(dataset[document]), "ids": ids, "text": text})
    return samples
