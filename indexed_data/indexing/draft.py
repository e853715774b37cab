"""The growing files of an unfinished dataset, and the journal from which a killed job resumes."""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from indexed_data.idx_format import write_index
from indexed_data.indexing.encoder import Encoded
from indexed_data.indexing.parts import Part
from indexed_data.indexing.staging import Staging, write_json
from indexed_data.memory_maps import map_array
from indexed_data.origins import ORIGIN
from indexed_data.prefix import files_of
from indexed_data.readers.records import Place
from indexed_data.sources import name_of
from indexed_data.streams import with_urls

_VERSION = 2
_BAD_ROWS_VERSION = 1
_SAVE_EVERY_SECONDS = 5.0


@dataclass
class Mark:
    """How far a job has come."""

    part: int = 0
    records: int = 0  # of that part
    inputs: str = ""  # identifies the settings, and the parts up to this one
    documents: int = 0
    tokens: int = 0
    empty_documents: int = 0
    bad_rows: int = 0
    bad_rows_bytes: int = 0
    bin_sha256: str = ""


class Draft:
    def __init__(
        self, staging: Staging, parts: Sequence[Part], settings: str, dtype: np.dtype, skip_bad: bool, resumable: bool
    ) -> None:
        self._staging = staging
        self._dtype = dtype
        self._files = files_of(staging.new)
        self._lengths_path = staging.folder / "lengths"
        self._inputs = _running_digests(settings, parts)
        # A pipe may bring something else next time.
        self._can_continue = resumable and all(part.stamp for part in parts)
        self._hash = hashlib.sha256()
        self._saved_at = time.monotonic()

        marks = [mark for mark in self._stored_marks() if self._applies(mark) and (skip_bad or not mark.bad_rows)]
        # The job was killed while it put its finished files in place, which is now done.
        self.published = staging.recovered and any(mark.part == len(parts) for mark in marks)
        usable = next((mark for mark in reversed(marks) if self._files_reach(mark)), None)
        self.dropped_earlier_work = staging.journal.exists() and not usable and not self.published
        self._marks = marks[: marks.index(usable) + 1] if usable else []
        self.mark = replace(usable) if usable else Mark()
        if usable:
            self._write_journal()
        else:
            staging.journal.unlink(missing_ok=True)
        self._open = [path.open("ab") for path in self._sizes(self.mark)]
        for file, size in zip(self._open, self._sizes(self.mark).values(), strict=True):
            file.truncate(size)
        self._bin, self._lengths, self._origins, self._bad_rows = self._open

    def add_bad_row(self, place: Place, cause: str) -> None:
        self.mark.bad_rows_bytes += self._bad_rows.write(bad_row_line(place, cause))
        self.mark.bad_rows += 1

    def add(self, encoded: Encoded, origins: np.ndarray) -> None:
        self._origins.write(origins.tobytes())
        self._bin.write(encoded.tokens.data)
        self._hash.update(encoded.tokens.data)
        self._lengths.write(encoded.lengths.data)
        self.mark.documents += len(encoded.lengths)
        self.mark.tokens += len(encoded.tokens)
        self.mark.empty_documents += encoded.empty

    def reached(self, part: int, records: int) -> None:
        """Note that everything before this point has been added."""
        if time.monotonic() - self._saved_at >= _SAVE_EVERY_SECONDS:
            self._save(part, records)

    def finish(self) -> None:
        """Write the `.idx`, after the last batch."""
        self._save(len(self._inputs) - 1, 0)
        self.close()
        with self._files.idx.open("wb") as file:
            write_index(file, [map_array(self._lengths_path, "<i4")], self._dtype)
        if not self.mark.bad_rows:
            self._files.bad_rows.unlink()

    def close(self) -> None:
        for file in self._open:
            file.close()

    def _save(self, part: int, records: int) -> None:
        mark = self.mark
        mark.part, mark.records, mark.inputs = part, records, self._inputs[part]
        mark.bin_sha256 = self._hash.hexdigest()
        for file in self._open:
            file.flush()
            os.fsync(file.fileno())
        if self._can_continue:
            # One mark in an earlier file is kept, to go back to if a bad row in this one gets fixed.
            self._marks = [*[earlier for earlier in self._marks if earlier.part < part][-1:], replace(mark)]
            self._write_journal()
        self._saved_at = time.monotonic()

    def _write_journal(self) -> None:
        write_json(self._staging.journal, {"version": _VERSION, "marks": [asdict(mark) for mark in self._marks]})

    def _stored_marks(self) -> list[Mark]:
        try:
            stored = json.loads(self._staging.journal.read_bytes())
            return [Mark(**mark) for mark in stored["marks"]] if stored["version"] == _VERSION else []
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return []

    def _applies(self, mark: Mark) -> bool:
        return self._can_continue and mark.part < len(self._inputs) and mark.inputs == self._inputs[mark.part]

    def _sizes(self, mark: Mark) -> dict[Path, int]:
        return {
            self._files.bin: mark.tokens * self._dtype.itemsize,
            self._lengths_path: mark.documents * 4,
            self._files.origins: mark.documents * ORIGIN.itemsize,
            self._files.bad_rows: mark.bad_rows_bytes,
        }

    def _files_reach(self, mark: Mark) -> bool:
        """Whether the files still hold what they did at `mark`. If so, the checksum resumes from there."""
        sizes = self._sizes(mark)
        if any((path.stat().st_size if path.exists() else 0) < size for path, size in sizes.items()):
            return False
        checksum = hashlib.sha256()
        if left := sizes[self._files.bin]:
            with self._files.bin.open("rb") as file:
                while piece := file.read(min(left, 1 << 20)):
                    checksum.update(piece)
                    left -= len(piece)
        if checksum.hexdigest() != mark.bin_sha256:
            return False
        self._hash = checksum
        return True


def bad_row_line(place: Place, cause: str) -> bytes:
    entry = {
        "version": _BAD_ROWS_VERSION,
        "file": with_urls(name_of(place.path)),
        place.unit: place.number,
        "cause": cause,
    }
    return json.dumps(entry).encode() + b"\n"


def _running_digests(settings: str, parts: Sequence[Part]) -> list[str]:
    """Item i covers the settings and parts 0 to i. One more item stands for the end of the input."""
    running = hashlib.sha256(settings.encode())
    digests = []
    for part in parts:
        running.update(json.dumps([str(part.path.absolute()), part.size, part.stamp, part.start, part.stop]).encode())
        digests.append(running.hexdigest()[:32])
    return [*digests, running.hexdigest()]
