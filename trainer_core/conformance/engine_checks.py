"""Calls an engine's methods directly on real ranks, and compares what each gives with plain PyTorch.

A whole run shows only losses and its last checkpoint. This sees every update, and the steps that a run seldom takes.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainer_core.conformance.case import CLIP_NORM, LR, TrainingCase, mean_loss, set_rate
from trainer_core.conformance.reference import reference_step
from trainer_core.evaluate.loss import evaluating
from trainer_core.jobs.tolerances import TOLERANCES
from trainer_core.launch.launcher import launch
from trainer_core.launch.signals import StopFlag
from trainer_core.launch.topology import Topology
from trainer_core.launch.worker import Assignment
from trainer_core.model.weights.slices import Slice, cut
from trainer_core.parallel.world import World, from_every_rank
from trainer_core.plugins.backend import Engine
from trainer_core.plugins.registry import Registry
from trainer_core.startup.devices import choose_layout
from trainer_core.startup.loading import chosen_kernels, load_engine
from trainer_core.startup.setup import Setup

CLIP_VALUE = 3e-3
"""Chosen so that about half of the gradient's elements exceed it after the norm is clipped."""
_PASSES, _ROWS = 2, 2  # micro-batches on each replica, and rows in each
_HANG_SECONDS = 120


@dataclass(frozen=True)
class _Step:
    name: str
    lr: float = LR
    loss_factor: float = 1.0
    ceiling: float = math.inf
    """The value of `spec.ceiling`, as a multiple of the gradient's norm."""
    reads_gradients: bool = False


_STEPS = (
    _Step("the first step"),
    _Step("a step that shows its gradients", reads_gradients=True),
    _Step("a step above the ceiling", ceiling=0.7),
    _Step("a step below the ceiling, after a skipped one", ceiling=1.4),
    _Step("a step with a negative ceiling", ceiling=-1, reads_gradients=True),
    _Step("a step too small to clip", loss_factor=0.05),
    _Step("a step with a learning rate of 0", lr=0.0),
    _Step("the last step", reads_gradients=True),
)


@dataclass(frozen=True)
class _Expected:
    gradients: dict[str, Tensor]
    grad_norm: float
    changes: dict[str, Tensor]
    loss_after: float


def broken_promises(cases: Sequence[TrainingCase], ranks: int) -> list[list[str]]:
    """For each case, the promises that its engine breaks. All the cases share one launch."""
    topology = Topology(nproc=ranks)
    device = choose_layout(cases[0].recipe(), topology).device
    assignment = Assignment(partial(_check_all, cases, topology), device, _HANG_SECONDS, saves_on_signal=False)
    return list(launch(assignment, topology, ranks))


