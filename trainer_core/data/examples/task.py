"""The base class for tasks whose rows are examples, in any row format."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from indexed_data.errors import DataError
from trainer_core.data.examples.encoder import Encoder
from trainer_core.data.examples.held_out import Division, divide
from trainer_core.data.examples.packing import labels_of, sequence_batch
from trainer_core.data.examples.parts import Part, has_chats, length_problems, open_sources, source_problems
from trainer_core.data.examples.row_format import Example, RowFormat
from trainer_core.data.examples.settings import Settings
from trainer_core.data.examples.sources import check_source
from trainer_core.data.examples.splits import as_datasets, in_turn
from trainer_core.data.examples.tokens import Tokens
from trainer_core.errors import Problem, UserError, choose_from, refuse
from trainer_core.model.images import images_of
from trainer_core.model.labels import Batch, count_labels
from trainer_core.model.location import check_model, model_folder
from trainer_core.model.processor_files import find_processor
from trainer_core.model.prompt_format import BARE, CHAT, PromptFormat, starting_format
from trainer_core.model.tokenizer import files_of
from trainer_core.plugins.datasets import Datasets, Earlier
from trainer_core.plugins.task import BatchSize, Question, Task, Weights
from trainer_core.recipe.defaults import is_left_out
from trainer_core.recipe.functions import file_and_name
from trainer_core.recipe.phases import in_phase
from trainer_core.recipe.values import expand_path

if TYPE_CHECKING:
    import torch

_LONGEST_QUESTION = 2**16
_LENGTHS = ("lengths", "prompt_lengths")


class RowFormatTask(Task):
    """The base class for tasks that read examples in a row format of their own. Set `Format` and add `loss`.

    It caches, splits, blends and shuffles the examples. Unless you override `collate`, a batch has one sequence in each
    row of `input_ids` and `labels`, for `row_losses`, with `lengths`, and each example's target in `targets`. By
    default, each example has weight 1.
    """

    Format: ClassVar[type[RowFormat]]
    """The `RowFormat` subclass that reads the task's rows."""
    counts_tokens: ClassVar[bool] = False
    """Whether each label token has weight 1, instead of each example. Blend weights are then shares of tokens."""
    packs: bool = False
    """Whether a row holds as many examples as fit in `data.seq_len`, which `collate` must then keep apart."""
    group: int | None = None
    """The number of examples in each row, for a task that needs fixed groups. None means no grouping."""
    new_tokens: int = 0
    """The number of tokens of `data.seq_len` that are reserved for text that the model generates."""
    takes_images: ClassVar[bool] = False
    """Whether the rows' chats may have images. `collate` must then add `image_inputs` to the batch, and `loss` must run
    the model through `next_token_loss`, `row_losses` or `token_losses`."""
    prefetches = True
    text_only = True
    uses_model_loss = False
    _divided: tuple[Earlier, Division] | None = None

    @property
    def row_format(self) -> RowFormat:
        """The instance of `Format` that the task uses. Override it to give the format arguments."""
        return self.Format()

    @cached_property
    def encoder(self) -> Encoder:
        """The object that turns rows into examples, with the row format, the tokenizer and the recipe's limits."""
        if self.tokenizer is None:
            raise UserError(Problem(f"{self.recipe.model.path} has no tokenizer; name one", "model.tokenizer"))
        data = self.recipe.data
        values = data.model_dump(include={"seq_len", "max_answer_len", "prompt_template", "fields", "template_args"})
        longest = data.max_prompt_len
        if self.new_tokens:
            longest = min(data.seq_len - self.new_tokens, longest or data.seq_len)
        settings = Settings(max_prompt_len=longest, too_long=data.too_long or "truncate", **values)
        tokenizer, folder = files_of(self.tokenizer), data.image_dir and Path(expand_path(data.image_dir)).absolute()
        model = self.recipe.model
        source = model_folder(model, model.path) if model.path else None
        found = self.why_no_images() or find_processor(self.config, source, tokenizer, model.vision)
        if isinstance(found, str):
            return Encoder(self.row_format, settings, tokenizer, None, found)
        return Encoder(self.row_format, settings, tokenizer, found, None, folder or None)

    def why_no_images(self) -> str | None:
        """Returns why the task, with its options, cannot train on images, or None if it can."""
        return None if self.takes_images else f"the task {self.recipe.task} trains on only text"

    def image_inputs(self, sequences: Iterable[Sequence[int]]) -> dict[str, torch.Tensor]:
        """Returns the tensors to add to a batch for its images, which are none if the task's data has no images.

        `sequences` are the batch's ids in order, each from `Tokens.as_list` or `Prompt.ids`.
        """
        return self.model_processor.inputs([(ids, images_of(ids)) for ids in sequences]) if self.model_processor else {}

    def notices(self) -> Iterator[str]:
        """Also points out a prompt template in which a line break was probably meant."""
        yield from super().notices()
        if re.search(r"\\n(?![a-z])", self.recipe.data.prompt_template or ""):  # LaTeX has \neq and \nu
            yield "data.prompt_template has a backslash and an n; for a line break, put the template in double quotes"

    def check(self) -> Iterator[Problem]:
        """Reports missing sources, unknown names in `data.fields`, and recipe keys that do not apply to examples."""
        model, data = self.recipe.model, self.recipe.data
        if not hasattr(getattr(self, "Format", None), "fields"):
            fix = "set it to a subclass of api.RowFormat that lists its `fields`"
            raise UserError(Problem(f"{type(self).__name__} has no usable `Format`; {fix}", "task"))
        yield from check_model(model)
        if model.path is None and model.tokenizer is None:
            yield Problem("examples need a tokenizer; name one, such as bytes", "model.tokenizer")
        for key, corpus in (data.corpora("data.train") | data.corpora("data.valid")).items():
            for path in corpus.path:
                try:
                    check_source(path)
                except DataError as error:
                    yield Problem(str(error), key)
        for key, name in data.named_fields().items():
            if name not in self.Format.fields:
                fix = choose_from(name, self.Format.fields)
                if data.fields.get(name) in self.Format.fields:
                    fix = f"put the field first and your column second, as in {data.fields[name]}: {name}"
                yield Problem(f"{self.recipe.task} has no such field; {fix}", key)
        if data.train_on_prompt and not self.counts_tokens:
            yield Problem(
                f"{self.recipe.task} does not train on prompts; remove it, or use task: sft", "data.train_on_prompt"
            )
        if data.transform and not (file := file_and_name(data.transform)[0]).is_file():
            yield Problem(f"there is no file {file}; check the path", "data.transform")
        if data.image_dir and not Path(expand_path(data.image_dir)).is_dir():
            yield Problem(f"there is no folder {data.image_dir}; check the path", "data.image_dir")
        if data.bos is not None:
            yield Problem(
                "is only for pretraining; the tokenizer or chat template decides an example's start token. Remove it",
                "data.bos",
            )
        if data.seq_len < 2:
            yield Problem("an example needs two tokens or more; raise it", "data.seq_len")
        if self.recipe.train.tokens is not None:
            yield Problem("rows of examples differ in length; give train.steps or train.epochs", "train.tokens")

    def defaults(self, weights: Weights) -> dict[str, Any]:
        """Also takes the prompt template and its arguments from the format that the starting model was trained on."""
        chosen, trained = super().defaults(weights), starting_format(self.recipe.model)
        if trained is not None and trained.template_args:
            chosen["data.template_args"] = dict(trained.template_args)
        if is_left_out(self.recipe, "data.prompt_template"):
            template = CHAT if self._a_phase_has_chats() else trained and self._template_after(trained)
            chosen |= {"data.prompt_template": template} if template else {}
        return chosen

    def _a_phase_has_chats(self) -> bool:
        """Returns whether any phase trains on chats. If so, all prompts become chats, since a model has one format."""
        numbers = [number for number, phase in enumerate(self.recipe.phases, 1) if "train" in phase.data]
        for number in [0, *numbers] if numbers else ():
            task = type(self)(in_phase(self.recipe, number), self.options)
            with suppress(UserError):  # `datasets` reports it
                if has_chats(open_sources(task.recipe, task.encoder, with_valid=False)):
                    return True
        return False

    def _template_after(self, trained: PromptFormat) -> str | None:
        if trained.is_chat:
            can_chat = not self.row_format.needs_chat_template or self.encoder.fitter.marker.has_chat_template
            return CHAT if can_chat else None
        if trained.prompt_template == BARE:  # which needs no key
            return None
        with suppress(UserError):  # `datasets` reports it, and `trainer plan` does without the data
            encoder = self.encoder.with_settings(prompt_template=trained.prompt_template)
            if has_chats(open_sources(self.recipe, encoder)):
                return None
        return trained.prompt_template

    def prompt_format(self) -> PromptFormat | None:
        """Returns the chat format if any training row is a chat, and else the most common prompt template.

        Plain text and token ids have no format, so they keep the starting model's.
        """
        stores = [part.store for part in self._splits["train"]]
        templates = sum((store.templates for store in stores), Counter[str]())
        if not templates:
            return super().prompt_format()
        if not templates[CHAT]:
            return PromptFormat(templates.most_common(1)[0][0])
        arguments = sum((store.arguments for store in stores), Counter[str]())
        of_every_chat = dict(json.loads(item) for item, count in arguments.items() if count == templates[CHAT])
        return PromptFormat(CHAT, self.recipe.data.template_args | of_every_chat)

    def datasets(self) -> Datasets:
        """Opens the sources, tokenises them into the cache if necessary, and splits and blends their examples."""
        return as_datasets(self, self._division)

    def collate(self, rows: Sequence[Any]) -> Batch:
        """Builds a padded batch from rows, each of which is a list of `Example`."""
        import torch

        examples = [example for row in rows for example in row]
        batch = self.sequence_batch([[one] for example in examples for one in example.sequences])
        return batch | {"targets": torch.tensor([example.target for example in examples])}

    def sequence_batch(self, rows: Sequence[Sequence[Tokens]]) -> dict[str, torch.Tensor]:
        """Packs each row's sequences into a batch for the built-in losses, with `lengths` and any images."""
        return sequence_batch(rows, self.width_for) | self.image_inputs(one.as_list() for row in rows for one in row)

    def measure(self, batch: Batch) -> BatchSize:
        """Returns the batch's size. Its weight counts the examples, or the label tokens with `counts_tokens`."""
        labelled, tokens = count_labels(batch), sum(int(batch[name].sum()) for name in _LENGTHS if name in batch)
        return BatchSize(labelled if self.counts_tokens else len(batch["targets"]), tokens, labelled)

    def examples(self) -> Iterator[Example]:
        """Yields every example of the training, validation and test data."""
        parts = (part for parts in self._splits.values() for part in parts)
        return (part.store[number] for part in parts for number in part.examples.tolist())

    def skipped_padding(self) -> int | None:
        """Returns the token that transformers will take for padding, and so skip, when the finished model scores a
        text's last token. It is None if the finished model gets a pad token that no text ends with."""
        from trainer_core.model.config import published_config

        if self.recipe.model.lora is not None:  # peft uses the base model's config, which we cannot change
            published = published_config(self.recipe.model)
            padding: int | None = (published.get("text_config") or published).get("pad_token_id")
            return padding
        padding = getattr(self.config.get_text_config(), "pad_token_id", None)
        return None if self.tokenizer and padding == self.tokenizer.eos_id else padding

    def stop_tokens(self) -> Sequence[int]:
        """Returns the tokens that end the answers in the training data."""
        return sorted({token for part in self._splits["train"] for token in part.store.stops})

    @property
    def _splits(self) -> dict[str, list[Part]]:
        return self._division.splits

    @property
    def _division(self) -> Division:
        if self._divided is None or self._divided[0] is not self.earlier:
            self._divided = self.earlier, self._divide(self.encoder)
        return self._divided[1]

    def _divide(self, encoder: Encoder) -> Division:
        data, vocabulary = self.recipe.data, self.config.get_text_config().vocab_size
        sources = open_sources(self.recipe, encoder, self.earlier.validates)
        refuse(length_problems(data, sources, self.new_tokens) if encoder is self.encoder else ())
        refuse(problem for part in sources for problem in source_problems(part, data.skip_bad, vocabulary))
        if any(part.store.images for part in sources):
            self.model_processor = encoder.processor
        return divide(data, sources, self.earlier)

    def _last_answers(self, split: str, most: int) -> list[Question]:
        """Returns each held-out example's last answer with its prompt, as a question for the model."""
        parts = self._splits[split]
        # Use untruncated examples, because a truncated one may have lost its final answer.
        if any(count for part in parts for count in part.store.counts.values()):
            longest = max(_LONGEST_QUESTION, self.recipe.data.seq_len)
            whole = self.encoder.with_settings(
                seq_len=longest, too_long="drop", max_prompt_len=None, max_answer_len=None
            )
            parts = self._divide(whole).splits[split]
        examples = (store[number] for store, number in in_turn(parts, most))
        # An undesirable answer has no other side to prefer.
        preferred = (side for one in examples for side in one.sequences[int(one.target < 0.5) :][:1])
        # Plain text has nothing but its first token before its labels, and asks no question.
        return [_last_turn(side) for side in preferred if side.prompt_length > 1]

    def width_for(self, longest: int) -> int:
        """Returns the width to pad a batch to, given its longest sequence.

        On a GPU, it rounds up to one of eight widths for each doubling, because cuDNN's attention builds a new plan for
        every width.
        """
        if self.device_type == "cpu":
            return longest
        step = max(16, 2 ** longest.bit_length() // 16)
        return max(longest, min(-(-longest // step) * step, self.recipe.data.seq_len))

    def show(self, row: Any) -> Mapping[str, Any]:
        """Returns a row's token ids, labels and positions, and the format's extra values, for `trainer batch`."""
        sides = [side for example in row for side in example.sequences]
        shown: dict[str, list[Any]] = {
            "input_ids": [token for side in sides for token in side.ids.tolist()],
            "labels": [label for side in sides for label in labels_of(side)],
            "position_ids": [place for side in sides for place in range(len(side.ids))],
        }
        if images := [image for side in sides for image in side.images]:
            shown |= {"images": [one.name for one in images], "image_digests": [one.digest for one in images]}
        return shown | self.row_format.show(row)


def _last_turn(example: Tokens) -> Question:
    stop = int(np.flatnonzero(example.in_answer)[-1]) + 1
    start = int(np.flatnonzero(~example.in_answer[:stop])[-1]) + 1
    return Question(example.part(slice(start)).as_list(), example.ids[start : stop - 1].tolist())
