"""The base class for tasks whose rows are chats, prompts with responses, or plain texts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar

from indexed_data.errors import DataError
from indexed_data.readers.records import BadRow
from trainer_core.data.examples.columns import is_empty
from trainer_core.data.examples.fields import CHATS, DOCUMENTS, RESPONSES, TEXT_FIELDS, Fields
from trainer_core.data.examples.fitting import Fitted, Fitter
from trainer_core.data.examples.row_format import Example, Parsed, RowFormat
from trainer_core.data.examples.seq2seq import Seq2SeqFormat, check_special_tokens, seq2seq_batch
from trainer_core.data.examples.sources import RowReader
from trainer_core.data.examples.task import RowFormatTask
from trainer_core.data.examples.tokenised import TOKEN_FIELDS, read_tokenised
from trainer_core.data.examples.tokens import Tokens
from trainer_core.errors import Problem, UserError, blaming
from trainer_core.model.families import decoder_start, separates
from trainer_core.model.labels import Batch
from trainer_core.plugins.datasets import Datasets
from trainer_core.plugins.task import Question

if TYPE_CHECKING:
    from torch import nn


class ExampleFormat(RowFormat):
    fields = (*TEXT_FIELDS, *TOKEN_FIELDS, "images")
    uses_workers = True

    def read(self, row: Fields) -> Parsed:
        if not _is_tokenised(row):
            return Parsed([row.example()])
        if row.template:
            row.notes.add("given as ids, and so without the prompt template")
        return Parsed([read_tokenised(row, row.notes)])

    def encode(self, parsed: Parsed, fitter: Fitter, notes: set[str]) -> list[Fitted]:
        [text] = parsed.texts
        if not isinstance(text, str):
            return fitter.single(text, notes)
        if text.strip():
            return fitter.pieces(text)
        notes.add("dropped as empty")
        return []


def _is_tokenised(row: Fields) -> bool:
    """Prefers a row's token ids to its text, as TRL does, unless the recipe names the text or uses the ids itself."""
    if "input_ids" in row.named:
        return True
    if "input_ids" not in row or not row.named.isdisjoint(TEXT_FIELDS):
        return False
    is_for_training = "input_ids" not in row.read and not is_empty(dict.get(row, "input_ids"))
    return is_for_training or not row.first_of(*CHATS, *RESPONSES, *DOCUMENTS)


class ExampleTask(RowFormatTask):
    """The base class for tasks that train on chats, prompts with responses, or plain texts, as `sft` does.

    A subclass adds `loss`. Examples are packed as `data.pack` says. A batch has `input_ids` and `labels`, as
    `next_token_loss` expects, and its weight is the number of label tokens.
    """

    Format = ExampleFormat
    counts_tokens = True
    takes_encoder_decoders: ClassVar[bool] = False
    """Whether the model may be an encoder-decoder such as T5. A batch then also has `prompt_ids` and `prompt_lengths`
    for the encoder, which `next_token_loss`, `row_losses` and `token_losses` pass on."""

    @property
    def _is_seq2seq(self) -> bool:
        return self.takes_encoder_decoders and self.config.is_encoder_decoder

    @property
    def row_format(self) -> RowFormat:
        """The instance of `Format`, or else the format for an encoder-decoder."""
        return Seq2SeqFormat() if self._is_seq2seq else super().row_format

    def model(self) -> nn.Module:
        """Constructs a causal language model, or an encoder-decoder if the task takes one."""
        from trainer_core.model.config import seq2seq_model

        return seq2seq_model(self.config) if self._is_seq2seq else super().model()

    @property
    def packs(self) -> bool:  # type: ignore[override]
        """Whether examples are packed. With `data.pack: auto`, they are if the model can keep them apart."""
        pack = self.recipe.data.pack
        return separates(self.config) if pack == "auto" else pack

    def datasets(self) -> Datasets:
        """Opens the data, after checking that the model and any frozen models support the chosen packing."""
        if self._is_seq2seq:
            self._check_seq2seq()
        if self.packs and not separates(self.config):
            raise UserError(Problem(f"{self._why_not_packed}; set it to false, or remove it", "data.pack"))
        for companion in self.companions().values():
            companion.check_rows(self.recipe, "data.pack" if self.packs else None)
        if self.recipe.data.pack == "auto" and not self.packs:
            self.length_of = lambda row: len(row[0].sequences[0].ids)
        return super().datasets()

    def _check_seq2seq(self) -> None:
        if self.recipe.data.train_on_prompt:
            raise UserError(
                Problem("an encoder reads the prompt, and predicts none of it; remove it", "data.train_on_prompt")
            )
        with blaming("model.tokenizer"):
            check_special_tokens(self.encoder.fitter.marker)

    def unused_beside_text(self) -> set[str]:
        """Returns the other columns of each training source whose first row is plain text that no field names."""
        data, names = self.recipe.data, set[str]()
        for corpus in (one for one in data.corpora("data.train").values() if not data.fields_of(one)):
            with suppress(UserError, DataError, BadRow, StopIteration):  # `datasets` reports it
                (first, _), _ = next(RowReader(corpus, data).rows(lambda _: None, lambda: None))
                if isinstance((row := Fields(first, self.encoder.settings, True, set())).example(), str):
                    names |= row.keys() - row.read
        return names

    def notices(self) -> Iterator[str]:
        """Also tells the user if `data.pack: auto` turned packing off for this model."""
        yield from super().notices()
        if self.length_of is not None:
            yield f"{self._why_not_packed}, so each row is one example, and a step's rows are batched by length"

    @property
    def _why_not_packed(self) -> str:
        if self._is_seq2seq:
            return f"{self.config.model_type} is an encoder-decoder, whose examples cannot share a row"
        return f"{self.config.model_type}, with this attention, is not known to keep a row's examples apart"

    def collate(self, rows: Sequence[Any]) -> Batch:
        """Builds a padded batch. If any row holds several examples, `position_ids` restart at each example."""
        if self._is_seq2seq and (start := decoder_start(self.config)) is not None:
            return seq2seq_batch([example.sequences[0] for (example,) in rows], start, self.width_for)
        return self.sequence_batch([[example.sequences[0] for example in row] for row in rows])

    def full_row(self) -> Any:
        """Returns a dummy example of full length, for `trainer plan`."""
        length = self.recipe.data.seq_len
        if self._is_seq2seq:
            prompt = min(self.recipe.data.max_prompt_len or length, length)
            answer = min(self.recipe.data.max_answer_len or length, length)
            return [Example((Tokens.after(prompt, [0] * (prompt + answer)),))]
        return [Example((Tokens.after(1, [0] * length),))]

    def questions(self, split: str, most: int) -> Sequence[Question]:
        """Returns the last answer of each held-out example with its prompt, for `eval.generate`."""
        return self._last_answers(split, most)