def _check_all(cases: Sequence[TrainingCase], topology: Topology, world: World, _: StopFlag) -> list[list[str]]:
    found = []
    for case in cases:
        recipe = case.recipe()
        setup = Setup(recipe, Registry(recipe.plugins), choose_layout(recipe, topology), continued=False)
        checks = _Checks(case, setup, world.size // setup.backend.ranks_per_replica())
        with chosen_kernels(world.device, setup.spec):
            engine, engine_world = load_engine(setup.backend, setup.blueprint, setup.spec, world, None)
            with closing(engine):
                checks.run(engine, engine_world)
        broken = {promise: detail for theirs in world.gather(checks.broken) for promise, detail in theirs.items()}
        what = f"{case.precision}, exact" if case.exact else case.precision
        found.append([f"{promise} ({what}): {detail}" for promise, detail in broken.items()])
    return found


class _Collectives(TorchDispatchMode):
    """Counts the calls of torch.distributed."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            self.count += 1
        return func(*args, **kwargs or {})


class _Checks:
    """A failure is recorded and not raised, since the other ranks may not share it and would be left waiting."""

    def __init__(self, case: TrainingCase, setup: Setup, replicas: int) -> None:
        self.broken: dict[str, str] = {}
        self._case, self._setup, self._replicas, self._when = case, setup, replicas, "the start"
        self._trained = set(setup.blueprint.trained)
        self._regions: list[Any] = []
        model, optimizer = case.reference()
        weights = dict(model.named_parameters())
        self._start = {name: weights[name].detach().clone() for name in self._trained}
        self._expected = [self._reference_step(model, optimizer, step) for step in _STEPS]
        self._last_state = {name: optimizer.state[weights[name]] for name in self._trained}

    def run(self, engine: Engine, world: World) -> None:
        weights = self._weights(engine)
        self._compare("weights() starts with the loaded fp32 values", weights, self._start, tolerance=0.0)
        for step, expected in zip(_STEPS, self._expected, strict=True):
            self._when = step.name
            self._take(engine, world, step, expected)
            before, weights = weights, self._weights(engine)
            changes = {name: weights[name] - before[name] for name in weights.keys() & before.keys()}
            self._compare(
                "weights() changes as with torch's AdamW and the recipe's settings", changes, expected.changes
            )
            self._check_evaluation(engine, world, step, expected.loss_after)
        for kind in ("step", "exp_avg", "exp_avg_sq"):
            found = _assembled(part for part in engine.state() if part.kind == kind)
            wanted = {name: state[kind] for name, state in self._last_state.items()}
            self._compare(f"state() has torch's {kind}", found, wanted, tolerance=0.0 if kind == "step" else None)

    def _batches(self, step: _Step) -> list[range]:
        """The rows of each micro-batch of a step. Replica r takes batch r, and every `replicas`-th one after it."""
        size = self._replicas * _PASSES * _ROWS
        first = _STEPS.index(step) * size
        return [range(row, row + _ROWS) for row in range(first, first + size, _ROWS)]

    def _reference_step(self, model: nn.Module, optimizer: torch.optim.Optimizer, step: _Step) -> _Expected:
        weights, batches = dict(model.named_parameters()), self._batches(step)
        before = {name: weight.detach().clone() for name, weight in weights.items()}
        loss = torch.stack([mean_loss(model, rows) for rows in batches]).mean() * step.loss_factor
        trained = {name: weights[name] for name in self._trained}
        gradients = dict(zip(trained, torch.autograd.grad(loss, [*trained.values()], retain_graph=True), strict=True))
        set_rate(optimizer, step.lr)
        norm = reference_step(optimizer, [loss], CLIP_NORM, self._case.clip_value, step.ceiling > 1).grad_norm
        changes = {name: weight.detach() - before[name] for name, weight in weights.items()}
        return _Expected(gradients, norm, changes, mean_loss(model, batches[0]).item())

    def _take(self, engine: Engine, world: World, step: _Step, expected: _Expected) -> None:
        spec, own = self._setup.spec, self._batches(step)[world.data_rank :: self._replicas]
        # Engines average over replicas, except in an exact run, where they sum.
        share = step.loss_factor / _PASSES / (self._replicas if spec.exact else 1)

        def loss_of(rows: range, model: nn.Module) -> Tensor:
            return mean_loss(model, rows, world.device) * share

        def look(gradients: Callable[[], Iterable[Slice]]) -> None:
            shown.update({name: whole / spec.loss_scale.value for name, whole in _assembled(gradients()).items()})

        for rows in own:
            if spec.exact:
                spec.exact.begin_round(self._replicas)
            engine.accumulate(partial(loss_of, rows), last=rows is own[-1])
        spec.ceiling.value = step.ceiling * expected.grad_norm
        shown: dict[str, Tensor] = {}
        if step.reads_gradients and engine.shows_gradients:
            update = engine.step_after(look, step.lr)
            self._compare("step_after shows the averaged gradient, scaled and unclipped", shown, expected.gradients)
        else:
            update = engine.step(step.lr)
        self._require(
            update.applied == (step.ceiling > 1),
            "a step is skipped if, and only if, its norm is above spec.ceiling.value",
            f"applied is {update.applied}",
        )
        gap = abs(update.grad_norm / expected.grad_norm - 1)
        self._require(
            gap <= TOLERANCES[self._case.precision].grad_norm,
            "grad_norm is that of this step's whole gradient, also when it is skipped",
            f"its relative error is {gap:.1e}",
        )

    def _weights(self, engine: Engine) -> dict[str, Tensor]:
        with _Collectives() as collectives:
            parts = list(engine.weights())
        self._require(not collectives.count, "weights() does not communicate", "it calls torch.distributed")
        regions = [(part.name, part.region) for part in parts]
        self._regions = self._regions or regions
        self._require(regions == self._regions, "weights() gives the same regions at each call", "they have changed")
        masters = [part.tensor for part in parts if part.name in self._trained]
        is_fp32 = all(tensor.dtype == torch.float32 for tensor in masters)
        self._require(is_fp32, "weights() gives fp32 masters", "some have another type")
        if masters and self._setup.spec.dtype != torch.float32:
            is_rounded = all(torch.equal(tensor, tensor.to(self._setup.spec.dtype)) for tensor in masters)
            self._require(not is_rounded, "weights() gives fp32 masters", "their values are rounded")
        return _assembled(parts)

    def _check_evaluation(self, engine: Engine, world: World, step: _Step, expected: float) -> None:
        def check(method: str, is_independent: bool, model: nn.Module) -> None:
            called.append(method)
            with _Collectives() as collectives:
                gap = abs(mean_loss(model, self._batches(step)[0], world.device).item() - expected)
            is_close = gap <= TOLERANCES[self._case.precision].loss
            self._require(is_close, f"{method} sees the newest weights", f"its loss is off by {gap:.1e}")
            if is_independent and world.ranks_per_replica == 1:
                promise = f"a forward pass in {method} needs no other replica, as the engine declares"
                self._require(not collectives.count, promise, "it calls torch.distributed")

        called: list[str] = []
        with evaluating(self._setup.model):
            # This one first, so that it cannot rely on what `evaluate` has refreshed.
            if engine.is_sharded and engine.can_gather:
                engine.evaluate_gathered(partial(check, "evaluate_gathered", True), self._setup.spec.blocks)
                self._require(len(called) == 1, "evaluate_gathered calls its function once", f"{len(called)} calls")
            engine.evaluate(partial(check, "evaluate", not engine.is_sharded))

    def _compare(
        self, promise: str, found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float | None = None
    ) -> None:
        tolerance = self._case.tensor_tolerance if tolerance is None else tolerance
        for name, wanted in sorted(expected.items()):
            if name not in found or found[name].isnan().any():
                self._require(False, promise, f"some of {name} is missing or NaN")
            else:
                gap, size = (found[name] - wanted).norm().item(), wanted.norm().item()
                self._require(
                    gap <= tolerance * size, promise, f"{name} is off by {gap:.1e}, with a norm of {size:.1e}"
                )

    def _require(self, holds: bool, promise: str, detail: str) -> None:
        if not holds:
            self.broken.setdefault(promise, f"at {self._when}, {detail}")


def _assembled(slices: Iterable[Slice]) -> dict[str, Tensor]:
    """Whole tensors from every rank's slices, with NaN where none has a value. This rank's own values go in last."""
    own = [(part.name, part.shape, part.region, part.tensor.detach().to("cpu", copy=True)) for part in slices]
    tensors: dict[str, Tensor] = {}
    for parts in (*from_every_rank(own), own):
        for name, shape, region, values in parts:
            place = cut(tensors.setdefault(name, torch.full(shape, math.nan)), region)
            if values.numel() == place.numel():
                place.copy_(values.reshape(place.shape))
    return tensors
