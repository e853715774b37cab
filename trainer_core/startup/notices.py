"""Finds settings that would not do what a user expects. Those that change the result are errors, others notes."""

from collections.abc import Iterator

from trainer_core.errors import Problem
from trainer_core.model.experts import stacked_weights
from trainer_core.model.frozen import is_companion
from trainer_core.model.groups import matching
from trainer_core.optim.factory import unused_keys
from trainer_core.optim.traits import Traits
from trainer_core.plugins.task import Task
from trainer_core.recipe.defaults import is_left_out
from trainer_core.recipe.values import rate_of
from trainer_core.startup.blueprint import Blueprint


def notices_of(task: Task, blueprint: Blueprint, traits: Traits) -> Iterator[str]:
    yield from task.notices()
    yield from map(str, blueprint.lost_changes)
    for companion in blueprint.pretrained.values():
        yield from companion.notices
    experts = [name for name, shape in blueprint.shapes.items() if "experts" in name and len(shape) == 3]
    experts = [name for name in experts if not is_companion(name)]
    if blueprint.adapter and experts and not any("experts" in name.split(".") for name in blueprint.trained):
        yield "no expert is adapted by LoRA, so the experts' weights will not change"
    if blueprint.towers:
        is_default = (task.model_processor or task.recipe.phases) and not task.recipe.model.vision.train
        cause = "model.vision.train is off" if is_default else "the data has no input for them"
        yield f"these parts of the model are not trained, because {cause}: {', '.join(blueprint.towers)}"
    if blueprint.quantized and experts and blueprint.quantized.keys().isdisjoint(experts):
        is_asked = task.recipe.model.quantize_experts
        cause = "they train, or the files hold only others in NF4" if is_asked else "model.quantize_experts is off"
        yield f"the experts' weights are not quantised to 4 bits, because {cause}"
    if not traits.resumable:
        yield f"{traits.name} keeps state that a checkpoint cannot save, so this run cannot be resumed"


def idle_keys(task: Task, blueprint: Blueprint) -> Iterator[Problem]:
    """Yields a problem for each key that is set but would have no effect. Only a new run is refused for them."""
    optimizer, schedule = task.recipe.optimizer, task.recipe.schedule
    for key in unused_keys(optimizer) if task.make_optimizer is None else ():
        fix = "remove it, and give the optimizer's own arguments in optimizer.args"
        yield Problem(f"{optimizer.name} has no such setting; {fix}", f"optimizer.{key}")
    unused = [] if schedule.name == "wsd" else ["decay", "decay_shape"]
    if schedule.name == "one_cycle" and rate_of(schedule.min_lr, optimizer.lr):  # it always ends near zero
        unused.append("min_lr")
    for key in unused:
        if getattr(schedule, key) != type(schedule).model_fields[key].default:
            fix = "remove it, or set schedule.name to wsd"
            yield Problem(f"the schedule {schedule.name} does not use it; {fix}", f"schedule.{key}")
    model = task.recipe.model
    if model.path and model.config.get("router_aux_loss_coef") and is_left_out(task.recipe, "train.balance_loss"):
        fix = "set model.config.output_router_logits: true to have one, or remove it"
        yield Problem(f"this run has no balance loss; {fix}", "model.config.router_aux_loss_coef")
    yield from _experts_left_out(task, blueprint)


def _experts_left_out(task: Task, blueprint: Blueprint) -> Iterator[Problem]:
    """Yields a problem for fused experts that `model.lora.targets` seems to name, but would not adapt."""
    lora = task.recipe.model.lora
    if lora is None or lora.adapter is not None:
        return
    fused = {name: one for name, one in stacked_weights(blueprint.model).items() if not is_companion(name)}
    if fused and lora.dora and "all-linear" in lora.targets:
        fix = "turn model.lora.dora off, or name the other layers, as in [self_attn]"
        yield Problem(f"all-linear includes the experts, and peft has no DoRA for them; {fix}", "model.lora.targets")
    halves = [name for name in ("gate_proj", "up_proj") if name in lora.targets]
    joined = {one for name, one in fused.items() if name.endswith(".gate_up_proj")}
    if halves and joined and "all-linear" not in lora.targets and not joined & matching(blueprint.model, lora.targets):
        fix = f"add gate_up_proj, or leave the experts out by a longer name, as in mlp.{halves[0]}"
        yield Problem(f"the experts hold their {halves[0]} in gate_up_proj; {fix}", "model.lora.targets")
