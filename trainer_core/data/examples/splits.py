"""A recipe's sources, blended into rows. A row is a list of examples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from fractions import Fraction
from itertools import zip_longest

import numpy as np

from indexed_data.blends import shares_of
from indexed_data.digests import digest_of
from trainer_core.data.blend_counts import Dealing, corpus_of, told_apart
from trainer_core.data.examples.continued import Reading, readings
from trainer_core.data.examples.encoder import Example
from trainer_core.data.examples.held_out import Division
from trainer_core.data.examples.order import Packing
from trainer_core.data.examples.parts import Part, changes_in
from trainer_core.data.examples.seen import Catalogues
from trainer_core.data.examples.tokens import Marked
from trainer_core.plugins.datasets import Datasets, DataSource, RowsBy, Stretch
from trainer_core.recipe.schema import Recipe


def as_datasets(
    recipe: Recipe, division: Division, arrays: dict[str, np.ndarray], packed: bool, in_pairs: bool
) -> Datasets:
    splits, room = division.splits, recipe.data.seq_len if packed else None
    parts, valid = splits["train"], splits["valid"]
    members = [
        {"keys": [key, part.name], "examples": part.selection, "room": room, "settings": asdict(part.store.settings)}
        for part, key in zip(parts, told_apart(part.store.fingerprint for part in parts), strict=True)
    ]
    catalogues = Catalogues(parts, members, arrays)
    packings = [catalogue.packing for catalogue in catalogues.current]
    # Weights are shares of tokens, or of pairs or rated answers. The blend deals rows.
    rates = [
        len(rows) if part.weight is None else part.weight * (1 if in_pairs else len(rows) / part.tokens)
        for part, rows in zip(parts, packings, strict=True)
    ]
    shares = shares_of(rates)
    epoch = sum(map(len, packings))
    makeup = {"shares": shares, "members": members, "by_content": True}
    summary = list(_summary(recipe, splits, packings, shares, in_pairs))

    def labelled(rows: RowsBy) -> RowsBy:
        """Stores keep the answers' places, which length limits and generated answers go by."""
        if not recipe.data.train_on_prompt:
            return rows
        return RowsBy(len(rows), lambda number: list(map(_with_loss_on_prompt, rows[number])))

    def held_out(some: Sequence[Part]) -> RowsBy:
        return labelled(in_turn(some, recipe.eval.max_samples))

    def after(cursor: Sequence[Stretch], count: int, seed: int) -> tuple[Dealing, list[Reading]]:
        dealing = Dealing([*cursor, Stretch(makeup, count, seed, count, had_cursor=True)])
        return dealing, readings(dealing, catalogues.of)

    def train(count: int, seed: int, cursor: Sequence[Stretch] = ()) -> RowsBy:
        dealing, sources = after(cursor, count, seed)

        def row(number: int) -> list[Example]:
            source, taken = dealing.locate(number)
            part = parts[source]
            return [part.store[example] for example in part.examples[sources[source].row(taken)].tolist()]

        return labelled(RowsBy(count, row))

    def rows_unseen_again(cursor: Sequence[Stretch], seed: int) -> int | None:
        sources = after(cursor, 1, seed)[1]
        if len(sources) != len(cursor[-1].makeup["members"]) or any(one.rows_before is None for one in sources):
            return None
        if not cursor[0].makeup.get("by_content") and not any(one.is_edited for one in sources):
            return None  # the run was planned without this correction, and keeps its length
        return sum((one.rows_before or 0) - one.rows_read(0) for one in sources)

    return Datasets(
        train=train,
        rows_in=lambda epochs: int(Fraction(str(epochs)) * epoch),
        fingerprint=digest_of([(part.store.fingerprint, part.selection) for part in parts], shares, room),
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
                rows=len(rows),
                tokens=part.tokens,
            )
            for part, rows, share in zip(parts, packings, shares, strict=True)
        ],
        summary=summary,
        makeup=makeup,
        rows_unseen_again=rows_unseen_again,
        corpus_of=corpus_of([part.name for part in parts]),
        is_packed=packed,
    )


def in_turn(parts: Sequence[Part], most: int) -> RowsBy:
    """Rows to evaluate on: the first examples, one from each source in turn. They do not depend on packing."""
    columns = [[(part.store, number) for number in part.examples[:most].tolist()] for part in parts]
    chosen = [entry for turn in zip_longest(*columns) for entry in turn if entry][:most]
    return RowsBy(len(chosen), lambda index: [chosen[index][0][chosen[index][1]]])


def _with_loss_on_prompt(example: Example) -> Example:
    return Example(tuple(Marked.after(1, side.ids.tolist()) for side in example.sides))


def _summary(
    recipe: Recipe, splits: dict[str, list[Part]], packings: Sequence[Packing], shares: Sequence[float], in_pairs: bool
) -> Iterator[str]:
    train = splits["train"]
    kind = train[0].store.settings.kind
    unit = "pairs" if kind.endswith("pair") else "prompts" if kind == "prompt" else "examples"
    sizes = (f"{sum(len(part.examples) for part in parts):,} {name}" for name, parts in splits.items() if parts)
    yield f"{unit}: {', '.join(sizes)}"

    def weight_of(part: Part) -> float:
        return part.weight or (len(part.examples) if in_pairs else part.tokens)

    for part in (*train, *(part for part in splits["valid"] if part.key.startswith("data.valid"))):
        weight = weight_of(part) / sum(map(weight_of, train))
        share = f", {weight:.1%} of the {unit if in_pairs else 'tokens'}" if part in train and len(train) > 1 else ""
        bad = f"; bad rows left out: {part.store.bad_rows:,}, listed in {part.store.bad_row_list}"
        changes = changes_in(part.store) or ", none truncated or dropped"
        yield f"{part.name}: {len(part.store.lengths):,} {unit}{share}{changes}{bad if part.store.bad_rows else ''}"
        if part.left_out:
            reason = "since they equal held-out rows or share a prompt with them"
            yield f"{part.name}: {part.left_out:,} of its rows are left out of training, {reason}"
        if part.became_chats:
            yield f"{part.name}: its prompts become chats, since other rows are chats"
        if unused := part.store.unused:
            fate = "columns" if kind == "prompt" else "not used"
            yield f"{part.name}: {fate}: {', '.join(unused[:20])}{', and more' * (len(unused) > 20)}"
    if kind == "prompt":
        return

    def in_a_row(total: Callable[[Part], int]) -> float:
        return sum(share * total(part) / len(rows) for part, rows, share in zip(train, packings, shares, strict=True))

    tokens, labels = in_a_row(lambda part: part.tokens), in_a_row(lambda part: part.store.labels_in(part.examples))
    if recipe.data.train_on_prompt:
        labels = in_a_row(lambda part: part.tokens - len(part.examples))
    per_step = in_a_row(lambda part: len(part.examples)) * recipe.train.global_batch
    full = "" if in_pairs else f", rows are {tokens / recipe.data.seq_len:.1%} full"
    yield f"{per_step:,.1f} {unit} a step, {labels / tokens:.1%} of tokens are labels{full}"
