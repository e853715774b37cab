"""`trainer convert`: another trainer's config as a recipe."""

import argparse
from pathlib import Path

from trainer_core.errors import UserError, locating

SUMMARY = "Print a FlagAI or mistral-finetune config as a recipe"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="FOREIGN.yaml")
    parser.add_argument("--ranks", type=int, metavar="N", help="the devices that it ran on (default: its own, or 1)")


def run(args: argparse.Namespace) -> int:
    from trainer_core.convert.flagai import from_flagai
    from trainer_core.convert.flagai_flags import Flags
    from trainer_core.convert.mistral import Config, from_mistral
    from trainer_core.convert.reading import read_config

    if args.ranks is not None and args.ranks < 1:
        raise UserError("--ranks must be 1 or more")
    config, places = read_config(args.config)
    if "extends" in config or {"task", "model"} <= config.keys():
        raise UserError(f"{args.config} is a recipe already; run: trainer launch {args.config}")
    flagai, mistral = (len(config.keys() & known.model_fields.keys()) for known in (Flags, Config))
    if not flagai and not mistral:
        raise UserError(f"{args.config} has no key of FlagAI's or mistral-finetune's, such as batch_size; name another")
    # Both have `lora` and `wandb`: a switch in one, and a section in the other.
    is_mistral = mistral > flagai or any(isinstance(config.get(key), dict) for key in ("lora", "wandb", "optim"))
    name, convert = ("mistral-finetune", from_mistral) if is_mistral else ("FlagAI", from_flagai)
    with locating(places):
        draft = convert(config, args.ranks)
    print(draft.text(f"From the {name} config {args.config.name}, with {name}'s defaults for the rest."), end="")
    return 0
