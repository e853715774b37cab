"""The base class for tasks whose rows are prompts, and whose answers the model generates."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from indexed_data.readers.records import BadRow
from trainer_core.data.examples.columns import MEDIA, as_switch, is_empty
from trainer_core.data.examples.dialogue import Dialogues
from trainer_core.data.examples.fields import CHATS, PROMPT_ORDER, Fields
from trainer_core.data.examples.fitting import Fitted, Fitter
from trainer_core.data.examples.framed import Framed, unframed
from trainer_core.data.examples.images import as_tags, without_image_data
from trainer_core.data.examples.keys import as_json_value, turns_of
from trainer_core.data.examples.messages import Chat, Completion, Message, decoded
from trainer_core.data.examples.packing import padded
from trainer_core.data.examples.row_format import Example, Parsed, RowFormat
from trainer_core.data.examples.splits import in_turn
from trainer_core.data.examples.task import RowFormatTask
from trainer_core.data.examples.tokens import Tokens
from trainer_core.errors import Problem, blaming
from trainer_core.model.labels import NO_LABEL, Batch, count_labels
from trainer_core.plugins.rollout import Sampling
from trainer_core.plugins.task import BatchSize, Question

if TYPE_CHECKING:
    from trainer_core.model.vocabulary import Vocabulary

_ENDS_BY_OPENING = re.compile(r"<(think|answer|reasoning)>\s*\Z")


@dataclass(frozen=True)
class PromptOnlyFormat(RowFormat):
    """The row format of prompts without answers.

    An example's `extra` is a JSON list: the prompt as text or messages, the row's columns and, if the prompt is in a
    text template, its text without the template. The prompt of a dialogue has its template arguments last.
    """

    fields = ("prompt", "instruction", "input", "messages", "system", "tools", "images")
    unit = "prompts"
    uses_workers = True
    keeps_columns = True

    row_check: str | None = None
    """The `module:function` that takes a row's columns, and returns why the task cannot use the row, or None."""
    row_check_version: str = ""
    """A cache key for `row_check`. Change it whenever that function's results may change."""
    tools: str | None = None
    """If the prompts start dialogues, the JSON list of the tools that they offer. Every prompt is then a chat."""

    def read(self, row: Fields) -> Parsed:
        prompt = _prompt_of(row, as_chat=self.tools is not None)
        if media := [name for name in MEDIA if not is_empty(dict.get(row, name)) and not row.uses_images_of(name)]:
            raise BadRow(f"the row has `{media[0]}`, and {row.why_no_media}. Remove it, as data.transform can.")
        if self.row_check and (fault := resolve_name(self.row_check)(row.source)):
            raise BadRow(fault)
        extra: list[Any] = [prompt, without_image_data(row.source) if row.has_images else dict(row.source)]
        if isinstance(prompt, Chat):
            prefilled = [prompt.messages[-1] | {"content": prompt.prefill}] if prompt.prefill else []
            extra[0] = [one | {"content": as_tags(one["content"])} for one in prompt.messages[:-1]] + prefilled
            if self.tools is not None:
                prompt = _with_tools(prompt, json.loads(self.tools), row)
                extra += [None, dict(prompt.arguments)]
        elif isinstance(prompt, Framed):
            extra.append(unframed(prompt))
        try:
            text = json.dumps(extra, default=as_json_value)
        except (TypeError, ValueError) as error:
            raise BadRow(f"the row cannot be kept as JSON ({error}). Change it, as data.transform can.") from None
        return Parsed([Completion(prompt, "") if isinstance(prompt, str) else prompt], extra=text)

    def identity(self, parsed: Parsed, row: Fields) -> tuple[Any, Any]:
        """Identifies a row by its prompt and expected answer, or by all of its columns if it has no such answer."""
        prompt = turns_of(parsed.texts[0])[:-1]
        expected = {name: row.source[name] for name in ("answer", "solution") if name in row.source}
        columns = without_image_data(row.source) if row.has_images else dict(row.source)
        return [prompt, expected or columns], prompt

    def encode(self, parsed: Parsed, fitter: Fitter, notes: set[str]) -> list[Fitted]:
        return [fitter.prompt(parsed.texts[0])]

    def why_dropped(self, sequences: Sequence[Tokens]) -> None:
        """Keeps every example, because a prompt needs no labels."""

    def show(self, examples: Sequence[Example]) -> dict[str, Any]:
        return {"columns": json.loads(examples[0].extra)[1]}


def _with_tools(prompt: Chat, tools: list[Any], row: Fields) -> Chat:
    if prompt.prefill:
        raise BadRow("the prompt ends with the start of an answer, which an episode cannot continue. Remove that turn.")
    if prompt.tools:
        row.notes.add("with `tools` of their own, which the recipe's tools replace")
    return replace(prompt, tools=tools or None)


