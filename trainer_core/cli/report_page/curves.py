"""Reads a run's `metrics.jsonl` as a table, and thins its columns to what a chart can show."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from indexed_data.streams import tell
from trainer_core.run.mirror import open_record
from trainer_core.run.records import read_records
from trainer_core.stores import StorePath

MOST_POINTS = 600
_NUMBERS = ("step", "tokens", "loss", "lr", "grad_norm", "tokens_per_s", "peak_memory", "exact_match", "score")
_SCHEMA = pa.schema(
    [("kind", pa.string()), ("split", pa.string()), ("data", pa.string()), ("skipped", pa.bool_())]
    + [(name, pa.float64()) for name in _NUMBERS]
)
Curve = list[list[float]]
"""Each point holds a step, the tokens trained on by then, the mean, the lowest value and the highest value.
A point of a benchmark score also holds its standard error."""


class Records:
    """One run's records, as Arrow tables, because a run may have millions."""

    def __init__(self, folder: StorePath) -> None:
        table = _read_table(folder)
        self.train, self.evaluations, self.benchmarks = (
            table.filter(pc.field("kind") == kind) for kind in ("train", "eval", "benchmark")
        )
        self._steps = np.r_[0, column(self.train, "step")]
        self._tokens = np.r_[0, np.nan_to_num(column(self.train, "tokens"))]
        self.last_step = int(self._steps[-1])
        self.skipped_steps = column(self.train.filter(pc.field("skipped")), "step").astype(int)

    def tokens_at(self, steps: Any) -> Any:
        return np.interp(steps, self._steps, self._tokens).round().astype(int)

    def curve(self, rows: Any, values: np.ndarray, most: int, errors: np.ndarray | None = None) -> Curve:
        """Merges neighbouring steps into at most `most` points. Each keeps its extremes, so no spike is lost."""
        finite = np.isfinite(values)
        steps, values = column(rows, "step")[finite], values[finite]
        if not len(values):
            return []
        edges = np.linspace(0, len(values), min(len(values), most) + 1).round().astype(int)
        starts, sizes, last_steps = edges[:-1], np.diff(edges), steps[edges[1:] - 1].astype(int)
        columns = [
            np.add.reduceat(values / np.repeat(sizes, sizes), starts),
            np.minimum.reduceat(values, starts),
            np.maximum.reduceat(values, starts),
            *([] if errors is None else [np.add.reduceat(errors[finite], starts) / sizes]),
        ]
        return [
            [int(step), int(tokens), *(float(f"{number:.6g}") for number in numbers if np.isfinite(number))]
            for step, tokens, *numbers in zip(last_steps, self.tokens_at(last_steps), *columns, strict=True)
        ]


def column(rows: Any, name: str) -> np.ndarray:
    return np.asarray(rows[name].to_numpy(), dtype=float)


def number_fields(rows: Any) -> list[str]:
    """Returns the fields that hold a number in at least one of these records."""
    return [
        name
        for name, values in zip(rows.column_names, rows.columns, strict=True)
        if (pa.types.is_floating(values.type) or pa.types.is_integer(values.type)) and values.null_count < len(values)
    ]


def by_split(rows: Any) -> dict[str, Any]:
    return {split: rows.filter(pc.field("split") == split) for split in rows["split"].drop_null().unique().to_pylist()}


def _read_table(folder: StorePath) -> Any:
    with open_record(folder, "metrics.jsonl") as file:
        content = file.read()
    whole_lines = pa.py_buffer(content).slice(0, content.rfind(b"\n") + 1)  # a live run may be writing the last
    options = pyarrow.json.ParseOptions(explicit_schema=_SCHEMA, unexpected_field_behavior="infer")
    # Arrow refuses an empty file, a damaged line, and a field with two types. Those files are read line by line.
    with suppress(pa.ArrowInvalid):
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
