"""Finds a row's images, however another tool wrote them, and puts a mark for each into its message's text."""

import base64
import binascii
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from indexed_data.errors import DataError
from indexed_data.readers.records import BadRow
from trainer_core.model.images import MARK, TAG, mark_of, read_file, read_mark

COLUMNS = ("images", "image")
_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "source", "data")
_IN_BASE64 = ("/9j/", "iVBORw0KGgo", "UklGR", "R0lGOD")  # how JPEG, PNG, WebP and GIF files begin
_FILE_NAME = re.compile(r".{1,1000}\.(jpe?g|png|webp|gif|bmp|tiff?|avif)", re.IGNORECASE)
_AWAITED = "\ufdd0\ufdd1"  # an image part that leaves its image to the row's column
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")


def is_image_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part.get("type") in _PART_TYPES or (not part.get("type") and part.get("image") is not None)


class RowImages:
    """Reads and checks the images of the rows of one folder."""

    def __init__(self, folder: Path = Path(), refusal: str | None = "only text can be read here") -> None:
        self._folder, self.refusal = folder, refusal
        """Why the rows may have no images, or None if they may."""
        self.sources: dict[str, str | bytes] = {}
        """The path or the bytes of each image so far, by its digest."""
        self.files: dict[Path, str | None] = {}
        """Each file that was asked for, with its mark if it could be read."""

    def in_part(self, part: Mapping[str, Any], what: str) -> str:
        """Returns the text that stands for an image part of a message."""
        if self.refusal:
            raise BadRow(f"{what} holds an image, and {self.refusal}. Remove it, as data.transform can.")
        return self.mark(part) if _source_key(part) else _AWAITED

    def placed(self, messages: list[dict[str, Any]], column: list[Any]) -> list[dict[str, Any]]:
        """Puts the images of the row's column in their places or, as TRL does, before the first user message."""
        marks, texts = list(map(self.mark, column)), [message["content"] for message in messages]
        place = re.compile(f"{_AWAITED}|{TAG}" if marks else _AWAITED)
        count, inline = (sum(len(one.findall(text)) for text in texts) for one in (place, MARK))
        users = [number for number, message in enumerate(messages) if message["role"] == "user"]
        if marks and users and not count and not inline:
            texts[users[0]] = "".join(marks) + texts[users[0]]
        elif count == len(marks):
            coming = iter(marks)
            texts = [place.sub(lambda _: next(coming), text) for text in texts]
        elif count or marks != [mark for text in texts for mark in MARK.findall(text)]:
            raise BadRow(
                f"the number of images in the row's `images` is {len(marks)}, and the number of places for them in its "
                f"messages is {count}. Give each image one {TAG} or one part of the type image."
            )
        for message, text in zip(messages, texts, strict=True):
            if message["role"] == "assistant" and MARK.search(text):
                raise BadRow("an assistant message has an image, which a model cannot write. Move it to the user's.")
        return [message | {"content": text} for message, text in zip(messages, texts, strict=True)]

    def mark(self, value: Any) -> str:
        """Reads and checks an image, given in any of the supported ways, and returns its mark."""
        source = self._source(value)
        if isinstance(source, Path) and (known := self.files.setdefault(source, None)):
            return known
        try:
            if isinstance(source, Path):
                mark = self.files[source] = mark_of(read_file(source), f"the image {source}")
            else:
                mark = mark_of(source, "an image in the row")
        except DataError as error:
            raise BadRow(str(error)) from None
        self.sources.setdefault(read_mark(mark)[0], str(source) if isinstance(source, Path) else source)
        return mark

    def _source(self, value: Any) -> Path | bytes:
        if isinstance(value, Mapping) and (key := _source_key(value)):
            return _from_base64(str(value[key])) if key in ("base64", "data") else self._source(value[key])
        if isinstance(value, bytes):
            return value
        if hasattr(value, "getexif"):  # a pillow image, from data.transform
            value.save(saved := io.BytesIO(), "TIFF", compression="tiff_deflate", exif=value.getexif())
            return saved.getvalue()
        if not isinstance(value, str | Path) or not str(value).strip() or "\0" in str(value):
            raise BadRow(f"an image is given as {str(value)[:40]!r}. Give its path, its bytes or a data URL.")
        if _is_encoded(text := str(value)):
            return _from_base64(text)
        if text.startswith("file://"):
            text = unquote(text.removeprefix("file://"))
        elif re.match(r"\w{2,10}://", text):
            raise BadRow(f"the image {text[:100]} is remote, and is not fetched. Download it, and give its path.")
        elif len(text) > 4096:
            raise BadRow("an image is given as a long text. If that is base64, put data:image/png;base64, before it.")
        return (self._folder / text.replace("\\", "/")).absolute()


def _source_key(part: Mapping[str, Any]) -> str | None:
    return next((key for key in _SOURCE_KEYS if part.get(key) not in (None, "", b"")), None)


def _is_encoded(text: str) -> bool:
    return bool(_DATA_URL.match(text)) or (text.startswith(_IN_BASE64) and "." not in text)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.rpartition(",")[2])
    except (binascii.Error, ValueError):
        raise BadRow("an image's base64 text is damaged. Replace it, or remove the row.") from None


def looks_like_image(value: Any) -> bool:
    if isinstance(value, list) and value:
        return looks_like_image(value[0])
    if isinstance(value, Mapping):
        return value.keys() <= {"bytes", "path"} and any(map(looks_like_image, value.values()))
    if isinstance(value, bytes):
        return base64.b64encode(value[:9]).decode().startswith(_IN_BASE64)
    return isinstance(value, str) and bool(value.startswith("data:image/") or _FILE_NAME.fullmatch(value))


def as_tags(text: str) -> str:
    return MARK.sub(TAG, text)


def without_image_data(value: Any) -> Any:
    """Returns a row's value with None in place of each image that it holds whole. Paths stay."""
    if isinstance(value, Mapping):
        return {key: without_image_data(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(without_image_data, value))
    is_image = isinstance(value, bytes) or hasattr(value, "getexif") or (isinstance(value, str) and _is_encoded(value))
    return None if is_image else value
