"""The DeepSpeed engine."""

import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar
from unittest.mock import patch

import deepspeed
import torch
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.config import ZERO_OPTIMIZATION
from torch import nn

from trainer_backends.deepspeed.blocks import gathered_whole, held_whole
from trainer_backends.deepspeed.gradients import OrderedGradients
from trainer_backends.deepspeed.partitions import CutParameters, FlatGroups
from trainer_core import api

T = TypeVar("T")


class _AlwaysZero(deepspeed.DeepSpeedEngine):
    before_update: Callable[[], None] | None = None

    def _do_optimizer_sanity_check(self, optimizer: Any) -> str:
        # For stage 1 in bf16 with fp32 sums it would choose another optimizer, which applies NaN gradients.
        return str(ZERO_OPTIMIZATION)

    def _broadcast_model(self) -> None:
        """Skip the broadcast, because the weights have no values yet."""

    def _take_model_step(self, *args: Any, **kwargs: Any) -> None:
        """Call `before_update` first. This is the only point at which every stage has reduced its gradients."""
        if self.before_update is not None:
            self.before_update()
        super()._take_model_step(*args, **kwargs)

    def _backward_epilogue(self) -> None:
        self.gradients.finish()
        super()._backward_epilogue()


class DeepSpeedEngine(api.Engine):
    can_gather = True
    shows_gradients = True

    def __init__(
        self, model: nn.Module, spec: api.Spec, source: api.Source, world: api.World, config: dict[str, Any]
    ) -> None:
        self._spec, self._undo = spec, ExitStack()
        self._join(world)
        cut = config[ZERO_OPTIMIZATION]["stage"] == 3
        self._model, self.is_sharded = model, cut
        cutter = deepspeed.zero.Init(nn.Module(), config_dict_or_path=config, dtype=spec.dtype) if cut else None

        def allocate(_: str, empty: nn.Parameter) -> nn.Parameter:
            blank = (torch.zeros_like if cut else torch.empty_like)(empty, dtype=spec.dtype, device=world.device)
            parameter = nn.Parameter(blank, empty.requires_grad)
            if cutter is not None:
                cutter._convert_to_zero_parameters([parameter])  # at once, so that no rank holds the whole model
            return parameter

        api.materialize(model, allocate)
        parameters = dict(model.named_parameters())
        self._optimizer = spec.make_optimizer(lambda group: (parameters[name] for name in group.names), cut=True)
        if (limit := spec.recipe.optimizer.clip_value) is not None:
            self._optimizer.register_step_pre_hook(partial(_clip_by_value, limit))
        blocks = [model.get_submodule(name) for name in spec.blocks]
        with gathered_whole(blocks if cut else ()):
            self._engine: Any = _AlwaysZero(
                args=None,
                model=api.Caller(model),
                optimizer=self._optimizer,
                config=config,
                config_class=DeepSpeedConfig(config),
                dist_init_required=False,
            )
        self._undo.callback(self._engine.destroy)
        self._zero = zero = self._engine.optimizer
        self._engine.gradients = OrderedGradients(model, blocks, zero, cut)
        self._partitions = CutParameters(model, zero, world.rank) if cut else FlatGroups(model, spec, zero)
        api.spread_owners(self._partitions.shards, zero.optimizer, world)
        self._partitions.load(source)

    def _join(self, world: api.World) -> None:
        """Initialise DeepSpeed's distributed state. `close` restores the variables and globals that this changes."""
        self._undo.callback(deepspeed.utils.logger.setLevel, deepspeed.utils.logger.level)
        self._undo.enter_context(warnings.catch_warnings())
        deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", r"`torch.distributed.\w+` is deprecated", FutureWarning)
        local_rank = world.local_rank if world.device.index is None else world.device.index
        for name, value in {"RANK": world.rank, "WORLD_SIZE": world.size, "LOCAL_RANK": local_rank}.items():
            if (earlier := os.environ[name]) != str(value):  # replacing a value is safe beside other threads
                self._undo.callback(os.environ.__setitem__, name, earlier)
                os.environ[name] = str(value)
        for owner, name in (
            (deepspeed.comm.comm, "cdb"),
            (deepspeed.utils.groups, "_WORLD_GROUP"),
            (torch.nn.functional, "linear"),
        ):
            self._undo.callback(setattr, owner, name, getattr(owner, name))
        deepspeed.init_distributed(torch.distributed.get_backend(), verbose=False)

    def accumulate(self, loss_fn: Callable[[nn.Module], torch.Tensor], last: bool) -> None:
        # DeepSpeed gets the core's loss scale as a static one: stage 3 unscales wrongly when its own scale changes.
        self._zero.loss_scaler.cur_scale = self._spec.loss_scale.value
        self._engine.backward(self._engine(loss_fn), scale_wrt_gas=False)

    def step(self, lr: float) -> api.Update:
        self._spec.set_rate(self._zero.optimizer, lr)
        stage: Any = sys.modules[type(self._zero).__module__]
        is_invalid_grad_norm = stage.is_invalid_grad_norm
        too_large: list[float] = []

        # ZeRO calls this with the gradient norm, and skips the update if it returns True.
        def is_invalid(scaled: Any) -> bool:
            if not (invalid := is_invalid_grad_norm(scaled)) and self._spec.ceiling.value < math.inf:
                norm = float(scaled) / self._spec.loss_scale.value
                if norm > self._spec.ceiling.value:
                    too_large.append(norm)
            return bool(invalid or too_large)

        with patch.object(stage, "is_invalid_grad_norm", is_invalid):
            self._engine.step()
        applied = self._engine.was_step_applied()
        return api.Update(
            float(self._engine.get_global_grad_norm()) if applied else min(too_large, default=math.inf), applied
        )

    def step_after(self, look: Callable[[Any], None], lr: float) -> api.Update:
        self._engine.before_update = partial(look, self._partitions.gradients)
        return self.step(lr)

    def evaluate(self, fn: Callable[[nn.Module], T]) -> T:
        result: T = self._engine(fn)
        return result

    def evaluate_gathered(self, fn: Callable[[nn.Module], None], blocks: Sequence[str]) -> None:
        others = (self._model.get_submodule(name) for name in set(self._spec.blocks).difference(blocks))
        left_out = {parameter for block in others for parameter in block.parameters()}
        with held_whole(self._zero.parameter_offload, [p for p in self._model.parameters() if p not in left_out]):
            fn(self._model)

    def state(self) -> Iterator[api.Slice]:
        return self._partitions.state()

    def close(self) -> None:
        self._undo.close()


def _clip_by_value(limit: float, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad.clamp_(-limit, limit)
