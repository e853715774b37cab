"""Wraps each layer of a model in a BMTrain block, and puts the remaining weights in one extra block."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from trainer_backends.bmtrain.library import bmt
from trainer_core import api


def _release(block: Any) -> None:
    """Free a block that BMTrain left gathered, as it does when no gradient flows to earlier layers (under LoRA)."""
    block.release(2 if block._zero_level == 2 else 0)


def _release_before_backward(block: Any, _: Any, output: Any) -> None:
    """Release the block first: if a loss runs the model twice, re-entering a gathered block loses its gradient."""
    outputs = output if isinstance(output, tuple) else (output,)
    tensors = [one for one in outputs if isinstance(one, torch.Tensor) and one.requires_grad]
    if tensors:
        tensors[0].register_hook(lambda _: _release(block))


class Blocks:
    def __init__(self, model: nn.Module, spec: api.Spec, zero_stage: int) -> None:
        group_of = {name: str(number) for number, group in enumerate(spec.groups) for name in group.names}

        self._names: dict[Any, str] = {}

        def distribute(under: str, name: str, empty: nn.Parameter) -> Any:
            if not empty.is_meta:
                return empty
            zeros = torch.zeros((), dtype=spec.dtype).expand(empty.shape)
            parameter = bmt.DistributedParameter(zeros, empty.requires_grad, group=group_of.get(under + name))
            self._names[parameter] = under + name
            return parameter

        self._layers: dict[str, Any] = {}
        for name in spec.blocks:
            # A layer at a time, since a block copies its parameters into a buffer of its own.
            api.materialize(layer := model.get_submodule(name), partial(distribute, f"{name}."))
            # The core does any recomputing, the same way for every engine.
            self._layers[name] = bmt.Block(layer, use_checkpoint=False, zero_level=zero_stage)
            self._layers[name].register_forward_hook(_release_before_backward)
            parent, _, index = name.rpartition(".")
            model.get_submodule(parent)._modules[index] = self._layers[name]
        api.materialize(model, partial(distribute, ""))
        # Held for the whole pass, so embeddings stay tied and a loss may read the output weights.
        self._rest = bmt.Block(nn.ParameterList(p for p in self._names if not p._in_block), use_checkpoint=False)
        self._all = [*self._layers.values(), self._rest]
        self._link()
        for storage, _ in self._storages():
            storage.data.zero_()  # its padding is never written

    def _link(self) -> None:
        """Link neighbouring blocks, so that each one's gradients are reduced while the previous one computes."""
        for (first_name, first), (second_name, second) in pairwise(self._layers.items()):
            if first_name.rpartition(".")[0] == second_name.rpartition(".")[0]:
                second.set_pre_module(first)
                first._is_last_layer = second._is_first_layer = False

    def _storages(self) -> Iterator[tuple[nn.Parameter, str | None]]:
        for block in self._all:
            for key, storage in block._storage_params.items():
                yield storage, block._storage_info[key]["group"]

    def trained(self, group: int) -> list[nn.Parameter]:
        """This rank's flat buffers for one of the spec's groups."""
        return [storage for storage, name in self._storages() if name == str(group)]

    def shards(self, masters: dict[nn.Parameter, torch.Tensor]) -> list[api.Shard]:
        shards = []
        for block in self._all:
            for info in block._param_info:
                parameter, storage = info["parameter"], block._storage_params[info["kw_name"]]
                region = api.Flat(parameter._start_partition or 0, parameter._end_partition)
                owner = masters.get(storage, storage)
                shards.append(
                    api.Shard(self._names[parameter], tuple(info["shape"]), region, owner, info.get("begin", 0))
                )
        return shards

    @contextmanager
    def gathered(self, backward: bool) -> Iterator[None]:
        """Keep the weights outside the layers gathered for one forward pass, and its backward pass if it has one."""
        for parameter in self._names:
            parameter.grad = None  # it is a view of the shard's gradient, and torch.compile rejects its shape
        context = bmt.zero_context.ZeroContext(self._rest)
        context.enter(requires_grad=backward)
        yield
        for block in reversed(self._layers.values()) if backward else ():
            _release(block)
        context.exit(backward=backward)

    @contextmanager
    def held(self, names: Sequence[str]) -> Iterator[None]:
        """Keep the named layers gathered. BMTrain's hooks do not free a layer that was already gathered."""
        contexts = [bmt.zero_context.ZeroContext(self._layers[name]) for name in names]
        for context in contexts:
            context.enter()
        yield
        for context in contexts:
            context.exit()

    def drop_gradients(self) -> None:
        for tensor in (*self._names, *(storage for storage, _ in self._storages())):
            tensor.grad = None
