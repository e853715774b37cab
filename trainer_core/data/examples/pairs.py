"""The format, batches and loss of preference pairs: a prompt with a chosen answer and a rejected one."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from indexed_data.errors import DataError
from indexed_data.readers.records import BadRow
from trainer_core.data.examples.columns import SWITCHES
from trainer_core.data.examples.encoder import Encoder
from trainer_core.data.examples.fields import CHATS, PROMPTS, Fields, is_messages
from trainer_core.data.examples.fitting import Fitted, Fitter
from trainer_core.data.examples.framed import after, followed_by
from trainer_core.data.examples.messages import Chat, Completion
from trainer_core.data.examples.packing import padded, sequence_batch
from trainer_core.data.examples.row_format import Example, Parsed, RowFormat
from trainer_core.data.examples.settings import Settings
from trainer_core.data.examples.task import RowFormatTask
from trainer_core.data.examples.tokens import Tokens
from trainer_core.errors import UserError
from trainer_core.model.labels import Batch, count_labels
from trainer_core.model.prompt_format import BARE, CHAT, PLACEHOLDER, stored_format
from trainer_core.plugins.task import BatchSize, Output, Question
from trainer_core.run.migrations import migrate_reward_settings

if TYPE_CHECKING:
    import torch

_SIDES = ("chosen", "rejected")


@dataclass(frozen=True)
class PairFormat(RowFormat):
    """The row format of preference pairs. An example's `target` is `p_chosen`."""

    fields = ("prompt", "context", "chosen", "rejected", "p_chosen", "messages", "system", "tools", "images")
    unit = "pairs"
    uses_workers = True

    is_encoder_decoder: bool = False
    scores_last_token: bool = False
    unscored_end: int | None = None
    """A token to strip from the end of each side, because transformers will treat it as padding when it scores."""

    @property
    def needs_chat_template(self) -> bool:  # type: ignore[override]
        return not self.is_encoder_decoder

    def read(self, row: Fields) -> Parsed:
        if "chosen" not in row or "rejected" not in row:
            raise row.lacks("`prompt`, `chosen` and `rejected`", "{chosen: COLUMN, rejected: COLUMN}")
        return Parsed(_whole_chats(row) or _answers(row), _chance_of(row.get("p_chosen", "")))

    def encode(self, parsed: Parsed, fitter: Fitter, notes: set[str]) -> list[Fitted]:
        if self.is_encoder_decoder:
            return [fitter.for_encoder_decoder(parsed.texts)]
        sides, is_cut = fitter.together(parsed.texts, notes)
        return [Fitted(tuple(map(self._scored, sides)), is_cut)]

    def show(self, examples: Sequence[Example]) -> dict[str, Any]:
        p_chosen = examples[0].target
        return {"p_chosen": p_chosen, "caption": f"chosen, then rejected, with p_chosen {p_chosen:g}"}

    def _scored(self, side: Tokens) -> Tokens:
        kept = np.flatnonzero(side.ids != self.unscored_end)
        return side.part(slice(kept[-1] + 1)) if len(kept) else side


def _answers(row: Fields) -> list[Any]:
    key = row.first_of(*CHATS) if "messages" in row.named or not row.first_of(*PROMPTS) else None
    if not key and row.lacks_prompt:
        _take_prompt_from_sides(row)
    prompt = row.messages(key)[0] if key else row.prompt()
    if isinstance(prompt, str) and any(is_messages(row[side]) for side in _SIDES):
        prompt = row.as_turns(prompt)
    return [row.answer(prompt, side, may_prefill=not key) for side in _SIDES]


def _whole_chats(row: Fields) -> list[Chat] | None:
    """Reads pairs whose two sides are complete chats. The turns that they share are the prompt."""
    if not (is_messages(row["chosen"]) and is_messages(row["rejected"])):
        return None
    read = [row.messages(side) for side in _SIDES]
    if all(turns[0]["role"] == "assistant" for turns, _ in read):
        return None
    shared = 0
    while shared < min(len(turns) for turns, _ in read) - 1 and read[0][0][shared] == read[1][0][shared]:
        shared += 1
    if not shared or any(turns[shared]["role"] != "assistant" for turns, _ in read):
        raise BadRow("`chosen` and `rejected` do not answer the same turns. Fix or remove the row.")
    return [row.chat(turns, [False] * shared + trained[shared:]) for turns, trained in read]


