"""A task says what the rows and the loss are."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from trainer_core.errors import Problem, UserError
from trainer_core.model import location
from trainer_core.model.companions import REFERENCE, TEACHER, Companion, Reference, Teacher
from trainer_core.model.labels import Batch
from trainer_core.plugins import callback
from trainer_core.plugins.datasets import Datasets, Earlier
from trainer_core.plugins.rollout import Rollout, Sampling, Turn
from trainer_core.recipe import options, schema
from trainer_core.recipe.examples import ExampleKeys

if TYPE_CHECKING:
    import torch
    from torch import nn

    from indexed_data.tokenizer import Tokenizer
    from trainer_core.model.prompt_format import PromptFormat

Weights = Literal["fresh", "tuned", "adapted"]
"""What a run trains: weights from their initialiser, trained ones in full, or LoRA adapters."""
_RATES_WIDTH = 4096


@dataclass(frozen=True)
class BatchSize:
    weight: float
    """What the loss sum is to be divided by: label tokens, or pairs."""
    tokens: int
    """Tokens read, padding aside."""
    label_tokens: int


@dataclass(frozen=True)
class Output:
    loss: torch.Tensor
    """The sum over the batch, in fp32; never a mean."""
    metrics: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Further sums. Each is logged divided by the weight."""


@dataclass(frozen=True)
class Question:
    """In token ids."""

    prompt: Sequence[int]
    expected: Sequence[int]
    """Without the token that ends it."""


