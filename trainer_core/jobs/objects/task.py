"""The task `python`, and the plugin that carries a user's objects to it on every rank."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch.distributed as dist
from torch import nn

from trainer_core.api import Batch, BatchSize, Datasets, Options, Output, Problem, Record, Task, UserError, hookimpl
from trainer_core.jobs.objects.batches import collated, forward
from trainer_core.jobs.objects.metrics import Metrics
from trainer_core.jobs.objects.models import digest_of, load_weights, sharing_copy
from trainer_core.jobs.objects.optimizer import OwnOptimizer
from trainer_core.jobs.objects.order import Order, in_epochs
from trainer_core.jobs.objects.parts import Parts
from trainer_core.jobs.objects.weighing import Weigh
from trainer_core.parallel.world import from_every_rank
from trainer_core.plugins.datasets import RowsBy
from trainer_core.plugins.observer import Result
from trainer_core.plugins.task import Weights
from trainer_core.run.checkpoints.finding import reading
from trainer_core.run.run_folder import RunFolder

NAME = "python"


class LiveOptions(Options):
    shuffle: bool = True
    """Whether to reshuffle the rows of `train_data` for each epoch."""
    prefetch: bool = False
    """Whether to read and collate the next rows in a background thread. Use it only if neither the dataset nor
    `collate` draws random numbers."""
    optimizer: dict[str, Any] | None = None
    """The settings of the optimizer that was passed to `EnvTrainer`, which fills this in to detect changes on
    resume."""
    order: dict[str, Any] | None = None
    """The settings of another trainer's data order. A compatibility layer, such as the one for FlagAI, fills this
    in."""


@dataclass(eq=False, kw_only=True)
class LivePlugin:
    parts: Parts
    order: Order
    optimizer: OwnOptimizer | None
    weigh: Weigh
    metrics: Metrics
    fingerprint: str
    summary: Sequence[str]
    code_digests: Mapping[str, str]
    _compared: bool = False

    @hookimpl
    def trainer_register_tasks(self) -> dict[str, type[Task]]:
        return {NAME: type(LiveTask.__name__, (LiveTask,), {"live": self})}

    @hookimpl
    def trainer_parameter_groups(self) -> list[dict[str, Any]] | None:
        return [group.rule() for group in self.optimizer.groups] if self.optimizer else None

    @hookimpl
    def trainer_extra_metrics(self, record: Record) -> Mapping[str, float] | None:
        return self.metrics.compute() if record["kind"] == "eval" else None

    def hand_back(self, result: Result) -> None:
        """Put the weights of the step at which the run ended into the user's model."""
        if self.parts.model is not None and result.step:
            checkpoint = RunFolder(result.folder).checkpoint(result.model_step or result.step)
            with reading(checkpoint) as manifest:
                load_weights(self.parts.model, manifest, only_trained=True)

    def check_ranks_start_alike(self, model: nn.Module) -> None:
        """When each rank runs the script, each makes its own model."""
        if dist.is_initialized() and not self._compared:
            self._compared = True
            if len(set(from_every_rank(digest_of(model.parameters())))) > 1:
                raise UserError("the ranks' models have different weights; call torch.manual_seed before making it")


@dataclass(frozen=True)
class _ValidRow:
    number: int
    row: Any


class LiveTask(Task):
    Options = LiveOptions
    live: ClassVar[LivePlugin]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.prefetches = self.options.prefetch
        if (own := self.live.optimizer) and not own.is_plain_adamw:
            self.make_optimizer = own.make

    @cached_property
    def config(self) -> Any:
        model = self.live.parts.model
        return super().config if model is None else getattr(model, "config", None)

    def check(self) -> Iterable[Problem]:
        return super().check() if self.live.parts.model is None else ()

    def defaults(self, weights: Weights) -> dict[str, Any]:
        """The recipe names no weights for a model that was passed, so the model itself tells whether it is trained."""
        model = self.live.parts.model
        if getattr(model, "peft_config", None):
            weights = "adapted"
        elif getattr(model, "name_or_path", None):
            weights = "tuned"
        return super().defaults(weights)

    def model(self) -> nn.Module:
        if (original := self.live.parts.model) is None:
            return super().model()
        self.live.check_ranks_start_alike(original)
        model = sharing_copy(original)
        if self.live.optimizer:
            held = {name for group in self.live.optimizer.groups for name in group.names}
            for name, parameter in model.named_parameters():
                parameter.requires_grad &= name in held
        return model

    def datasets(self) -> Datasets:
        live, per_epoch, valid = self.live, self.live.order.rows_per_epoch, self.live.parts.valid_data
        return Datasets(
            train=partial(in_epochs, live.parts.train_data, live.order),
            rows_in=lambda epochs: round(epochs * per_epoch),
            fingerprint=live.fingerprint,
            valid=None if valid is None else RowsBy(len(valid), lambda number: _ValidRow(number, valid[number])),
            summary=live.summary,
        )

    def collate(self, rows: Sequence[Any]) -> Batch:
        numbers = [row.number for row in rows if isinstance(row, _ValidRow)]
        wrapped = collated(self.live.parts, [row.row for row in rows] if numbers else rows)
        batch: dict[str, Any] = {"wrapped": replace(wrapped, weight=self.live.weigh(wrapped), valid_numbers=numbers)}
        return batch

    def measure(self, batch: Mapping[str, Any]) -> BatchSize:
        wrapped = batch["wrapped"]
        return BatchSize(wrapped.weight, wrapped.tokens, round(wrapped.weight))

    def loss(self, model: nn.Module, batch: Mapping[str, Any]) -> Output:
        wrapped = batch["wrapped"]
        mean, logits = forward(self.live.parts, model, wrapped)
        if wrapped.valid_numbers:
            self.live.metrics.collect(wrapped, logits)
        # A mean of nothing is NaN, and its sum is 0.
        return Output((mean if wrapped.weight else mean.nan_to_num()) * wrapped.weight)

    def save_assets(self, model: nn.Module, folder: Path) -> None:
        super().save_assets(model, folder)
        if settings := getattr(self.live.parts.model, "generation_config", None):
            settings.to_json_file(folder / "generation_config.json")
        if hasattr(self.live.parts.tokenizer, "save_pretrained"):
            self.live.parts.tokenizer.save_pretrained(folder)
