"""Measures the most memory that one recomputed block uses in its two passes, on fake tensors."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trainer_core.model.blocks import recomputing


@dataclass(frozen=True)
class Working:
    moments: Mapping[int, int]
    """Maps each number of bytes that come from weights alone, as those expanded from four bits do, to the most bytes
    of one row's activations that are alive beside them."""

    def peak(self, rows: float) -> float:
        return max((weights + rows * row for weights, row in self.moments.items()), default=0)


def is_mask(tensor: Tensor) -> bool:
    """An attention mask is made only because the tensors are fake."""
    return tensor.ndim == 4 and tensor.shape[1] == 1 and tensor.shape[2] == tensor.shape[3]


class Following(TorchDispatchMode):
    """Knows which storages are alive, and which of them come from `weights` alone.

    It also allows grouped matrix products in any precision. torch's own fake kernel takes only bf16.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._of_weights = weakref.WeakKeyDictionary({one.untyped_storage(): True for one in weights})
        self.start_counting()

    def start_counting(self) -> None:
        self._alive = [0, 0]  # activations, and what comes from weights
        self.moments: dict[int, int] = {}

    def is_of_weights(self, tensor: Tensor) -> bool:
        return self._of_weights.get(tensor.untyped_storage(), False)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten._grouped_mm.default:
            of_weights = args[1].ndim == 2  # the gradient of a stack
            result = args[0].new_empty(*(len(args[2]),) * of_weights, len(args[0]), args[1].shape[-1])
        else:
            result = operator(*args, **(kwargs or {}))
            given = [one for one in tree_leaves(args) if isinstance(one, Tensor)]
            of_weights = bool(given) and all(map(self.is_of_weights, given))
        for made in (one for one in tree_leaves(result) if isinstance(one, Tensor) and not is_mask(one)):
            if (storage := made.untyped_storage()) not in self._of_weights:
                self._of_weights[storage] = of_weights
                self._alive[of_weights] += storage.nbytes()
                row, weights = self._alive
                self.moments[weights] = max(self.moments.get(weights, 0), row)
                weakref.finalize(storage, _subtract, self._alive, of_weights, storage.nbytes())
        return result


def _subtract(alive: list[int], place: int, size: int) -> None:
    alive[place] -= size


def measure_block(block: nn.Module, inputs: Any, following: Following, autocast: Any) -> Working:
    """`inputs` are the positional and keyword arguments with which the model called the block."""
    following.start_counting()
    args, kwargs = tree_map_only(Tensor, lambda one: one.detach().clone(), inputs)
    tree_leaves((args, kwargs))[0].requires_grad_()
    with autocast:
        loss = (tree_leaves(recomputing(block)(*args, **kwargs))[0] * 1).sum()
    # The engine's estimate has the weights' gradients.
    handles = [
        one.register_post_accumulate_grad_hook(_drop_gradient) for one in block.parameters() if one.requires_grad
    ]
    loss.backward()
    for handle in handles:
        handle.remove()
    return Working(dict(following.moments))


def _drop_gradient(weight: Tensor) -> None:
    weight.grad = None
