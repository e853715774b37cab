"""The recipe's keys. docs/reference/recipe.md is generated from the docstrings of their fields."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from trainer_core.errors import UserError, locating
from trainer_core.recipe.data import Data
from trainer_core.recipe.explain import validated
from trainer_core.recipe.functions import FunctionName
from trainer_core.recipe.layers import LENGTH_KEYS, read_layers
from trainer_core.recipe.model import Model
from trainer_core.recipe.optimizer import GroupRule as GroupRule
from trainer_core.recipe.optimizer import Optimizer as Optimizer
from trainer_core.recipe.optimizer import Schedule as Schedule
from trainer_core.recipe.options import SWITCH, FreeKeys, Options
from trainer_core.recipe.phases import Phase
from trainer_core.recipe.values import (
    Count,
    CountOrZero,
    Duration,
    NonNegative,
    Period,
    Positive,
    PowerOfTwo,
    Steps,
    Text,
    Texts,
    filled_in,
    period,
    rate_of,
    steps_in,
)
from trainer_core.stores import store_path

MOST_STEPS = 10**10
R = TypeVar("R", bound="Recipe")


class Spikes(Options):
    sigma: Positive = 6
    """A step is a spike if its loss or gradient norm is more than this many standard deviations above the recent
    mean."""
    window: Annotated[Count, Field(ge=4, le=10_000)] = 128
    """The number of recent updates over which the mean is taken. Detection begins after half as many updates. This many
    spikes in a row stop the run."""
    roll_back: bool = True
    """If the spikes continue, roll back to an earlier checkpoint and skip the data that led to them."""
    patience: Count = 8
    """The number of spikes in a row that cause a roll-back. The same number of steps before the first spike are skipped
    too."""


class Train(Options):
    open_keys = ("global_batch", "balance_loss", "balance_bias")

    steps: Annotated[Count, Field(le=MOST_STEPS)] | None = None
    """The length of the run in optimizer steps. Set exactly one of `steps`, `epochs` and `tokens`."""
    epochs: Positive | None = None
    """The length of the run in passes over the training data. The last batch may be smaller than the others."""
    tokens: Count | None = None
    """The length of the run in tokens, as in `20B`. It is rounded up to whole steps."""
    global_batch: Annotated[Count, Field(le=10**7)] = 8
    """The number of sequences (rows) in one optimizer step, over all ranks. The default is 8, or less if 8 would give
    the run fewer than 20 steps."""
    micro_batch: Count | Literal["auto"] = 2
    """The maximum number of sequences in one forward pass on a device, or `auto` for as many as should fit in memory.
    It affects only speed, memory, rounding and dropout masks. Because of the last two, it cannot change during an exact
    run."""
    exact: bool = False
    """Make the run bitwise identical on any number of ranks, and on any engine that supports this. See
    [exact runs](../guides/exact.md)."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision to compute in: `fp32`, `bf16` or `fp16`. `auto` is fp32 on a CPU and bf16 on a GPU, or fp16 if the
    GPU lacks bf16. With `auto`, a resumed run keeps its earlier precision."""
    loss_scale: PowerOfTwo = 1024
    """The initial loss scale in fp16, which must be a power of two. An overflow skips the step and halves the scale."""
    loss_scale_window: Count = 1000
    """The number of steps without an overflow after which the fp16 loss scale doubles."""
    compile: Literal["auto"] | bool = "auto"
    """Compile each block with `torch.compile`. `auto` does so if the engine supports it and the run is long enough."""
    cuda_graphs: bool = False
    """Generate answers on a GPU by replaying a [CUDA graph](../design/generation.md#cuda-graphs) for each token. It has
    no effect on a CPU."""
    z_loss: NonNegative = 0.0
    """The weight of the z-loss, which is the squared log-sum-exp of the logits. A common value is `1e-4`. It is logged
    separately from `loss`."""
    balance_loss: NonNegative = 0.0
    """The weight of each layer's load-balancing loss in a mixture-of-experts model. That loss is computed for each
    sequence, and logged separately from `loss`. The [default](../guides/pretraining.md#the-default-load-balancing-loss)
    follows the model's config."""
    balance_bias: NonNegative = 0.0
    """How far each update moves the bias with which a router such as DeepSeek-V3's chooses its experts: down for those
    that got more than the mean of the step's tokens, and up for the others. The
    [default](../guides/experts.md#balancing-by-a-bias) is 0.001 in pretraining."""
    skip_steps: list[Steps] = []
    """A list of steps (`7`) and ranges of steps (`100-120`) to skip. Their data is not trained on, and the weights are
    not updated."""
    spikes: Annotated[Spikes | None, SWITCH] = None
    """Skip the steps whose loss or gradient norm is far above that of recent steps. `{}` uses the default settings."""
    max_bad_steps: Count = 10
    """The run stops after this many steps in a row whose loss or gradient is not finite. Overflows that lower the fp16
    loss scale do not count."""
    hang_timeout: Duration = "30m"
    """A job with several ranks is ended if it makes no progress for this long. Each rank's stack trace is then
    reported."""

    @property
    def rows_at_once(self) -> int:
        """`micro_batch` as a number. A launch replaces `auto` first, and commands that do not train use one row."""
        return 1 if self.micro_batch == "auto" else self.micro_batch

    def skips(self, step: int) -> bool:
        return any(step in steps_in(steps) for steps in self.skip_steps)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        given = [f"train.{key}" for key in LENGTH_KEYS if getattr(self, key) is not None]
        if not given:
            raise ValueError("give the run a length: train.steps, train.epochs or train.tokens")
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each give the length; keep one")
        return self


class Generate(Options):
    max_samples: Count = 64
    """The maximum number of held-out examples for which an answer is generated at each validation."""
    max_new_tokens: Count = 256
    """The maximum number of tokens in a generated answer."""
    batch_size: Count = 8
    """The number of answers that a rank generates at once."""
    score: FunctionName | None = None
    """A function that scores each answer, written as `file.py:function`. It is given the texts `prompt`, `answer` and
    `expected`, and returns a number."""


class Benchmark(Options):
    name: Text
    """The name of an lm-eval task, group or tag, or a `.yaml` file that defines a task or group."""
    num_fewshot: CountOrZero | None = None
    """The number of solved examples that are shown before each question. The default is the task's own number."""
    limit: Count | None = None
    """Score only this many documents from the start of each task."""
    apply_chat_template: bool = False
    """Format each question with the model's chat template."""
    max_length: Count | None = None
    """The maximum context length, in tokens. The default is the model's number of positions. For a rolling perplexity,
    and for a model that is trained from scratch, the default is `data.seq_len`."""
    batch_size: Count = 8
    """The number of answers that a rank generates at once, in a benchmark that generates text."""


def _by_name(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


class Eval(Options):
    open_keys = ("at_start",)

    every: Period = 500
    """The interval between validations, in steps or in epochs (`1 epoch`). With 0, there are none during training, but
    the last step is still validated."""
    patience: Count | None = None
    """Stop early after this many validations in a row without a lower loss. The run then counts as finished, and writes
    its model."""
    max_samples: Count = 1024
    """The maximum number of held-out rows in one evaluation."""
    at_start: bool = False
    """Also validate, and score the benchmarks, before the first step. The default is `true` for a run that starts
    from trained weights. That validation never counts as the best step, or toward `patience`."""
    generate: Annotated[Generate | None, SWITCH] = None
    """At each validation, also generate answers with greedy decoding, and score them. `{}` uses the default
    settings."""

    benchmarks: list[Annotated[Benchmark, BeforeValidator(_by_name, json_schema_input_type=str | Benchmark)]] = []
    """The lm-eval [benchmarks](../guides/benchmarks.md) to score during the run and at its end. Each is a name, a
    `.yaml` file or `{name, limit, ...}`."""
    benchmark_every: Period | None = None
    """The interval between benchmark runs, in steps or in epochs (`1 epoch`). The default is `eval.every`."""

    @property
    def benchmark_period(self) -> int | str:
        return self.every if self.benchmark_every is None else self.benchmark_every

    @field_validator("benchmarks", mode="before")
    @classmethod
    def _listed(cls, benchmarks: Any) -> Any:
        return [benchmarks] if isinstance(benchmarks, str | dict) else benchmarks


class Checkpoint(Options):
    every: Annotated[int | str, BeforeValidator(lambda value: value if value == "auto" else period(value))] = 500
    """The interval between checkpoints, in steps or in epochs (`1 epoch`). With 0, the run saves only when it stops or
    finishes. `auto` chooses the interval from how long a save takes and how often the run has failed."""
    every_minutes: Positive | None = None
    """Also save a checkpoint whenever the last one is this many minutes old."""
    keep: Count | Literal["all"] = 3
    """The number of newest checkpoints to keep, or `all`."""
    keep_every: Count | None = None
    """Also save at every multiple of this many steps, and never delete those checkpoints."""
    keep_best: bool = False
    """Also save whenever the validation loss is the lowest so far, and keep the best checkpoint."""
    ship: Literal["last", "best"] = "last"
    """Which checkpoint becomes the finished model in `model/`: the `last` or the `best`. `best` is the one with the
    lowest validation loss, and implies `keep_best`."""
    precision: Literal["fp32", "bf16", "fp16", "base"] = "fp32"
    """The precision of the weights in `model/`: `fp32`, `bf16`, `fp16`, or `base` for that of `model.path`. Checkpoints
    and snapshots stay in fp32."""
    merge: bool = True
    """Under LoRA, also write a merged model to `merged/` if the adapter alone would behave differently in peft than it
    did in training."""
    snapshot_every: Count | None = None
    """The number of steps between snapshots. A snapshot is a weights-only copy in `snapshots/`, which `from_pretrained`
    can load."""

    @property
    def period(self) -> int | str:
        return 0 if self.every == "auto" else self.every

    @property
    def keeps_best(self) -> bool:
        return self.keep_best or self.ship == "best"


class Log(Options):
    every: Count = 1
    """The number of steps between logged steps. Skipped steps and the last step are always logged."""
    layers: bool = False
    """At logged steps, record the norms of each layer's weights, gradient and update."""
    profile_steps: list[Count] = []
    """The steps for which each rank writes a profiler trace to `logs/`. Open the traces in Perfetto or Chrome."""


class Recipe(Options):
    """The validated settings that define a run. Read one with `Recipe.load`. [Recipe keys](recipe.md) lists them
    all."""

    task: Text
    """The task, which defines the data format and the loss. It is `pretrain`, `sft`, `reward`, `dpo`, `kto`, `grpo`,
    `distill`, `classify`, or the name of a plugin's task."""
    env: Text = "pytorch"
    """The [backend](../guides/engines.md) that trains the model: `pytorch`, `deepspeed`, `bmtrain`, or the name of a
    plugin's backend. `--env` overrides it."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device type: `cpu`, `cuda` or `auto`. `auto` uses GPUs if there are any, and stops with an error if torch
    cannot use them."""
    run_dir: Text = "runs/run"
    """The folder for the run's checkpoints, logs and finished model, or a bucket's URL. For a recipe file `NAME.yaml`,
    the default is `runs/NAME`."""
    seed: Annotated[CountOrZero, Field(lt=2**32)] = 2023
    """The random seed for the order of the data, the initialisation of weights and dropout."""
    plugins: Texts = []
    """The modules or `.py` files to load as [plugins](../guides/plugins.md), in addition to those that are installed
    with an entry point."""
    model: Model
    data: Data
    train: Train
    phases: Annotated[list[Phase], Field(max_length=1000)] = []
    """A list of planned changes to the batch size and the data during the run, in the order in which they happen."""
    optimizer: Optimizer = Field(default_factory=Optimizer)
    schedule: Schedule = Field(default_factory=Schedule)
    eval: Eval = Field(default_factory=Eval)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    log: Log = Field(default_factory=Log)
    backends: FreeKeys = {}
    """The options of each backend, under its name. Only those of the selected backend are used."""
    tasks: FreeKeys = {}
    """The options of each task, under its name. Only those of the selected task are used."""
    callbacks: FreeKeys = {}
    """The [callbacks](../guides/callbacks.md) to run, by name. Each value is the callback's options, or `true` or
    `false` to turn it on or off."""
    observers: FreeKeys = {}
    """The observers, such as `tensorboard` or `wandb`, by name. Each value is the observer's options, or `true` or
    `false` to turn it on or off."""

    _places: dict[str, str] = PrivateAttr(default_factory=dict)
    _filled: dict[str, dict[str, Any]] = PrivateAttr(default_factory=dict)

    @field_validator("run_dir")
    @classmethod
    def _is_a_folder(cls, run_dir: str) -> str:
        try:
            store_path(filled_in(run_dir))
        except UserError as error:
            raise ValueError(str(error)) from None
        return run_dir

    @model_validator(mode="after")
    def _decay_goes_down(self) -> Self:
        if "lr" in self.optimizer.model_fields_set and (fault := min_lr_fault(self)):
            raise ValueError(fault)
        return self

    @classmethod
    def load(cls, source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Self:
        """Read a recipe from a YAML file or a mapping, merge in what it `extends`, and apply `KEY=VALUE` overrides. It
        raises `UserError` if the result is not valid."""
        return _built(cls, *read_layers(source, overrides))


def min_lr_fault(recipe: Recipe) -> str | None:
    lowest, peak = recipe.schedule.min_lr, recipe.optimizer.lr
    if rate_of(lowest, peak) <= peak:
        return None
    return f"schedule.min_lr {lowest} is above optimizer.lr, which is {peak:g}; lower it, or write 10%"


def located(recipe: Recipe) -> AbstractContextManager[None]:
    """Adds to each problem that is raised within it the file and line that set its key."""
    return locating(recipe._places)


def layers_of(source: Recipe | str | os.PathLike[str] | Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the keys that were set explicitly, and the place where each was set."""
    if isinstance(source, Recipe):
        return source.model_dump(mode="json", exclude_unset=True), source._places
    return read_layers(source, ())


def from_layers(values: dict[str, Any], places: dict[str, str]) -> Recipe:
    return _built(Recipe, values, places)


def _built(kind: type[R], values: dict[str, Any], places: dict[str, str]) -> R:
    with locating(places):
        recipe = validated(kind, values)
    recipe._places = places
    return recipe
