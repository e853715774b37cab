"""How evenly routers use their experts, and Switch Transformer's loss for it, taken for each row."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer_core.models.experts import stacked_weights
from trainer_core.models.reference import is_reference


def _softmax(logits: Tensor) -> Tensor:
    return logits.softmax(-1)


def _shares_of_sigmoids(logits: Tensor) -> Tensor:
    return functional.normalize(logits.sigmoid(), p=1, dim=-1)


# How a router's first output becomes each expert's probability.
SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("gpt_oss", "mixtral", "qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text"), _softmax),
    "glm4_moe": _shares_of_sigmoids,
    "gemma4_text": lambda probabilities: probabilities,
}
_ROUTERS: WeakKeyDictionary[nn.Module, dict[int, nn.Module]] = WeakKeyDictionary()


def defaults(config: Any, is_fresh: bool) -> dict[str, float]:
    """The balance that a text config asks for. transformers' term is a mean over layers, and `top_k` if even."""
    coefficient = getattr(config, "router_aux_loss_coef", 0)
    if not is_fresh or not coefficient or config.model_type not in SCORES:
        return {}
    return {"train.balance_loss": coefficient * config.num_experts_per_tok / config.num_hidden_layers}


def watch_routers(model: Any) -> None:
    """Call it before an engine wraps the blocks."""
    config = getattr(model, "config", None)
    if not hasattr(config, "get_text_config") or model.config.get_text_config().model_type not in SCORES:
        return
    routers = {}
    for name in (name for name in stacked_weights(model) if not is_reference(name)):
        holder = model.get_submodule(path := name.partition(".experts.")[0])
        layer = int(next(part for part in path.split(".") if part.isdigit()))
        routers[layer] = holder.router if hasattr(holder, "router") else holder.gate
    for router in routers.values():
        router.register_forward_hook(_keep_choice)
    if routers:
        _ROUTERS[model] = routers


def routed_layers(model: nn.Module) -> list[int]:
    return list(_ROUTERS.get(model, ()))


def _keep_choice(router: nn.Module, _: Any, output: Any) -> None:
    # On the module, since a compiled block would be compiled again for each length of a list.
    router.choice = output


def routing_sums(model: Any, is_token: Tensor) -> tuple[Tensor, Tensor]:
    """After a forward pass: the probabilities and the tokens that each row gave to each expert, by layer."""
    score, probabilities, counts = SCORES[model.config.get_text_config().model_type], [], []
    for router in _ROUTERS[model].values():
        scores, _, chosen = vars(router).pop("choice")
        shares = score(scores.float()).view(*is_token.shape, -1)
        taken = torch.zeros_like(shares).scatter_(2, chosen.view(*is_token.shape, -1), 1.0)
        probabilities.append(shares.where(is_token[..., None], 0).sum(1))
        counts.append(taken.where(is_token[..., None], 0).sum(1))
    return torch.stack(probabilities), torch.stack(counts)


def balance_of_rows(probabilities: Tensor, counts: Tensor, tokens: Tensor) -> Tensor:
    """Added over the layers, as in Megatron. Each gives 1 for an even load."""
    shares = counts / counts.sum(2, keepdim=True)
    return (shares * probabilities).sum((0, 2)) * counts.shape[2] / tokens
