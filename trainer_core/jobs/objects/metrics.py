"""A user's metrics, each computed once over all the validation rows, so that they need not be means."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

from trainer_core.errors import UserError
from trainer_core.jobs.objects.batches import UserBatch


class Metrics:
    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        if taken := functions.keys() & {"loss", "step", "kind", "split"}:
            raise UserError(f"a metric cannot be called {min(taken)}; rename it")
        self._functions = functions
        self._rows: dict[int, tuple[torch.Tensor, torch.Tensor, Any]] = {}

    def collect(self, batch: UserBatch, logits: torch.Tensor | None) -> None:
        """Every rank calls this equally often. Rows are kept by number, so a row repeated as padding counts once."""
        if not self._functions:
            return
        labels, meta = batch.labels, batch.entry("meta")
        if logits is None or labels is None or not len(logits) == len(labels) == batch.rows:
            raise UserError('metrics need `labels` in the batch, and an output such as {"loss": ..., "logits": ...}')
        logits, labels = logits.float().cpu(), labels.cpu()
        metas = meta if isinstance(meta, list | tuple) and len(meta) == batch.rows else [meta] * batch.rows
        own = dict(zip(batch.valid_numbers, zip(logits, labels, metas, strict=True), strict=True))
        gathered: list[Any] = [own] * dist.get_world_size() if dist.get_rank() == 0 else []
        if dist.get_world_size() > 1:
            dist.gather_object(own, gathered or None)
        for rows in gathered:
            self._rows |= rows

    def compute(self) -> dict[str, float]:
        if not self._rows:
            return {}
        logits, labels, meta = zip(*(self._rows.pop(number) for number in sorted(self._rows)), strict=True)
        joined, scores = (_stacked(logits, 0), _stacked(labels, -100)), {}
        for name, function in self._functions.items():
            accepted = inspect.signature(function).parameters
            more = {"meta": None if meta[0] is None else list(meta)} if "meta" in accepted else {}
            scores[name] = float(function(*joined, **more))
        return scores


def _stacked(rows: tuple[torch.Tensor, ...], padding: int) -> torch.Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_value=padding) if rows[0].ndim else torch.stack(rows)
