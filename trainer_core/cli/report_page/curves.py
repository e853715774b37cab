"""A run's records as curves, each thinned to what a chart can show."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from indexed_data.streams import tell
from trainer_core.run.records import read_records

MOST_POINTS = 600
_POINTS_AMONG_MANY = 120
_MOST_MARKS = 200
_TRAINING = ("loss", "lr", "grad_norm", "tokens_per_s", "peak_memory")
_SCORES = {"exact_match": "Exact match", "score": "Score of the answers"}
# They have charts of their own, or only count, or follow from the loss.
_NOT_FURTHER = {
    "train": {"step", "tokens", "label_tokens", "epoch", "epoch_loss", "data_wait_s", *_TRAINING},
    "valid": {"step", "loss", "perplexity", *_SCORES},
    "eval": {"step", "loss", "perplexity"},
    "benchmark": {"step"},
}
_SCHEMA = pa.schema(
    [("kind", pa.string()), ("split", pa.string()), ("data", pa.string()), ("skipped", pa.bool_())]
    + [(name, pa.float64()) for name in ("step", "tokens", *_TRAINING, *_SCORES)]
)
Curve = list[list[float]]
"""Points of step, tokens, mean, lowest and highest."""


def held_out_sets(table: Any, unnamed: str) -> dict[tuple[str, str], Any]:
    """The evaluations, by split and the digest of its rows. Those of earlier releases have none."""
    evaluations, sets = table.filter(pc.field("kind") == "eval"), dict[tuple[str, str], Any]()
    for split in evaluations["split"].drop_null().unique().to_pylist():
        rows = evaluations.filter(pc.field("split") == split)
        digests = pc.fill_null_backward(rows["data"]).fill_null(unnamed)
        sets |= {(split, digest): rows.filter(pc.equal(digests, digest)) for digest in digests.unique().to_pylist()}
    return sets


def curves_of(table: Any, held_out: Mapping[tuple[str, str], Any]) -> dict[str, Any]:
    """`held_out` is by split and what is added to its titles."""
    train, benchmarks = (table.filter(pc.field("kind") == kind) for kind in ("train", "benchmark"))
    steps, tokens = _column(train, "step"), np.nan_to_num(_column(train, "tokens"))

    def tokens_at(wanted: Any) -> Any:
        return np.interp(wanted, np.r_[0, steps], np.r_[0, tokens])

    def further(rows: Any, left_out: set[str], ending: str = "") -> Iterator[list[Any]]:
        """A title, and a label and a curve for each field. Those that share a prefix before `/` share a chart."""
        at, charts = _column(rows, "step"), defaultdict(list)
        for name, column in zip(rows.column_names, rows.columns, strict=True):
            is_number = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
            if is_number and name not in left_out and column.null_count < len(column):
                charts[name.partition("/")[0]].append(name)
        along = tokens_at(at)
        for prefix, names in charts.items():
            most = MOST_POINTS if len(names) < 4 else _POINTS_AMONG_MANY
            lines = [[name.partition("/")[2], _thinned(at, along, _column(rows, name), most)] for name in names]
            yield [prefix + ending, lines]

    def curve(rows: Any, name: str) -> Curve:
        return _thinned(at := _column(rows, "step"), tokens_at(at), _column(rows, name))

    validations, scores, splits, best = {}, dict[str, Curve](), {}, None
    more: list[list[Any]] = []
    for (split, which), rows in held_out.items():
        more += further(rows, _NOT_FURTHER["valid" if split == "valid" else "eval"], f" on {split}{which}")
        if split != "valid":
            splits[f"Loss on {split}{which}"] = curve(rows, "loss")
            continue
        validations[f"Validation loss{which}"] = curve(rows, "loss")
        scores |= {title + which: found for name, title in _SCORES.items() if (found := curve(rows, name))}
        if len(finite := (valid := _column(rows, "loss"))[np.isfinite(valid)]):
            best = [float(finite.min()), which]
    for split in benchmarks["split"].drop_null().unique().to_pylist():
        more += further(benchmarks.filter(pc.field("split") == split), _NOT_FURTHER["benchmark"], f" on {split}")
    skipped = _column(train.filter(pc.field("skipped")), "step")
    losses = _column(train, "loss")
    losses = losses[np.isfinite(losses)]
    # One mark in each stretch of the run, so that a lone skip is not lost among a burst of them.
    stretches = skipped * _MOST_MARKS // (steps.max() if len(steps) else 1)
    columns = {name: _column(train, name) for name in _TRAINING}
    # A step that is passed over takes no time.
    columns["tokens_per_s"] = np.where(np.isin(steps, skipped), np.nan, columns["tokens_per_s"])
    return {
        "curves": {name: _thinned(steps, tokens, values) for name, values in columns.items()},
        "validations": validations,
        "scores": scores,
        "splits": splits,
        "further": [*more, *further(train, _NOT_FURTHER["train"])],
        "step": int(steps[-1]) if len(steps) else 0,
        "last_loss": float(losses[-1]) if len(losses) else None,
        "best_valid": best,
        "skipped": len(skipped),
        "skipped_steps": skipped[np.unique(stretches, return_index=True)[1]].astype(int).tolist(),
    }


def read_table(folder: Path) -> Any:
    path = folder / "metrics.jsonl"
    content = path.read_bytes() if path.exists() else b""
    whole_lines = pa.py_buffer(content).slice(0, content.rfind(b"\n") + 1)  # a live run may be writing the last
    options = pyarrow.json.ParseOptions(explicit_schema=_SCHEMA, unexpected_field_behavior="infer")
    with suppress(pa.ArrowInvalid):  # no lines, one that is no record, or a field of two types
        table = pyarrow.json.read_json(pa.BufferReader(whole_lines), parse_options=options)
        if not table["step"].null_count:
            return table
    records = [_chartable(record) for record in read_records(folder, tell)]
    names = dict.fromkeys(name for record in records for name in record if name not in _SCHEMA.names)
    return pa.Table.from_pylist(records, pa.schema([*_SCHEMA, *((name, pa.float64()) for name in names)]))


def _chartable(record: dict[str, Any]) -> dict[str, Any]:
    numbers = {name: float(v) for name, v in record.items() if type(v) in (int, float) and abs(v) < 1e300}
    digest = {"data": found if isinstance(found := record.get("data"), str) else None}
    return numbers | digest | {name: record.get(name) for name in ("kind", "split", "skipped")}


def _column(table: Any, name: str) -> np.ndarray:
    return np.asarray(table[name].to_numpy(), dtype=float)


def _thinned(steps: np.ndarray, tokens: np.ndarray, values: np.ndarray, most: int = MOST_POINTS) -> Curve:
    """Neighbouring steps become one point, which keeps their extremes so that no spike is lost."""
    finite = np.isfinite(values) & np.isfinite(steps)
    steps, tokens, values = steps[finite], tokens[finite], values[finite]
    if not len(values):
        return []
    edges = np.linspace(0, len(values), min(len(values), most) + 1).round().astype(int)
    starts, lasts = edges[:-1], edges[1:] - 1
    means = np.add.reduceat(values, starts) / np.diff(edges)
    extremes = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    return np.stack([steps[lasts], tokens[lasts], means, *extremes], axis=1).tolist()
