"""A tokenised sequence, with the tokens that carry loss and its images."""

from typing import Any, NamedTuple

import numpy as np

from trainer_core.model.images import Image, PromptIds, images_of


class Tokens(NamedTuple):
    """One tokenised sequence, with a mask of the tokens that carry loss."""

    ids: np.ndarray
    """The token ids, as a one-dimensional array."""
    in_answer: np.ndarray
    """A boolean for each token, which is true if the model is trained to predict it."""
    images: tuple[Image, ...] = ()
    """The sequence's images, in order."""

    @classmethod
    def after(cls, prompt_length: int, ids: list[int]) -> "Tokens":
        """Returns a sequence in which every token after the first `prompt_length` carries loss, except an image's."""
        in_answer = np.arange(len(ids)) >= prompt_length
        for image in images_of(ids):
            in_answer[image.start : image.stop] = False
        return cls(np.array(ids, np.int32), in_answer, images_of(ids))

    def as_list(self) -> list[int]:
        """Returns the ids as a list that keeps the images, for generating an answer."""
        return PromptIds(self.ids.tolist(), self.images)

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the first one that carries loss, or of all tokens if none does."""
        return int(self.in_answer.argmax()) if self.in_answer.any() else len(self.ids)

    def part(self, index: Any) -> "Tokens":
        """Returns the tokens that a slice or an index array selects. An image is kept whole or not at all."""
        if not self.images:
            return Tokens(self.ids[index], self.in_answer[index])
        kept, images = np.arange(len(self.ids))[index], []
        for image in self.images:
            inside = (kept >= image.start) & (kept < image.stop)
            if inside.sum() == image.stop - image.start:
                start = int(inside.argmax())
                images.append(image._replace(start=start, stop=start + image.stop - image.start))
            else:
                kept = kept[~inside]
        return Tokens(self.ids[kept], self.in_answer[kept], tuple(images))
