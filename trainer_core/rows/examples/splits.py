"""A recipe's sources, split and blended into rows. A row is a list of examples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from indexed_data.blends import shares_of
from indexed_data.digests import digest_of
from indexed_data.splits import SPLIT_NAMES, parse_split, split_ranges
from trainer_core.errors import Problem, UserError, blaming, refuse
from trainer_core.models.location import FOR_MORE_TOKENS
from trainer_core.models.prompt_format import CHAT
from trainer_core.plugins.task import Datasets, RowsBy, Stretch
from trainer_core.recipe.data import Data
from trainer_core.recipe.schema import Recipe
from trainer_core.rows.dealing import Dealing, corpus_of, told_apart
from trainer_core.rows.examples.continued import ContinuedSource
from trainer_core.rows.examples.encoder import Example, Settings
from trainer_core.rows.examples.order import Packing
from trainer_core.rows.examples.sources import Source
from trainer_core.rows.examples.store import Store
from trainer_core.rows.examples.tokens import Marked


@dataclass(frozen=True)
class Part:
    """The examples of one source that belong to one split."""

    key: str
    name: str
    weight: float | None
    store: Store
    examples: range
    became_chats: bool = False

    @property
    def tokens(self) -> int:
        return int(self.store.lengths[self.examples.start : self.examples.stop].sum())


def open_sources(recipe: Recipe, settings: Settings, tokenizer_folder: Path) -> list[Part]:
    """Each source whole, those of `data.train` first."""
    data, whole = recipe.data, []
    for key in ("data.train", "data.valid"):
        corpora = data.corpora(key)
        for own_key, corpus in corpora.items():
            own = replace(
                settings,
                fields=settings.fields if corpus.own_fields is None else corpus.own_fields,
                prompt_template=corpus.prompt_template or settings.prompt_template,
                among_others=len(data.corpora("data.train")) > 1 and corpus.own_fields is None,
            )
            with blaming(own_key):
                store = Store(Source(corpus, data), own, tokenizer_folder)
            whole.append(Part(own_key, corpus.label, corpus.weight, store, range(len(store.lengths))))
    if settings.row_version > 3 and has_chats(whole):
        return list(map(_as_chats, whole))
    return whole


def has_chats(sources: Sequence[Part]) -> bool:
    """Whether any row to train on is one."""
    return any(part.store.templates[CHAT] for part in sources if part.key.startswith("data.train"))


def _as_chats(part: Part) -> Part:
    """One model is served in one format, so beside chats, prompts that have no template become chats too."""
    store = part.store
    if store.settings.prompt_template is not None or store.templates.keys() <= {CHAT}:
        return part
    with blaming(part.key):
        store = store.under(replace(store.settings, prompt_template=CHAT))
    return replace(part, store=store, examples=range(len(store.lengths)), became_chats=True)


def split_sources(data: Data, whole: Sequence[Part], vocabulary: int) -> dict[str, list[Part]]:
    refuse(problem for part in whole for problem in _problems(part, data.skip_bad, vocabulary))
    splits: dict[str, list[Part]] = {name: [] for name in SPLIT_NAMES}
    for part in whole:
        if part.key.startswith("data.valid"):
            splits["valid"].append(part)
            continue
        # By the source's rows, so that a change of limits moves no example from one split to another.
        ranges = split_ranges(data.split, part.store.source_rows, data.split_rounding)
        for name, share, rows in zip(SPLIT_NAMES, parse_split(data.split), ranges, strict=True):
            if share and not part.store.made_from(rows):
                message = f"the {name} split gets no example from the {part.store.source_rows:,} rows of {part.name}"
                raise UserError(Problem(f"{message}; give it a larger share, or add data", "data.split"))
            if share:
                splits[name].append(replace(part, examples=part.store.made_from(rows)))
    return splits


def _problems(part: Part, skip_bad: bool, vocabulary: int) -> Iterator[Problem]:
    store = part.store
    if store.bad_rows and not (skip_bad and part.examples):
        yield Problem(store.bad_row_report(), part.key)
    elif not part.examples:
        fix = "check the data, data.seq_len and data.max_prompt_len" if store.counts else "it has no rows"
        yield Problem(f"{part.name} gives no example{_changes(store)}; {fix}", part.key)
    elif store.largest_id >= vocabulary:
        message = f"gives the id {store.largest_id} for {part.name}, and the model has {vocabulary} ids"
        yield Problem(f"{message}; {FOR_MORE_TOKENS}", "model.tokenizer")


def as_datasets(recipe: Recipe, splits: dict[str, list[Part]], packed: bool, in_pairs: bool) -> Datasets:
    parts, room = splits["train"], recipe.data.seq_len if packed else None
    packings = [Packing(part.store, part.examples, room) for part in parts]
    # Weights are shares of tokens, or of pairs or rated answers. The blend deals rows.
    rates = [
        len(rows) if part.weight is None else part.weight * (1 if in_pairs else len(rows) / part.tokens)
        for part, rows in zip(parts, packings, strict=True)
    ]
    shares = shares_of(rates)
    epoch = sum(map(len, packings))
    valid = splits["valid"]
    members = [
        {
            "keys": [key, part.name],
            "examples": part.examples.stop,
            "room": room,
            "settings": asdict(part.store.settings),
        }
        for part, key in zip(parts, told_apart(part.store.fingerprint for part in parts), strict=True)
    ]
    makeup = {"shares": shares, "members": members}
    summary = list(_summary(recipe, splits, packings, shares, in_pairs))

    def labelled(rows: RowsBy) -> RowsBy:
        """Stores keep the answers' places, which length limits and generated answers go by."""
        if not recipe.data.train_on_prompt:
            return rows
        return RowsBy(len(rows), lambda number: list(map(_with_loss_on_prompt, rows[number])))

    def held_out(some: Sequence[Part]) -> RowsBy:
        return labelled(in_turn(some, recipe.eval.max_samples))

    def train(count: int, seed: int, cursor: Sequence[Stretch] = ()) -> RowsBy:
        dealing = Dealing([*cursor, Stretch(makeup, count, seed, count, had_cursor=True)])
        sources = _continued(packings, dealing)

        def row(number: int) -> list[Example]:
            source, taken = dealing.locate(number)
            return sources[source].row(taken)

        return labelled(RowsBy(count, row))

    def summary_of(stretches: Sequence[Stretch]) -> list[str]:
        lines = list(summary)
        for part, source in zip(parts, _continued(packings, Dealing(stretches)), strict=True):
            anew = "its rows or their tokens have changed, so it starts anew, and " * source.has_changed
            lines.append(f"{part.name}: {anew}the run ends after {source.epochs:.3g} epochs of it")
        return lines

    return Datasets(
        train=train,
        rows_in=lambda epochs: int(Fraction(str(epochs)) * epoch),
        fingerprint=digest_of([(part.store.fingerprint, part.examples.stop) for part in parts], shares, room),
        valid=held_out(valid) if valid else None,
        valid_parts={part.name: held_out([part]) for part in valid if len(valid) > 1},
        test=held_out(splits["test"]) if splits["test"] else None,
        summary=summary,
        makeup=makeup,
        summary_of=summary_of,
        corpus_of=corpus_of([part.name for part in parts]),
        is_packed=packed,
    )


