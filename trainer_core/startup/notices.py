"""What a user might expect of a recipe, and does not get."""

from collections.abc import Iterator
from typing import Any

from trainer_core.models.generation import generation_settings
from trainer_core.models.reference import is_reference
from trainer_core.plugins.task import Task
from trainer_core.startup.blueprint import Blueprint
from trainer_core.startup.optimizer_trial import Traits
from trainer_core.startup.optimizers import unused_keys


def notices_of(task: Task, blueprint: Blueprint, traits: Traits) -> Iterator[str]:
    model: Any = blueprint.model
    recipe, adapter = task.recipe, blueprint.adapter
    yield from task.notices()
    yield from map(str, blueprint.lost_changes)
    config = model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    if getattr(config, "router_aux_loss_coef", 0) and not (
        recipe.train.balance_loss or getattr(config, "output_router_logits", False)
    ):
        yield "no balance loss is trained: the config's router_aux_loss_coef is not used; set train.balance_loss"
    if blueprint.teacher and not blueprint.teacher.is_vocabulary_checked:
        yield "the teacher or the student has no tokenizer, so their vocabularies were compared by size alone"
    experts = [name for name, shape in blueprint.shapes.items() if "experts" in name and len(shape) == 3]
    experts = [name for name in experts if not is_reference(name)]
    if adapter and experts and not any("experts" in name.split(".") for name in blueprint.trained):
        yield "no expert is adapted: their weights stay as they are"
    if blueprint.towers:
        yield f"the rows are text, so {' and '.join(blueprint.towers)} stay as they are"
    if blueprint.quantized and experts:
        yield "the experts' weights are not linear layers, and are not quantised"
    if adapter and config and model.can_generate():
        theirs = generation_settings(recipe.model, model.config, (), with_adapter=False)["eos_token_id"]
        if set(task.stop_tokens()) - set(theirs):
            yield (
                "answers end with a token at which the base does not stop, and peft asks the base. Serve a merged "
                "export, or pass generation_config=GenerationConfig.from_pretrained(ADAPTER) to generate"
            )
    for key in unused_keys(recipe.optimizer) if task.make_optimizer is None else ():
        yield f"optimizer.{key} is not used: {recipe.optimizer.name} takes no such number"
    if not traits.resumable:
        yield f"{recipe.optimizer.name} keeps state where no checkpoint reaches it, so this run cannot be resumed"
    schedule = recipe.schedule
    for key, users in {"decay": ("wsd",), "min_lr": ("linear", "cosine", "wsd")}.items():
        if schedule.name not in users and getattr(schedule, key) != type(schedule).model_fields[key].default:
            yield f"schedule.{key} is not used by the schedule {schedule.name}"
