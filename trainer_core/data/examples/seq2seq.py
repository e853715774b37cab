"""The format and batches of examples for an encoder-decoder. The encoder reads the prompt, the decoder the answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from indexed_data.errors import DataError
from indexed_data.readers.records import BadRow
from trainer_core.data.examples.fields import TEXT_FIELDS, Fields
from trainer_core.data.examples.fitting import Fitted, Fitter
from trainer_core.data.examples.huge import WINDOW
from trainer_core.data.examples.markers import Marker, TransformersMarker
from trainer_core.data.examples.messages import Chat
from trainer_core.data.examples.packing import padded
from trainer_core.data.examples.row_format import Parsed, RowFormat
from trainer_core.data.examples.shortening import Side, each_turn
from trainer_core.data.examples.tokens import Tokens
from trainer_core.model.labels import NO_LABEL

if TYPE_CHECKING:
    import torch


class Seq2SeqFormat(RowFormat):
    """An example is one sequence: the encoder's tokens, and then the decoder's, which carry the loss."""

    fields = tuple(name for name in TEXT_FIELDS if name not in ("text", "tools"))
    uses_workers = True
    needs_chat_template = False

    def read(self, row: Fields) -> Parsed:
        if isinstance(made := row.example(), str):
            raise row.lacks("a `prompt` for the encoder and a `response`", "{prompt: COLUMN, response: COLUMN}")
        return Parsed([made])

    def encode(self, parsed: Parsed, fitter: Fitter, notes: set[str]) -> list[Fitted]:
        [side] = parsed.texts
        if not isinstance(side, Chat) and not side.prompt.strip():
            raise BadRow("the prompt is empty, so the encoder has nothing to read. Write it, or remove the row.")
        sides: Sequence[Side] = each_turn(side) if isinstance(side, Chat) else [side]
        answers = [(one.messages[-1]["content"] if isinstance(one, Chat) else one.response)[:WINDOW] for one in sides]
        if unknown := next(filter(None, map(fitter.marker.unknown_in, answers)), None):
            cause = f"the answer has {unknown[0]!r}, which the tokenizer has no token for, so the model cannot write it"
            raise BadRow(f"{cause}. Replace it, as data.transform can, or use a model such as BART.")
        if any(_loses_layout(answer, fitter.marker) for answer in answers):
            notes.add("with an answer whose line breaks or indents the tokenizer turns into single spaces")
        return [fitter.note_unknown(fitter.for_encoder_decoder([one]), notes) for one in sides]


def _loses_layout(text: str, marker: Marker) -> bool:
    flat = " ".join(text.split())
    return flat != text.strip() and marker.plain(flat) == marker.plain(text.strip())


def check_special_tokens(marker: Marker) -> None:
    """Refuses a tokenizer that puts other tokens around a text than a start and an end token."""
    if not isinstance(marker, TransformersMarker):
        return
    for theirs in (marker.tokenizer("a"), marker.tokenizer(text_target="a")):
        if added := set(theirs["input_ids"]) - {*marker.start, *marker.plain("a"), marker.end}:
            token = marker.tokenizer.convert_ids_to_tokens(min(added))
            raise DataError(
                f"This tokenizer adds {token} to each text, as those with language codes do, and that is not "
                "supported. Use a model such as T5, mT5 or BART."
            )


def seq2seq_batch(examples: Sequence[Tokens], start: int, width_for: Callable[[int], int]) -> dict[str, torch.Tensor]:
    """Builds a batch for `next_token_loss`, in which `input_ids` are the decoder's and `prompt_ids` the encoder's."""
    import torch

    from trainer_core.model.losses.next_token import with_places

    prompts = [one.ids[: one.prompt_length].tolist() for one in examples]
    answers = [one.ids[one.prompt_length :].tolist() for one in examples]
    width = width_for(max(map(len, answers)))
    batch = {
        "input_ids": padded([[start, *answer[:-1]] for answer in answers], width),
        "labels": padded(answers, width, NO_LABEL),
        "lengths": torch.tensor(list(map(len, answers))),
        "prompt_ids": padded(prompts, width_for(max(map(len, prompts)))),
        "prompt_lengths": torch.tensor(list(map(len, prompts))),
    }
    return with_places(batch)
