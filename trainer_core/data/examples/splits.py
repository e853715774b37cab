"""Blends a recipe's sources into rows. A row is a list of examples."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from fractions import Fraction
from itertools import zip_longest
from typing import TYPE_CHECKING

from indexed_data.blends import shares_of
from indexed_data.digests import digest_of
from trainer_core.data.blend_counts import BlendCounts, unique_keys
from trainer_core.data.examples.continued import readings
from trainer_core.data.examples.held_out import Division
from trainer_core.data.examples.parts import Part, changes_in
from trainer_core.data.examples.row_format import Example
from trainer_core.data.examples.seen import Catalogues
from trainer_core.data.examples.store import Store
from trainer_core.data.examples.tokens import Tokens
from trainer_core.files import counted
from trainer_core.plugins.datasets import Datasets, DataSource, Rows, RowsBy, Sampler, Segment
from trainer_core.recipe.schema import Recipe

if TYPE_CHECKING:
    from trainer_core.data.examples.task import RowFormatTask


class _ExampleSampler(Sampler):
    """Blends the sources' rows. If the task has a `group`, that many rows of the blend form one row of the task."""

    def __init__(self, task: RowFormatTask, parts: Sequence[Part]) -> None:
        self._recipe, self._parts, self._group = task.recipe, parts, task.group or 1
        self.capacity = task.recipe.data.seq_len if task.packs else None
        members = [
            {
                "keys": [key, part.name],
                "examples": part.selection,
                "room": self.capacity,
                "settings": asdict(part.store.settings),
            }
            for part, key in zip(parts, unique_keys(part.store.fingerprint for part in parts), strict=True)
        ]
        self._catalogues = Catalogues(parts, members, task.earlier.arrays)
        self.sizes = [len(catalogue.packing) for catalogue in self._catalogues.current]
        """The number of rows in one epoch of each source."""
        # Weights are shares of tokens or of examples, and the blend takes shares of rows.
        rates = [
            size if part.weight is None else part.weight * (size / part.tokens if task.counts_tokens else 1)
            for part, size in zip(parts, self.sizes, strict=True)
        ]
        self.shares = shares_of(rates)
        self.description = {"shares": self.shares, "members": members, "by_content": True, "group": self._group}

    def rows(self, count: int, seed: int, earlier: Sequence[Segment]) -> Rows:
        counts = self._counts(count, seed, earlier)
        sources = readings(counts, self._catalogues.of)

        def row(number: int) -> list[Example]:
            examples = []
            for source, taken in map(counts.locate, self._in_blend(number)):
                part = self._parts[source]
                examples += [part.store[example] for example in part.examples[sources[source].row(taken)].tolist()]
            return _labelled(self._recipe, examples)

        return RowsBy(count, row)

    def origins(self, count: int, seed: int, earlier: Sequence[Segment]) -> Rows:
        counts = self._counts(count, seed, earlier)

        def origin(number: int) -> dict[str, str]:
            names = {self._parts[counts.locate(row)[0]].name for row in self._in_blend(number)}
            return {"corpus": " and ".join(sorted(names))}

        return RowsBy(count, origin)

    def rows_unseen_again(self, seed: int, earlier: Sequence[Segment]) -> float | None:
        first, *_ = known = [segment.description for segment in earlier if segment.description is not None]
        sources = readings(self._counts(1, seed, earlier), self._catalogues.of)
        if len(sources) != len(known[-1]["members"]) or known[-1].get("group", 1) != self._group:
            return None
        if any(one.rows_before is None for one in sources):
            return None
        if not first.get("by_content") and not any(one.is_edited for one in sources):
            return None  # the run was planned without this correction, and keeps its length
        return sum((one.rows_before or 0) - one.rows_read(0) for one in sources) / self._group

    def _counts(self, count: int, seed: int, earlier: Sequence[Segment]) -> BlendCounts:
        sized = ((one, (one.description or {}).get("group", 1)) for one in earlier)
        in_blend = [replace(one, count=one.count * group, rows=one.rows * group) for one, group in sized]
        return BlendCounts(self.description, count * self._group, seed, in_blend)

    def _in_blend(self, row: int) -> range:
        return range(row * self._group, (row + 1) * self._group)


