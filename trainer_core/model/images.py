"""Reads image files as they look on a screen, and records where images lie among a sequence's tokens."""

from __future__ import annotations

import base64
import hashlib
import io
import math
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from indexed_data.errors import DataError
from trainer_core.errors import blaming

if TYPE_CHECKING:
    import PIL.Image

MOST_PIXELS, MOST_BYTES = 80_000_000, 2**28
MARK = re.compile("(\ufdd0[0-9a-f]{32} [0-9]{1,8}x[0-9]{1,8}\ufdd1)")
"""Stands for an image in a message's text. It holds the image's digest and size, between two Unicode noncharacters."""
TAG = "<image>"
"""Where LLaMA-Factory and LLaVA put an image in a text. Reward functions and records show images as this, too."""
_THUMBNAIL_SIZE = 128
# Pillow knows more formats, but hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


class Image(NamedTuple):
    """An image in a sequence of tokens."""

    start: int
    """The index of the first token that stands for the image."""
    stop: int
    """The index after its last token."""
    digest: str
    """A hash of the image file's bytes."""
    source: str | bytes = b""
    """The path of the image file, or its bytes if the row held them."""

    @property
    def name(self) -> str:
        """The file's path, or a label for an image that a row held."""
        return self.source if isinstance(self.source, str) else f"embedded image {self.digest[:8]}"

    def open(self) -> PIL.Image.Image:
        """Returns the image in RGB, turned upright."""
        return decode(self.read(), self.name)

    def read(self) -> bytes:
        """Returns the image file's bytes. Raises `UserError` if they are not those that the run's data was read
        with."""
        with blaming("data"):
            data = read_file(Path(self.source)) if isinstance(self.source, str) else self.source
            if _digest(data) != self.digest:
                raise DataError(f"the image {self.name} has changed since the data was read. Put the old one back.")
        return data


class PromptIds(list[int]):
    """Token ids that know their `images`. A copy or a slice is a plain list."""

    def __init__(self, ids: Iterable[int], images: Sequence[Image] = ()) -> None:
        super().__init__(ids)
        self.images = tuple(images)


def images_of(ids: Sequence[int]) -> tuple[Image, ...]:
    """Returns the images in a prompt's token ids, as `Prompt.ids` and `Question.prompt` have them."""
    return ids.images if isinstance(ids, PromptIds) else ()


def prompt_text(ids: Sequence[int], decode_ids: Callable[[Sequence[int]], str]) -> str:
    """Decodes a prompt's token ids, with one `<image>` in place of each image's many tokens."""
    ends = [0, *(end for image in images_of(ids) for end in (image.start, image.stop)), len(ids)]
    return TAG.join(decode_ids(ids[start:stop]) for start, stop in zip(ends[::2], ends[1::2], strict=True))


def shown_images(ids: Sequence[int], with_thumbnails: bool) -> dict[str, list[str]]:
    """Returns the fields of `answers.jsonl` that describe a prompt's images, which are none if it has no image."""
    if not (images := images_of(ids)):
        return {}
    names = {"images": [image.name for image in images]}
    return names | {"thumbnails": list(map(_thumbnail, images))} if with_thumbnails else names


def _thumbnail(image: Image) -> str:
    picture, saved = image.open(), io.BytesIO()
    picture.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    picture.save(saved, "WEBP")
    return f"data:image/webp;base64,{base64.b64encode(saved.getvalue()).decode()}"


def read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise DataError(f"there is no image file {path}. Fix the path, or name its folder in data.image_dir.")
        if path.stat().st_size > MOST_BYTES:
            raise DataError(f"the image {path} is larger than {MOST_BYTES >> 20} MiB. Scale it down.")
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read the image {str(path)[:200]} ({error.strerror}). Fix the path.") from None


def mark_of(data: bytes, name: str) -> str:
    """Returns an image's mark. It decodes the whole image, since a damaged one may have a sound header."""
    width, height = decode(data, name).size
    return f"\ufdd0{_digest(data)} {width}x{height}\ufdd1"


def read_mark(mark: str) -> tuple[str, tuple[int, int]]:
    """Returns the digest and the size of the image that a mark stands for."""
    digest, width, height = re.split("[ x]", mark[1:-1])
    return digest, (int(width), int(height))


def decode(data: bytes, name: str) -> PIL.Image.Image:
    import PIL.Image
    from PIL import ImageOps

    enormous = DataError(f"{name} has more than {MOST_PIXELS // 10**6} million pixels. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
            image: PIL.Image.Image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        if math.prod(image.size) > MOST_PIXELS:
            raise enormous
        return _in_rgb(ImageOps.exif_transpose(image))
    except PIL.Image.DecompressionBombError:
        raise enormous from None
    except PIL.UnidentifiedImageError:
        raise DataError(f"{name} is not a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF image. Convert it to one.") from None
    except (OSError, ValueError, SyntaxError) as error:  # pillow's decoders raise all three
        raise DataError(f"{name} is damaged ({error}). Replace it, or remove the row.") from None


def _in_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    import PIL.Image

    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no set range of brightness; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):  # pillow would clip the values, and make nearly all of them white
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # the colour under a transparent pixel is arbitrary, and mostly black
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
