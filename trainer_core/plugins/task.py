"""The base class of tasks, which define the training rows and the loss."""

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
    from trainer_core.model.processor import Processor
    from trainer_core.model.prompt_format import PromptFormat

Weights = Literal["fresh", "tuned", "adapted"]
"""What a run trains: newly initialised weights (`fresh`), all weights of a trained model (`tuned`), or LoRA
(`adapted`)."""
_RATES_WIDTH = 4096


@dataclass(frozen=True)
class BatchSize:
    """The size of a batch, which `Task.measure` returns. Each number is summed over all the micro-batches of a step."""

    weight: float
    """What the summed loss is divided by, such as the number of label tokens or of pairs."""
    tokens: int
    """The number of input tokens, not counting padding."""
    label_tokens: int
    """The number of tokens that count toward the loss."""


@dataclass(frozen=True)
class Output:
    """The loss and metrics of one micro-batch, which `Task.loss` returns."""

    loss: torch.Tensor
    """The loss as a sum over the batch, in fp32. It must never be a mean."""
    metrics: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Further sums over the batch, by name. Each is divided by the step's `BatchSize.weight` and logged."""
    predictions: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Tensors with an entry for each example, by name. In validation, those of all batches go to `Task.scores`."""


@dataclass(frozen=True)
class Question:
    """A prompt and its expected answer, which `Task.questions` returns for `eval.generate`."""

    prompt: Sequence[int]
    """The token ids of the prompt. Those from `Tokens.as_list` bring their images along."""
    expected: Sequence[int]
    """The token ids of the expected answer, without its stop token."""


class Task(ABC):
    """The base class of a task, which defines the training rows and the loss.

    Implement `datasets`, `collate`, `measure` and `loss`, or start from a subclass that reads the data for you, such as
    `ExampleTask`. Each rank has its own instance for each phase. See [Write a task](../guides/tasks.md).
    """

    Options: ClassVar[type[options.Options]] = options.Options
    """The class that defines the keys which a recipe may set under `tasks.NAME`."""
    Callback: ClassVar[type[callback.Callback]] = callback.Callback
    """The callback class that holds the task's state. A run creates one instance with the task's options, and all its
    phases share it as `self.callback`."""
    learning_rates: ClassVar[Mapping[Weights, float]] = {"tuned": 2e-5, "adapted": 2e-4}
    """The default `optimizer.lr` for training all weights of a trained model (`tuned`) and for LoRA (`adapted`). The
    first is for a hidden size of 4,096, and is [scaled for other sizes](defaults.md#learning-rate-and-weight-decay)."""
    pretrains: ClassVar[bool] = False
    """Whether a run from trained weights uses the defaults of pretraining, for weight decay and for the load-balancing
    loss of a mixture of experts."""
    loss_is_log_perplexity: ClassVar[bool] = False
    """Whether the loss is the mean next-token cross-entropy, so that its exponential is a perplexity."""
    main_scores: ClassVar[Sequence[str]] = ()
    """The names of the validation scores that a finished run prints for before and after training. By default it prints
    all of them."""
    heads: ClassVar[Sequence[str]] = ()
    """The names of modules that the starting model may lack, such as a score head. They are then newly initialised, and
    under LoRA they train in full."""
    needs_reference: bool = False
    """Whether the task needs a frozen copy of the starting model, which `api.reference_of` gives."""
    teacher: Teacher | None = None
    """The frozen teacher model that `api.distillation_loss` uses, if the task has one."""
    uses_dropout: ClassVar[bool] = True
    """Whether the model's own dropout is on in training. A LoRA adapter's dropout applies either way."""
    text_only: ClassVar[bool] = False
    """Whether the batches hold only text and the images of `model_processor`. If so, a model's vision and audio towers
    are frozen, unless `model.vision.train` is set."""
    model_processor: Processor | None = None
    """What turns images into tokens and pixel values. `RowFormatTask.datasets` sets it if the data has images."""
    length_of: Callable[[Any], int] | None = None
    """A function that returns a row's length. If it is set, rows of similar length share a micro-batch, which reduces
    padding."""
    shares_prompts: bool = False
    """Whether `row_losses`, `token_losses` and `hidden_states` may compute the tokens that a batch's rows start with
    only once. Each row must hold one sequence, with `labels` and `lengths`. If `loss` changes the ids or labels, it
    must call `with_places` again."""
    uses_model_loss: ClassVar[bool] = True
    """Set this to False if `loss` never lets the model compute its own loss. A plugin that sets the model's
    `loss_function` would then have no effect, and is refused."""
    prefetches: bool = False
    """Whether the next rows are read and collated in a background thread. If so, that code must not use the global
    random generators of Python, NumPy or torch, because dropout is using them. If not, those generators are seeded for
    each row."""
    device_type: str = "cpu"
    """The type of device that the batches are moved to, `cpu` or `cuda`. EnvTrainer sets it."""
    make_optimizer: Callable[[list[dict[str, Any]]], torch.optim.Optimizer] | None = None
    """A function that takes torch parameter groups, and returns an optimizer to use instead of the recipe's. That
    optimizer decides how each group's `weight_decay` is applied."""
    rolls_out: ClassVar[bool] = False
    """Set this to True if the task implements `roll_out`, to make each step's rows with the current weights."""
    sampling: Sampling | None = None
    """The settings with which `roll_out` generates answers, if it does. `trainer plan` reads them."""
    is_correct: Callable[..., bool] | None = None
    """A function that judges an answer in `eval.generate`, instead of exact match. Its keyword arguments are the texts
    `prompt`, `answer` and `expected`, and `stopped`, which says whether the answer ended with a stop token."""

    def __init__(self, recipe: schema.Recipe, options: Any) -> None:
        """Stores the recipe as `self.recipe`, and the validated instance of `Options` as `self.options`."""
        self.recipe = recipe
        self.options = options
        self.earlier = Earlier()
        """What earlier parts of the run have decided about the data. EnvTrainer sets it before each call of
        `datasets`."""

    @cached_property
    def callback(self) -> Any:
        """The run's instance of `Callback`, which holds the task's state."""
        return self.Callback(self.options)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The recipe's tokenizer, or None if it has none."""
        return location.find_tokenizer(self.recipe.model)

    @cached_property
    def config(self) -> Any:
        """The model's transformers config, with the changes in `model.config` applied."""
        from trainer_core.model.config import build_config

        return build_config(self.recipe, self.tokenizer)

    def starting_config(self) -> dict[str, Any]:
        """Return the `config.json` that the starting model was saved with, which is the adapter's if there is one."""
        from trainer_core.model.config import starting_config

        return starting_config(self.recipe.model)

    def check(self) -> Iterable[Problem]:
        """Return the problems that quick checks find, such as missing files. It is called before torch is imported."""
        yield from location.check_model(self.recipe.model)
        for key, about in ExampleKeys.model_fields.items():
            # Every stored recipe has `pack` and `too_long: truncate`, and both are harmless when rows are always full.
            value = getattr(self.recipe.data, key)
            if key != "pack" and (key, value) != ("too_long", "truncate") and value != about.default:
                yield Problem(f"the task {self.recipe.task} does not use it; remove it", f"data.{key}")

    def defaults(self, weights: Weights) -> dict[str, Any]:
        """Return default values by dotted key, for the `open_keys` that a new run's recipe leaves out.

        `weights` is `fresh` for training from scratch, `tuned` for training all weights of a trained model, or
        `adapted` for LoRA.
        """
        from trainer_core.model.adapters import adapter_files
        from trainer_core.model.losses import balance, expert_bias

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
            chosen |= expert_bias.defaults(self.config) if as_pretraining and weights != "adapted" else {}
        return chosen | adapter_files.defaults(self.recipe.model)

    def model(self) -> nn.Module:
        """Construct the model, which is a causal language model by default. EnvTrainer keeps its parameters on the meta
        device, and fills them later."""
        from trainer_core.model.config import causal_model

        return causal_model(self.config)

    def companions(self) -> Mapping[str, Companion]:
        """Return the frozen models that the task computes with, by name. The engine shards them, and `api.companion`
        gives access to one."""
        named = {REFERENCE: Reference() if self.needs_reference else None, TEACHER: self.teacher}
        return {name: one for name, one in named.items() if one is not None}

    @abstractmethod
    def datasets(self) -> Datasets:
        """Open the data. It is called before the launch and again on each rank, so cache whatever is slow."""

    @abstractmethod
    def collate(self, rows: Sequence[Any]) -> Batch:
        """Combine rows into one micro-batch, which is a dict of CPU tensors. EnvTrainer moves them to the device."""

    @abstractmethod
    def measure(self, batch: Batch) -> BatchSize:
        """Return the size of a collated micro-batch. The step's loss is divided by the sum of the `weight`s on all
        replicas."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Output:
        """Run the model on one micro-batch, and return the loss as a sum over the batch, never a mean. It is called on
        every rank, in training and in validation."""

    def scores(self, predictions: Mapping[str, torch.Tensor]) -> Mapping[str, float]:
        """Return the validation scores that are not sums, such as F1, given all examples' `Output.predictions` in fp64
        on the CPU."""
        return {}

    def roll_out(self, rows: Sequence[Any], turn: Turn) -> Rollout:
        """Return the rows to train on, given all of a step's rows and access to the current model through `turn`.

        If `rolls_out` is True, every rank calls it before each step that is not skipped, and instead of `loss` in
        validation.
        """
        raise NotImplementedError

    def held_bytes(self) -> int:
        """Return the bytes that the task keeps on each device outside the engine, for `trainer plan`."""
        return 0

    def close(self) -> None:  # noqa: B027
        """Release the task's resources, such as processes that it started. Each rank calls it last."""

    def show(self, row: Any) -> Mapping[str, Any]:
        """Return a row in the form that `trainer batch` prints: its `input_ids`, and `labels` with -100 where there is
        no loss."""
        return {name: tensor[0].tolist() for name, tensor in self.collate([row]).items()}

    def full_row(self) -> Any:
        """Return a synthetic row of `data.seq_len` tokens, or None. With one, `trainer plan` works before the data
        exists."""
        return None

    def questions(self, split: str, most: int) -> Sequence[Question]:
        """Return the first `most` questions of the split `valid` or `test`, which must be the same on every rank.
        Implement it to support `eval.generate` and `trainer eval --generate`."""
        raise UserError(
            f"the task {self.recipe.task} has no answers to generate; leave out eval.generate and --generate"
        )

    def notices(self) -> Iterable[str]:
        """Return notes to show to the user at the start of a run."""
        return ()

    def why_no_gradient(self) -> str:
        """Return the likely cause and its fix, for the error that ends a run in which no step has had a gradient."""
        return "the loss does not change with the weights that train; check the rows with `trainer batch`, and the loss"

    def prompt_format(self) -> PromptFormat | None:
        """Return the prompt format to save with the finished model. By default it is that of the starting model."""
        from trainer_core.model.prompt_format import starting_format

        return starting_format(self.recipe.model)

    def stop_tokens(self) -> Sequence[int]:
        """Return the ids of the tokens that end the answers in training. The finished model stops generating at
        them."""
        return ()

    def _served_stops(self) -> list[int]:
        end = self.tokenizer.eos_id if self.tokenizer else None
        return [*self.stop_tokens(), *([] if end is None else [end])]

    def served_stops(self) -> list[int]:
        """Return exactly the stop tokens of the exported model. Generate with these, so that a model which would not
        stop when it is served does not stop during the run either."""
        from trainer_core.model.generation_config import generation_settings

        return list(generation_settings(self.recipe.model, self.config, self._served_stops())["eos_token_id"])

    def save_assets(self, model: nn.Module, folder: Path) -> None:
        """Write the finished model's files other than the weights to `folder`: its config, generation settings,
        tokenizer and prompt format."""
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
