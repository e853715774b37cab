"""The recipe's keys. docs/recipe.md is made from these descriptions."""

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
from trainer_core.recipe.options import FreeKeys, Options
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
from trainer_core.stores.addresses import is_address, key_of

MOST_STEPS = 10**10
R = TypeVar("R", bound="Recipe")


class Spikes(Options):
    sigma: Positive = 6
    """How many standard deviations above the mean make a spike."""
    window: Annotated[Count, Field(ge=4, le=10_000)] = 128
    """The updates that the mean is taken over, once half as many are made. So many spikes in a row stop the run."""
    roll_back: bool = True
    """If the spikes go on, return to an earlier checkpoint, and pass over the rows that led to them."""
    patience: Count = 8
    """The spikes in a row that cause that. As many steps before the first are passed over too."""


class Train(Options):
    open_keys = ("global_batch", "balance_loss")

    steps: Annotated[Count, Field(le=MOST_STEPS)] | None = None
    """The run's length in steps. Give one of `steps`, `epochs` and `tokens`."""
    epochs: Positive | None = None
    """The length in passes over the training data. The last batch may be short."""
    tokens: Count | None = None
    """The length in tokens (`20B`), rounded up to whole steps."""
    global_batch: Annotated[Count, Field(le=10**7)] = 8
    """Rows in a step, over all ranks. By default 8, or fewer where that would give the run under 20 steps."""
    micro_batch: Count | Literal["auto"] = 2
    """The most rows in one forward pass, or `auto` for as many as should fit. It changes speed, memory, rounding and
    dropout's masks, and so is fixed in an exact run."""
    exact: bool = False
    """Give the same bits on any number of ranks and on any engine that can. See [exact runs](exact.md)."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is fp32 on a CPU, and on a GPU bf16, or fp16 where that is lacking. A continued run keeps its own."""
    loss_scale: PowerOfTwo = 1024
    """fp16: where the dynamic scale starts. An overflow skips the step and halves it."""
    loss_scale_window: Count = 1000
    """fp16: steps without an overflow after which the scale doubles."""
    compile: Literal["auto"] | bool = "auto"
    """Compile each block with `torch.compile`. `auto` does where the engine can and the run is long enough."""
    z_loss: NonNegative = 0.0
    """The weight of the logits' squared log-sum-exp, often `1e-4`. It is logged apart from `loss`, as is the next."""
    balance_loss: NonNegative = 0.0
    """Expert models: the weight of each layer's load-balancing loss, taken for each row. By default the balance
    that the model's config asks for."""
    skip_steps: list[Steps] = []
    """Steps (`7`) and ranges of them (`100-120`) whose rows are passed over, with no update."""
    spikes: Spikes | None = None
    """Skip steps whose loss or gradient norm is far above the recent ones. `{}` takes the defaults."""
    max_bad_steps: Count = 10
    """Steps in a row with a loss or gradient that is not finite, after which the run stops. Overflows that lower the
    fp16 scale do not count."""
    hang_timeout: Duration = "30m"
    """How long a job of several ranks may make no progress before it is ended, with each rank's stack."""

    @property
    def rows_at_once(self) -> int:
        """A launch settles `auto`; commands that do not train take one row."""
        return 1 if self.micro_batch == "auto" else self.micro_batch

    def skips(self, step: int) -> bool:
        return any(step in steps_in(steps) for steps in self.skip_steps)

    @field_validator("spikes", mode="before")
    @classmethod
    def _switched(cls, spikes: Any) -> Any:
        return {} if spikes is True else None if spikes is False else spikes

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
    """The most held-out examples that are answered at a validation."""
    max_new_tokens: Count = 256
    """The most tokens in an answer."""
    batch_size: Count = 8
    """Answers that a rank writes at once."""
    score: FunctionName | None = None
    """`file.py:function`. It is given the texts `prompt`, `answer` and `expected`, and returns a number."""


class Benchmark(Options):
    name: Text
    """A task, group or tag of lm-eval, or a `.yaml` file that defines a task or group."""
    num_fewshot: CountOrZero | None = None
    """Solved examples before each question. By default the task's own number."""
    limit: Count | None = None
    """Score only the first so many documents of each task."""
    apply_chat_template: bool = False
    """Ask each question as a chat."""
    max_length: Count | None = None
    """The most tokens read at once. By default the model's positions; but `data.seq_len` for a rolling perplexity, and
    for a model that is trained from scratch."""
    batch_size: Count = 8
    """Answers that a rank writes at once, in a task that generates."""


