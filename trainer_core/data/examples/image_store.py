"""The images of a store's sequences. An image file is only named, and an image that a row holds is copied."""

import hashlib
import os
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from indexed_data.memory_maps import map_array
from trainer_core.model.images import Image

_SOURCES, _TABLE = "image-sources.bin", "images.bin"
_DIGEST = 32


class ImageWriter:
    """Writes each distinct image once, and a table of each occurrence's sequence, tokens and source."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._sources = folder, (folder / _SOURCES).open("wb")
        self._table, self._spans = array("q"), dict[str, tuple[int, int, bool]]()
        self.digest = hashlib.sha256()

    def add(self, sequence: int, images: Sequence[Image]) -> None:
        for image in images:
            if image.digest not in self._spans:
                start = self._sources.tell()
                self._sources.write(image.digest.encode() + os.fsencode(image.source))
                self._spans[image.digest] = start, self._sources.tell(), isinstance(image.source, str)
            self._table.extend((sequence, image.start, image.stop, *self._spans[image.digest]))
            self.digest.update(image.digest.encode())

    def __len__(self) -> int:
        return len(self._spans)

    def close(self) -> None:
        self._sources.close()
        (self._folder / _TABLE).write_bytes(self._table.tobytes())


class ImageReader:
    def __init__(self, folder: Path) -> None:
        self._sources = map_array(folder / _SOURCES, np.uint8)
        self._table = map_array(folder / _TABLE, np.int64).reshape(-1, 6)
        self._sequences = np.ascontiguousarray(self._table[:, 0])

    def of(self, sequence: int) -> tuple[Image, ...]:
        if not len(self._table):
            return ()
        rows = self._table[slice(*self._sequences.searchsorted([sequence, sequence + 1]))]
        return tuple(self._image(*row[1:]) for row in rows.tolist())

    def _image(self, start: int, stop: int, first: int, last: int, is_path: bool) -> Image:
        digest, source = (part.tobytes() for part in np.split(self._sources[first:last], [_DIGEST]))
        return Image(start, stop, digest.decode(), os.fsdecode(source) if is_path else source)
