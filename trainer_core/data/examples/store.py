"""A source's examples, tokenised once into the cache and read from there by memory map."""

import hashlib
import json
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from indexed_data.cache import cached_folder
from indexed_data.digests import digest_of, whole_digest
from indexed_data.errors import DataError
from indexed_data.indexing.workers import Workers, usable_cores
from indexed_data.memory_maps import map_array
from indexed_data.readers import Row
from trainer_core.data.examples.columns import UNUSED
from trainer_core.data.examples.encoder import Encoded, Encoder
from trainer_core.data.examples.huge import size_of
from trainer_core.data.examples.image_store import ImageReader, ImageWriter
from trainer_core.data.examples.row_format import Example
from trainer_core.data.examples.settings import Settings
from trainer_core.data.examples.sources import RowReader
from trainer_core.data.examples.tokens import Tokens
from trainer_core.plugins.code_objects import digest_of_object

_VERSION = 9
"""Increase this when the layout of the files changes, or when a row gives different tokens."""
_BATCH_ROWS, _BATCH_CHARACTERS = 256, 2**23
_BATCHES_BEFORE_WORKERS = 32  # workers take seconds to start, which a small file would not win back
_FILES = {"ids": np.int32, "in_answer": np.bool_, "lengths": np.int64, "rows": np.int64, "targets": np.float64}
_BAD_ROWS = "bad-rows.txt"
_CAUSES_SHOWN, _PLACES_SHOWN = 20, 10


class Store:
    def __init__(self, source: RowReader, encoder: Encoder) -> None:
        row_format, tokenizer = encoder.row_format, [encoder.tokenizer_folder.name, version("transformers")]
        of_format = [digest_of_object(row_format), row_format.version]
        # The same rows in another folder name other images.
        of_images = encoder.no_images or [
            encoder.processor and encoder.processor.identity,
            str(encoder.image_folder or source.folders()),
        ]
        key = digest_of(_VERSION, source.identity(), asdict(encoder.settings), of_format, tokenizer, of_images)
        image_files: set[Path] = set()
        folder = cached_folder(
            "examples",
            key,
            lambda new: _fill(new, source, encoder, image_files),
            depends_on=lambda: source.files_read() | image_files,
        )
        facts = json.loads((folder / "facts.json").read_bytes())
        self.counts = {what: count for what, count in facts["counts"].items() if not what.startswith(UNUSED)}
        self.unused = sorted(what.removeprefix(UNUSED) for what in facts["counts"] if what.startswith(UNUSED))
        self.templates, self.arguments = Counter[str](facts["templates"]), Counter[str](facts["arguments"])
        """The counts from `Encoded.templates` and `Encoded.arguments`."""
        self.stops: list[int] = facts["stops"]
        self.fingerprint: str = facts["fingerprint"]
        self.source_rows: int = facts["source_rows"]
        self.largest_id: int = facts["largest_id"]
        self.bad_rows: int = facts["bad_rows"]
        self.images: int = facts["images"]
        """The number of distinct images."""
        self._images = ImageReader(folder)
        self.folder, self.bad_row_list = folder, folder / _BAD_ROWS
        self._arrays = {name: map_array(folder / f"{name}.bin", dtype) for name, dtype in _FILES.items()}
        self._extras = map_array(folder / "extras.bin", np.uint8)
        self._offsets = map_array(folder / "offsets.bin", np.int64).reshape(-1, 2)
        """Where each example's sequences and its extra begin, and where the last one's end."""
        self._starts = np.concatenate([[0], np.cumsum(self._arrays["lengths"])])
        self.lengths = np.diff(self._starts[self._offsets[:, 0]])
        """The number of tokens in each example."""
        self.rows = self._arrays["rows"]
        """The source's row that each example was made from."""
        self.keys = map_array(folder / "keys.bin", np.uint64).reshape(-1, 3)
        """For each of the source's rows, the hashes of its content, its prompt and its origin."""
        self.keys_digest: str = facts["keys_digest"]
        self.labels = map_array(folder / "labels.bin", np.int64)
        """The number of label tokens in each example."""
        self.needed = map_array(folder / "needed.bin", np.int64)
        """The lengths from `Encoded.needed`."""
        self.targets = self._arrays["targets"]
        self.settings, self._source, self._encoder = encoder.settings, source, encoder

    def under(self, settings: Settings) -> "Store":
        """Returns the same source's examples, encoded with other settings."""
        return self if settings == self.settings else Store(self._source, replace(self._encoder, settings=settings))

    def __getitem__(self, number: int) -> Example:
        own, extra = self._offsets[number : number + 2].T
        sequences = tuple(map(self._sequence, range(*own)))
        place, _, text = self._extras[slice(*extra)].tobytes().decode("utf-8", "surrogatepass").partition("\0")
        return Example(sequences, float(self.targets[number]), text, place)

    def _sequence(self, number: int) -> Tokens:
        span = slice(*self._starts[number : number + 2])
        return Tokens(self._arrays["ids"][span], self._arrays["in_answer"][span], self._images.of(number))

    def made_from(self, rows: np.ndarray) -> np.ndarray:
        """Returns the indices of the examples that were made from these rows, in the rows' order."""
        starts = np.searchsorted(self.rows, rows)
        counts = np.searchsorted(self.rows, rows, "right") - starts
        return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())

    def bad_row_report(self) -> str:
        places = defaultdict(list)
        for line in self.bad_row_list.read_text("utf-8").splitlines():
            place, _, cause = line.partition("\t")
            places[cause].append(place)
        lines = [f"{self.bad_rows:,} of the rows cannot be used:"]
        for cause, found in islice(places.items(), _CAUSES_SHOWN):
            file = found[0].rpartition(", ")[0] + ", "
            shown = ", ".join([found[0], *(place.removeprefix(file) for place in found[1:_PLACES_SHOWN])])
            more = f" and {len(found) - _PLACES_SHOWN:,} more" if len(found) > _PLACES_SHOWN else ""
            lines.append(f"  {shown}{more}: {cause}")
        lines.append(f"All are listed in {self.bad_row_list}. To train without them, set data.skip_bad=true.")
        return "\n".join(lines)