def in_turn(parts: Sequence[Part], most: int) -> RowsBy:
    """Rows to evaluate on: the first examples, one from each source in turn. They do not depend on packing."""
    columns = [[(part.store, number) for number in part.examples[:most]] for part in parts]
    chosen = [entry for turn in zip_longest(*columns) for entry in turn if entry][:most]
    return RowsBy(len(chosen), lambda index: [chosen[index][0][chosen[index][1]]])


def _with_loss_on_prompt(example: Example) -> Example:
    return Example(tuple(Marked.after(1, side.ids.tolist()) for side in example.sides))


def _continued(packings: Sequence[Packing], dealing: Dealing) -> list[ContinuedSource]:
    def packing_of(now: Packing, member: Any) -> Packing | None:
        store, fingerprint = now.store, member["keys"][0].partition("#")[0]
        if store.fingerprint != fingerprint:
            store = store.under(Settings(**member["settings"]))
        if store.fingerprint != fingerprint:
            return None
        if (store, len(now.examples), now.room) == (now.store, member["examples"], member["room"]):
            return now
        return Packing(store, range(member["examples"]), member["room"])

    return [ContinuedSource(own, partial(packing_of, now)) for now, own in zip(packings, dealing.parts, strict=True)]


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
        changes = _changes(part.store) or ", none truncated or dropped"
        yield f"{part.name}: {len(part.store.lengths):,} {unit}{share}{changes}{bad if part.store.bad_rows else ''}"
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


def _changes(store: Store) -> str:
    return "".join(f", {count:,} {what}" for what, count in sorted(store.counts.items()) if count)
