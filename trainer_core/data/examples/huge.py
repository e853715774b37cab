"""Handles rows of megabytes. A tokenizer needs about 300 bytes for each token, so it gets such a row in pieces."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trainer_core.data.examples.markers import Marker
from trainer_core.data.examples.messages import Chat, Completion

WINDOW = 2**16
"""A row of up to this many characters is tokenised in one call."""
_MARGIN = 256
"""An upper bound on the tokens, or characters, that can change next to a place where a text is split."""
_WORD_END = re.compile(r"\S(?= \S)")
_REASONING_END = "</think>"


def size_of(value: Any) -> int:
    """Returns roughly how many characters a JSON value has."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    if isinstance(value, list) and value:
        return len(value) if isinstance(value[0], int) else sum(map(size_of, value))
    return 1


def beginning(example: Chat | Completion, marker: Marker, tokens: int) -> tuple[Chat | Completion, float]:
    """Returns a prefix of the example with more than `tokens` tokens, and the ratio of the full length to its own."""
    if (size := size_of(vars(example))) <= WINDOW:
        return example, 1.0

    def head(value: Any) -> Any:
        if isinstance(value, str):  # a template may drop what comes before the end of the reasoning
            return "".join(head_of(part, marker, tokens) for part in value.partition(_REASONING_END))
        if isinstance(value, Mapping):
            return {key: head(inner) for key, inner in value.items()}
        return list(map(head, value)) if isinstance(value, list) else value

    made: Chat | Completion
    if isinstance(example, Completion):
        made = Completion(head(example.prompt), head(example.response))
    else:
        messages, seen, answers_past = [], 0, 0
        for message in map(head, example.messages):
            messages.append(message)
            answers_past += seen > tokens + _MARGIN and message["role"] == "assistant"
            if answers_past == 2:  # templates format the last turns differently
                break
            seen += 1 + len(marker.plain(message["content"].split(_REASONING_END, 1)[-1]))
        trains, tools, prefill = example.trains[: len(messages)], head(example.tools), head(example.prefill)
        made = replace(example, messages=messages, trains=trains, tools=tools, prefill=prefill)
    return made, size / size_of(vars(made))


def head_of(text: str, marker: Marker, tokens: int) -> str:
    size = max(WINDOW // 4, 2 * tokens)
    while size < len(text) and len(marker.plain(text[:size])) <= tokens + _MARGIN:
        size *= 2
    return text[:size]


def document_ids(text: str, marker: Marker) -> np.ndarray:
    """Returns all of a text's tokens, with one start token and one end token."""
    ids = np.concatenate([np.array(part, np.int32) for part in _in_parts(text, marker)])
    start = [] if ids[:1].tolist() == marker.start else marker.start
    end = [] if ids[-1:].tolist() == [marker.end] else [marker.end]
    return np.concatenate([np.array(start, np.int32), ids, np.array(end, np.int32)])


def _in_parts(text: str, marker: Marker) -> Iterator[list[int]]:
    done = 0
    while done < len(text):
        # Include some preceding text, since many tokenizers add a space before their input.
        before, stop = text[max(0, done - _MARGIN) : done], _joint(text, done + WINDOW, marker)
        yield marker.plain(before + text[done:stop])[len(marker.plain(before)) :]
        done = stop


def _joint(text: str, least: int, marker: Marker) -> int:
    """Returns a position from `least` on that no token spans, between words if possible."""
    word = _WORD_END.search(text, least, least + WINDOW)
    for place in range(word.end() if word else least, len(text)):
        alone = marker.plain(text[place - _MARGIN : place])
        if marker.plain(text[place - _MARGIN : place + _MARGIN])[: len(alone)] == alone:
            return place
    return len(text)
