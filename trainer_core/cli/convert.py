"""`trainer convert`: another trainer's config as a recipe."""

import argparse
from pathlib import Path

from indexed_data.streams import say
from trainer_core.errors import UserError, locating

SUMMARY = "Print a FlagAI or mistral-finetune config as a recipe"

# They share keys such as `lora_r` and `warmup_steps` with those two, and would come out as some other job.
_OTHER_TOOLS = {
    "Axolotl": ("base_model", "datasets", "sequence_len", "pretraining_dataset"),
    "LLaMA-Factory, TRL or Trainer": ("model_name_or_path", "finetuning_type", "per_device_train_batch_size"),
    "torchtune": ("checkpointer",),
    "LitGPT": ("checkpoint_dir", "out_dir"),
    "NeMo": ("exp_manager", "trainer"),
    "GPT-NeoX": ("pipe_parallel_size", "train_micro_batch_size_per_gpu"),
    "accelerate": ("compute_environment",),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="FOREIGN.yaml")
    parser.add_argument("--ranks", type=int, metavar="N", help="the devices that it ran on (default: its own, or 1)")


def run(args: argparse.Namespace) -> int:
    from trainer_core.recipe.convert.flagai import from_flagai
    from trainer_core.recipe.convert.flagai_flags import Flags
    from trainer_core.recipe.convert.mistral import Config, from_mistral
    from trainer_core.recipe.convert.reading import read_config

    if args.ranks is not None and args.ranks < 1:
        raise UserError("--ranks must be 1 or more")
    config, places = read_config(args.config)
    if "extends" in config or {"task", "model"} <= config.keys():
        raise UserError(f"{args.config} is a recipe already; run: trainer launch {args.config}")
    flagai, mistral = (len(config.keys() & known.model_fields.keys()) for known in (Flags, Config))
    for tool, keys in _OTHER_TOOLS.items():
        if found := [key for key in keys if key in config]:
            fix = "only FlagAI's and mistral-finetune's are converted. Start from a recipe that `trainer new` writes"
            raise UserError(f"{args.config} has `{found[0]}`, as a config of {tool} does; {fix}")
    if not flagai and not mistral:
        raise UserError(f"{args.config} has no key of FlagAI's or mistral-finetune's, such as batch_size; name another")
    # Both have `lora` and `wandb`: a switch in one, and a section in the other.
    is_mistral = mistral > flagai or any(isinstance(config.get(key), dict) for key in ("lora", "wandb", "optim"))
    name, convert = ("mistral-finetune", from_mistral) if is_mistral else ("FlagAI", from_flagai)
    with locating(places):
        draft = convert(config, args.ranks)
    say(draft.text(f"From the {name} config {args.config.name}, with {name}'s defaults for the rest."), end="")
    return 0
