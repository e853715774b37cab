"""Builds everything from a recipe except the weights: once before launch, as a check, and then on each rank."""

import math
from collections.abc import Callable, Iterator

from torch import nn

from trainer_core.errors import Problem, RunError, UserError, refuse
from trainer_core.generate.generator import Generator
from trainer_core.model.blocks import find_blocks, recompute_activations
from trainer_core.model.families import why_rows_mix
from trainer_core.model.frozen import is_companion, language_companions, whole_models
from trainer_core.model.kernels.compiling import Compilable, Compiler, is_worthwhile, missing_tool
from trainer_core.model.kernels.masks import study_masks
from trainer_core.model.kernels.output_layer import compile_output_layer, study_output_layer
from trainer_core.model.losses.balance import routed_layers, watch_routers
from trainer_core.model.losses.expert_bias import can_balance_by_bias
from trainer_core.model.offloading import Offloading
from trainer_core.model.rotary import rotaries_by_length
from trainer_core.model.tiles import cut_into_tiles, has_long_rows
from trainer_core.optim.group_state import GroupState
from trainer_core.optim.selection import Optimizers
from trainer_core.parallel.world import World
from trainer_core.plugins.backend import Backend, Engine, Layout, Spec
from trainer_core.plugins.loss_scale import LossScale
from trainer_core.plugins.ordered_sum import OrderedSum
from trainer_core.plugins.registry import Registry
from trainer_core.recipe.explain import validated
from trainer_core.recipe.schema import GroupRule, Recipe
from trainer_core.startup.batch_norm import batch_norm_problems, batch_norms
from trainer_core.startup.blueprint import Blueprint
from trainer_core.startup.devices import DTYPES


