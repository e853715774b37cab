"""Shortens a prompt and keeps its format. It drops old turns first, then the start of texts, but no special token.

An image always stays, with its turn, since the answer may be about it.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, pairwise

from indexed_data.readers.records import BadRow
from trainer_core.data.examples.framed import Framed, parts_of, template_of
from trainer_core.data.examples.messages import Chat, Completion, Message
from trainer_core.model.images import MARK

Side = Chat | Completion
_INSTRUCTIONS = ("system", "developer")
_TEXTS = ("content", "reasoning_content")
_MOST_CHARACTERS_IN_A_TOKEN = 64
_FEWEST_CHARACTERS = 16
"""A question is truncated to no fewer characters than this before the system message is truncated too."""


class PromptTooLong(BadRow):
    pass


def shortened(sides: Sequence[Side], limit: int, fits: Callable[[Side], bool], markers: re.Pattern[str]) -> list[Side]:
    """Shortens the sides' shared prompt alike. `markers` finds a chat's special tokens in a plain-text prompt."""
    first, most = sides[0], limit * _MOST_CHARACTERS_IN_A_TOKEN

    def longest(change: Callable[[Side, int], Side], sizes: range) -> list[Side] | None:
        place = bisect_left(sizes, True, key=lambda size: not all(fits(change(side, size)) for side in sides))
        return [change(side, sizes[place - 1]) for side in sides] if place else None

    if isinstance(first, Completion):
        prompt = _with_markers_apart(first.prompt, markers)

        def with_text_cut(side: Side, size: int) -> Side:
            assert isinstance(side, Completion)
            return replace(side, prompt=_last_characters(prompt, size))

        found = longest(with_text_cut, range(1, min(most, len(prompt)) + 1))
    else:
        length = min(side.first_trained for side in sides if isinstance(side, Chat))
        needed, others = _turns(first.messages[:length])

        def with_turns(side: Side, count: int) -> Side:
            assert isinstance(side, Chat)
            kept = sorted([*needed, *(number for turn in others[:count] for number in turn)])
            messages = [*(side.messages[number] for number in kept), *side.messages[length:]]
            return replace(side, messages=messages, trains=[False] * len(kept) + side.trains[length:])

        def with_texts_cut(side: Side, size: int, spared: Sequence[str] = ()) -> Side:
            chat = with_turns(side, 0)
            assert isinstance(chat, Chat)
            prompt = [one if one["role"] in spared else _cut(one, size) for one in chat.messages[: len(needed)]]
            return replace(chat, messages=[*prompt, *chat.messages[len(needed) :]])

        sizes = (len(first.messages[number].get(key, "")) for number in needed for key in _TEXTS)
        stop = min(most, max(sizes, default=0)) + 1
        found = (
            longest(with_turns, range(min(len(others), limit + 1)))
            or longest(lambda side, size: with_texts_cut(side, size, _INSTRUCTIONS), range(_FEWEST_CHARACTERS, stop))
            or longest(with_texts_cut, range(1, stop))
        )
    if found is None:
        raise PromptTooLong(f"its template, tools and images take more than the {limit} tokens that a prompt may have.")
    return found


def each_turn(chat: Chat) -> list[Chat]:
    """Returns one chat for each turn that carries loss, ending with that turn."""
    trained = [number for number, trains in enumerate(chat.trains) if trains]
    return [
        replace(
            chat,
            messages=chat.messages[: number + 1],
            trains=[False] * number + [True],
            prefill=chat.prefill if number == trained[0] else "",
        )
        for number in trained
    ]


def _turns(prompt: Sequence[Message]) -> tuple[list[int], list[range]]:
    """Returns the messages that must stay, and the turns that may go, newest first. Calls stay with their results."""
    roles = [message["role"] for message in prompt]
    opening = next((number for number, role in enumerate(roles) if role not in _INSTRUCTIONS), len(roles))
    asks = [number for number, role in enumerate(roles) if role == "user"] or [opening]
    calls = [number for number in range(asks[-1], len(roles)) if "tool_calls" in prompt[number]] or [len(roles)]
    needed = [*range(opening), *range(asks[-1], calls[0]), *range(calls[-1], len(roles))]
    others = [range(*ends) for starts in (sorted({opening, *asks}), calls) for ends in pairwise(starts)]
    shown = [turn for turn in others if any(MARK.search(prompt[number]["content"]) for number in turn)]
    return sorted(chain(needed, *shown)), [turn for turn in others[::-1] if turn not in shown]


def _cut(message: Message, size: int) -> Message:
    return message | {
        key: _last_characters(_with_markers_apart(message[key], MARK), size) for key in _TEXTS if key in message
    }


def _last_characters(text: str, size: int) -> str:
    parts = parts_of(text)
    parts[1::2] = [part[-size:] for part in parts[1::2]]
    return Framed(parts, template_of(text))


def _with_markers_apart(prompt: str, markers: re.Pattern[str]) -> str:
    """Protects the special tokens of a prompt that a chat template has already rendered."""
    parts = parts_of(prompt)
    made = parts[:1]
    for text, frame in zip(parts[1::2], parts[2::2], strict=True):
        made += [*markers.split(text), frame]
    return Framed(made, template_of(prompt))