def _by_name(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


class Eval(Options):
    open_keys = ("at_start",)

    every: Period = 500
    """Steps between validations, or epochs (`1 epoch`); 0 for none but the one after the last step."""
    patience: Count | None = None
    """Finish the run, with a model, after this many validations in a row without a lower loss."""
    max_samples: Count = 1024
    """The most rows in one evaluation."""
    at_start: bool = False
    """Also validate, and score the benchmarks, before the first step. The default is `true` for a run that starts
    from trained weights. That validation never counts as the best step, or toward `patience`."""
    generate: Generate | None = None
    """Also write answers at each validation, greedily, and score them. `{}` takes the defaults."""

    benchmarks: list[Annotated[Benchmark, BeforeValidator(_by_name, json_schema_input_type=str | Benchmark)]] = []
    """lm-eval's tasks to score during the run and at its end: names, `.yaml` files, or `{name, limit, ...}`. See
    [benchmarks](benchmarks.md)."""
    benchmark_every: Period | None = None
    """Like `every`, for the benchmarks. By default they go with each validation."""

    @property
    def benchmark_period(self) -> int | str:
        return self.every if self.benchmark_every is None else self.benchmark_every

    @field_validator("benchmarks", mode="before")
    @classmethod
    def _listed(cls, benchmarks: Any) -> Any:
        return [benchmarks] if isinstance(benchmarks, str | dict) else benchmarks

    @field_validator("generate", mode="before")
    @classmethod
    def _switched(cls, generate: Any) -> Any:
        return {} if generate is True else None if generate is False else generate


class Checkpoint(Options):
    every: Annotated[int | str, BeforeValidator(lambda value: value if value == "auto" else period(value))] = 500
    """Steps between checkpoints, or epochs (`1 epoch`); 0 for none but those at a stop and at the end. `auto` goes by
    what a save costs and how often the run has failed."""
    every_minutes: Positive | None = None
    """Also save when the last checkpoint is this old."""
    keep: Count | Literal["all"] = 3
    """How many of the newest are kept."""
    keep_every: Count | None = None
    """Save at multiples of this step, and keep those for good."""
    keep_best: bool = False
    """Save whenever the validation loss is the lowest so far, and keep the best."""
    ship: Literal["last", "best"] = "last"
    """The checkpoint that becomes `model/`. `best` has the lowest validation loss, and implies `keep_best`."""
    precision: Literal["fp32", "bf16", "fp16", "base"] = "fp32"
    """Of the weights in `model/`. `base` is that of `model.path`. Checkpoints and snapshots stay in fp32."""
    merge: bool = True
    """LoRA: also write `merged/`, a whole model, if the adapter alone would not behave as trained under peft."""
    snapshot_every: Count | None = None
    """Steps between weights-only copies in `snapshots/`, which `from_pretrained` opens."""

    @property
    def period(self) -> int | str:
        return 0 if self.every == "auto" else self.every

    @property
    def keeps_best(self) -> bool:
        return self.keep_best or self.ship == "best"


class Log(Options):
    every: Count = 1
    """Steps between logged steps. Skipped steps and the last one are always logged."""
    layers: bool = False
    """At logged steps, record the norms of each layer's weights, gradient and update."""
    profile_steps: list[Count] = []
    """Steps for which each rank writes a profiler trace to `logs/`, which Perfetto and Chrome open."""


class Recipe(Options):
    """Everything that defines a run."""

    task: Text
    """`pretrain`, `sft`, `reward`, `dpo`, or a plugin's task."""
    env: Text = "pytorch"
    """The backend. `--env` overrides it."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs where there are any, and refuses a GPU that torch cannot use."""
    run_dir: Text = "runs/run"
    """The run folder, or an `s3://` URL. By default `runs/` and the recipe file's name."""
    seed: Annotated[CountOrZero, Field(lt=2**32)] = 2023
    """Seeds the order of rows, fresh weights and dropout."""
    plugins: Texts = []
    """Modules or `.py` files, besides the plugins found by entry point."""
    model: Model
    data: Data
    train: Train
    phases: Annotated[list[Phase], Field(max_length=1000)] = []
    """Changes to the batch and the data during the run, in order."""
    optimizer: Optimizer = Field(default_factory=Optimizer)
    schedule: Schedule = Field(default_factory=Schedule)
    eval: Eval = Field(default_factory=Eval)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    log: Log = Field(default_factory=Log)
    backends: FreeKeys = {}
    """Each backend's options, under its name. Only the chosen one's are used."""
    tasks: FreeKeys = {}
    """Each task's own options, under its name."""
    callbacks: FreeKeys = {}
    """The [callbacks](callbacks.md) to run: under each one's name, its options, `true` or `false`."""
    observers: FreeKeys = {}
    """Each observer's options, under its name, or `true` or `false` to turn it on or off."""

    _places: dict[str, str] = PrivateAttr(default_factory=dict)
    _filled: dict[str, dict[str, Any]] = PrivateAttr(default_factory=dict)

    @field_validator("run_dir")
    @classmethod
    def _is_a_folder(cls, run_dir: str) -> str:
        try:
            if is_address(address := filled_in(run_dir)):
                key_of(address)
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
        """Read a YAML file or a mapping, and what it `extends`, then apply `KEY=VALUE` overrides."""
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
    """The keys that were written, and where."""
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