class Setup:
    def __init__(self, recipe: Recipe, registry: Registry, layout: Layout, continued: bool) -> None:
        self.recipe, self.registry, self.layout = recipe, registry, layout
        self.backend = registry.backend(recipe)
        self.task = registry.task(recipe)
        self.task.device_type = layout.device
        self.callbacks = {f"tasks.{recipe.task}": self.task.callback, **registry.callbacks(recipe)}
        self.optimizers = Optimizers(recipe, DTYPES[layout.precision], self.task.make_optimizer)
        self.group_state = GroupState(self.optimizers.make)
        self.blueprint = Blueprint(self.task, registry.hook, continued, DTYPES[layout.precision])
        self.model = model = self.blueprint.model
        offered = registry.hook.trainer_parameter_groups(model=model, recipe=recipe)
        rules = [validated(GroupRule, dict(rule), "plugins") for rules in offered for rule in rules]
        blocks = find_blocks(model)
        for whole in whole_models(model):
            study_output_layer(whole)
            study_masks(whole)
        if self.task.loss_is_log_perplexity:
            watch_routers(model)
        self.compiled = False
        self._compilable = [] if self._why_not_compile() else [Compilable(model.get_submodule(name)) for name in blocks]
        self._save_memory([model.get_submodule(name) for name in blocks])
        scaled, first_scale = layout.precision == "fp16", recipe.train.loss_scale
        if scaled and first_scale == type(recipe.train).model_fields["loss_scale"].default:
            first_scale = self.backend.first_loss_scale() or first_scale
        self.optimizers.assign(model, blocks, self.task.heads, rules)
        self.optimizer_traits = self.optimizers.traits
        self._batch_norms = batch_norms(model, self.blueprint.towers)
        self.spec = Spec(
            recipe,
            DTYPES[layout.precision],
            self.optimizers.groups,
            blocks,
            LossScale(float(first_scale), recipe.train.loss_scale_window) if scaled else LossScale(),
            self.group_state.make,
            own_optimizer=self.task.make_optimizer is not None or self.optimizers.differs_by_group,
            exact=OrderedSum() if recipe.train.exact else None,
            has_batch_norm=bool(self._batch_norms),
        )
        refuse([*self._against_auxiliary_losses(), *self._against_independent_rows(blocks)])
        refuse([*self._beyond_limits(), *self._against_exactness(), *self.backend.check(model, self.spec, layout)])

    def _save_memory(self, blocks: list[nn.Module]) -> None:
        section, offloading = self.recipe.model, Offloading()
        if section.recompute_every and not blocks:
            raise UserError(
                Problem("this model has no list of layers to recompute; turn it off", section.recompute_key)
            )
        for block in blocks if has_long_rows(self.recipe) else ():
            cut_into_tiles(block, recompute=section.offload_activations)
        for block in blocks[:: section.recompute_every] if section.recompute_every else ():
            (offloading.add if section.offload_activations else recompute_activations)(block)

    @property
    def state_per_weight(self) -> float:
        """The fp32 numbers that the optimizer and the callbacks keep for each weight that trains."""
        return self.optimizer_traits.state_per_weight + sum(one.state_per_weight for one in self.callbacks.values())

    @property
    def checkpoint_bytes(self) -> int:
        trained, per_weight = self.blueprint.trained_weights, 1 + self.state_per_weight
        one = int(trained * 4 * per_weight + (self.blueprint.saved_weights - trained) * self.spec.dtype.itemsize)
        return one * self.backend.copies(self.layout) if self.backend.replicas_differ() else one

    def generator(self, engine: Engine, world: World) -> Generator:
        blocks = [name for name in self.spec.blocks if not is_companion(name)]
        weights = sum(math.prod(shape) for name, shape in self.blueprint.shapes.items() if not is_companion(name))
        return Generator(engine, world, self.model, blocks, weights, self.spec.dtype, self.recipe.train.cuda_graphs)

    def compile_if_wanted(self, flops: float, notice: Callable[[str], None]) -> None:
        """Compiles if `train.compile` is true, or is `auto` and a run of `flops` operations repays the time."""
        asked = self.recipe.train.compile
        is_wanted = is_worthwhile(flops / self.layout.ranks, self.layout.device) if asked == "auto" else asked
        if self.recipe.train.exact or not is_wanted:
            return

        def do_without(reason: str) -> None:
            if asked is True:
                raise RunError(f"train.compile: {reason}; set it to auto to train without compiling")
            notice(f"this run is not compiled, and so is slower: {reason}")

        if reason := self._why_not_compile():
            return do_without(reason)
        compiler = Compiler(lambda cause: do_without(f"compiling failed ({cause})"))
        self.compiled = bool(self._compilable)
        for block in self._compilable:
            block.compile(compiler)
        if self.layout.device == "cuda":  # a CPU's own softmax is as fast, and works in place
            compile_output_layer(self.model, compiler)

    def _why_not_compile(self) -> str | None:
        if self.recipe.train.compile is False:
            return "it is off"
        if self.recipe.train.exact:
            return "an exact run cannot be compiled, since a compiled kernel's rounding depends on the shapes seen"
        if tool := missing_tool(self.layout.device):
            return f"compiling needs {tool}, which is not installed; install it, or set train.compile=false"
        reason = self.backend.limits().get("compile")
        return reason and f"{reason}; set train.compile=false"

    def _beyond_limits(self) -> Iterator[Problem]:
        if self.recipe.train.compile is True and (reason := self._why_not_compile()):
            yield Problem(reason, "train.compile")
        if self.layout.device == "cpu" and (kernel := self.recipe.model.attention) not in (None, "sdpa", "eager"):
            yield Problem(f"{kernel} cannot train on a CPU; use sdpa or eager", "model.attention")
        needs = {self.layout.precision: "train.precision"} | self.optimizers.needs()
        if self.recipe.optimizer.clip_value is not None:
            needs["clip_value"] = "optimizer.clip_value"
        if self.blueprint.quantized:
            needs["quantize"] = "model.quantize"
        for need, key in needs.items():
            if reason := self.backend.limits().get(need):
                able = [f"--env {name}" for name, backend in self._other_backends() if need not in backend.limits()]
                yield Problem(f"{reason}; change it" + (f", or use {' or '.join(able)}" if able else ""), key)

    def _against_auxiliary_losses(self) -> Iterator[Problem]:
        train = self.recipe.train
        for name in ("z_loss", "balance_loss", "balance_bias"):
            if getattr(train, name) and not self.task.loss_is_log_perplexity:
                message = f"needs a next-token loss, which the task {self.recipe.task} does not use; remove it"
                yield Problem(message, f"train.{name}")
        if train.balance_loss and self.task.loss_is_log_perplexity and not routed_layers(self.model):
            message = "is for the routers that docs/guides/pretraining.md lists, and this model has none; remove it"
            yield Problem(message, "train.balance_loss")
        if train.balance_bias and self.task.loss_is_log_perplexity and not can_balance_by_bias(self.model):
            message = "is for the routers that docs/guides/experts.md lists, and does not support this model; remove it"
            yield Problem(message, "train.balance_bias")
        elif train.balance_bias and self.recipe.model.lora is not None:
            yield Problem("an adapter cannot hold the routers' biases; remove it, or model.lora", "train.balance_bias")
        asked = self.recipe.model.config
        asks_for_balance = (asked.get("text_config") or asked).get("output_router_logits")
        if asks_for_balance and not self.task.loss_is_log_perplexity:
            message = f"asks for a balance loss, which the task {self.recipe.task} does not train; remove it"
            yield Problem(message, "model.config.output_router_logits")

    def _against_independent_rows(self, blocks: list[str]) -> Iterator[Problem]:
        """Yields the settings under which the trained model would depend on how rows are batched or spread over
        ranks."""
        recipe = self.recipe
        if recipe.model.recompute_every:
            inside = tuple(f"{name}." for name in blocks)
            if name := next((name for name in rotaries_by_length(self.model) if name.startswith(inside)), None):
                message = f"{name} would be computed again without its examples' lengths; turn it off"
                yield Problem(message, recipe.model.recompute_key)
        for whole in [self.model, *language_companions(self.model).values()] if self.task.text_only else ():
            if hasattr(getattr(whole, "config", None), "model_type") and (problem := why_rows_mix(whole.config)):
                yield problem
        replicas = self.layout.ranks // self.backend.ranks_per_replica()
        yield from batch_norm_problems(self._batch_norms, recipe, replicas)

    def _against_exactness(self) -> Iterator[Problem]:
        if not self.recipe.train.exact:
            return
        if reason := self.backend.why_not_exact():
            able = [f"--env {name}" for name, backend in self._other_backends() if backend.why_not_exact() is None]
            yield Problem(
                f"{reason}; remove train.exact" + (f", or use {' or '.join(able)}" if able else ""), "train.exact"
            )
        yield from self.optimizers.against_exactness()
        if self.recipe.train.cuda_graphs:
            reason = "an exact run cannot use it, since it rounds differently and only some layouts can capture a step"
            yield Problem(f"{reason}; set it to false", "train.cuda_graphs")
        tracking = (name for name, one in self.model.named_modules() if getattr(one, "track_running_stats", False))
        if name := next(tracking, None):
            yield Problem(f"{name} keeps statistics of one rank's batches; remove it, or turn this off", "train.exact")

    def _other_backends(self) -> Iterator[tuple[str, Backend]]:
        """Yields each backend that could be suggested instead, with its default options."""
        defaults = self.recipe.model_copy(update={"backends": {}})
        for name in self.registry.names("backends"):
            try:
                backend = self.registry.backend(defaults, name)
            except UserError:
                continue
            own = name == self.recipe.env
            yield (f"{name} without its options in backends.{name}" if own else name), backend
