"""Opens a recipe's sources of examples, and refuses those that cannot be used."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer_core.data.examples.encoder import Encoder
from trainer_core.data.examples.sources import RowReader
from trainer_core.data.examples.store import Store
from trainer_core.errors import Problem, blaming
from trainer_core.model.location import FOR_MORE_TOKENS
from trainer_core.model.prompt_format import CHAT
from trainer_core.recipe.data import Data
from trainer_core.recipe.schema import Recipe

_MOST_CUT_PERCENT = 5


@dataclass(frozen=True, eq=False)
class Part:
    """The examples of one source that belong to one split."""

    key: str
    name: str
    path: str
    weight: float | None
    store: Store
    examples: np.ndarray
    became_chats: bool = False
    left_out: int = 0
    """How many rows are excluded from training because they equal a held-out row or share its prompt."""

    @property
    def tokens(self) -> int:
        return int(self.store.lengths[self.examples].sum())

    @property
    def selection(self) -> int | str:
        """Identifies `examples`: by their count if they are the source's first ones, and otherwise by a hash."""
        if np.array_equal(self.examples, np.arange(len(self.examples))):
            return len(self.examples)
        return hashlib.sha256(self.examples.astype("<i8").tobytes()).hexdigest()[:32]


def open_sources(recipe: Recipe, encoder: Encoder, with_valid: bool = True) -> list[Part]:
    """Opens each source before it is split. Those of `data.train` come first."""
    data, settings, whole = recipe.data, encoder.settings, []
    for key in ("data.train", "data.valid") if with_valid else ("data.train",):
        corpora = data.corpora(key)
        for own_key, corpus in corpora.items():
            own = encoder.with_settings(
                fields=settings.fields if corpus.own_fields is None else corpus.own_fields,
                prompt_template=corpus.prompt_template or settings.prompt_template,
                among_others=len(data.corpora("data.train")) > 1 and corpus.own_fields is None,
            )
            with blaming(own_key):
                store = Store(RowReader(corpus, data, encoder.row_format.fields), own)
            examples = np.arange(len(store.lengths))
            whole.append(Part(own_key, corpus.label, ", ".join(corpus.path), corpus.weight, store, examples))
    if has_chats(whole):
        return list(map(_as_chats, whole))
    return whole


def has_chats(sources: Sequence[Part]) -> bool:
    """Returns whether any training row is a chat."""
    return any(part.store.templates[CHAT] for part in sources if part.key.startswith("data.train"))


def _as_chats(part: Part) -> Part:
    """Converts prompts that have no template to chats. A model is served in one format, so the two must not mix."""
    store = part.store
    if store.settings.prompt_template is not None or store.templates.keys() <= {CHAT}:
        return part
    with blaming(part.key):
        store = store.under(replace(store.settings, prompt_template=CHAT))
    return replace(part, store=store, examples=np.arange(len(store.lengths)), became_chats=True)


def source_problems(part: Part, skip_bad: bool, vocabulary: int) -> Iterator[Problem]:
    store = part.store
    if store.bad_rows and not (skip_bad and len(part.examples)):
        yield Problem(store.bad_row_report(), part.key)
    elif not len(part.examples):
        fix = "check the data, data.seq_len and data.max_prompt_len" if store.counts else "it has no rows"
        yield Problem(f"{part.name} gives no example{changes_in(store)}; {fix}", part.key)
    elif store.largest_id >= vocabulary:
        message = f"gives the id {store.largest_id} for {part.name}, and the model has {vocabulary} ids"
        yield Problem(f"{message}; {FOR_MORE_TOKENS}", "model.tokenizer")


def length_problems(data: Data, parts: Sequence[Part], new_tokens: int) -> Iterator[Problem]:
    """Refuses a `data.seq_len` that is too short for many rows, after reserving `new_tokens` for generation."""
    if data.too_long is not None:  # the recipe says what to do with long rows
        return
    for part in {part.store.folder: part for part in parts}.values():  # a file may be named twice
        if not len(part.store.needed):
            continue
        needed = np.sort(part.store.needed)
        if new_tokens:
            needed = needed.clip(max=data.max_prompt_len or needed[-1]) + new_tokens
        cut, allowed = int((needed > data.seq_len).sum()), len(needed) * _MOST_CUT_PERCENT // 100
        if cut <= allowed:
            continue
        fix = f"set it to {needed[-1]}, which fits them all"
        if (enough := needed[-1 - allowed]) < needed[-1]:
            fix = f"set it to {enough}, which fits {100 - _MOST_CUT_PERCENT}% of them, or to {needed[-1]} for all"
        beside = f", with room for {new_tokens:,} new tokens" if new_tokens else ""
        yield Problem(
            f"{data.seq_len} is too short for {cut:,} of the {len(needed):,} rows of {part.name} "
            f"({cut / len(needed):.0%}){beside}; {fix}. "
            "To shorten such rows or leave them out, set data.too_long to truncate or drop",
            "data.seq_len",
        )


def changes_in(store: Store) -> str:
    return "".join(f", {count:,} {what}" for what, count in sorted(store.counts.items()) if count)
