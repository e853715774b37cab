"""Arguments that several commands share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trainer_core.errors import Problem, UserError

if TYPE_CHECKING:
    from trainer_core.recipe.schema import Recipe


def add_recipe(parser: argparse.ArgumentParser, name: str = "RECIPE", about: str = "the recipe, a YAML file") -> None:
    parser.add_argument("target", metavar=name, help=about)
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="recipe keys to override, as in optimizer.lr=1e-4"
    )


def add_engine(parser: argparse.ArgumentParser, default: str = "the recipe's `env`") -> None:
    """Adds --env and --nproc. `default` says, for the help, which engine is used without --env."""
    parser.add_argument(
        "--env",
        metavar="NAME",
        help=f"the engine: pytorch, bmtrain, deepspeed or one from a plugin (default: {default})",
    )
    parser.add_argument(
        "--nproc",
        type=int,
        metavar="N",
        help="the number of ranks to start on this machine (default: one for each GPU, or 1 on a CPU)",
    )


def is_override(word: str) -> bool:
    return bool(re.match(r"[\w.-]+=", word)) and not Path(word[:200]).exists()


def target_and_overrides(args: argparse.Namespace, more: Sequence[str] = ()) -> tuple[str, list[str]]:
    """Separates the path from the overrides, which may come before it. `more` are overrides made from flags."""
    words = [args.target, *args.overrides]
    target = next((word for word in words if not is_override(word)), None)
    if target is None:
        raise UserError("name a recipe file or a run folder, besides the KEY=VALUE overrides")
    words.remove(target)
    _refuse_undone([*words, *more])
    return target, [*words, *more]


def env_override(args: argparse.Namespace) -> list[str]:
    return [f"env={args.env}"] if args.env else []


def _refuse_undone(overrides: Sequence[str]) -> None:
    """An override may refine an earlier one, as `model.lora.rank=8` does `model.lora={}`, but not replace it."""
    given: dict[str, str] = {}
    for override in overrides:
        key, _, value = override.partition("=")
        if given.get(key, value) != value:
            raise UserError(Problem("is given twice with different values; keep one", key))
        for earlier in given:
            if earlier.startswith(f"{key}."):
                raise UserError(Problem(f"would be lost, since {key} is set after it; swap the two", earlier))
        given[key] = value


def parse_size(text: str, flag: str, base: int) -> int:
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])I?B?", text.upper())) or not float(size[1]):
        raise UserError(f"{flag} {text} is not a size; write it as in 500MB or 80G")
    return int(float(size[1]) * base ** ("KMGT".index(size[2]) + 1))


def load_recipe(args: argparse.Namespace, more: Sequence[str] = ()) -> Recipe:
    from trainer_core.recipe.schema import Recipe

    path, overrides = target_and_overrides(args, more)
    return Recipe.load(path, overrides)


def add_which(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    for name, what in (("last", "the newest checkpoint"), ("best", "the checkpoint with the lowest validation loss")):
        text = f"use {what} (default: the one that the run's checkpoint.ship selects)"
        choice.add_argument(f"--{name}", dest="which", action="store_const", const=name, help=text)