def as_datasets(task: RowFormatTask, division: Division) -> Datasets:
    recipe, splits, group = task.recipe, division.splits, task.group or 1
    parts, valid = splits["train"], splits["valid"]
    sampler = _ExampleSampler(task, parts)
    selections = [(part.store.fingerprint, part.selection) for part in parts]
    fingerprint = digest_of(selections, sampler.shares, sampler.capacity)

    def held_out(some: Sequence[Part]) -> Rows:
        """Neighbours in a file often share their prompt, so a group's examples are taken far apart."""
        chosen = in_turn(some, recipe.eval.max_samples)
        count = max(1, len(chosen) // group)
        return RowsBy(count, lambda first: _labelled(recipe, [store[number] for store, number in chosen[first::count]]))

    return Datasets(
        train=sampler,
        rows_in=lambda epochs: math.ceil(int(Fraction(str(epochs)) * sum(sampler.sizes)) / group),
        fingerprint=digest_of(fingerprint, group) if task.group else fingerprint,
        valid=held_out(valid) if valid else None,
        valid_parts={part.name: held_out([part]) for part in valid if len(valid) > 1},
        test=held_out(splits["test"]) if splits["test"] else None,
        held_out=division.record,
        held_out_found=division.found,
        sources=[
            DataSource(
                name=part.name,
                path=part.path,
                fingerprint=part.store.fingerprint,
                share=share,
                rows=size / group,
                tokens=part.tokens,
            )
            for part, size, share in zip(parts, sampler.sizes, sampler.shares, strict=True)
        ],
        summary=list(_summary(task, splits, sampler)),
        row_name=_row_name(task),
        is_packed=task.packs,
    )


def _row_name(task: RowFormatTask) -> str:
    if task.packs:
        return "packed sequence"
    return "group" if (task.group or 1) > 1 else task.encoder.row_format.unit.removesuffix("s")


def in_turn(parts: Sequence[Part], most: int) -> list[tuple[Store, int]]:
    """Returns the store and index of the first `most` examples, alternating between the sources, without packing."""
    columns = [[(part.store, number) for number in part.examples[:most].tolist()] for part in parts]
    return [entry for turn in zip_longest(*columns) for entry in turn if entry][:most]


def _labelled(recipe: Recipe, examples: list[Example]) -> list[Example]:
    """Applies `data.train_on_prompt`. The cache marks only answers, because length limits and generation need that."""
    if not recipe.data.train_on_prompt:
        return examples
    return [one._replace(sequences=tuple(Tokens.after(1, own.as_list()) for own in one.sequences)) for one in examples]


def _summary(task: RowFormatTask, splits: dict[str, list[Part]], sampler: _ExampleSampler) -> Iterator[str]:
    recipe, row_format, counts_tokens = task.recipe, task.encoder.row_format, task.counts_tokens
    train, unit = splits["train"], row_format.unit
    sizes = (f"{sum(len(part.examples) for part in parts):,} {name}" for name, parts in splits.items() if parts)
    yield f"{unit}: {', '.join(sizes)}"

    def weight_of(part: Part) -> float:
        return part.weight or (part.tokens if counts_tokens else len(part.examples))

    for part in (*train, *(part for part in splits["valid"] if part.key.startswith("data.valid"))):
        weight = weight_of(part) / sum(map(weight_of, train))
        of_what = "tokens" if counts_tokens else unit
        share = f", {weight:.1%} of the {of_what}" if part in train and len(train) > 1 else ""
        bad = f"; bad rows left out: {part.store.bad_rows:,}, listed in {part.store.bad_row_list}"
        changes = changes_in(part.store) or ", none truncated or dropped"
        total = counted(len(part.store.lengths), unit.removesuffix("s"))
        total += f" with {counted(part.store.images, 'distinct image')}" if part.store.images else ""
        yield f"{part.name}: {total}{share}{changes}{bad if part.store.bad_rows else ''}"
        if part.left_out:
            reason = "since they equal held-out rows or share a prompt with them"
            yield f"{part.name}: {part.left_out:,} of its rows are left out of training, {reason}"
        if part.became_chats:
            yield f"{part.name}: its prompts become chats, since other rows are chats"
        if unused := part.store.unused:
            fate = "columns passed to the task" if row_format.keeps_columns else "columns not used"
            more = ", and more" if len(unused) > 20 else ""
            yield f"{part.name}: {fate}: {', '.join(unused[:20])}{more}"

    def in_a_row(total: Callable[[Part], int]) -> float:
        each = zip(train, sampler.sizes, sampler.shares, strict=True)
        return sum(share * total(part) / size for part, size, share in each)

    tokens = in_a_row(lambda part: part.tokens)
    if recipe.data.train_on_prompt:
        labels = in_a_row(lambda part: part.tokens - len(part.examples))
    else:
        labels = in_a_row(lambda part: int(part.store.labels[part.examples].sum()))
    per_step = in_a_row(lambda part: len(part.examples)) * recipe.train.global_batch * (task.group or 1)
    full = f"; sequences fill {tokens / recipe.data.seq_len:.1%} of data.seq_len" if counts_tokens else ""
    if labels:
        yield f"{per_step:,.1f} {unit} per step; {labels / tokens:.1%} of the tokens count toward the loss{full}"
