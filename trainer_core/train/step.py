"""One training step: the loss of a global batch, summed and divided by its weight, and one optimizer update."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from pluggy import PluginManager
from torch import nn

from trainer_core.data.batches import MicroBatch
from trainer_core.data.randomness import seed_generators
from trainer_core.errors import Problem, RunError, UserError
from trainer_core.launch import watchdog
from trainer_core.model.losses.auxiliary import Auxiliary, collecting
from trainer_core.model.losses.balance import routed_layers
from trainer_core.model.losses.expert_bias import update_biases
from trainer_core.parallel.buffers import SharedBatchNorm
from trainer_core.parallel.totals import ExpertLoad, Totals, sums
from trainer_core.parallel.world import World
from trainer_core.plugins.backend import Engine, Spec, Update
from trainer_core.plugins.callback import Step
from trainer_core.plugins.progress import Progress
from trainer_core.plugins.task import BatchSize, Task
from trainer_core.plugins.tensors import Slices, Tensors
from trainer_core.seeds import derive_seed
from trainer_core.train.layer_norms import LayerNorms


def whole_size(parts: Sequence[MicroBatch] | None, world: World, exact: bool = False) -> BatchSize | None:
    """Returns the size of the global batch, or None on every rank if any rank could not read its `parts`."""
    own = [[getattr(part.size, name) for part in parts or ()] for name in ("weight", "tokens", "label_tokens")]
    if exact:
        failed, weight, tokens, label_tokens = sums([[parts is None], *own], world, exact)
    else:
        is_copy = world.rank % world.ranks_per_replica
        failed, weight, tokens, label_tokens = world.sum([parts is None, *(0 if is_copy else sum(one) for one in own)])
    return None if failed else BatchSize(weight, int(tokens), int(label_tokens))


@dataclass(frozen=True)
class Stepper:
    engine: Engine
    world: World
    spec: Spec
    plugins: PluginManager
    model: nn.Module

    def take(self, task: Task, step: Step, done: Progress) -> Progress:
        """Fills in the step's results, and returns the counters of updates and of the loss scale after it."""
        scale = self.spec.loss_scale
        if scale.window is not None:
            step.record["loss_scale"] = scale.value
        if step.size and step.size.weight and not step.skip:
            update = self._train(task, step, step.size)
            step.grad_norm, step.applied = update.grad_norm, update.applied
            if update.applied:
                scale.grow()
                done = replace(done, updates=done.updates + 1, bad_steps=0)
            elif not (step.is_spike and math.isfinite(update.grad_norm)):
                # No scale can cure a loss that is itself not finite.
                is_cured = scale.shrink() and math.isfinite(step.loss)
                done = done if is_cured else replace(done, bad_steps=done.bad_steps + 1)
        return replace(done, loss_scale=None if scale.window is None else scale.value, steps_at_scale=scale.good_steps)

    def _train(self, task: Task, step: Step, size: BatchSize) -> Update:
        world, parts = self.world, step.batches
        totals, exact = Totals(world, bool(self.spec.exact)), self.spec.exact
        train, load = task.recipe.train, ExpertLoad(world)
        # Engines average over replicas, except in an exact run, where they sum.
        share = (1 if exact else world.data_size) / size.weight
        shares_statistics = self.spec.has_batch_norm and world.data_size > 1

        def loss_of(part: MicroBatch, model: nn.Module) -> torch.Tensor:
            statistics = SharedBatchNorm(world, part.dummy) if shares_statistics else nullcontext()
            with collecting(train.z_loss, train.balance_loss) as auxiliary, statistics:
                output = task.loss(model, batch := part.on(world.device))
            _check_computed(auxiliary, task)
            loss = sum(auxiliary.added, output.loss)
            logged = {"loss": output.loss, **output.metrics, **auxiliary.logged}
            if (hook := self.plugins.hook.trainer_before_backward).get_hookimpls():
                tensors = self._tensors("there is none before the backward pass; ask in trainer_before_update")
                for added in hook(step=step.number, model=model, batch=batch, loss=output.loss, tensors=tensors):
                    named = _new_names(added, logged) if isinstance(added, Mapping) else {}
                    loss, logged = sum(named.values() if isinstance(added, Mapping) else [added], loss), logged | named
            totals.add(logged, counts=not part.dummy)
            load.add(auxiliary.expert_counts, counts=not part.dummy)
            # An infinite loss can have a finite gradient, which must not be applied either.
            return loss * torch.where(loss.isfinite(), 0.0 if part.dummy else share, torch.nan)

        real = int(world.sum([sum(not part.dummy for part in parts)])[0]) if exact else 0
        for number, part in enumerate(parts):
            first = number * world.data_size  # of this round's micro-batches, in an exact run
            if exact or not number:
                seed_generators(
                    derive_seed(task.recipe.seed, "dropout", step.number, first + world.data_rank), world.device
                )
            if exact:
                exact.begin_round(real - first)
            self.engine.accumulate(partial(loss_of, part), last=part is parts[-1])
            watchdog.beat()
        added_up, loads = totals.sent(), load.sent()
        ceiling = self.spec.ceiling
        if step.ceilings is not None:  # the host must then wait for the loss before the update
            added_up, (highest_loss, highest_norm) = cache(added_up), step.ceilings
            ceiling.value = highest_norm if added_up()["loss"] / size.weight <= highest_loss else -1.0
        update, added = self._update(step.number, step.lr)
        step.is_spike = ceiling.value < update.grad_norm < math.inf or ceiling.value < 0
        if step.is_spike and update.applied:
            raise RunError(
                f"train.spikes: the backend {task.recipe.env} applied a step above `spec.ceiling`; use another"
            )
        means = {name: total / size.weight for name, total in sorted(added_up().items())}
        step.loss = means.pop("loss")
        step.record |= means | self._balance(loads(), train.balance_bias if update.applied else 0.0)
        step.metrics = added | step.metrics
        return update

    def _balance(self, counts: torch.Tensor | None, rate: float) -> dict[str, float]:
        """Moves the routers' biases, and returns the load of each layer's busiest expert as a multiple of the mean."""
        if counts is None:
            return {}
        if rate:
            update_biases(self.model, counts, rate)
        names = (f"expert_load/{layer}" for layer in routed_layers(self.model))
        return dict(zip(names, (counts.amax(1) / counts.mean(1)).tolist(), strict=True))

    def _update(self, step: int, lr: float) -> tuple[Update, dict[str, float]]:
        added: dict[str, float] = {}
        hook, log = self.plugins.hook.trainer_before_update, self.spec.recipe.log
        norms = LayerNorms(self.engine, self.spec, self.world) if log.layers and step % log.every == 0 else None
        if not hook.get_hookimpls() and norms is None:
            return self.engine.step(lr), added

        def look(gradients: Slices | None) -> None:
            tensors = self._tensors(gradients or f"the backend {self.spec.recipe.env} does not show them; use another")
            added.update({name: float(v) for found in hook(step=step, tensors=tensors) for name, v in found.items()})
            if norms and gradients:
                norms.before_update(gradients)

        if self.engine.shows_gradients:
            update = self.engine.step_after(look, lr)
        else:
            look(None)
            update = self.engine.step(lr)
        return update, added | (norms.after_update() if norms else {})

    def _tensors(self, gradients: Slices | str) -> Tensors:
        names = [name for group in self.spec.groups for name in group.names]
        return Tensors(names, self.world, self.engine.weights, gradients, self.spec.loss_scale.value)


def _check_computed(auxiliary: Auxiliary, task: Task) -> None:
    computed = {*auxiliary.logged, *["balance_bias"] * bool(auxiliary.expert_counts)}
    for name in ("z_loss", "balance_loss", "balance_bias"):
        if getattr(task.recipe.train, name) and name not in computed:
            raise UserError(
                Problem(f"the task {task.recipe.task} does not call next_token_loss; set it to 0", f"train.{name}")
            )


def _new_names(added: Mapping[str, torch.Tensor], logged: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    for name in added:
        if name in logged or "loss" not in name:
            fix = "give it a new name with `loss` in it"
            raise UserError(Problem(f"trainer_before_backward returns a loss called {name}; {fix}", "plugins"))
    return dict(added)
