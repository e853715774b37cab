"""Turns text and chats into token ids, and marks the tokens that carry loss."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from indexed_data.errors import DataError
from indexed_data.readers.records import BadRow
from trainer_core.data.examples.chat_template import ChatTemplate, shared_length
from trainer_core.data.examples.messages import Chat, Completion
from trainer_core.data.examples.served import Text, left_out, served_texts
from trainer_core.data.examples.tokens import Tokens
from trainer_core.model.images import MARK, Image, read_mark
from trainer_core.model.mistral_tokenizer import MistralTokenizer, native_file
from trainer_core.model.processor import Processor
from trainer_core.model.tokenizer import start_token


class Marker(ABC):
    """Tokenises text and chats for one kind of tokenizer, and marks the tokens that carry loss."""

    start: list[int]
    """The start token, if the tokenizer uses one."""
    end: int
    unknown: int = -1
    """The token for text that the tokenizer does not know, if it has one that serves for nothing else."""
    has_chat_template: bool
    stops: set[int]
    """The tokens at which generation must stop, as found in the chats so far."""
    added_ends: frozenset[int] = frozenset()
    """The stop tokens that we add to the end of a chat, because the template does not."""

    markers = re.compile("(?!)")
    """Finds the chat template's special tokens in a text, each with the role that follows it, as one group."""

    @cached_property
    def all_stops(self) -> set[int]:
        """The stop tokens, including the chat template's even if the data has no chats."""
        return self.stops

    @cached_property
    @abstractmethod
    def vocabulary(self) -> int:
        """One more than the largest id."""

    @abstractmethod
    def plain(self, text: str) -> list[int]: ...

    @abstractmethod
    def chat(self, chat: Chat) -> Tokens:
        """Tokenises a chat exactly as the template renders it, even if the template omits parts of it."""

    @abstractmethod
    def served(self, chat: Chat, notes: set[str], as_prompted: bool = False) -> list[Tokens]:
        """Tokenises a chat so that every turn that carries loss is complete. See `served_texts` for `as_prompted`."""

    def prompt(self, chat: Chat) -> list[int]:
        """Returns the tokens that an inference server would give the model to generate the last turn."""
        marked = self.served(chat, set())[-1]
        return [*marked.ids[: marked.prompt_length].tolist(), *(self.plain(chat.prefill) if chat.prefill else ())]

    def segments(self, texts: Sequence[str], most: int | None) -> list[list[int]]:
        """Tokenises a text or a pair for a classifier, in `most` tokens. Returns the ids of each token type."""
        return [[*self.start, *(token for text in texts for token in self.plain(text))][:most]]

    def unknown_in(self, text: str) -> str:
        """Returns the first part of a text that the tokenizer has no token for, or an empty string."""
        return ""

    def text_prompt(self, prompt: str) -> list[int]:
        """Tokenises a text prompt. A trailing space is left to the response, if the tokenizer would join the two."""
        marked = self.completion(Completion(prompt, "a" if prompt.endswith(" ") else ""))
        return list(marked.ids[: marked.prompt_length].tolist())

    def completion(self, completion: Completion) -> Tokens:
        # Tokenise both as one text, as the model sees them. A token that spans the boundary belongs to the response.
        ids = self.plain(completion.prompt + completion.response)
        prompt_length = shared_length(self.plain(completion.prompt), ids)
        if completion.prompt.endswith(" ") and completion.response:
            # Even where this response leaves the last space a token of its own, since a server will not send it.
            prompt_length = shared_length(self.plain(completion.prompt + "a"), ids[:prompt_length])
        start = [] if ids[:1] == self.start else self.start
        end = [] if ids[prompt_length:][-1:] == [self.end] else [self.end]
        return Tokens.after(max(1, len(start) + prompt_length), start + ids + end)


def open_marker(folder: Path, processor: Processor | None = None) -> Marker:
    if (file := native_file(folder)) is not None:
        return MistralMarker(MistralTokenizer(file))
    from transformers import AutoTokenizer

    return TransformersMarker(AutoTokenizer.from_pretrained(folder, trust_remote_code=False), processor)