def _take_prompt_from_sides(row: Fields) -> None:
    """Takes the common prefix of two texts, up to its last complete word, as their prompt. HH-RLHF needs this."""
    if not all(isinstance(row[side], str) for side in _SIDES):
        return
    shared = os.path.commonprefix([row["chosen"][:-1], row["rejected"][:-1]])  # noqa: RUF071
    words = re.match(r".*\S(?=\s)", shared, re.S)
    if prompt := words[0] if words else shared:
        row.update(prompt=prompt, chosen=row["chosen"][len(prompt) :], rejected=row["rejected"][len(prompt) :])


def _chance_of(value: Any) -> float:
    try:
        if 0 <= (chance := float(1 if value == "" else value)) <= 1:
            return chance
    except (TypeError, ValueError):
        pass
    raise BadRow(f"`p_chosen` is {value!r}. Give a number from 0 to 1, as in 0.8.")


class PairTask(RowFormatTask):
    """The base class for tasks that train on preference pairs. A subclass adds `loss`, and each pair has weight 1.

    In a batch, `input_ids` has all the chosen sides followed by all the rejected ones, with their `lengths`. `p_chosen`
    has each pair's probability that the chosen side is better. For a decoder, the batch also has `labels`, for
    `row_losses`. For an encoder-decoder, it has `prompt_ids` and `prompt_lengths` instead.
    """

    Format = PairFormat
    scores_sequences: ClassVar[bool] = False
    """Set this if the model gives each side one score, as a sequence classifier does. Encoder-decoders need it."""

    @property
    def row_format(self) -> PairFormat:
        """The format of the pairs. With `scores_sequences`, it strips trailing pad tokens, as transformers does."""
        if not self.scores_sequences:
            return PairFormat()
        if self._is_encoder_decoder:
            return PairFormat(is_encoder_decoder=True)
        return PairFormat(unscored_end=self.skipped_padding())

    @property
    def _is_encoder_decoder(self) -> bool:
        return self.scores_sequences and self.config.is_encoder_decoder

    def collate(self, rows: Sequence[Any]) -> Batch:
        """Builds a batch with all the chosen sides, followed by all the rejected ones."""
        pairs = [pair for (pair,) in rows]
        images = self.image_inputs(pair.sequences[index].as_list() for index in (0, 1) for pair in pairs)
        return {**pair_batch(pairs, self._is_encoder_decoder, self.width_for), **images}

    def full_row(self) -> Any:
        """Returns a dummy pair of full length, for `trainer plan`."""
        length = self.recipe.data.seq_len
        side = Tokens.after(length // 2 if self._is_encoder_decoder else 1, [0] * length)
        return [Example((side, side))]

    def measure(self, batch: Batch) -> BatchSize:
        """Returns the batch's size. Its weight is the number of pairs."""
        pairs, tokens = len(batch["p_chosen"]), int(batch["lengths"].sum())
        if "prompt_ids" in batch:
            return BatchSize(pairs, tokens + int(batch["prompt_lengths"].sum()), tokens)
        return BatchSize(pairs, tokens, count_labels(batch))

    def questions(self, split: str, most: int) -> Sequence[Question]:
        """Returns held-out prompts for `eval.generate`, each with its preferred answer as the expected one."""
        return super().questions(split, most) if self.scores_sequences else self._last_answers(split, most)


def pair_batch(pairs: Sequence[Example], is_encoder_decoder: bool, width_for: Callable[[int], int] = int) -> Batch:
    """Builds a batch with all the chosen sides, followed by all the rejected ones."""
    import torch

    sides = [pair.sequences[index] for index in (0, 1) for pair in pairs]
    batch = {"p_chosen": torch.tensor([pair.target for pair in pairs])}
    if not is_encoder_decoder:
        return batch | sequence_batch([[side] for side in sides], width_for)
    answers = [side.ids[side.prompt_length :].tolist() for side in sides]
    prompts = [side.ids[: side.prompt_length].tolist() for side in sides[: len(pairs)]]
    for ids, lengths, rows in (("input_ids", "lengths", answers), ("prompt_ids", "prompt_lengths", prompts)):
        batch |= {ids: padded(rows, width_for(max(map(len, rows)))), lengths: torch.tensor(list(map(len, rows)))}
    return batch


class PairReader:
    """Encodes pairs with a trained reward model's tokenizer, format and limits. It ignores columns such as `train`."""

    def __init__(self, folder: Path, stored: Mapping[str, Any]) -> None:
        values, options, self._check_row = migrate_reward_settings(stored)
        settings, trained = Settings(**values), stored_format(folder)
        if trained is not None and trained.is_chat:
            template = settings.prompt_template or CHAT
            settings = replace(settings, prompt_template=template, template_args=dict(trained.template_args))
        elif trained is not None and trained.prompt_template != BARE:
            settings = replace(settings, prompt_template=trained.prompt_template)
        self._format, self._as_text = PairFormat(**options), trained is not None and not trained.is_chat
        self._encoder = Encoder(self._format, settings, folder)
        self._named = {name.partition(".")[0] for name in PLACEHOLDER.findall(settings.prompt_template or "")}

    def __call__(self, rows: Sequence[Mapping[str, Any]], columns: Mapping[str, Any] | None = None) -> Batch:
        """Returns the rows as a batch. `columns` has extra values for a prompt template that names them."""
        further = {name: value for name, value in (columns or {}).items() if name in self._named}
        return self.collate([self.encode(row, further) for row in rows])

    def collate(self, pairs: Sequence[Example]) -> Batch:
        return pair_batch(pairs, self._format.is_encoder_decoder)

    def encode(self, row: Mapping[str, Any], further: Mapping[str, Any] | None = None) -> Example:
        self._check_row(row)
        row = {name: value for name, value in {**(further or {}), **row}.items() if name not in SWITCHES}
        encoder, settings = self._encoder, self._encoder.settings
        try:
            fields = Fields(row, settings, encoder.fitter.marker.has_chat_template, set())
            parsed, _ = encoder.parse(fields)
            if self._as_text and isinstance(parsed.texts[0], Chat):
                chats, _ = encoder.parse(Fields(row, replace(settings, prompt_template=CHAT), True, set()))
                parsed = parsed._replace(texts=[_as_text(chat, fields) for chat in chats.texts])
            [fitted] = self._format.encode(parsed, encoder.fitter, set())
        except (BadRow, DataError) as fault:
            raise UserError(str(fault)) from None
        encoder.fitter.needed.clear()
        if not all(side.in_answer.any() for side in fitted.sequences):
            raise UserError(f"the prompt leaves no room for an answer in {settings.seq_len} tokens; shorten it")
        return Example(fitted.sequences, parsed.target)


def pair_reader(folder: Path, settings: Mapping[str, Any]) -> Callable[..., Batch]:
    """Returns a function that turns rows with `prompt`, `chosen` and `rejected` into a batch for a reward model.

    `folder` is the trained model's folder, and `settings` is the content of its `reward.json`, without `version`.
    """
    return PairReader(folder, settings)


def _as_text(chat: Chat, row: Fields) -> Completion:
    """Converts a chat to plain text, for a model that was not trained on chats."""
    if chat.tools or any("tool_calls" in message for message in chat.messages):
        raise BadRow("it has tools, and the model was trained on no chats.")
    prompt, first = "", chat.first_trained
    for message in chat.messages[:first]:
        text = message["content"]
        if message["role"] == "assistant":
            prompt = followed_by(prompt, text)
        else:
            prompt = after(prompt, row.in_template(text) if message["role"] == "user" else text)
    return Completion(prompt, "\n\n".join(message["content"] for message in chat.messages[first:]))


def preference_loss(scores: torch.Tensor, p_chosen: torch.Tensor) -> Output:
    """Returns the Bradley-Terry loss, summed over the pairs, with the accuracy, margin and rewards as metrics.

    `scores` has the scores of all the chosen sides, followed by those of the rejected ones. `p_chosen` has each pair's
    probability that the chosen side is better. A tie in the scores or in the label counts as half correct.
    """
    from torch.nn import functional

    chosen, rejected = scores.float().chunk(2)
    margin = chosen - rejected
    loss = -(p_chosen * functional.logsigmoid(margin) + (1 - p_chosen) * functional.logsigmoid(-margin))
    ahead = margin.detach() * (p_chosen - 0.5).sign()
    metrics = {
        "accuracy": (ahead.sign() + 1) / 2,
        "margin": ahead,
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }
    return Output(loss.sum(), {name: values.detach().sum() for name, values in metrics.items()})
