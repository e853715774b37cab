"""`trainer convert`: another trainer's config as a recipe."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from indexed_data.streams import say
from trainer_core.errors import UserError, locating
from trainer_core.recipe.foreign_keys import fine_tuner_of

if TYPE_CHECKING:
    from trainer_core.recipe.convert.draft import Draft

SUMMARY = "Convert an Axolotl, LLaMA-Factory, FlagAI or mistral-finetune config to a recipe, and print it"

_TOOLS = "Axolotl's, LLaMA-Factory's, FlagAI's {} mistral-finetune's"
# These share keys such as `lora_r` with the supported trainers, so their configs would be converted wrongly.
_OTHER_TOOLS = {
    "TRL or Trainer": ("model_name_or_path", "per_device_train_batch_size", "datasets"),
    "LLaMA-Factory's v1 trainer": ("train_dataset", "peft_config"),
    "torchtune": ("checkpointer",),
    "LitGPT": ("checkpoint_dir", "out_dir"),
    "NeMo": ("exp_manager", "trainer"),
    "GPT-NeoX": ("pipe_parallel_size", "train_micro_batch_size_per_gpu"),
    "accelerate": ("compute_environment",),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="the other trainer's config file")
    parser.add_argument(
        "--ranks",
        type=int,
        metavar="N",
        help="the number of devices that the config ran on, which decides train.global_batch (default: the number "
        "in the config, or 1)",
    )


def run(args: argparse.Namespace) -> int:
    from trainer_core.recipe.convert.reading import read_config

    if args.ranks is not None and args.ranks < 1:
        raise UserError("--ranks must be 1 or more")
    config, places = read_config(args.config)
    with locating(places):
        name, draft = _converted(config, args.ranks, args.config)
    say(draft.text(f"From the {name} config {args.config.name}, with {name}'s defaults for the rest."), end="")
    return 0


def _converted(config: dict[str, Any], ranks: int | None, file: Path) -> tuple[str, Draft]:
    from trainer_core.recipe.convert.axolotl import from_axolotl
    from trainer_core.recipe.convert.flagai import from_flagai
    from trainer_core.recipe.convert.flagai_flags import Flags
    from trainer_core.recipe.convert.llama_factory import from_llama_factory
    from trainer_core.recipe.convert.mistral import Config, from_mistral

    if "extends" in config or {"task", "model"} <= config.keys():
        raise UserError(f"{file} is a recipe already; run: trainer launch {file}")
    if name := fine_tuner_of(config):
        return name, (from_axolotl if name == "Axolotl" else from_llama_factory)(config, ranks, file)
    for tool, keys in _OTHER_TOOLS.items():
        if found := [key for key in keys if key in config]:
            fix = f"only {_TOOLS.format('and')} are converted. Start from a recipe that `trainer new` writes"
            raise UserError(f"{file} has `{found[0]}`, as a config of {tool} does; {fix}")
    flagai, mistral = (len(config.keys() & known.model_fields.keys()) for known in (Flags, Config))
    if not flagai and not mistral:
        raise UserError(f"{file} has no key of {_TOOLS.format('or')}, such as base_model or batch_size; check the path")
    # Both have `lora` and `wandb`: a switch in one, and a section in the other.
    is_mistral = mistral > flagai or any(isinstance(config.get(key), dict) for key in ("lora", "wandb", "optim"))
    return ("mistral-finetune", from_mistral(config, ranks)) if is_mistral else ("FlagAI", from_flagai(config, ranks))
