"""A data-parallel backend with plausible bugs, each turned on by its name in `backends.planted.bugs`."""

import math
from dataclasses import replace

import torch
import torch.distributed as dist

from trainer_core import api


class Planted(api.Backend):
    class Options(api.Options):
        bugs: list[str] = []

    def prepare(self, model, spec, source, world):
        return PlantedEngine(model, spec, source, world, self.options.bugs)


class PlantedEngine(api.Engine):
    can_gather = True
    shows_gradients = True

    def __init__(self, model, spec, source, world, bugs):
        self.model, self.spec, self.world, self.bugs = model, spec, world, bugs
        self.is_sharded = "denies-that-it-is-sharded" not in bugs
        self.is_half = spec.dtype != torch.float32
        self.autocast = torch.autocast(world.device.type, spec.dtype, enabled=self.is_half)
        api.materialize(model, lambda _, p: torch.nn.Parameter(torch.empty_like(p, device="cpu"), p.requires_grad))
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = spec.make_optimizer(lambda group: map(model.get_parameter, group.names))
        for group in self.optimizer.param_groups:
            self.misconfigure(group, spec.recipe.optimizer)
        self.shards = [api.Shard.whole(name, parameter) for name, parameter in model.named_parameters()]
        api.load_shards(self.shards, self.optimizer, source)
        self.round_masters("loads-through-bf16")
        for parameter in self.trained:
            parameter.grad = torch.zeros_like(parameter)
        self.earlier = [shard.owner.detach().clone() for shard in self.shards]
        self.first_ceiling, self.steps = spec.ceiling.value, 0

    def misconfigure(self, group, settings):
        if "ignores-group-rates" in self.bugs:
            group["lr_scale"] = 1.0
        if "ignores-group-decay" in self.bugs and group["weight_decay"]:
            group["weight_decay"] = settings.weight_decay
        if "decays-norms-in-half" in self.bugs and self.is_half and not group["weight_decay"]:
            group["weight_decay"] = settings.weight_decay
        if "ignores-betas" in self.bugs and "betas" in group:
            group["betas"] = (0.9, 0.95)
        if "ignores-eps" in self.bugs and "eps" in group:
            group["eps"] = 1e-8

    def round_masters(self, bug, dtype=torch.bfloat16):
        if bug in self.bugs and self.spec.dtype == dtype:
            for parameter in self.trained:
                parameter.data.copy_(parameter.data.to(dtype))

    def accumulate(self, loss_fn, last):
        with self.autocast:
            loss = loss_fn(self.model)
        (loss * self.spec.loss_scale.value).backward()

    def step(self, lr):
        return self.step_after(lambda gradients: None, lr)

    def step_after(self, look, lr):
        def show():
            scale = self.spec.loss_scale.value if "shows-unscaled-gradients" in self.bugs else 1
            look(lambda: (one.slice_of(one.owner.grad / scale) for one in self.shards if one.owner.requires_grad))

        self.steps += 1
        self.earlier = [shard.owner.detach().clone() for shard in self.shards]
        if "shows-local-gradients" in self.bugs:
            show()
        for parameter in self.trained:
            dist.all_reduce(parameter.grad)
            parameter.grad /= self.world.size
        if "shows-local-gradients" not in self.bugs:
            show()
        update = self.clip([parameter.grad for parameter in self.trained])
        is_spike = not update.applied and math.isfinite(update.grad_norm)
        if update.applied:
            self.spec.set_rate(
                self.optimizer, (lr or self.spec.recipe.optimizer.lr) if "zero-rate" in self.bugs else lr
            )
            self.optimizer.step()
            self.round_masters("rounds-masters-to-fp16", torch.float16)
        if is_spike and "counts-spikes-as-steps" in self.bugs:
            for state in self.optimizer.state.values():
                state["step"] += 1
        if not (is_spike and "keeps-a-spikes-gradient" in self.bugs):
            self.optimizer.zero_grad(set_to_none=False)
        return replace(update, grad_norm=math.inf) if is_spike and "hides-a-spikes-norm" in self.bugs else update

    def clip(self, gradients):
        spec = self.spec
        if "reads-the-ceiling-once" in self.bugs:
            spec = replace(spec, ceiling=replace(spec.ceiling, value=self.first_ceiling))
        if "scaled-norm-against-ceiling" in self.bugs:
            spec = replace(spec, ceiling=replace(spec.ceiling, value=spec.ceiling.value / spec.loss_scale.value))
        if "ignores-clip-value" in self.bugs:
            optimizer = spec.recipe.optimizer.model_copy(update={"clip_value": None})
            spec = replace(spec, recipe=spec.recipe.model_copy(update={"optimizer": optimizer}))
        update = api.clip_gradients(gradients, spec)
        if "clips-small-gradients-up" in self.bugs and update.grad_norm < spec.recipe.optimizer.clip_norm:
            torch._foreach_mul_(gradients, spec.recipe.optimizer.clip_norm / update.grad_norm)
        return update

    def evaluate(self, fn):
        # As an engine would that gathers its weights in each forward pass.
        with self.autocast, self.model.register_forward_pre_hook(lambda *_: dist.all_reduce(torch.zeros(1))):
            return fn(self.model)

    def evaluate_gathered(self, fn, blocks):
        if "gathers-nothing" in self.bugs:
            return self.evaluate(fn)
        current = [shard.owner.data for shard in self.shards]
        self.use(self.earlier if "gathers-stale-weights" in self.bugs else current)
        with self.autocast:
            fn(self.model)
        self.use(current)

    def use(self, tensors):
        for shard, tensor in zip(self.shards, tensors, strict=True):
            shard.owner.data = tensor

    def weights(self):
        for shard, earlier in zip(self.shards, self.earlier, strict=True):
            part = shard.slice_of(earlier if "stale-weights" in self.bugs else shard.owner)
            if "weights-are-the-half-copies" in self.bugs:
                part = replace(part, tensor=part.tensor.to(self.spec.dtype).float())
            if "weights-communicates" in self.bugs:
                dist.broadcast(part.tensor, 0)
            if "weights-change-regions" in self.bugs and self.steps:
                part = replace(part, region=api.Flat(0, part.tensor.numel()))
            if not ("weights-lack-the-embeddings" in self.bugs and "embed" in part.name):
                yield part

    def state(self):
        return api.shard_state(self.shards, self.optimizer)


@api.hookimpl
def trainer_register_backends():
    return {"planted": Planted}
