"""Tells the validation and test sets apart, because losses on different data cannot be compared."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc

from trainer_core.cli.report_page.curves import Records, by_split, column
from trainer_core.cli.report_page.settings import as_text
from trainer_core.recipe.changes import stored_form
from trainer_core.run.history import History, Period

_DECIDING_KEYS = ("task", "seed", "data.", "model.tokenizer", "model.path", "eval.max_samples")


@dataclass
class HeldOutSet:
    """One run's evaluations on one set of rows."""

    split: str
    """`valid`, `test`, or `valid/NAME` for one corpus of a blend."""
    identity: str
    """The digest of the rows. For older records, which have none, it is made from the recipe."""
    source: str
    """Says where the rows come from."""
    rows: Any
    number: int | None = None
    """Is set if the report has several sets for this split."""

    @property
    def name(self) -> str:
        return split_name(self.split) + (f" set {self.number}" if self.number else "")

    def titled(self, metric: str) -> str:
        """Returns a title such as `Validation loss on web, set 2`."""
        split, _, corpus = self.split.partition("/")
        title = f"{split_name(split).capitalize()} {metric}" + (f" on {corpus}" if corpus else "")
        return title + (f", set {self.number}" if self.number else "")


def split_name(split: str) -> str:
    split, _, corpus = split.partition("/")
    return {"train": "training", "valid": "validation"}.get(split, split) + (f" ({corpus})" if corpus else "")


def held_out_sets(records: Records, history: History, recipe: Mapping[str, Any]) -> list[HeldOutSet]:
    from_recipe = str({key: value for key, value in recipe.items() if key.startswith(_DECIDING_KEYS)})
    sets = []
    for split, rows in by_split(records.evaluations).items():
        digests = pc.fill_null_backward(rows["data"]).fill_null(from_recipe)
        for digest in digests.unique().to_pylist():
            own = rows.filter(pc.equal(digests, digest))
            sets.append(HeldOutSet(split, digest, _source(split, int(column(own, "step")[0]), history), own))
    return sets


def number_sets(sets: Sequence[HeldOutSet]) -> None:
    """Numbers the sets of all runs, so that sets with the same rows get the same number."""
    identities: dict[str, list[str]] = defaultdict(list)
    for split, identity in dict.fromkeys((one.split, one.identity) for one in sets):
        identities[split].append(identity)
    for one in sets:
        if len(identities[one.split]) > 1:
            one.number = identities[one.split].index(one.identity) + 1


def explained_sets(sets_by_run: Sequence[Sequence[HeldOutSet]]) -> list[dict[str, Any]]:
    """For each numbered set, returns its data, and the first and last step at which each run used it."""
    explained: dict[str, dict[str, Any]] = {}
    for run, sets in enumerate(sets_by_run):
        for one in (one for one in sets if one.number):
            entry = explained.setdefault(one.name, {"name": one.name, "source": one.source, "uses": []})
            entry["uses"].append([run, *column(one.rows, "step")[[0, -1]].astype(int).tolist()])
    return sorted(explained.values(), key=lambda entry: not entry["name"].startswith("validation set"))


def _source(split: str, step: int, history: History) -> str:
    if not history.periods:
        return "data that the run did not record"
    section, _, corpus = split.partition("/")
    period = history.at(step)
    recipe = stored_form(period.in_force())
    # A later phase may change the data keys and keep the held-out rows, so use the period that first had those rows.
    if rows := _rows_of(period, section):
        period = next(one for one in history.periods if _rows_of(one, section) == rows)
    data = period.held_out.data if period.held_out else recipe["data"]
    size = f"up to {recipe['eval']['max_samples']:,} rows (seq_len {data['seq_len']})"
    if section == "valid" and data["valid"]:
        return f"{size} of {corpus or _paths(data['valid'])}"
    return f"{size} held out from {corpus or _paths(data['train'])} (split {data['split']})"


def _rows_of(period: Period, section: str) -> Any:
    """Returns something that is equal in periods with the same validation rows, or the same test rows."""
    if period.held_out is None:
        return None
    if section == "valid":
        return period.held_out.digest
    return period.held_out.rows.get(section) if isinstance(period.held_out.rows, dict) else None


def _paths(sources: Any) -> str:
    """`sources` is one path, a list of paths, or a blend."""
    if not isinstance(sources, list):
        return as_text(sources)
    paths = [_paths(one["path"] if isinstance(one, dict) else one) for one in sources]
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")