class TransformersMarker(Marker):
    def __init__(self, tokenizer: Any, processor: Processor | None = None) -> None:
        self.tokenizer, self._processor = tokenizer, processor
        self.start, self.has_chat_template = start_token(tokenizer), bool(tokenizer.chat_template)
        self.stops = {tokenizer.eos_token_id} - {None}
        if tokenizer.unk_token_id not in (None, tokenizer.eos_token_id):
            self.unknown = tokenizer.unk_token_id
        self._templates = lru_cache(maxsize=64)(self._template)
        source, ends = str(tokenizer.chat_template), (tokenizer.bos_token, tokenizer.eos_token)
        added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip())
        used = {tokenizer.eos_token, *(one for one in added if one in source or one in ends)} - {None}
        longest_first = "|".join(map(re.escape, sorted(used, key=len, reverse=True))) or "(?!)"
        self.markers = re.compile(rf"((?:{longest_first})(?:\w{{0,12}}\n+)?)")

    @cached_property
    def end(self) -> int:  # type: ignore[override]
        """Only a model that writes text needs one, and BERT's tokenizer has none."""
        if self.tokenizer.eos_token_id is None:
            raise DataError("The tokenizer has no end token. Set eos_token in its tokenizer_config.json.")
        return int(self.tokenizer.eos_token_id)

    def segments(self, texts: Sequence[str], most: int | None) -> list[list[int]]:
        options = {"truncation": most is not None, "max_length": most, "return_token_type_ids": True}
        made = self.tokenizer(*texts, **options, verbose=False)
        if most and len(made["input_ids"]) > (limit := self.tokenizer.model_max_length):
            raise DataError(f"The model reads {limit} tokens at most, and a row has more. Set data.seq_len to {limit}.")
        second = next((at for at, kind in enumerate(made["token_type_ids"]) if at and kind), None)
        return [made["input_ids"]] if second is None else [made["input_ids"][:second], made["input_ids"][second:]]

    @cached_property
    def all_stops(self) -> set[int]:
        with suppress(DataError):  # ids need no template
            self._templates("{}")
        return self.stops

    @cached_property
    def vocabulary(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1

    def plain(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def unknown_in(self, text: str) -> str:
        if self.unknown < 0 or not self.tokenizer.is_fast:
            return ""
        made = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        pairs = zip(made["input_ids"], made["offset_mapping"], strict=True)
        lost = (text[slice(*span)].strip() for token, span in pairs if token == self.unknown)
        return next((part for part in lost if part != self.tokenizer.unk_token), "")

    def template(self, arguments: Mapping[str, Any]) -> ChatTemplate:
        return self._templates(json.dumps(arguments, default=str))

    def chat(self, chat: Chat) -> Tokens:
        return self._tokenised(self.template(chat.arguments).marked(chat))

    def served(self, chat: Chat, notes: set[str], as_prompted: bool = False) -> list[Tokens]:
        template = self.template(chat.arguments)
        return list(map(self._tokenised, served_texts(template, chat, notes, as_prompted)))

    def prompt(self, chat: Chat) -> list[int]:
        template = self.template(chat.arguments)
        answered = replace(chat, messages=[*chat.messages[:-1], {"role": "assistant", "content": "?"}])
        template.marked(answered)  # it refuses what the template would leave out
        return self.prompt_ids(
            template.prefilled(chat) if chat.prefill else template.prompt_for(chat, len(chat.messages) - 1)
        )

    def prompt_ids(self, text: str) -> list[int]:
        """Tokenises a rendered chat, which may have the marks of images."""
        return self._tokenised((text, [])).as_list() if MARK.search(text) else self.plain(text)

    def image_token(self) -> str:
        if self._processor is None:
            raise BadRow("the text has the noncharacters U+FDD0 and U+FDD1. Remove them.")
        return self._processor.placeholder

    def _tokenised(self, marked: Text) -> Tokens:
        (text, spans), images = self._with_image_tokens(marked)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, stops = np.array(encoded["offset_mapping"]).T
        in_answer = np.zeros(len(starts), bool)
        for start, stop in spans:
            in_answer |= (stops > start) & (starts < stop)
        in_answer[0] = False
        own = (np.flatnonzero((stops > image.start) & (starts < image.stop)) for image in images)
        placed = (image._replace(start=int(at[0]), stop=int(at[-1]) + 1) for image, at in zip(images, own, strict=True))
        return Tokens(np.array(encoded["input_ids"], np.int32), in_answer, tuple(placed))

    def _with_image_tokens(self, marked: Text) -> tuple[Text, list[Image]]:
        """Replaces each mark with the processor's text for its image. The images' ranges are those of characters."""
        (text, spans), images = marked, list[Image]()
        while self._processor and (mark := MARK.search(text, images[-1].stop if images else 0)):
            digest, size = read_mark(mark[0])
            try:
                written = self._processor.text_for(size)
            except ValueError as error:
                raise BadRow(f"{error}. Crop or pad the image.") from None
            text, more = text[: mark.start()] + written + text[mark.end() :], len(written) - len(mark[0])
            spans = [(start + more, stop + more) if start >= mark.end() else (start, stop) for start, stop in spans]
            images.append(Image(mark.start(), mark.start() + len(written), digest))
        return (text, spans), images

    def _template(self, arguments: str) -> ChatTemplate:
        if not self.has_chat_template:
            raise DataError(
                "The rows are chats, or data.prompt_template is `chat`, but the tokenizer has no chat template. "
                "Set model.chat_template to `plain`, to a .jinja file, or to a model that has one."
            )
        self.stops.add(self.end)
        if not self.tokenizer.is_fast:
            raise DataError("Chats need a tokenizer that reports character offsets. Use one with a tokenizer.json.")
        template = ChatTemplate(self.tokenizer, json.loads(arguments), self.image_token)
        self.stops.update(self.tokenizer.convert_tokens_to_ids(list(template.stops)))
        ends = [end.strip() for end in template.added_ends.values()]
        self.added_ends |= frozenset(self.tokenizer.convert_tokens_to_ids(ends))
        return template


class MistralMarker(Marker):
    """Mistral's formats are not text: mistral-common places their control tokens itself."""

    has_chat_template = True

    def __init__(self, tokenizer: MistralTokenizer) -> None:
        self._chats, self._text = tokenizer.native, tokenizer.native.instruct_tokenizer.tokenizer
        self.start, self.end = [self._text.bos_id], self._text.eos_id
        self.stops = {self.end}

    @cached_property
    def vocabulary(self) -> int:
        return int(self._text.n_words)

    def plain(self, text: str) -> list[int]:
        return list(self._text.encode(text, bos=False, eos=False))

    def chat(self, chat: Chat) -> Tokens:
        ids = self._encode(chat)
        turns = [pair for pair in zip(chat.messages, chat.trains, strict=True) if pair[0]["role"] == "assistant"]
        stops = [place + 1 for place, token in enumerate(ids) if token == self.end]
        if len(stops) != len(turns):
            raise BadRow(
                "this Mistral tokenizer joins or leaves out some of the assistant's messages. "
                "Join those that follow each other, and use a tokenizer of version 3 or later for tool calls."
            )
        in_answer = np.zeros(len(ids), bool)
        for (message, trains), after, stop in zip(turns, [0, *stops], stops, strict=False):
            if trains:
                in_answer[self._turn_start(ids, after, stop, message["content"]) : stop] = True
        return Tokens(np.array(ids, np.int32), in_answer)

    def served(self, chat: Chat, notes: set[str], as_prompted: bool = False) -> list[Tokens]:
        if chat.arguments:
            raise BadRow(
                f"this Mistral tokenizer has no chat template to pass `{next(iter(chat.arguments))}` to. Remove it."
            )
        marked = self.chat(chat)
        written = self._text.decode([token for token in marked.ids.tolist() if not self._text.is_special(token)])
        for number, turn in enumerate(chat.messages):
            if chat.trains[number] and (part := next(left_out(turn, written), None)):
                raise BadRow(f"this Mistral tokenizer leaves out {part} of message {number + 1}. Remove it.")
        return [marked]

    def _turn_start(self, ids: list[int], after: int, stop: int, content: str) -> int:
        if self._text.version.value == "v1":  # it has no control tokens
            own = self.plain(content)
            starts = [stop - 1 - len(own)] if ids[stop - 1 - len(own) : stop - 1] == own else []
        else:
            closers = {self._text.get_special_token(name) for name in ("[/INST]", "[/TOOL_RESULTS]")}
            starts = [place + 1 for place in range(after, stop) if ids[place] in closers]
        if not starts:
            raise BadRow("an assistant message follows no user message or tool result. Fix or remove the row.")
        return starts[-1]

    def _encode(self, chat: Chat) -> list[int]:
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        messages = [m | {"content": m["content"] or None} if "tool_calls" in m else m for m in chat.messages]
        try:
            request = ChatCompletionRequest.from_openai(messages, tools=chat.tools)
            return list(self._chats.encode_chat_completion(request).tokens)
        except Exception as error:  # it raises its own errors, pydantic's and assertions
            raise BadRow(f"mistral-common refuses this chat ({' '.join(str(error).split())}). Fix the row.") from None
