"""The end of `trainer plan`'s output: the arguments that make a recipe fit, or run faster."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from trainer_core.files import size_in_words

if TYPE_CHECKING:
    from trainer_core.estimate.planner import Estimate
    from trainer_core.plugins.registry import Registry
    from trainer_core.recipe.schema import Recipe


def arguments_for(found: Estimate, keys: dict[str, Any], recipe: Recipe, registry: Registry) -> list[str]:
    """Returns the command-line arguments that select this layout, and that reset the recipe's own layout options."""
    kind, written = registry.find("backends", found.env, "env"), recipe.backends.get(found.env) or {}
    varied = [key for key in written if any(key in variant for variant in kind.variants)]
    options = {key: kind.Options.model_fields[key].default for key in varied} | dict(found.options)
    values = {f"backends.{found.env}.{key}": value for key, value in options.items()}
    values |= {"train.micro_batch": found.micro_batch, "model.activation_checkpointing": bool(found.recompute_every)}
    if found.offloads_activations != recipe.model.offload_activations:
        values["model.offload_activations"] = found.offloads_activations
    return ["--env", found.env, *(f"{key}={value}".lower() for key, value in (values | keys).items())]


def needs_of(found: Estimate) -> str:
    on_host = f", and {size_in_words(found.host_bytes)} on the host for activations" if found.host_bytes else ""
    return size_in_words(found.bytes) + on_host
