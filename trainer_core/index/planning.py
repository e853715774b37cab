"""Finds a job's input files, and groups them into units of work that each give about one shard.

The units depend only on the inputs and the settings, so any number of workers writes the same bytes.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from indexed_data.errors import DataError
from indexed_data.indexing.batches import read_batches
from indexed_data.indexing.encoder import Encoder
from indexed_data.indexing.parts import whole_file
from indexed_data.read_options import ReadOptions
from indexed_data.readers.formats import check_name
from indexed_data.readers.source_file import open_source
from indexed_data.sources import data_files, find_files, name_of, unreadable
from indexed_data.streams import with_urls
from trainer_core.prefetch import in_threads
from trainer_core.recipe.hub_datasets import local_corpus_paths
from trainer_core.stores import StorePath, is_url, store_path
from trainer_core.stores.bucket import BucketPath
from trainer_core.stores.copies import files_named_by

_END_BYTES, _SAMPLED_BYTES, _HASHED_AT_ONCE = 1 << 16, 1 << 18, 1 << 22
_PACKED_TOKENS_PER_BYTE = 0.7


@dataclass(frozen=True)
class Input:
    """A file, or the lines that begin within a range of its bytes."""

    name: str
    """The path or URL as the user wrote it."""
    file: StorePath
    size: int
    digest: str
    stamp: object
    """It changes whenever the file does."""
    start: int
    stop: int


@dataclass(frozen=True)
class Unit:
    number: int
    inputs: tuple[Input, ...]


def find_inputs(patterns: Sequence[str], output: StorePath, options: ReadOptions) -> list[Input]:
    found: dict[StorePath, tuple[str, int, object]] = {}
    for pattern in patterns:
        for file, about in _in_bucket(pattern) if is_url(pattern) else _on_disk(pattern):
            if not file.path.is_relative_to(output.resolve().path):
                found.setdefault(file, about)
    if not found:
        raise DataError(f"The inputs name no files outside {output}. Name the raw files to index.")
    for file in () if options.format else found:
        check_name(file.path)

    def opened(file: StorePath) -> Input:
        name, size, stamp = found[file]
        try:
            ends = b"".join(file.read_range(at, min(size, _END_BYTES)) for at in (0, max(size - _END_BYTES, 0)))
        except OSError as error:
            raise unreadable(error) from None
        return Input(name, file, size, hashlib.sha256(b"%d " % size + ends).hexdigest()[:16], stamp, 0, size)

    return list(in_threads(opened, found))


def digest_between(file: StorePath, start: int, stop: int) -> str:
    digest = hashlib.sha256()
    try:
        for at in range(start, stop, _HASHED_AT_ONCE):
            digest.update(file.read_range(at, min(_HASHED_AT_ONCE, stop - at)))
    except OSError as error:
        raise unreadable(error) from None
    return digest.hexdigest()


def _on_disk(pattern: str) -> Iterator[tuple[StorePath, tuple[str, int, object]]]:
    for path in find_files(local_corpus_paths([pattern])):
        if (part := whole_file(path)).stamp is None:
            raise DataError(f"{name_of(path)} is a pipe, which cannot be divided into shards. Save it to a file first.")
        yield store_path(path.resolve()), (with_urls(str(path)), part.size, part.stamp)


def _in_bucket(url: str) -> Iterator[tuple[StorePath, tuple[str, int, object]]]:
    source = store_path(url)
    assert isinstance(source, BucketPath)
    files = {file.path: (file, entry) for file, entry in files_named_by(source).items()}
    visible = [path for path in files if path == source.path or not any(part[0] == "." for part in path.parts)]
    if not (chosen := [source.path] if source.path in files else data_files(visible, files)):
        raise DataError(f"There are no files to read at {source}. Check the URL.")
    for file, entry in (files[path] for path in sorted(chosen)):
        yield file, (str(file), *entry)


def plan_units(inputs: Sequence[Input], first: int, tokens: int, options: ReadOptions, encoder: Encoder) -> list[Unit]:
    """Only a local file of lines is divided. Any other goes whole into a unit, which may then write several shards."""
    most = max(int(tokens / _tokens_per_byte(inputs[0], options, encoder)), 1)
    groups, room = list[list[Input]](), 0
    for one in inputs:
        is_divided = one.size > max(room, most // 4) and _has_lines(one, options)
        start = 0
        while start < one.size or not one.size:
            if room <= 0 or (not is_divided and one.size > room + most // 4):
                groups.append([])
                room = most
            stop = min(start + room, one.size) if is_divided else one.size
            groups[-1].append(replace(one, start=start, stop=stop))
            room, start = room - (stop - start), stop
            if not one.size:
                break
    return [Unit(number, tuple(group)) for number, group in enumerate(groups, first)]


def _has_lines(one: Input, options: ReadOptions) -> bool:
    if not one.file.is_local:
        return False
    with open_source(one.file.path, options) as source:
        return source.cuts_at_line_feeds


def _tokens_per_byte(one: Input, options: ReadOptions, encoder: Encoder) -> float:
    """Tokenises the start of a local file of lines. Others are mostly compressed, and are given a usual figure."""
    if not one.size or not _has_lines(one, options):
        return _PACKED_TOKENS_PER_BYTE
    part = replace(whole_file(one.file.path), stop=min(one.size, _SAMPLED_BYTES))
    batches = read_batches([part], (0, 0), options, True, lambda _: None)
    tokens = sum(len(replace(encoder, curate=None)(batch.contents).tokens) for batch in batches)
    return max(tokens / part.stop, 0.01)
