"""What the tasks on single examples and those on pairs share."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from indexed_data.errors import DataError
from trainer_core.data.examples.sources import check_source
from trainer_core.errors import Problem, UserError, choose_from, refuse
from trainer_core.model.families import separates
from trainer_core.model.labels import NO_LABEL
from trainer_core.model.location import check_model
from trainer_core.model.prompt_format import BARE, CHAT, PromptFormat, starting_format
from trainer_core.plugins.datasets import Datasets, Earlier
from trainer_core.plugins.task import Task, Weights
from trainer_core.recipe.defaults import is_left_out
from trainer_core.recipe.functions import file_and_name
from trainer_core.recipe.phases import in_phase

if TYPE_CHECKING:
    import torch

    from trainer_core.data.examples.encoder import Kind, Settings
    from trainer_core.data.examples.held_out import Division
    from trainer_core.data.examples.parts import Part
    from trainer_core.data.examples.tokens import Marked


class ExampleRows(Task):
    fields: ClassVar[Sequence[str]]
    """The names that `data.fields` may map."""
    prefetches = True
    text_only = True
    uses_model_loss = False
    _divided: tuple[Earlier, Division] | None = None

    @property
    def kind(self) -> Kind:
        return "single"

    @property
    def packs(self) -> bool:
        pack = self.recipe.data.pack
        return self.kind == "single" and (separates(self.config) if pack == "auto" else pack)

    def check(self) -> Iterator[Problem]:
        model, data = self.recipe.model, self.recipe.data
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
            if name not in self.fields:
                yield Problem(f"{self.recipe.task} has no such field; {choose_from(name, self.fields)}", key)
        if data.train_on_prompt and self.kind != "single":
            yield Problem(f"{self.recipe.task} compares answers; remove it, or use task: sft", "data.train_on_prompt")
        if data.transform and not (file := file_and_name(data.transform)[0]).is_file():
            yield Problem(f"there is no file {file}; check the path", "data.transform")
        if data.bos is not None:
            yield Problem(
                "is for pretraining; examples start as their tokenizer or template says. Remove it", "data.bos"
            )
        if data.seq_len < 2:
            yield Problem("an example needs two tokens or more; raise it", "data.seq_len")
        if self.recipe.train.tokens is not None:
            yield Problem("rows of examples differ in length; give train.steps or train.epochs", "train.tokens")

    def defaults(self, weights: Weights) -> dict[str, Any]:
        """With the format that the starting model was trained on."""
        chosen, trained = super().defaults(weights), starting_format(self.recipe.model)
        if trained is not None and trained.template_args:
            chosen["data.template_args"] = dict(trained.template_args)
        if is_left_out(self.recipe, "data.prompt_template"):
            template = CHAT if self._a_phase_has_chats() else trained and self._template_after(trained)
            chosen |= {"data.prompt_template": template} if template else {}
        return chosen

    def _a_phase_has_chats(self) -> bool:
        """One model is served in one format, so the other phases' prompts then become chats too."""
        from trainer_core.data.examples.parts import has_chats, open_sources

        numbers = [number for number, phase in enumerate(self.recipe.phases, 1) if "train" in phase.data]
        for number in [0, *numbers] if numbers else ():
            task = type(self)(in_phase(self.recipe, number), self.options)
            with suppress(UserError):  # `datasets` reports it
                if has_chats(open_sources(task.recipe, task.settings, self._tokenizer_folder, with_valid=False)):
                    return True
        return False

    def _template_after(self, trained: PromptFormat) -> str | None:
        from trainer_core.data.examples.parts import has_chats, open_sources
        from trainer_core.data.examples.tokens import open_marker

        if trained.is_chat:
            can_chat = self.kind == "encoder-decoder pair" or open_marker(self._tokenizer_folder).has_chat_template
            return CHAT if can_chat else None
        if trained.prompt_template == BARE:  # which needs no key
            return None
        with suppress(UserError):  # `datasets` reports it, and `trainer plan` does without the data
            settings = replace(self.settings, prompt_template=trained.prompt_template)
            if has_chats(open_sources(self.recipe, settings, self._tokenizer_folder)):
                return None
        return trained.prompt_template

    def prompt_format(self) -> PromptFormat | None:
        """Chats if any row is one, and else the commonest template. Plain text and token ids have none."""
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
        from trainer_core.data.examples.splits import as_datasets

        return as_datasets(self.recipe, self._division, self.earlier.arrays, self.packs, in_pairs=self.kind != "single")

    def stop_tokens(self) -> Sequence[int]:
        return sorted({token for part in self._splits["train"] for token in part.store.stops})

    @property
    def _splits(self) -> dict[str, list[Part]]:
        return self._division.splits

    @property
    def _division(self) -> Division:
        if self._divided is None or self._divided[0] is not self.earlier:
            self._divided = self.earlier, self.divided(self.settings)
        return self._divided[1]

    def divided(self, settings: Settings) -> Division:
        from trainer_core.data.examples.held_out import divide
        from trainer_core.data.examples.lengths import length_problems
        from trainer_core.data.examples.parts import open_sources, source_problems

        data, vocabulary = self.recipe.data, self.config.get_text_config().vocab_size
        sources = open_sources(self.recipe, settings, self._tokenizer_folder, self.earlier.validates)
        new_tokens = self.sampling.max_new_tokens if self.sampling and self.kind == "prompt" else None
        refuse(length_problems(data, sources, new_tokens) if settings == self.settings else ())
        refuse(problem for part in sources for problem in source_problems(part, data.skip_bad, vocabulary))
        return divide(data, sources, self.earlier)

    @property
    def settings(self) -> Settings:
        from trainer_core.data.examples.encoder import Settings

        keys = {"seq_len", "max_prompt_len", "max_answer_len", "prompt_template", "fields", "template_args"}
        data = self.recipe.data
        return Settings(kind=self.kind, too_long=data.too_long or "truncate", **data.model_dump(include=keys))

    def width_for(self, longest: int) -> int:
        """On a GPU, one of eight widths for each doubling: cuDNN's attention builds a plan for every new one."""
        if self.device_type == "cpu":
            return longest
        step = max(16, 2 ** longest.bit_length() // 16)
        return max(longest, min(-(-longest // step) * step, self.recipe.data.seq_len))

    def show(self, row: Any) -> Mapping[str, Any]:
        sides = [side for example in row for side in example.sides]
        shown = {
            "input_ids": [token for side in sides for token in side.ids.tolist()],
            "labels": [label for side in sides for label in labels_of(side)],
            "position_ids": [place for side in sides for place in range(len(side.ids))],
        }
        return shown if self.kind == "single" else shown | {"p_chosen": row[0].p_chosen}

    def full_row(self) -> Any:
        from trainer_core.data.examples.encoder import Example
        from trainer_core.data.examples.tokens import Marked

        length = self.recipe.data.seq_len
        side = Marked.after(length // 2 if self.kind == "encoder-decoder pair" else 1, [0] * length)
        return [Example((side,) if self.kind == "single" else (side, side))]

    @cached_property
    def _tokenizer_folder(self) -> Path:
        from trainer_core.model.tokenizer import files_of

        if self.tokenizer is None:
            raise UserError(Problem(f"{self.recipe.model.path} has no tokenizer; name one", "model.tokenizer"))
        return files_of(self.tokenizer)


def labels_of(side: Marked) -> list[int]:
    """Each token where it carries loss. They are told by place and never by id, so padding may be any token."""
    return [token if kept else NO_LABEL for token, kept in zip(side.ids.tolist(), side.in_answer.tolist(), strict=True)]


def next_labels(side: Marked) -> list[int]:
    """At each position, the token to predict from it."""
    return [*labels_of(side)[1:], NO_LABEL]


def padded(rows: Sequence[Sequence[int]], width: int, filling: int = 0) -> torch.Tensor:
    """Filled on the right, where a causal model never looks."""
    import torch

    return torch.tensor([[*row, *[filling] * (width - len(row))] for row in rows])