def _prompt_of(row: Fields, as_chat: bool) -> Chat | str:
    """Returns the row's prompt. A chat gets a placeholder as its final answer."""
    key = row.first_of(*CHATS) if "messages" in row.named or not row.first_of(*PROMPT_ORDER) else None
    if not key and row.lacks_prompt:
        raise row.lacks("`prompt` or `messages`", "{prompt: COLUMN}")
    prompt = row.messages(key)[0] if key else row.prompt()
    row.notes.clear()  # no key of a message goes unused, since the task is given them all
    if isinstance(prompt, str):
        if not row.in_template(prompt).strip():
            raise BadRow("the prompt is empty. Write it, or remove the row.")
        if not row.must_chat and not as_chat:
            return row.as_text(prompt)
        prompt = row.as_turns(prompt)
    if len(prompt) > 1 and _is_prefill(row, key, prompt[-1]):
        row.notes.add("whose last turn the model continues")
        prefill = prompt[-1]["content"]
        turns = [*prompt[:-1], prompt[-1] | {"content": f"{prefill}?"}]
        return replace(row.chat(turns, [False] * (len(prompt) - 1) + [True]), prefill=prefill)
    while prompt and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
        row.notes.add("without the last answer, which the model writes anew")
    if not prompt:
        raise BadRow("the chat has nothing to answer. Put a user message first, or remove the row.")
    return row.chat([*prompt, {"role": "assistant", "content": "?"}], [False] * len(prompt) + [True])


def _is_prefill(row: Fields, chat_key: str | None, last: Message) -> bool:
    """Returns whether the last message starts the answer, rather than being a finished one that gives it away.

    `chat_key` is the row's column that holds a complete chat, if the prompt came from one.
    """
    if last["role"] != "assistant" or "tool_calls" in last or not last["content"].strip():
        return False
    given = decoded(row[chat_key or next(key for key in PROMPT_ORDER if isinstance(row.get(key), list))], "it")
    if (stated := given[-1].get("prefix")) is not None:
        return bool(as_switch(stated))
    if _ENDS_BY_OPENING.search(last["content"]):
        return True
    solutions = (str(row[name]).strip() for name in ("solution", "answer") if name in row)
    return row.takes_prefill and not chat_key and last["content"].strip() not in solutions


def expected_answer(columns: Mapping[str, Any]) -> str | None:
    """Returns a row's expected answer as text: the column `answer`, or else `solution`, or None if both are empty."""
    return _as_text(columns.get("answer")) or _as_text(columns.get("solution")) or None


def _as_text(value: Any) -> str:
    """Converts a value to text. Tables give an empty cell as NaN, and some datasets give their answers in a list."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(value) if str(value).strip() else ""


@dataclass(frozen=True)
class Prompt:
    """A prompt for the model to answer, as `PromptTask.prompt_of` returns it."""

    ids: list[int]
    """The token ids that the model reads, including those of the template. `images_of` gives their images."""
    given: str | list[dict[str, Any]]
    """The prompt as text, or as a list of chat messages."""
    columns: dict[str, Any]
    """All the columns of the prompt's row."""
    place: str
    """The file and line that the prompt came from, for messages."""
    unframed: str | None = None
    """The prompt's text without `data.prompt_template` around it. None for a chat, or if it is in no template."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """The row's own arguments for the chat template, if the prompt starts a dialogue."""

    @property
    def solution(self) -> str | None:
        """The expected answer: the column `answer`, or else `solution`, or None if both are empty."""
        return expected_answer(self.columns)


