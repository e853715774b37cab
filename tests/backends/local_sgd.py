"""Local SGD: each replica has its own AdamW and gradient, and their weights are averaged after every fourth update."""

import torch
import torch.distributed as dist

from trainer_core import api

PERIOD = 4


class LocalSgd(api.Backend):
    class Options(api.Options):
        declares: bool = True

    def replicas_differ(self):
        return self.options.declares

    def prepare(self, model, spec, source, world):
        return LocalEngine(model, spec, source, world)


class LocalEngine(api.Engine):
    is_sharded = False

    def __init__(self, model, spec, source, world):
        self.model, self.spec, self.world = model, spec, world
        api.materialize(model, lambda _, p: torch.nn.Parameter(torch.empty_like(p, device="cpu"), p.requires_grad))
        self.optimizer = spec.make_optimizer(lambda group: map(model.get_parameter, group.names))
        self.shards = [api.Shard.whole(name, parameter) for name, parameter in model.named_parameters()]
        api.load_shards(self.shards, self.optimizer, source)

    def accumulate(self, loss_fn, last):
        loss_fn(self.model).backward()

    def step(self, lr):
        weights = list(self.model.parameters())
        norm = torch.nn.utils.clip_grad_norm_(weights, self.spec.recipe.optimizer.clip_norm).item()
        self.spec.set_rate(self.optimizer, lr)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.optimizer.state[weights[0]]["step"] % PERIOD == 0:
            for weight in weights:
                dist.all_reduce(weight.data.div_(self.world.size))
        return api.Update(self.world.max([norm])[0], applied=True)

    def evaluate(self, fn):
        return fn(self.model)

    def state(self):
        return api.shard_state(self.shards, self.optimizer)


@api.hookimpl
def trainer_register_backends():
    return {"local-sgd": LocalSgd}
