"""A vision-language model's own processor, which gives each image's tokens and pixel values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from indexed_data.errors import DataError
from trainer_core.errors import how_to_install
from trainer_core.model.images import Image

if TYPE_CHECKING:
    import PIL.Image
    from torch import Tensor

PREFIX = "image/"
"""The start of the names of a batch's tensors that describe its images."""
# By model type. A test trains each of them against a plain transformers loop.
PROCESSORS = {
    "idefics3": "Idefics3Processor",
    "smolvlm": "SmolVLMProcessor",
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5"), "Qwen3VLProcessor"),
    "gemma3": "Gemma3Processor",
    "gemma4": "Gemma4Processor",
}
_PIXEL_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids")
_BLANK_SIZE = (64, 64)


@dataclass(frozen=True)
class Processor:
    """Turns images into tokens and pixel values, as the model's transformers processor does."""

    model_type: str
    token_id: int
    """The token in whose places the model puts an image's features."""
    folder: Path
    tokenizer_folder: Path
    max_pixels: int

    def __reduce__(self) -> tuple[Any, ...]:
        return Processor, (self.model_type, self.token_id, self.folder, self.tokenizer_folder, self.max_pixels)

    @property
    def identity(self) -> list[Any]:
        """What the pixel values depend on, besides the image. A cached folder is named after its content."""
        return [self.folder.name, self.max_pixels]

    @property
    def placeholder(self) -> str:
        """The text that a chat template writes for an image."""
        return str(self._theirs.image_token)

    def text_for(self, size: tuple[int, int]) -> str:
        """Returns the text that takes the placeholder's place, for an image of this size."""
        import PIL.Image

        if (size := self._scaled_size(size)) not in self._texts:
            theirs, images = self._theirs, [[PIL.Image.new("RGB", size)]]
            try:
                made = theirs(images=images, text=[self.placeholder], return_text_replacement_offsets=True)
            except (ValueError, ArithmeticError) as error:
                raise ValueError(f"the model's processor refuses an image of {size[0]} x {size[1]} ({error})") from None
            self._texts[size] = made["text_replacement_offsets"][0][0]["replacement"]
        return self._texts[size]

    def inputs(self, sequences: Sequence[tuple[Sequence[int], Sequence[Image]]]) -> dict[str, Tensor]:
        """Returns the tensors that describe the images of these sequences, each given as its ids and its images.

        An image that occurs several times is computed once: `order` has the number of the image at each occurrence, and
        `places` the feature that each image token takes, out of those `expected`. With no image, there is a blank one
        that no token takes.
        """
        import torch

        distinct: dict[str, tuple[int, range]] = {}
        pictures, order, places, total = list["PIL.Image.Image"](), list[int](), list[int](), 0
        for ids, images in sequences:
            for image in images:
                if image.digest not in distinct:
                    count = list(ids[image.start : image.stop]).count(self.token_id)
                    distinct[image.digest] = len(pictures), range(total, total + count)
                    pictures.append(image.open())
                    total += count
                order.append(distinct[image.digest][0])
                places += distinct[image.digest][1]
        made = (self._pixels(pictures) if pictures else self._blank) | {
            "order": torch.tensor(order, dtype=torch.long),
            "places": torch.tensor(places, dtype=torch.long),
            "expected": torch.arange(total),
        }
        return {PREFIX + name: tensor for name, tensor in made.items()}

    def _pixels(self, pictures: Sequence[PIL.Image.Image]) -> dict[str, Tensor]:
        scaled = [[one.resize(self._scaled_size(one.size))] for one in pictures]
        made = self._theirs(images=scaled, return_tensors="pt")
        return {name: made[name] for name in _PIXEL_INPUTS if name in made}

    @cached_property
    def _blank(self) -> dict[str, Tensor]:
        import PIL.Image

        made = self._pixels([PIL.Image.new("RGB", _BLANK_SIZE)])
        is_tiled = made["pixel_values"].ndim == 5  # SmolVLM enlarges any image to many tiles, and one will do
        return {name: tensor[:, :1].clone() if is_tiled else tensor for name, tensor in made.items()}

    def _scaled_size(self, size: tuple[int, int]) -> tuple[int, int]:
        scale = min(1.0, math.sqrt(self.max_pixels / math.prod(size)))
        return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))

    @cached_property
    def _texts(self) -> dict[tuple[int, int], str]:
        return {}

    @cached_property
    def _theirs(self) -> Any:
        from trainer_core.model.quiet import quiet_transformers

        for module, package in {"PIL": "pillow", **({"num2words": "num2words"} if self._counts_frames else {})}.items():
            if find_spec(module) is None:
                raise DataError(f"This model's images need the {package} package; {how_to_install(package)}")
        import PIL.Image

        try:
            with quiet_transformers():
                theirs = _load(PROCESSORS[self.model_type], self.folder, self.tokenizer_folder)
                theirs(images=[[PIL.Image.new("RGB", _BLANK_SIZE)]])
        except Exception as error:  # a value in its files can break it in any way
            cause, fix = " ".join(str(error).split())[:300], "Check model.vision.processor and model.tokenizer."
            raise DataError(f"The model's image processor does not work ({cause}). {fix}") from None
        return theirs

    @property
    def _counts_frames(self) -> bool:
        return self.model_type == "smolvlm"  # its processor insists on the package, which only videos need


def _load(name: str, folder: Path, tokenizer_folder: Path) -> Any:
    """Loads a processor without its parts for video and audio. Pillow resizes, since torchvision rounds otherwise."""
    import transformers

    kind = type(name, (getattr(transformers, name),), {"check_argument_for_proper_class": lambda *_: None})
    whole: Any = kind
    parts = dict.fromkeys(whole.get_attributes()) | {
        "tokenizer": transformers.AutoTokenizer.from_pretrained(tokenizer_folder, trust_remote_code=False),
        "image_processor": transformers.AutoImageProcessor.from_pretrained(
            folder, backend="pil", trust_remote_code=False
        ),
    }
    return whole.from_dict(whole.get_processor_dict(folder)[0] | parts)
