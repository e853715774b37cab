"""Renders chats so that every turn that carries loss is complete.

Templates drop the reasoning of earlier turns, and some end those turns with a token at which no server stops. Such a
chat becomes one text for each turn, in the context that the turn has at inference.
"""

import json
from collections.abc import Iterator
from dataclasses import replace

from indexed_data.readers.records import BadRow
from trainer_core.data.examples.chat_template import ADVICE, ChatTemplate
from trainer_core.data.examples.messages import REASONING, Chat, Message
from trainer_core.model.images import MARK

Text = tuple[str, list[tuple[int, int]]]
"""A rendered chat, with the character range of each turn that carries loss."""

_OPEN, _CLOSE = "<think>", "</think>"


def served_texts(template: ChatTemplate, chat: Chat, notes: set[str], as_prompted: bool = False) -> list[Text]:
    """Renders a chat. With `as_prompted`, the last turn follows what the template's prompts end with, as `<think>`."""
    turns = [reasoning_apart(message) if template.knows_think_tags else message for message in chat.messages]
    given = replace(chat, messages=[for_template(template, turn) for turn in turns])
    trained = [number for number, trains in enumerate(chat.trains) if trains]
    reasons = any("reasoning_content" in turn for turn in turns)
    text, spans = template.marked(given, from_reasoning=True)
    if any(not _has(text, turn["content"]) for turn, trains in zip(turns, chat.trains, strict=True) if not trains):
        notes.add("with a message that the template changes or leaves out")
    if any(turn.get("name", "") not in text for turn in turns if turn["role"] != "tool"):
        notes.add("with a `name` that the template leaves out")

    def is_right(number: int, start: int, stop: int) -> bool:
        if any(left_out(turns[number], text[start:stop])) or not text.endswith(tuple(template.stops), start, stop):
            return False
        return not reasons or text[:start] == template.prompt_for(given, number)

    if all(is_right(number, *span) for number, span in zip(trained, spans, strict=True)):
        texts = [(text, spans)]
    else:
        if len(trained) > 1:
            notes.add("split by turn, since the template writes earlier turns otherwise")
        texts = [_alone(template, given, number, turns[number]) for number in trained]
    for number, written in zip(trained, (one[slice(*span)] for one, own in texts for span in own), strict=True):
        if sum(written.count(stop) - str(turns[number]).count(stop) for stop in template.stops) > 1:
            raise BadRow(f"the chat template puts a stop token inside message {number + 1}. {ADVICE}")
    if spans and as_prompted and template.prompt_only:
        texts = [_after_prompt(template, given, *one) for one in zip(texts, trained[-len(texts) :], strict=True)]
    if spans and not texts[-1][0].endswith(template.prompt_only, 0, texts[-1][1][-1][0]):
        notes.add(f"whose last turn lacks the {template.prompt_only.strip()} that the template's prompts end with")
    return texts


def _after_prompt(template: ChatTemplate, chat: Chat, marked: Text, number: int) -> Text:
    text, (*earlier, (start, stop)) = marked
    prompt, written = text[:start] + template.prompt_only, text[start:stop]
    if text.endswith(template.prompt_only, 0, start) or _OPEN in written or prompt != template.prompt_for(chat, number):
        return marked
    if prompt.rstrip().endswith(_OPEN) and _CLOSE not in written:
        written = f"\n{_CLOSE}\n\n{written}"
    return prompt + written + text[stop:], [*earlier, (len(prompt), len(prompt) + len(written))]


def left_out(turn: Message, written: str) -> Iterator[str]:
    if not _has(written, turn.get("reasoning_content", "")):
        yield "the reasoning"
    if not _has(written, turn["content"]):
        yield "the text"
    names = [call["function"]["name"] for call in turn.get("tool_calls", ())]
    if any(written.count(name) < names.count(name) for name in names):
        yield "a tool call"


def _alone(template: ChatTemplate, chat: Chat, number: int, turn: Message) -> Text:
    def as_last(message: Message) -> tuple[str, int, int]:
        alone = replace(chat, messages=[*chat.messages[:number], message], trains=[False] * number + [True])
        text, [span] = template.marked(alone, from_reasoning=True)
        return text, *span

    prompt, reasoning = template.prompt_for(chat, number), turn.get("reasoning_content")
    if reasoning and prompt.rstrip().endswith(_CLOSE):
        raise _reasoning_is_off(number)
    text, start, stop = as_last(chat.messages[number])
    written, follows_prompt = text[start:stop], text.endswith(template.prompt_only, 0, start)
    if reasoning and template.knows_think_tags and not (follows_prompt and _has(written, reasoning)):
        # A template such as DeepSeek-R1's was written for inference, and drops all reasoning.
        text, start, stop = as_last({key: value for key, value in turn.items() if key not in REASONING})
        answer = text[start:stop].rpartition(_CLOSE)[2].lstrip()
        opening = "" if prompt.rstrip().endswith(_OPEN) else f"{_OPEN}\n"
        written = f"{opening}{reasoning.strip()}\n{_CLOSE}\n\n{answer}"
    elif reasoning and not follows_prompt and _has(written, reasoning):
        raise _reasoning_is_off(number)
    elif not follows_prompt:
        prompt = text[:start]
    if part := next(left_out(turn, written), None):
        raise BadRow(f"the chat template leaves out {part} of message {number + 1}. Remove it from the row. {ADVICE}")
    return prompt + written, [(len(prompt), len(prompt) + len(written))]


def _reasoning_is_off(number: int) -> BadRow:
    return BadRow(
        f"message {number + 1} has reasoning, and the chat template's prompt leaves no room for any. "
        "Turn it on in data.template_args, as in {enable_thinking: true}, and use the same setting at inference."
    )


def reasoning_apart(message: Message) -> Message:
    """Returns the message with any reasoning at the start of its content moved to `reasoning_content`."""
    if message["role"] != "assistant" or _CLOSE not in message["content"] or "reasoning_content" in message:
        return message
    before, _, answer = message["content"].partition(_CLOSE)
    reasoning = before.strip().removeprefix(_OPEN).strip()
    return message | {"content": answer.lstrip()} | ({"reasoning_content": reasoning} if reasoning else {})


def for_template(template: ChatTemplate, message: Message) -> Message:
    if "reasoning_content" not in message:
        return message
    made = dict(message)
    reasoning = made.pop("reasoning_content")
    if template.reasoning_key is None and template.knows_think_tags and "tool_calls" not in message:
        return made | {"content": f"{_OPEN}\n{reasoning}\n{_CLOSE}\n\n{made['content']}"}
    return made | {template.reasoning_key or "reasoning_content": reasoning}


def _has(text: str, part: str) -> bool:
    """Returns whether `part` is in `text`, allowing for templates that trim text or write it as JSON."""
    if len(pieces := MARK.split(part)) > 1:  # a template writes tokens of its own around an image
        return all(_has(text, piece) for piece in pieces[::2])
    if part.strip() in text:
        return True
    squeezed, forms = "".join(text.split()), (part, json.dumps(part.strip(), ensure_ascii=False)[1:-1])
    return any("".join(form.split()) in squeezed for form in forms)
