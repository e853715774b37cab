"""Everything that a recipe turns into short of weights. Built once before launch, as a check, and on each rank."""

from collections.abc import Iterator
from functools import partial

from trainer_core.errors import Problem, UserError, refuse
from trainer_core.interfaces.backend import Backend, Layout, Spec
from trainer_core.launch.devices import DTYPES
from trainer_core.loop.loss_scale import LossScale
from trainer_core.models.blocks import find_blocks, recompute_activations
from trainer_core.models.blueprint import Blueprint
from trainer_core.models.groups import parameter_groups
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.explain import validated
from trainer_core.recipe.schema import GroupRule, Recipe
from trainer_core.speed.compiling import Compilable, is_worthwhile, missing_compiler
from trainer_core.speed.output_layer import compile_output_layer, study_output_layer
from trainer_core.startup.optimizers import make_optimizer, traits_of


class Setup:
    def __init__(self, recipe: Recipe, registry: Registry, layout: Layout, continued: bool) -> None:
        self.recipe, self.registry, self.layout = recipe, registry, layout
        self.backend = registry.backend(recipe)
        self.task = registry.task(recipe)
        make = self.task.make_optimizer or partial(make_optimizer, recipe.optimizer)
        self.optimizer_traits = traits_of(recipe.optimizer, make)
        self.blueprint = Blueprint(self.task, registry.hook, continued)
        self.model = model = self.blueprint.model
        offered = registry.hook.trainer_parameter_groups(model=model, recipe=recipe)
        rules = [validated(GroupRule, dict(rule), "plugins") for rules in offered for rule in rules]
        blocks = find_blocks(model)
        study_output_layer(model)
        self.compiled = False
        self._compilable = [] if self._why_not_compile() else [Compilable(model.get_submodule(name)) for name in blocks]
        if recipe.model.activation_checkpointing:
            if not blocks:
                message = "this model has no list of layers to recompute; turn it off"
                raise UserError(Problem(message, "model.activation_checkpointing"))
            for name in blocks[:: int(recipe.model.activation_checkpointing)]:
                recompute_activations(model.get_submodule(name))
        scaled = layout.precision == "fp16"
        self.spec = Spec(
            recipe,
            DTYPES[layout.precision],
            parameter_groups(model, recipe.optimizer, rules),
            blocks,
            LossScale(float(recipe.train.loss_scale), recipe.train.loss_scale_window) if scaled else LossScale(),
            make,
        )
        refuse([*self._beyond_limits(), *self.backend.check(model, self.spec, layout)])

    def compile_if_wanted(self, flops: float) -> None:
        """Compile if the recipe says so, or leaves it open and a whole run of `flops` repays it."""
        wanted = self.recipe.train.compile is True or is_worthwhile(flops / self.layout.ranks, self.layout.device)
        self.compiled = wanted and bool(self._compilable)
        if not self.compiled:
            return
        for block in self._compilable:
            block.compile()
        if self.layout.device == "cuda":  # a CPU's own softmax is as fast, and works in place
            compile_output_layer(self.model)

    def _why_not_compile(self) -> str | None:
        if self.recipe.train.compile is False:
            return "it is off"
        if reason := self.backend.limits().get("compile"):
            return f"{reason}; set it to auto"
        return missing_compiler(self.layout.device)

    def _beyond_limits(self) -> Iterator[Problem]:
        if self.recipe.train.compile is True and (reason := self._why_not_compile()):
            yield Problem(reason, "train.compile")
        needs = {self.layout.precision: "train.precision"}
        if not self.optimizer_traits.elementwise:
            needs["whole_tensor_optimizers"] = "optimizer.name"
        if self.recipe.optimizer.clip_value is not None:
            needs["clip_value"] = "optimizer.clip_value"
        for need, key in needs.items():
            if reason := self.backend.limits().get(need):
                able = [f"--env {name}" for name, backend in self._other_backends() if need not in backend.limits()]
                yield Problem(f"{reason}; change it" + (f", or use {' or '.join(able)}" if able else ""), key)

    def _other_backends(self) -> Iterator[tuple[str, Backend]]:
        """Each with its default options."""
        defaults = self.recipe.model_copy(update={"backends": {}})
        for name in self.registry.names("backends"):
            try:
                backend = self.registry.backend(defaults, name)
            except UserError:
                continue
            own = name == self.recipe.env
            yield (f"{name} without its options in backends.{name}" if own else name), backend
