"""Tokenises parsed rows, and truncates them to the recipe's length limits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from indexed_data.readers.records import BadRow
from trainer_core.data.examples.chat_template import shared_length
from trainer_core.data.examples.framed import Framed, parts_of
from trainer_core.data.examples.huge import WINDOW, beginning, document_ids, head_of
from trainer_core.data.examples.markers import Marker
from trainer_core.data.examples.messages import Chat, Completion, as_lines
from trainer_core.data.examples.settings import Settings
from trainer_core.data.examples.shortening import Side, each_turn, shortened
from trainer_core.data.examples.tokens import Tokens


class Fitted(NamedTuple):
    """One tokenised example that fits the recipe's length limits. `RowFormat.encode` returns a list of these."""

    sequences: tuple[Tokens, ...]
    """The example's token sequences, such as the chosen and the rejected side of a pair."""
    is_cut: bool
    """Whether anything was truncated. With `data.too_long: drop`, such an example is dropped."""


class Fitter:
    """Tokenises texts and chats within the recipe's length limits. `RowFormat.encode` receives one.

    Its methods add to `notes`, which the run's summary counts. If a prompt cannot be made short enough, they raise an
    error that drops the row, so do not catch it.
    """

    def __init__(self, settings: Settings, marker: Marker, scores_last_token: bool) -> None:
        self._settings, self.marker, self._scores_last_token = settings, marker, scores_last_token
        self.last_tokens: set[int] = set()
        """The tokens that have ended an answer so far."""
        self.needed: list[int] = []
        """The `seq_len` that each sequence needs to avoid truncation, or the full length of a prompt without an answer.
        For a very long row it is an estimate."""

    def single(self, example: Side | Tokens, notes: set[str], is_cut: bool = False) -> list[Fitted]:
        """Tokenises one chat or one prompt with its answer. A chat may be split into an example for each turn."""
        if isinstance(example, Tokens):
            return [self._fitted([self._as_given(example, notes)], [1.0], False)]
        made, scale = self._marked(example, notes)
        if not any(map(self._is_to_shorten, made)):
            return [self._fitted([whole], [scale], is_cut) for whole in made]
        if isinstance(example, Chat) and len(made) > 1:
            return [one for turn in each_turn(example) for one in self.single(turn, notes, is_cut)]
        return self.single(self._shortened([example])[0], notes, True)

    def together(self, texts: Sequence[Side | str], notes: set[str], is_cut: bool = False) -> Fitted:
        """Returns one example with a sequence for each text. Answers must share a prompt, which is truncated alike."""
        sides = [Completion("", text) if isinstance(text, str) else text for text in texts]
        each, scales = zip(*(self._marked(side, notes) for side in sides), strict=True)
        made = [marked for own in each for marked in own]
        if len(made) > len(sides):
            raise BadRow(
                "the chat template formats an answer's earlier turns differently from its last. Keep one turn."
            )
        if any(map(self._is_to_shorten, made)):
            return self.together(self._shortened(sides), notes, True)
        if self._scores_last_token:
            made = [side.part(slice(-1)) if side.ids[-1] in self.marker.added_ends else side for side in made]
        # An answer's first token may absorb the prompt's last space. All answers must be scored from the same position.
        shared = min(side.prompt_length for side in made)
        for side in made:
            if side.in_answer.any():
                side.in_answer[shared : side.prompt_length] = True
        return self._fitted(made, scales, is_cut)

    def prompt(self, example: Side) -> Fitted:
        """Tokenises only the prompt of a chat or completion, for the model to generate an answer to."""
        limit = self._settings.max_prompt_len
        ids, scale = self._prompt_ids(example)
        self.last_tokens |= {self.marker.end} if isinstance(example, Completion) else self.marker.stops
        self.needed.append(round(len(ids) * scale))
        kept = ids
        if limit is not None and len(ids) > limit and self._settings.too_long != "drop":
            [short] = shortened(
                [example], limit, lambda one: len(self._prompt_ids(one)[0]) <= limit, self.marker.markers
            )
            kept = self._prompt_ids(short)[0]
        fitted = self._limited(Tokens.after(len(kept), kept)).part(slice(self._settings.seq_len))
        return Fitted((fitted,), len(fitted.ids) < len(ids))

    def pieces(self, text: str) -> list[Fitted]:
        """Splits a plain text into examples of up to `seq_len` tokens. They overlap by one, so each is predicted
        once."""
        if len(text) > WINDOW:
            ids = document_ids(text, self.marker)
        else:
            ids = self.marker.completion(Completion("", text)).ids
        self.last_tokens.add(self.marker.end)
        self.needed.append(0)
        size = self._settings.seq_len
        starts = range(0, len(ids) - 1, size - 1)
        return [Fitted((Tokens.after(1, ids[at : at + size].tolist()),), False) for at in starts]

    def for_classifier(self, texts: Sequence[str]) -> Fitted:
        """Tokenises a text, or a pair of texts, with the special tokens and the truncation of the tokenizer's own call.

        There is a sequence for each token type, and no token carries loss.
        """
        seq_len = self._settings.seq_len
        heads = [head_of(text, self.marker, seq_len) for text in texts]
        segments = self.marker.segments(heads, seq_len)
        if not (length := sum(map(len, segments))):
            raise BadRow("the tokenizer finds no token in the text. Fix or remove the row.")
        if length == seq_len:
            length = sum(map(len, self.marker.segments(heads, None)))
        self.needed.append(round(length * sum(map(len, texts)) / sum(map(len, heads))))
        return Fitted(tuple(Tokens.after(len(ids), ids) for ids in segments), length > seq_len)

    def note_unknown(self, fitted: Fitted, notes: set[str]) -> Fitted:
        """Returns the example, after noting for the summary if the tokenizer has no token for some of its text."""
        if any(self.marker.unknown in one.ids for one in fitted.sequences):
            notes.add("with characters that the tokenizer reads as unknown")
        return fitted

    def _beginning(self, example: Side) -> tuple[Side, float]:
        return beginning(example, self.marker, max(self._settings.seq_len, self._settings.max_prompt_len or 0))

    def _with_arguments(self, chat: Chat) -> Chat:
        return replace(chat, arguments=self._settings.template_args | dict(chat.arguments))

    def _prompt_ids(self, whole: Side) -> tuple[list[int], float]:
        marker, (example, scale) = self.marker, self._beginning(whole)
        if isinstance(example, Chat):
            return marker.prompt(self._with_arguments(example)), scale
        if parts_of(example.prompt)[-1]:  # a trailing space is kept if it is the row's, and not the template's
            return marker.text_prompt(example.prompt), scale
        ids = marker.plain(example.prompt)
        return ids if ids[:1] == marker.start else marker.start + ids, scale

    def _as_given(self, example: Tokens, notes: set[str]) -> Tokens:
        ids, vocabulary = example.ids, self.marker.vocabulary
        if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
            raise BadRow(
                f"`input_ids` holds {outside[0]}, and the tokenizer's ids go from 0 to {vocabulary - 1}. "
                "Tokenise the row with the model's tokenizer, or name yours in model.tokenizer."
            )
        # Other tools' labels may go on past a turn's end token, to the line break after it.
        stops = self.marker.all_stops.intersection(ids[example.in_answer].tolist())
        self.last_tokens |= stops
        if example.in_answer.any() and not stops:
            notes.add("with no end token among the labels")
        return Tokens(ids.astype(np.int32), example.in_answer)

    def _marked(self, whole: Side, notes: set[str]) -> tuple[list[Tokens], float]:
        """Tokenises a row, or the beginning of a very long one. Also returns the ratio of the full length to that."""
        marker, (example, scale) = self.marker, self._beginning(whole)
        if isinstance(example, Completion):
            made = [marker.completion(example)]
        else:
            chat = self._with_arguments(example)
            # A reward model reads finished chats, and a prefill takes the place of a prompt's end.
            as_prompted = not self._scores_last_token and not chat.prefill
            made = marker.served(chat, notes, as_prompted)
            if chat.prefill and any(chat.trains):
                given = marker.prompt(each_turn(chat)[0])
                made[0].in_answer[: shared_length(given, made[0].ids.tolist())] = False
        for marked in made:
            self.last_tokens.update(marked.ids[marked.in_answer > np.r_[marked.in_answer[1:], False]].tolist())
        return made, scale

    def _is_to_shorten(self, marked: Tokens) -> bool:
        """Returns whether the prompt must be shortened. A row that will be dropped is not worth the search."""
        limit = self._settings.max_prompt_len
        return self._settings.too_long != "drop" and limit is not None and marked.prompt_length > limit

    def _shortened(self, sides: Sequence[Side]) -> list[Side]:
        def fits(side: Side) -> bool:
            return not self._is_to_shorten(self._marked(side, set())[0][0])

        return shortened(sides, self._settings.max_prompt_len or 0, fits, self.marker.markers)

    def _fitted(self, wholes: Sequence[Tokens], scales: Sequence[float], is_cut: bool) -> Fitted:
        seq_len, sides = self._settings.seq_len, []
        for whole, scale in zip(wholes, scales, strict=True):
            limited = self._limited(whole)
            goes_on = len(limited.ids) == len(whole.ids) > seq_len
            self.needed.append(round(len(whole.ids) * scale) if goes_on else len(limited.ids))
            sides.append(limited.part(slice(seq_len)))
            is_cut |= len(sides[-1].ids) < len(whole.ids)
        return Fitted(tuple(sides), is_cut)

    def _limited(self, whole: Tokens) -> Tokens:
        """Truncates the end of an answer, and the start of a prompt that is still too long. The start token stays."""
        settings, prompt = self._settings, whole.prompt_length
        if settings.max_answer_len is not None:
            whole = whole.part(slice(prompt + settings.max_answer_len))
        if settings.max_prompt_len is not None and prompt > settings.max_prompt_len:
            kept = int(whole.ids[:1].tolist() == self.marker.start)
            whole = whole.part(np.r_[:kept, prompt - settings.max_prompt_len + kept : len(whole.ids)])
        return whole

    def for_encoder_decoder(self, sides: Sequence[Side]) -> Fitted:
        """Returns, for each side, the encoder's tokens followed by the decoder's.

        The length limits apply to the two parts separately, and each part keeps its end token.
        """
        settings, end = self._settings, [self.marker.end]
        limits = settings.max_prompt_len, settings.max_answer_len
        sizes = [min(limit or settings.seq_len, settings.seq_len) - 1 for limit in limits]
        each, is_cut = [self._apart(side) for side in sides], False
        for parts in each:
            for (ids, scale), limit, size in zip(parts, limits, sizes, strict=True):
                length = round(len(ids) * scale) + 1
                self.needed.append(min(length, limit or length))
                is_cut |= len(ids) > size

        def fits(side: Side) -> bool:
            return len(self._apart(side)[0][0]) <= sizes[0]

        has_form = isinstance(sides[0], Chat) or isinstance(sides[0].prompt, Framed)
        if has_form and is_cut and settings.too_long != "drop" and not fits(sides[0]):
            each = list(map(self._apart, shortened(sides, sizes[0] + 1, fits, self.marker.markers)))
        self.last_tokens.add(self.marker.end)
        made = [(prompt[: sizes[0]] + end, answer[: sizes[1]] + end) for (prompt, _), (answer, _) in each]
        return Fitted(tuple(Tokens.after(len(prompt), prompt + answer) for prompt, answer in made), is_cut)

    def _apart(self, side: Side) -> list[tuple[list[int], float]]:
        """Returns the prompt's tokens and the answer's, without end tokens. Each has its ratio, as in `_marked`."""
        marker = self.marker
        if isinstance(side, Chat):
            first = side.first_trained
            if side.tools or any("tool_calls" in message for message in side.messages):
                raise BadRow("an encoder-decoder has no format for tools. Write them into the text, or use a decoder.")
            if any("reasoning_content" in turn for turn in side.messages):
                raise BadRow("an encoder-decoder has no format for reasoning. Write it into the text, or remove it.")
            answer = "\n".join(message["content"] for message in side.messages[first:])
            side = Completion(as_lines(side.messages[:first]), answer)
        # The text may have its own start and end tokens.
        made = (self._beginning(Completion("", text)) for text in (side.prompt, side.response))
        return [(marker.completion(one).ids[:-1].tolist(), scale) for one, scale in made if isinstance(one, Completion)]
