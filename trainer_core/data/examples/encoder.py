"""Turns rows into examples, and counts those that are dropped or truncated. Workers run it too, without torch."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from indexed_data.readers import Row
from indexed_data.readers.records import BadRow
from trainer_core.data.examples.columns import MEDIA, UNUSED, OnlyForChats, is_switched_on, unread
from trainer_core.data.examples.fields import Fields
from trainer_core.data.examples.fitting import Fitter
from trainer_core.data.examples.framed import template_of
from trainer_core.data.examples.images import RowImages, looks_like_image
from trainer_core.data.examples.keys import key_of
from trainer_core.data.examples.markers import open_marker
from trainer_core.data.examples.messages import Chat, Completion
from trainer_core.data.examples.row_format import Example, Parsed, RowFormat
from trainer_core.data.examples.settings import Settings
from trainer_core.data.examples.shortening import PromptTooLong
from trainer_core.data.examples.tokens import Tokens
from trainer_core.errors import UserError
from trainer_core.model.processor import Processor
from trainer_core.model.prompt_format import BARE, CHAT

_LONGEST_ARGUMENT = 100
"""A template argument with more characters than this is treated as row content, and not as part of the prompt
format."""


@dataclass
class Encoded:
    examples: list[tuple[int, Example]] = field(default_factory=list)
    """The examples, each with the index of its row."""
    keys: list[tuple[int, int]] = field(default_factory=list)
    """For each row, the hashes of its content and of its prompt."""
    bad: list[tuple[int, str]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    stops: set[int] = field(default_factory=set)
    """The tokens that end the answers in these rows."""
    needed: list[int] = field(default_factory=list)
    """For each training row, the `seq_len` that would avoid truncation. For a prompt-only row, the prompt's length."""
    templates: Counter[str] = field(default_factory=Counter)
    """How many rows use each prompt template. Chats are counted under `chat`."""
    arguments: Counter[str] = field(default_factory=Counter)
    """How many chats pass each argument to the chat template. The key is the JSON of its name and value."""
    image_files: set[Path] = field(default_factory=set)
    """The image files that the rows name, including those that are missing."""

    def count_format(self, example: object) -> None:
        if isinstance(example, Completion):
            self.templates[template_of(example.prompt)] += 1
        elif isinstance(example, Chat):
            self.templates[CHAT] += 1
            given = (json.dumps(item, default=str) for item in example.arguments.items())
            self.arguments.update(text for text in given if len(text) <= _LONGEST_ARGUMENT)


@dataclass(frozen=True)
class Encoder:
    row_format: RowFormat
    settings: Settings
    tokenizer_folder: Path
    processor: Processor | None = None
    no_images: str | None = "only text can be read here"
    """Without a `processor`, the reason why a row may have no image."""
    image_folder: Path | None = None
    """What images' paths are relative to, if not to the folder of the row's file."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, tuple(getattr(self, name) for name in self.__dataclass_fields__)

    def with_settings(self, **changes: Any) -> "Encoder":
        return replace(self, settings=replace(self.settings, **changes))

    def __call__(self, rows: Sequence[Row]) -> Encoded:
        result, fitter = Encoded(), self.fitter
        files = {row.place.path for row in rows}
        images = {file: RowImages(self.image_folder or file.parent, self.no_images) for file in files}
        for number, (row, place) in enumerate(rows):
            notes: set[str] = set()
            fitter.needed.clear()
            result.keys.append((0, 0))
            try:
                fields = Fields(row, self.settings, fitter.marker.has_chat_template, notes, images[place.path])
                made = self._examples(fields, result)
                result.examples += [(number, self._with_sources(one, images[place.path])) for one in made]
            except PromptTooLong:
                cause = "the template and images alone are" if fields.has_images else "the template alone is"
                result.counts[f"dropped since {cause} over the prompt's limit"] += 1
            except BadRow as fault:
                result.bad.append((number, str(fault)))
                result.keys[-1] = 0, 0
                if isinstance(fault, OnlyForChats):
                    result.templates[BARE] += 1
                continue
            result.counts.update(notes)
            if fitter.needed:
                result.needed.append(max(fitter.needed))
        result.stops = fitter.last_tokens & fitter.marker.stops
        result.image_files = {file for own in images.values() for file in own.files}
        return result

    @cached_property
    def fitter(self) -> Fitter:
        return Fitter(
            self.settings, open_marker(self.tokenizer_folder, self.processor), self.row_format.scores_last_token
        )

    def parse(self, row: Fields) -> tuple[Parsed, bool]:
        """Returns the parsed row and whether to train on it. Refuses an unread column that should affect training."""
        parsed = self.row_format.read(row)
        if not _is_well_formed(parsed):
            raise UserError(
                f"{type(self.row_format).__name__}.read returns {parsed!r:.80}; return api.Parsed with a list of one "
                "or more texts, a number as `target` and a string as `extra`"
            )
        others = (name for name, value in row.items() if name not in row.read and looks_like_image(value))
        if self.processor and not row.has_images and (name := next((one for one in others if one not in MEDIA), None)):
            fix = f"Set data.fields to {{images: {name[:40]}}} to train on it, or remove it, as data.transform can."
            raise BadRow(f"the column `{name[:40]}` seems to hold an image, and the row has no `images`. {fix}")
        if self.row_format.keeps_columns:
            row.notes.update(UNUSED + str(name) for name in row.source)
            return parsed, True
        is_wanted, text = is_switched_on(row), parsed.texts[0]
        is_chosen = bool(row.named or row.template)
        row.notes |= unread(row, isinstance(text, Tokens), isinstance(text, Chat), is_chosen, self.no_images)
        return parsed, is_wanted

    def _examples(self, row: Fields, result: Encoded) -> Iterator[Example]:
        parsed, is_wanted = self.parse(row)
        if not is_wanted:
            result.counts["dropped as marked not to train on"] += 1
            return
        content, prompt = self.row_format.identity(parsed, row)
        result.keys[-1] = key_of(content), key_of(prompt)
        made = self.row_format.encode(parsed, self.fitter, row.notes)
        result.count_format(parsed.texts[0])
        for sequences, is_cut in made:
            if is_cut and self.settings.too_long == "drop":
                result.counts["dropped as too long"] += 1
            elif cause := self.row_format.why_dropped(sequences):
                result.counts[cause] += 1
            else:
                result.counts["truncated"] += is_cut
                yield Example(sequences, parsed.target, parsed.extra)

    def _with_sources(self, example: Example, images: RowImages) -> Example:
        """Tells the example's images where their pixels are, and refuses an image token that stands for no image."""
        if self.processor is None:
            return example
        sequences = []
        for one in example.sequences:
            is_image_token = one.ids == self.processor.token_id
            backed = sum(
                is_image_token[own.start : own.stop].sum() for own in one.images if own.digest in images.sources
            )
            if backed < is_image_token.sum():
                fix = "Remove it from the text, or give the image in `images`."
                raise BadRow(f"the row has the model's image token (id {self.processor.token_id}) but no image. {fix}")
            placed = tuple(image._replace(source=images.sources[image.digest]) for image in one.images)
            sequences.append(one._replace(images=placed))
        return example._replace(sequences=tuple(sequences))


def _is_well_formed(parsed: Any) -> bool:
    if not isinstance(parsed, Parsed) or type(parsed.texts) not in (list, tuple):
        return False
    return bool(parsed.texts) and isinstance(parsed.target, Real | np.bool_) and isinstance(parsed.extra, str)
