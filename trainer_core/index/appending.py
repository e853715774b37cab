"""Tells which input files a corpus holds already, by their whole content."""

import json
from collections.abc import Sequence
from itertools import pairwise

from indexed_data.digests import digest_of
from trainer_core.data.shards.manifest import CorpusManifest, InputEntry
from trainer_core.errors import UserError
from trainer_core.index.job import UnitResult
from trainer_core.index.planning import Input, Unit, digest_between
from trainer_core.prefetch import in_threads
from trainer_core.stores import StorePath
from trainer_core.stores.lease import read_json

_STAMPS = ".inputs.json"
"""The files that need not be read again while they are untouched. The manifest itself depends on no timestamp."""


def new_inputs(output: StorePath, corpus: CorpusManifest, inputs: Sequence[Input]) -> list[Input]:
    """Returns the inputs that the corpus lacks. One that has changed since it was added is refused."""
    if not corpus.inputs:
        return list(inputs)
    untouched, alike = _stamps_in(output), dict[str, list[InputEntry]]()
    for entry in corpus.inputs:
        alike.setdefault(entry.digest, []).append(entry)

    def is_held(one: Input) -> bool:
        return any(_stamp(one) in untouched or _has_content(one, entry) for entry in alike.get(one.digest, ()))

    held = dict(zip(inputs, in_threads(is_held, inputs), strict=True))
    paths = {entry.path for entry in corpus.inputs}
    if edited := next((one for one in inputs if not held[one] and one.name in paths), None):
        raise UserError(
            f"{edited.name} has changed since it was added to {output}, so its earlier rows would be there "
            "twice; leave it out and put any new rows in a file of their own, or index into a new folder"
        )
    note_stamps(output, [one for one in inputs if held[one]])
    return [one for one in inputs if not held[one]]


def entries_of(inputs: Sequence[Input], units: Sequence[Unit], results: Sequence[UnitResult]) -> list[InputEntry]:
    entries = {one.file: InputEntry(path=one.name, bytes=one.size, digest=one.digest) for one in inputs}
    for unit, result in zip(units, results, strict=True):
        for one, digest in zip(unit.inputs, result.input_digests, strict=True):
            entries[one.file].pieces.append((one.stop, digest))
    return list(entries.values())


def note_stamps(output: StorePath, inputs: Sequence[Input]) -> None:
    if not (stamps := set(map(_stamp, inputs))) <= (known := _stamps_in(output)):
        (output / _STAMPS).put(json.dumps({"stamps": sorted(known | stamps)}).encode())


def _stamps_in(output: StorePath) -> set[str]:
    return set(read_json(output / _STAMPS)[0].get("stamps", ()))


def _stamp(one: Input) -> str:
    return digest_of(str(one.file), one.digest, one.stamp)


def _has_content(one: Input, entry: InputEntry) -> bool:
    pieces = pairwise([(0, ""), *entry.pieces])
    return all(digest_between(one.file, start, stop) == digest for (start, _), (stop, digest) in pieces)
