"""Rows of megabytes. A tokenizer takes some 300 bytes for each token, so it is never given all of such a row."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trainer_core.data.examples.messages import Chat, Completion
from trainer_core.data.examples.tokens import Marker

WINDOW = 2**16
"""In characters. A shorter row is tokenised whole."""
_MARGIN = 256
"""More tokens, or characters, than a cut can change beside it."""
_WORD_END = re.compile(r"\S(?= \S)")
_REASONING_END = "</think>"


def size_of(value: Any) -> int:
    """About the characters in some JSON."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    if isinstance(value, list) and value:
        return len(value) if isinstance(value[0], int) else sum(map(size_of, value))
    return 1


def beginning(example: Chat | Completion, marker: Marker, tokens: int) -> tuple[Chat | Completion, float]:
    """A part of it that starts with the same `tokens` and has more; and how many times as long the whole is."""
    if (size := size_of(vars(example))) <= WINDOW:
        return example, 1.0

    def head(value: Any) -> Any:
        if isinstance(value, str):  # a template may drop what comes before the end of the reasoning
            return "".join(_head(part, marker, tokens) for part in value.partition(_REASONING_END))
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
            if answers_past == 2:  # templates write the last turns otherwise
                break
            seen += 1 + len(marker.plain(message["content"].split(_REASONING_END, 1)[-1]))
        trains, tools, prefill = example.trains[: len(messages)], head(example.tools), head(example.prefill)
        made = replace(example, messages=messages, trains=trains, tools=tools, prefill=prefill)
    return made, size / size_of(vars(made))


def _head(text: str, marker: Marker, tokens: int) -> str:
    size = max(WINDOW // 4, 2 * tokens)
    while size < len(text) and len(marker.plain(text[:size])) <= tokens + _MARGIN:
        size *= 2
    return text[:size]


def document_ids(text: str, marker: Marker) -> np.ndarray:
    """All of a text's tokens, with one start token and one end token."""
    ids = np.concatenate([np.array(part, np.int32) for part in _in_parts(text, marker)])
    start = [] if ids[:1].tolist() == marker.start else marker.start
    end = [] if ids[-1:].tolist() == [marker.end] else [marker.end]
    return np.concatenate([np.array(start, np.int32), ids, np.array(end, np.int32)])


def _in_parts(text: str, marker: Marker) -> Iterator[list[int]]:
    done = 0
    while done < len(text):
        # After some of the text before it, since many tokenizers put a space before what they are given.
        before, stop = text[max(0, done - _MARGIN) : done], _joint(text, done + WINDOW, marker)
        yield marker.plain(before + text[done:stop])[len(marker.plain(before)) :]
        done = stop


def _joint(text: str, least: int, marker: Marker) -> int:
    """A place that no token spans, between words where there are any."""
    word = _WORD_END.search(text, least, least + WINDOW)
    for place in range(word.end() if word else least, len(text)):
        alone = marker.plain(text[place - _MARGIN : place])
        if marker.plain(text[place - _MARGIN : place + _MARGIN])[: len(alone)] == alone:
            return place
    return len(text)
