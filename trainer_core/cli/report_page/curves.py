"""A run's records as curves, each thinned to what a chart can show."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from indexed_data.streams import tell
from trainer_core.storage.records import read_records

MOST_POINTS = 600
_MOST_MARKS = 200
_TRAINING = ("loss", "lr", "grad_norm", "tokens_per_s", "peak_memory")
_SCORES = ("exact_match", "score")
_SCHEMA = pa.schema(
    [("kind", pa.string()), ("split", pa.string()), ("skipped", pa.bool_())]
    + [(name, pa.float64()) for name in ("step", "tokens", *_TRAINING, *_SCORES)]
)
Curve = list[list[float]]
"""Points of step, tokens, mean, lowest and highest."""


def read_curves(folder: Path) -> dict[str, Any]:
    table = _read_table(folder)
    train, evaluations = (table.filter(pc.field("kind") == kind) for kind in ("train", "eval"))
    steps, tokens = _column(train, "step"), np.nan_to_num(_column(train, "tokens"))

    def tokens_at(wanted: Any) -> Any:
        return np.interp(wanted, np.r_[0, steps], np.r_[0, tokens])

    splits = {}
    for split in evaluations["split"].drop_null().unique().to_pylist():
        rows = evaluations.filter(pc.field("split") == split)
        splits[split] = _thinned(_column(rows, "step"), tokens_at(_column(rows, "step")), _column(rows, "loss"))
    skipped = _column(train.filter(pc.field("skipped")), "step")
    validations = evaluations.filter(pc.field("split") == "valid")
    validated = _column(validations, "step")
    losses, valid = _column(train, "loss"), _column(validations, "loss")
    losses, valid = losses[np.isfinite(losses)], valid[np.isfinite(valid)]
    # One mark in each stretch of the run, so that a lone skip is not lost among a burst of them.
    stretches = skipped * _MOST_MARKS // (steps.max() if len(steps) else 1)
    columns = {name: _column(train, name) for name in _TRAINING}
    # A step that is passed over takes no time.
    columns["tokens_per_s"] = np.where(np.isin(steps, skipped), np.nan, columns["tokens_per_s"])
    return {
        "curves": {name: _thinned(steps, tokens, values) for name, values in columns.items()},
        "splits": splits,
        "scores": {name: _thinned(validated, tokens_at(validated), _column(validations, name)) for name in _SCORES},
        "step": int(steps[-1]) if len(steps) else 0,
        "last_loss": float(losses[-1]) if len(losses) else None,
        "best_valid": float(valid.min()) if len(valid) else None,
        "skipped": len(skipped),
        "skipped_steps": skipped[np.unique(stretches, return_index=True)[1]].astype(int).tolist(),
    }


def _read_table(folder: Path) -> Any:
    path = folder / "metrics.jsonl"
    content = path.read_bytes() if path.exists() else b""
    whole_lines = pa.py_buffer(content).slice(0, content.rfind(b"\n") + 1)  # a live run may be writing the last
    options = pyarrow.json.ParseOptions(explicit_schema=_SCHEMA, unexpected_field_behavior="ignore")
    with suppress(pa.ArrowInvalid):  # no lines, or one that is no record
        table = pyarrow.json.read_json(pa.BufferReader(whole_lines), parse_options=options)
        if not table["step"].null_count:
            return table
    return pa.Table.from_pylist(list(read_records(folder, tell)), _SCHEMA)


def _column(table: Any, name: str) -> np.ndarray:
    return np.asarray(table[name].to_numpy(), dtype=float)


def _thinned(steps: np.ndarray, tokens: np.ndarray, values: np.ndarray) -> Curve:
    """Neighbouring steps become one point, which keeps their extremes so that no spike is lost."""
    finite = np.isfinite(values) & np.isfinite(steps)
    steps, tokens, values = steps[finite], tokens[finite], values[finite]
    if not len(values):
        return []
    edges = np.linspace(0, len(values), min(len(values), MOST_POINTS) + 1).round().astype(int)
    starts, lasts = edges[:-1], edges[1:] - 1
    means = np.add.reduceat(values, starts) / np.diff(edges)
    extremes = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    return np.stack([steps[lasts], tokens[lasts], means, *extremes], axis=1).tolist()
