"""The lines that describe a run at its start."""

import json
from collections.abc import Iterator

from trainer_core.files import counted, epochs_in_words
from trainer_core.model.companions import Teacher
from trainer_core.model.kernels.cpu_products import prefers_onednn
from trainer_core.model.kernels.masks import takes_spans
from trainer_core.model.kernels.output_layer import is_fused
from trainer_core.model.losses.shared_prompts import can_share
from trainer_core.recipe.defaults import filled_keys
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import epochs_in
from trainer_core.run.epochs import epoch_table
from trainer_core.run.history import History
from trainer_core.startup.blueprint import Blueprint
from trainer_core.startup.companion_weights import CompanionWeights
from trainer_core.startup.course import Course, Stage
from trainer_core.startup.setup import Setup


def counts_of(blueprint: Blueprint, course: Course) -> dict[str, int]:
    return {
        "parameters": blueprint.own_weights,
        "trained_parameters": blueprint.trained_weights,
        "train_rows": course.first.datasets.rows_in(1),
        "valid_rows": len(course.first.validation.splits.get("valid", ())),
        "steps": course.plan.steps,
    }


def data_lines(course: Course) -> Iterator[str]:
    first = course.first
    last = first.plan.segments[-1]
    yield from first.datasets.summary
    yield from first.datasets.sampler.summary(last.count, last.seed, first.plan.before(last))
    if first.validation.task is not first.task and (rows := first.validation.splits.get("valid")):
        data = first.validation.task.recipe.data
        names = ", ".join(one.label for one in (data.corpora("data.valid") or data.corpora("data.train")).values())
        yield f"validation keeps using the same {counted(len(rows), first.datasets.row_name)} from {names}"
    yield from epoch_table(History(course.stages[-1].periods), course.plan)


def summarise(setup: Setup, course: Course, is_resumed: bool) -> list[str]:
    plan, recipe = course.plan, setup.recipe
    length = f"{counted(plan.steps, 'step')} ({epochs_in_words(plan.epoch_at(plan.rows))})"
    sections = [
        ("model", [_model(setup)]),
        *((name, [_companion(held)]) for name, held in setup.blueprint.pretrained.items()),
        ("data", list(data_lines(course))),
        ("length", [f"{length}, each with {_batch(course.first)}"]),
        ("phases", [f"after step {stage.after:,}: {_changes(recipe, stage)}" for stage in course.stages[1:]]),
        ("validate", list(_validation_times(course, is_resumed))),
        ("update", [setup.optimizers.describe()] if setup.optimizers.differs_by_group else []),
        ("settings", list(filled_in_words(recipe))),
        ("engine", [_engine(setup)]),
        ("kernels", list(_kernels(setup))),
    ]
    return [f"{'' if number else label:8} {line}" for label, lines in sections for number, line in enumerate(lines)]


def filled_in_words(recipe: Recipe) -> Iterator[str]:
    """The values that the recipe left open, written as overrides. Those that say nothing are left out."""
    for reason, values in filled_keys(recipe).items():
        shown = [
            f"{key}={json.dumps(value)}"
            for key, value in values.items()
            if value not in (None, {}, "auto")
            and (value or key not in ("train.balance_loss", "train.balance_bias", "data.bos"))
            and (key, value) != ("model.quantize_experts", True)
            and key != "eval.at_start"  # which has a line of its own
        ]
        if shown:
            yield f"{', '.join(shown)} ({reason})"


def _model(setup: Setup) -> str:
    total, trained = setup.blueprint.own_weights, setup.blueprint.trained_weights
    trainable = f", {trained:,} of them trainable" if trained < total else ""
    quantized = ", base weights in 4 bits (NF4)" if setup.blueprint.quantized else ""
    return f"{type(setup.model).__name__}, {total:,} parameters{trainable}{quantized}"


def _companion(held: CompanionWeights) -> str:
    line = f"{type(held.model).__name__}, {held.weights:,} parameters"
    if isinstance(held.companion, Teacher) and not is_fused(held.model):
        line += "; its logits are computed all at once, which takes more memory"
    return line


def _batch(stage: Stage) -> str:
    recipe, name = stage.task.recipe, stage.datasets.row_name
    limit = "" if name == "sequence" else "up to "
    return f"{counted(recipe.train.global_batch, name)} of {limit}{counted(recipe.data.seq_len, 'token')}"


def _changes(recipe: Recipe, stage: Stage) -> str:
    others = [f"data.{key}" for key in recipe.phases[stage.period.phase - 1].data if key != "seq_len"]
    return f"{_batch(stage)} per step" + (f", with a new value for {' and '.join(others)}" if others else "")


def _validation_times(course: Course, is_resumed: bool) -> Iterator[str]:
    if "valid" not in course.first.validation.splits:
        return
    rules = course.first.task.recipe.eval
    times = []
    if rules.at_start and not is_resumed:
        times.append("before the first step")
    if (epochs := epochs_in(rules.every)) is not None:
        times.append(f"every {epochs_in_words(epochs).removeprefix('1 ')}")
    elif 0 < int(rules.every) < course.plan.steps:
        times.append(f"every {counted(int(rules.every), 'step').removeprefix('1 ')}")
    yield f"{', '.join(times)} and after the last step" if times else "after the last step"


def _engine(setup: Setup) -> str:
    recipe, layout = setup.recipe, setup.layout
    ranks = counted(layout.ranks, "GPU rank" if layout.device == "cuda" else "CPU rank")
    parts = [recipe.env, ranks, layout.precision, "exact" if recipe.train.exact else "", setup.backend.describe()]
    return ", ".join(filter(None, parts))


def _kernels(setup: Setup) -> Iterator[str]:
    kernels = {
        "compiled blocks (torch.compile)": setup.compiled,
        "fused cross-entropy": is_fused(setup.model),
        "variable-length attention": takes_spans(setup.model),
        "shared prompts": setup.task.shares_prompts and not setup.recipe.train.exact and can_share(setup.model),
        "oneDNN matrix multiplication": setup.layout.device == "cpu" and prefers_onednn(),
    }
    if any(kernels.values()):
        yield ", ".join(name for name, is_on in kernels.items() if is_on)
