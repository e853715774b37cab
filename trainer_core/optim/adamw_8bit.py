"""AdamW with its moments in eight bits, as in "8-bit Optimizers via Block-wise Quantization" (Dettmers et al., 2022).

A block is 256 neighbouring elements of a whole tensor, and never of a shard, so no layout changes the state.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer_core.optim.exact_adamw import update

_BLOCK = 256
_FEWEST = 4096  # smaller tensors, such as norms, keep fp32 moments
_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 24}
SCRATCH_PER_ELEMENT = 20
"""The bytes that an update needs for each element that it works on."""
_MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # and whether each has a sign


def elements_at_once(device: str) -> int:
    return _AT_ONCE[device]


class AdamW8bit(torch.optim.Optimizer):
    def __init__(self, params: Any, lr: float, betas: tuple[float, float] = (0.9, 0.95), eps: float = 1e-8) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                state = self.state[parameter]
                state.update(state or _first_state(parameter))
                state["step"] += 1
                if "exp_avg" in state:
                    update(group, state["step"], parameter, parameter.grad, *(state[kind] for kind in _MOMENTS))
                else:
                    _update_in_blocks(group, state, parameter.view(-1), parameter.grad.reshape(-1))


def _first_state(weight: Tensor) -> dict[str, Any]:
    if weight.numel() < _FEWEST:
        return {"step": 0} | {kind: torch.zeros_like(weight) for kind in _MOMENTS}
    codes = {f"{kind}_codes": torch.zeros_like(weight, dtype=torch.uint8) for kind in _MOMENTS}
    return {"step": 0} | codes | {f"{kind}_scales": weight.new_zeros(-(-weight.numel() // _BLOCK)) for kind in _MOMENTS}


def _update_in_blocks(group: dict[str, Any], state: dict[str, Any], weight: Tensor, gradient: Tensor) -> None:
    size = elements_at_once(weight.device.type)
    for start in range(0, len(weight), size):
        own, blocks = slice(start, start + size), slice(start // _BLOCK, (start + size) // _BLOCK)
        held = [
            (state[f"{kind}_codes"].view(-1)[own], state[f"{kind}_scales"][blocks], _levels(signed, weight.device))
            for kind, signed in _MOMENTS.items()
        ]
        moments = [_expanded(*one) for one in held]
        update(group, state["step"], weight[own], gradient[own], *moments)
        for moment, one in zip(moments, held, strict=True):
            _store(moment, *one)


def _expanded(codes: Tensor, scales: Tensor, levels: Tensor) -> Tensor:
    return _in_blocks(levels.index_select(0, codes.int())).mul_(scales[:, None]).view(-1)[: len(codes)]


def _store(moment: Tensor, codes: Tensor, scales: Tensor, levels: Tensor) -> None:
    """Writes each block's largest magnitude to `scales`, and each element's nearest level to `codes`."""
    blocks = _in_blocks(moment)
    scales.copy_(blocks.abs().amax(1))
    shares = blocks.div_(scales.clamp(min=torch.finfo().tiny)[:, None]).view(-1)[: len(codes)]
    codes.copy_(torch.bucketize(shares, (levels[:-1] + levels[1:]) / 2, out_int32=True))


def _in_blocks(flat: Tensor) -> Tensor:
    return (functional.pad(flat, (0, short)) if (short := -len(flat) % _BLOCK) else flat).view(-1, _BLOCK)


@cache
def _levels(signed: bool, device: torch.device) -> Tensor:
    """Returns the 256 values of the paper's dynamic type: 0, 1, and seven decades, each cut twice as finely as the one
    below."""
    sizes = []
    for decade in range(7):
        count = 2 ** (decade if signed else decade + 1)
        sizes += [10.0 ** (decade - 6) * (0.1 + 0.9 * (place + 0.5) / count) for place in range(count)]
    values = sorted([0.0, 1.0, *sizes, *(-size for size in sizes if signed)])
    return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)