def _fill(folder: Path, source: RowReader, encoder: Encoder, image_files: set[Path]) -> None:
    counts, templates, arguments = Counter[str](), Counter[str](), Counter[str]()
    bad: list[str] = []
    small: dict[str, Any] = {"lengths": array("q"), "rows": array("q"), "targets": array("d"), "needed": array("q")}
    small |= {"keys": array("Q"), "labels": array("q"), "offsets": array("q", [0, 0])}
    stops: set[int] = set()
    origins = deque[int]()
    source_rows = largest = 0
    of_contents, of_extras = hashlib.sha256(), hashlib.sha256()

    def note_bad(error: DataError) -> None:
        bad.append(" ".join(str(error).splitlines()).replace(": ", "\t", 1))

    def rows() -> Iterator[Row]:
        for row, origin in source.rows(note_bad, lambda: counts.update(["dropped by data.transform"])):
            origins.append(origin)
            yield row

    with (
        (folder / "ids.bin").open("wb") as ids,
        (folder / "in_answer.bin").open("wb") as in_answer,
        (folder / "extras.bin").open("wb") as extras,
        closing(ImageWriter(folder)) as images,
    ):
        for batch, encoded in _encoded(rows(), encoder):
            counts += encoded.counts
            templates.update(encoded.templates)
            arguments.update(encoded.arguments)
            stops |= encoded.stops
            image_files |= encoded.image_files
            small["needed"].extend(encoded.needed)
            of_contents.update(array("Q", chain.from_iterable(encoded.keys)))
            for content, prompt in encoded.keys:
                origin = origins.popleft()
                small["keys"].extend((content, prompt, origin if content else 0))
            for number, cause in encoded.bad:
                note_bad(batch[number].place.error(cause))
            for number, example in encoded.examples:
                small["rows"].append(source_rows + number)
                small["targets"].append(example.target)
                small["labels"].append(sum(int(side.in_answer.sum()) for side in example.sequences))
                if example.extra:  # its place may differ between machines, and is kept out of the fingerprint
                    of_extras.update(example.extra.encode("utf-8", "surrogatepass"))
                    extras.write(f"{batch[number].place}\0{example.extra}".encode("utf-8", "surrogatepass"))
                for side in example.sequences:
                    images.add(len(small["lengths"]), side.images)
                    small["lengths"].append(len(side.ids))
                    largest = max(largest, int(side.ids.max()))
                    ids.write(side.ids.tobytes())
                    in_answer.write(side.in_answer.tobytes())
                small["offsets"].extend((len(small["lengths"]), extras.tell()))
            source_rows += len(batch)
    for name, values in small.items():
        (folder / f"{name}.bin").write_bytes(values.tobytes())
    (folder / _BAD_ROWS).write_text("".join(f"{line}\n" for line in bad), "utf-8", "backslashreplace")
    digests = [whole_digest(folder / f"{name}.bin") for name in _FILES if name != "rows"]
    if small["offsets"][-1]:
        digests.append(of_extras.hexdigest())
    if encoder.processor and len(images):
        digests.append(digest_of(images.digest.hexdigest(), encoder.processor.identity))
    facts = {"version": _VERSION, "counts": counts, "fingerprint": digest_of(digests), "source_rows": source_rows}
    facts |= {"largest_id": largest, "bad_rows": len(bad), "stops": sorted(stops), "images": len(images)}
    facts |= {"templates": templates, "arguments": arguments, "keys_digest": of_contents.hexdigest()[:32]}
    (folder / "facts.json").write_text(json.dumps(facts))


def _batch(rows: Iterator[Row]) -> list[Row]:
    batch, size = [], 0
    for row in islice(rows, _BATCH_ROWS):
        batch.append(row)
        size += size_of(row.fields)
        if size > _BATCH_CHARACTERS:
            break
    return batch


def _encoded(rows: Iterator[Row], encoder: Encoder) -> Iterator[tuple[list[Row], Encoded]]:
    """Yields the batches of rows in order, each with its encoded result."""
    batches = iter(lambda: _batch(rows), [])
    cores = usable_cores()
    for batch in islice(batches, _BATCHES_BEFORE_WORKERS if cores > 1 and encoder.row_format.uses_workers else None):
        yield batch, encoder(batch)
    pending: deque[tuple[list[Row], Future[Encoded]]] = deque()
    with closing(Workers(encoder, cores)) as workers:
        for batch in batches:
            pending.append((batch, workers.submit(batch)))
            if len(pending) > 2 * cores:
                oldest, result = pending.popleft()
                yield oldest, result.result()
        yield from ((batch, result.result()) for batch, result in pending)
