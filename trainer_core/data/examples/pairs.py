"""What reward and DPO training share: batches of pairs, and the loss of preferring one side."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from indexed_data.errors import DataError
from indexed_data.readers.records import BadRow
from trainer_core.data.examples.layouts import PAIR_FIELDS
from trainer_core.data.examples.task import ExampleRows, next_labels, padded
from trainer_core.errors import UserError
from trainer_core.model.labels import NO_LABEL, Batch, count_labels
from trainer_core.model.prompt_format import BARE, CHAT, PLACEHOLDER, stored_format
from trainer_core.plugins.task import BatchSize, Output, Question
from trainer_core.run.migrations import migrate_reward_settings

if TYPE_CHECKING:
    import torch

    from trainer_core.data.examples.encoder import Example, Kind, Settings


class PairTask(ExampleRows):
    """A batch has every chosen side and then every rejected one in `input_ids`, with `lengths`, and `p_chosen`.
    A decoder's has `labels` too, for `row_losses`; an encoder-decoder's has `prompt_ids` and `prompt_lengths`."""

    fields = PAIR_FIELDS
    scores_sequences: ClassVar[bool] = False
    """Whether the model gives each side one score, as transformers' sequence classifiers and encoder-decoders can."""

    @property
    def kind(self) -> Kind:
        return "encoder-decoder pair" if self.scores_sequences and self.config.is_encoder_decoder else "pair"

    @property
    def settings(self) -> Settings:
        """transformers scores the last token that is not its config's padding, and so must we."""
        from trainer_core.model.config import published_config

        settings, model = super().settings, self.recipe.model
        if not self.scores_sequences or self.kind != "pair":
            return settings
        if model.lora is not None:  # peft takes the base's config, which we cannot change
            published = published_config(model)
            return replace(settings, unscored_end=(published.get("text_config") or published).get("pad_token_id"))
        padding = getattr(self.config.get_text_config(), "pad_token_id", None)
        return replace(settings, unscored_end=None if self.tokenizer and padding == self.tokenizer.eos_id else padding)

    def collate(self, rows: Sequence[Any]) -> Batch:
        return pair_batch([pair for (pair,) in rows], self.kind, self.width_for)

    def measure(self, batch: Batch) -> BatchSize:
        pairs, tokens = len(batch["p_chosen"]), int(batch["lengths"].sum())
        if "prompt_ids" in batch:
            return BatchSize(pairs, tokens + int(batch["prompt_lengths"].sum()), tokens)
        return BatchSize(pairs, tokens, count_labels(batch))

    def questions(self, split: str, most: int) -> Sequence[Question]:
        """The preferred answer is the expected one."""
        from trainer_core.data.examples.answers import questions_of

        return super().questions(split, most) if self.scores_sequences else questions_of(self, split, most)


def pair_batch(pairs: Sequence[Example], kind: Kind, width_for: Callable[[int], int] = int) -> Batch:
    """Every chosen side, then every rejected one."""
    import torch

    from trainer_core.model.losses.next_token import with_places

    def filled(rows: Sequence[Sequence[int]], filling: int = 0) -> torch.Tensor:
        return padded(rows, width_for(max(map(len, rows))), filling)

    sides = [pair.sides[index] for index in (0, 1) for pair in pairs]
    batch = {"p_chosen": torch.tensor([pair.p_chosen for pair in pairs])}
    if kind == "pair":
        ids = [side.ids.tolist() for side in sides]
        batch |= with_places({"labels": filled([next_labels(side) for side in sides], NO_LABEL)})
    else:
        ids = [side.ids[side.prompt_length :].tolist() for side in sides]
        prompts = [side.ids[: side.prompt_length].tolist() for side in sides[: len(pairs)]]
        batch |= {"prompt_ids": filled(prompts), "prompt_lengths": torch.tensor(list(map(len, prompts)))}
    return batch | {"input_ids": filled(ids), "lengths": torch.tensor(list(map(len, ids)))}


def pair_encoder(folder: Path, stored: Mapping[str, Any]) -> Callable[..., Example]:
    """From a row to a pair, by a finished model's tokenizer, format and limits. A second argument has further columns,
    for a template that names them."""
    from trainer_core.data.examples.encoder import Encoder, Settings

    values, check_row = migrate_reward_settings(stored)
    settings, trained = Settings(**values), stored_format(folder)
    if trained is not None and trained.is_chat:
        template = settings.prompt_template or CHAT
        settings = replace(settings, prompt_template=template, template_args=dict(trained.template_args))
    elif trained is not None and trained.prompt_template != BARE:
        settings = replace(settings, prompt_template=trained.prompt_template)
    encoder, as_text = Encoder(settings, folder), trained is not None and not trained.is_chat
    named = {name.partition(".")[0] for name in PLACEHOLDER.findall(settings.prompt_template or "")}

    def encode(row: Mapping[str, Any], columns: Mapping[str, Any] | None = None) -> Example:
        further = {name: value for name, value in (columns or {}).items() if name in named}
        check_row(row)
        try:
            pair = encoder.pair({**further, **row}, as_text)
        except (BadRow, DataError) as fault:
            raise UserError(str(fault)) from None
        if not all(side.in_answer.any() for side in pair.sides):
            raise UserError(f"the prompt leaves no room for an answer in {settings.seq_len} tokens; cut it")
        return pair

    return encode


def pair_reader(folder: Path, settings: Mapping[str, Any]) -> Callable[..., Batch]:
    """As `pair_encoder`, from rows to a batch."""
    encode = pair_encoder(folder, settings)

    def read(rows: Sequence[Mapping[str, Any]], columns: Mapping[str, Any] | None = None) -> Batch:
        return pair_batch([encode(row, columns) for row in rows], settings["kind"])

    return read


def preference_loss(scores: torch.Tensor, p_chosen: torch.Tensor) -> Output:
    """Bradley and Terry's. A tie, in the scores or in the label, counts as half right."""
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