class PromptTask(RowFormatTask):
    """The base class for tasks whose rows are prompts, and whose answers the model generates, as in GRPO.

    A subclass sets `sampling`, and adds `roll_out`, `collate` and `loss`. `roll_out` reads each row with `prompt_of`,
    and `collate` can use `batch_of`.
    """

    Format = PromptOnlyFormat
    rolls_out = True
    sampling: Sampling
    """How answers are generated. Set it in `__init__`, because the checks and the data read its `max_new_tokens`."""

    @property
    def new_tokens(self) -> int:  # type: ignore[override]
        """The tokens of `data.seq_len` that are reserved for the answer, which is `sampling.max_new_tokens`."""
        return self.sampling.max_new_tokens

    def check(self) -> Iterator[Problem]:
        """Also reports keys that apply only to given answers, and a `data.seq_len` with no room for a prompt."""
        yield from (problem for problem in super().check() if problem.key != "data.train_on_prompt")
        data, most = self.recipe.data, self.sampling.max_new_tokens
        unused = {
            "pack": data.pack is True,
            "train_on_prompt": data.train_on_prompt,
            "max_answer_len": data.max_answer_len,
        }
        for key in (key for key, is_set in unused.items() if is_set):
            yield Problem(
                f"the task {self.recipe.task} generates its answers, and does not use it; remove it", f"data.{key}"
            )
        if data.seq_len < most + 2:
            fix = f"raise it, or lower tasks.{self.recipe.task}.max_new_tokens"
            yield Problem(f"{data.seq_len} leaves no room for a prompt before {most} new tokens; {fix}", "data.seq_len")

    @cached_property
    def columns(self) -> list[str]:
        """The sorted names of all the columns that occur in any row."""
        return sorted({name for parts in self._splits.values() for part in parts for name in part.store.unused})

    def prompt_of(self, row: Any) -> Prompt:
        """Returns the prompt in one of the rows that `roll_out` receives."""
        (example,) = row
        given, columns, *rest = json.loads(example.extra)
        return Prompt(example.sequences[0].as_list(), given, columns, example.place, *rest)

    def text_of(self, ids: Sequence[int]) -> str:
        """Decodes ids without start, end and padding tokens. Other special tokens, such as `<think>`, are kept."""
        return self.vocabulary.text_of(ids)

    @property
    def vocabulary(self) -> Vocabulary:
        """The token ids that the tokenizer has. A padded output layer may have more."""
        from trainer_core.model.vocabulary import vocabulary_of

        assert self.tokenizer is not None
        return vocabulary_of(self.tokenizer, self.model_processor)

    def dialogues(self, tools: list[Any], response_template: Mapping[str, Any] | None, key: str) -> Dialogues:
        """Returns what continues this task's prompts over several turns. Its `row_format` must have the same `tools`.

        `tools` are JSON schemas. `response_template` replaces the tokenizer's own, by which transformers reads tool
        calls. If calls cannot be read, the error names the recipe key `key`.
        """
        with blaming("model.chat_template"):
            marker = self.encoder.fitter.marker
            Dialogues(marker, self.recipe.data.template_args, [], None)
        with blaming(key):
            return Dialogues(marker, self.recipe.data.template_args, tools, response_template)

    def batch_of(
        self, pairs: Sequence[tuple[Sequence[int], Sequence[int]]], given: Sequence[Collection[int]] = ()
    ) -> Batch:
        """Builds a batch from the token ids of prompts and their answers.

        The batch has `input_ids` and `labels`, as `token_losses` expects, and `lengths`. Only the answers carry loss.
        `given` may list for each answer the places of tokens that carry none, such as those of a tool's result.
        """
        import torch

        from trainer_core.model.losses.next_token import with_places

        ids = [[*prompt, *answer[:-1]] for prompt, answer in pairs]
        labels = [[*[NO_LABEL] * (len(prompt) - 1), *answer] for prompt, answer in pairs]
        for row, (prompt, _), places in zip(labels, pairs, given, strict=False):
            for place in places:
                row[len(prompt) - 1 + place] = NO_LABEL
        vocabulary = self.vocabulary  # an inference server may have sampled ids outside it
        labels = [[token if token in vocabulary else NO_LABEL for token in row] for row in labels]
        width = self.width_for(max(map(len, ids)))
        batch = with_places({"input_ids": padded(ids, width), "labels": padded(labels, width, NO_LABEL)})
        batch |= self.image_inputs(prompt for prompt, _ in pairs)
        return batch | {"lengths": torch.tensor([len(row) + 1 for row in ids])}

    def measure(self, batch: Batch) -> BatchSize:
        """Returns the batch's size. Its weight is the number of answer tokens."""
        labelled = count_labels(batch)
        return BatchSize(labelled, int(batch["lengths"].sum()), labelled)

    def show(self, row: Any) -> Mapping[str, Any]:
        """Returns a prompt's token ids and its row's columns, for `trainer batch`."""
        return {name: value for name, value in super().show(row).items() if name != "position_ids"}

    def full_row(self) -> Any:
        """Returns a dummy prompt of the greatest allowed length, for `trainer plan`."""
        length = self.encoder.settings.max_prompt_len or 1
        return [Example((Tokens.after(length, [0] * length),), extra=json.dumps(["", {}]))]

    def questions(self, split: str, most: int) -> Sequence[Question]:
        """Returns the held-out prompts that have an expected answer, for `eval.generate`."""
        prompts = (self.prompt_of([store[number]]) for store, number in in_turn(self._splits[split], most))
        marker = self.encoder.fitter.marker
        return [Question(one.ids, marker.plain(one.solution)) for one in prompts if one.solution is not None]
