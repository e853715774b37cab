"""Measures how evenly routers use their experts, and computes Switch Transformer's balance loss for each row."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer_core.model.config import causal_model
from trainer_core.model.frozen import is_companion
from trainer_core.model.towers import towers_of


def _softmax(logits: Tensor) -> Tensor:
    return logits.softmax(-1)


def _shares_of_sigmoids(logits: Tensor) -> Tensor:
    return functional.normalize(logits.sigmoid(), p=1, dim=-1)


# How a router's scores become each expert's probability. Families with a coefficient in their config take a softmax.
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "dots1", "exaone_moe", "solar_open"), _shares_of_sigmoids),
    **dict.fromkeys(("glm4_moe", "glm4_moe_lite", "glm_moe_dsa"), _shares_of_sigmoids),
    "gemma4_text": lambda probabilities: probabilities,
}
_ROUTERS: WeakKeyDictionary[nn.Module, dict[str, nn.Module]] = WeakKeyDictionary()


def defaults(config: Any, pretrains: bool) -> dict[str, float]:
    """Returns the default `train.balance_loss`. As in transformers, fine-tuning needs `output_router_logits` for it.

    transformers computes one term for all layers, which is `top_k` for an even load. Ours is 1 for each router, so the
    config's coefficient is rescaled.
    """
    text = config.get_text_config()
    if not (coefficient := _coefficient(text)) or not (pretrains or getattr(text, "output_router_logits", False)):
        return {}
    routers = routers_in(config)
    return {"train.balance_loss": float(f"{coefficient * _top_k(text) / len(routers):.6g}")} if routers else {}


def routers_in(config: Any) -> dict[str, nn.Module]:
    """Returns the routers of a model with this config, without their weights."""
    if not _is_supported(config.get_text_config()):
        return {}
    with torch.device("meta"):
        return _found_routers(causal_model(config))


def _is_supported(text: Any) -> bool:
    return text.model_type in _SCORES or _coefficient(text) is not None


def _coefficient(text: Any) -> float | None:
    if text.model_type == "dbrx":
        return float(text.ffn_config.moe_loss_weight)
    return next(
        (vars(text)[key] or 0.0 for key in ("router_aux_loss_coef", "aux_loss_coef") if key in vars(text)), None
    )


def _top_k(text: Any) -> int:
    return int(text.ffn_config.moe_top_k if text.model_type == "dbrx" else text.num_experts_per_tok)


def _found_routers(model: Any) -> dict[str, nn.Module]:
    """Returns the routers by layer number. The key of a layer's second router also has its parent module's name."""
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        return {}
    text, routers = model.config.get_text_config(), {}
    if not _is_supported(text):
        return {}
    towers = tuple(f"{name}." for name in towers_of(model))
    for name, module in model.named_modules():
        kind, path = type(module).__name__, name.split(".")
        # A hash router depends only on the token id, and ERNIE has routers for images in its text layers.
        if not kind.endswith(("Router", "TopKGating")) or "Hash" in kind or "vision_moe" in path:
            continue
        is_stock = type(module).__module__.startswith("transformers.")  # others may return anything
        if is_stock and not is_companion(name) and not name.startswith(towers):
            layer = next(part for part in path if part.isdigit())
            routers[f"{layer}/{path[-2]}" if layer in routers else layer] = module
    return routers


def watch_routers(model: Any) -> None:
    """Adds hooks that record each router's output. Call it before an engine wraps the blocks."""
    if routers := _found_routers(model):
        _ROUTERS[model] = routers
    for router in routers.values():
        router.register_forward_hook(_keep_choice)


def routers_of(model: nn.Module) -> dict[str, nn.Module]:
    return _ROUTERS.get(model, {})


def routed_layers(model: nn.Module) -> list[str]:
    return list(routers_of(model))


def _keep_choice(router: nn.Module, _: Any, output: Any) -> None:
    # On the module, since a compiled block would be compiled again for each length of a list.
    router.choice = output


def forget_choices(block: nn.Module) -> None:
    """Drops the outputs that the block's routers have recorded, which hold on to the activations that led to them."""
    for module in block.modules():
        if _keep_choice in module._forward_hooks.values():
            vars(module).pop("choice", None)


def routing_sums(model: Any, is_token: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the last forward pass's summed probabilities and token counts, each by layer, row and expert."""
    text, probabilities, counts = model.config.get_text_config(), [], []
    score = _SCORES.get(text.model_type, _softmax)
    for router in _ROUTERS[model].values():
        scores, chosen = _scores_and_choice(vars(router).pop("choice"), text)
        shares = score(scores.float()).view(*is_token.shape, -1)
        taken = torch.zeros_like(shares).scatter_(2, chosen.view(*is_token.shape, -1), 1.0)
        probabilities.append(shares.where(is_token[..., None], 0).sum(1))
        counts.append(taken.where(is_token[..., None], 0).sum(1))
    return torch.stack(probabilities), torch.stack(counts)


def _scores_and_choice(output: Any, text: Any) -> tuple[Tensor, Tensor]:
    """Returns a router's scores and chosen experts. Most output (scores, weights, indices); others end with scores."""
    if isinstance(output, tuple) and len(output) == 3:
        return output[0], output[2]
    scores = output[-1] if isinstance(output, tuple) else output
    return scores, scores.topk(_top_k(text)).indices


def balance_of_rows(probabilities: Tensor, counts: Tensor, tokens: Tensor) -> Tensor:
    """Returns each row's balance loss, summed over the layers as in Megatron. A layer gives 1 for an even load."""
    shares = counts / counts.sum(2, keepdim=True)
    return (shares * probabilities).sum((0, 2)) * counts.shape[2] / tokens