class Task(ABC):
    Options: ClassVar[type[options.Options]] = options.Options
    """Its part of the recipe, `tasks.NAME`."""
    Callback: ClassVar[type[callback.Callback]] = callback.Callback
    """Holds the task's state. A run makes one, with the task's options, and all its phases share it as `callback`."""
    learning_rates: ClassVar[Mapping[Weights, float]] = {"tuned": 2e-5, "adapted": 2e-4}
    """The defaults of `optimizer.lr` for trained weights, in a model 4,096 wide."""
    pretrains: ClassVar[bool] = False
    """Whether trained weights keep pretraining's defaults: its weight decay, and an expert model's balance loss."""
    loss_is_log_perplexity: ClassVar[bool] = False
    main_scores: ClassVar[Sequence[str]] = ()
    """The validation scores that a finished run compares with those before training. By default, all of them."""
    heads: ClassVar[Sequence[str]] = ()
    """Modules that published weights may lack. They then start fresh, and under LoRA they train in full."""
    needs_reference: bool = False
    """Whether its `companions` have the starting model, for `api.reference_of`."""
    teacher: Teacher | None = None
    """One of its `companions`, for `api.distillation_loss`."""
    uses_dropout: ClassVar[bool] = True
    """If not, the model's own dropout is off. An adapter's still applies."""
    text_only: ClassVar[bool] = False
    """Whether its batches hold text alone. A model's vision and audio towers are then frozen."""
    length_of: Callable[[Any], int] | None = None
    """Given a row. If it is set, rows of like length share a micro-batch, which saves padding."""
    uses_model_loss: ClassVar[bool] = True
    """If `loss` never lets the model compute its own, a plugin that sets the model's `loss_function` is refused."""
    prefetches: bool = False
    """Read and collate the next rows in a thread. They must then not draw from Python's, NumPy's or torch's global
    random generators, which dropout is using. Otherwise those are seeded for each row."""
    device_type: str = "cpu"
    """Where the batches will go, `cpu` or `cuda`. The core sets it."""
    make_optimizer: Callable[[list[dict[str, Any]]], torch.optim.Optimizer] | None = None
    """Given parameter groups, an optimizer in place of the recipe's. It applies their `weight_decay` its own way."""
    rolls_out: ClassVar[bool] = False
    """Whether it makes each step's rows from the present weights, in `roll_out`."""
    sampling: Sampling | None = None
    """If its `roll_out` has answers written: how, for `trainer plan`."""
    is_correct: Callable[..., bool] | None = None
    """For `eval.generate`, in place of exact match. It is given the texts `prompt`, `answer` and `expected`, and
    whether the answer `stopped`, all by name."""

    def __init__(self, recipe: schema.Recipe, options: Any) -> None:
        self.recipe = recipe
        self.options = options
        self.earlier = Earlier()
        """The core sets it before each call of `datasets`."""

    @cached_property
    def callback(self) -> Any:
        return self.Callback(self.options)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return location.find_tokenizer(self.recipe.model)

    @cached_property
    def config(self) -> Any:
        """The recipe's transformers config."""
        from trainer_core.model.config import build_config

        return build_config(self.recipe, self.tokenizer)

    def check(self) -> Iterable[Problem]:
        """Quick checks, such as for missing files, made before torch is imported."""
        yield from location.check_model(self.recipe.model)
        for key, about in ExampleKeys.model_fields.items():
            # A stored recipe has these two whatever its task, and for full rows both are true.
            value = getattr(self.recipe.data, key)
            if key != "pack" and (key, value) != ("too_long", "truncate") and value != about.default:
                yield Problem(f"the task {self.recipe.task} does not use it; remove it", f"data.{key}")

    def defaults(self, weights: Weights) -> dict[str, Any]:
        """Values, by dotted key, for the open keys that a new run's recipe leaves out."""
        from trainer_core.model.adapters import adapter_files
        from trainer_core.model.losses import balance

        try:
            config = self.config.get_text_config() if hasattr(self.config, "get_text_config") else None
        except UserError:  # a task that builds its own model needs none, and any other reports this from `model`
            config = None
        rate = 3e-4 if weights == "fresh" else self.learning_rates[weights]
        width = self.recipe.model.init.mup_base_width or getattr(config, "hidden_size", _RATES_WIDTH)
        if weights != "adapted":  # narrower models take larger steps
            rate *= math.sqrt(_RATES_WIDTH / width)
        as_pretraining = weights == "fresh" or self.pretrains
        decay = 0.1 if as_pretraining and weights != "adapted" else 0.0
        chosen: dict[str, Any] = {"optimizer.lr": float(f"{rate:.1e}"), "optimizer.weight_decay": decay}
        chosen["eval.at_start"] = weights != "fresh"
        if self.loss_is_log_perplexity and config is not None:
            chosen |= balance.defaults(self.config, as_pretraining)
        return chosen | adapter_files.defaults(self.recipe.model)

    def model(self) -> nn.Module:
        """Construct the model. The core keeps its parameters on the meta device and fills them later."""
        from trainer_core.model.config import causal_model

        return causal_model(self.config)

    def companions(self) -> Mapping[str, Companion]:
        """The frozen models that it computes with, by name. The engine shards them, and `api.companion` gives one."""
        named = {REFERENCE: Reference() if self.needs_reference else None, TEACHER: self.teacher}
        return {name: one for name, one in named.items() if one is not None}

    @abstractmethod
    def datasets(self) -> Datasets:
        """Open the data. Called before launch and again on each rank, so cache what is slow."""

    @abstractmethod
    def collate(self, rows: Sequence[Any]) -> Batch: ...

    @abstractmethod
    def measure(self, batch: Batch) -> BatchSize: ...

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Output: ...

    def roll_out(self, rows: Sequence[Any], turn: Turn) -> Rollout:
        """If it `rolls_out`: the rows to train on, from all of a step's rows and the present weights. Every rank
        calls it, before each step that is not skipped and in place of the loss on held-out rows."""
        raise NotImplementedError

    def held_bytes(self) -> int:
        """For `trainer plan`: what it keeps on each device outside the engine."""
        return 0

    def close(self) -> None:  # noqa: B027
        """End what it has started. A rank calls it last."""

    def show(self, row: Any) -> Mapping[str, Any]:
        """A row for `trainer batch`: its `input_ids`, and `labels` with -100 where there is no loss."""
        return {name: tensor[0].tolist() for name, tensor in self.collate([row]).items()}

    def full_row(self) -> Any:
        """A made-up row of `data.seq_len` tokens. With it, `trainer plan` works before the data exists."""
        return None

    def questions(self, split: str, most: int) -> Sequence[Question]:
        """For `eval.generate` and `trainer eval --generate`: the first of `valid` or `test`, the same on every rank."""
        raise UserError(
            f"the task {self.recipe.task} has no answers to generate; leave out eval.generate and --generate"
        )

    def notices(self) -> Iterable[str]:
        """What the user should read at the start of a run."""
        return ()

    def why_no_gradient(self) -> str:
        """The cause and its fix, for the error that ends a run in which no step has had a gradient."""
        return "the loss does not change with the weights that train; check the rows with `trainer batch`, and the loss"

    def prompt_format(self) -> PromptFormat | None:
        """How the finished model is to be prompted. By default, as the model that the run starts from."""
        from trainer_core.model.prompt_format import starting_format

        return starting_format(self.recipe.model)

    def stop_tokens(self) -> Sequence[int]:
        """The tokens that end the answers which it trains. The finished model stops at them."""
        return ()

    def _served_stops(self) -> list[int]:
        end = self.tokenizer.eos_id if self.tokenizer else None
        return [*self.stop_tokens(), *([] if end is None else [end])]

    def served_stops(self) -> list[int]:
        """Those of the export and no others, so that a model which cannot stop when it is served does not here."""
        from trainer_core.model.generation_config import generation_settings

        return list(generation_settings(self.recipe.model, self.config, self._served_stops())["eos_token_id"])

    def save_assets(self, model: nn.Module, folder: Path) -> None:
        """Write what goes beside the weights in a finished model: its config and tokenizer."""
        from trainer_core.model.config import save_config
        from trainer_core.model.generation_config import save_generation_settings

        save_config(model, self.recipe.model, folder)
        writer: Any = model
        if hasattr(model, "can_generate") and writer.can_generate():
            save_generation_settings(self.recipe.model, model.config, self._served_stops(), folder)
        if self.tokenizer is not None:
            self.tokenizer.save(folder)
        if (prompt_format := self.prompt_format()) is not None:
            prompt_format.save(folder)
