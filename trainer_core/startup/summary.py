"""The lines that describe a run at its start."""

import json
from collections.abc import Iterator

from trainer_core.model.companions import Teacher
from trainer_core.model.kernels.cpu_products import prefers_onednn
from trainer_core.model.kernels.masks import takes_spans
from trainer_core.model.kernels.output_layer import is_fused
from trainer_core.recipe.defaults import filled_keys
from trainer_core.recipe.schema import Recipe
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
        yield f"validation stays on its {len(rows):,} rows of {names}"
    yield from epoch_table(History(course.stages[-1].periods), course.plan)


def summarise(setup: Setup, course: Course) -> list[str]:
    plan, now = course.plan, course.first.task.recipe
    recipe, layout, counts = setup.recipe, setup.layout, counts_of(setup.blueprint, course)
    total, trained = counts["parameters"], counts["trained_parameters"]
    share = f", of which {trained:,} train" if trained < total else ""
    devices = f"{layout.ranks} {'GPU' if layout.device == 'cuda' else 'CPU'} {'ranks' if layout.ranks > 1 else 'rank'}"
    engine = [recipe.env, devices, layout.precision, "exact" if recipe.train.exact else "", setup.backend.describe()]
    tuning = {
        "compiled": setup.compiled,
        "fused loss": is_fused(setup.model),
        "attention without masks": takes_spans(setup.model),
        "oneDNN products": layout.device == "cpu" and prefers_onednn(),
    }
    held = ", base in nf4" if setup.blueprint.quantized else ""
    lines = [f"model   {type(setup.model).__name__}, {total:,} parameters{share}{held}"]
    lines += [_about(name, companion) for name, companion in setup.blueprint.pretrained.items()]
    lines += [f"{'' if number else 'data':8}{line}" for number, line in enumerate(data_lines(course))]
    lines.append(f"length  {plan.steps:,} steps of {_rows_of(now)}, {plan.epoch_at(plan.rows):.3g} epochs")
    if setup.optimizers.differs_by_group:
        lines.append(f"update  {setup.optimizers.describe()}")
    lines += [f"chosen  {line}" for line in filled_in_words(recipe)]
    lines += [f"phase   after step {stage.after:,}: {_changes(recipe, stage)}" for stage in course.stages[1:]]
    lines.append(f"engine  {', '.join(filter(None, engine))}")
    if any(tuning.values()):
        lines.append(f"speed   {', '.join(name for name, is_on in tuning.items() if is_on)}")
    return lines


def filled_in_words(recipe: Recipe) -> Iterator[str]:
    """The values that the recipe left open, written as overrides. Those that say nothing are left out."""
    for reason, values in filled_keys(recipe).items():
        shown = [
            f"{key}={json.dumps(value)}"
            for key, value in values.items()
            if value not in (None, {}, "auto") and (value or key not in ("train.balance_loss", "data.bos"))
        ]
        if shown:
            yield f"{', '.join(shown)} ({reason})"


def _about(name: str, held: CompanionWeights) -> str:
    whole = "; its logits are held whole" if isinstance(held.companion, Teacher) and not is_fused(held.model) else ""
    return f"{name:7} {type(held.model).__name__}, {held.weights:,} parameters{whole}"


def _rows_of(recipe: Recipe) -> str:
    return f"{recipe.train.global_batch} rows of {recipe.data.seq_len} tokens"


def _changes(recipe: Recipe, stage: Stage) -> str:
    others = [f"data.{key}" for key in recipe.phases[stage.period.phase - 1].data if key != "seq_len"]
    return _rows_of(stage.task.recipe) + (f", another {' and '.join(others)}" if others else "")
