"""`trainer new`: writes a recipe or a plugin package for the user to edit."""

import argparse
import re
from pathlib import Path
from string import Template

from indexed_data.streams import say
from trainer_core.errors import UserError
from trainer_core.files import whole_folder

SUMMARY = "Write a recipe to start from, or a package with a new backend or task"
_TEMPLATES = Path(__file__).with_name("templates")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kind",
        choices=("recipe", "backend", "task"),
        help="what to create: a recipe file, or a plugin package with a backend or a task",
    )
    parser.add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        help="for a recipe, one of pretrain, sft, lora, qlora, reward, dpo, kto, grpo, distill and classify, "
        "or an example "
        "recipe (leave it out to list them). For a backend or task, the name to give it",
    )
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="for a recipe, the model to start from, as a hub name or a folder (default: the recipe's own)",
    )
    parser.add_argument(
        "--data",
        metavar="PATH",
        help="for a recipe, the training data, as a path or hf:NAME:SPLIT (default: the recipe's own)",
    )


def run(args: argparse.Namespace) -> int:
    if args.kind != "recipe" and (args.model is not None or args.data is not None):
        raise UserError(f"--model and --data are for `trainer new recipe`; remove them to write a {args.kind}")
    if args.kind != "recipe" and args.name is None:
        raise UserError(f"give the {args.kind} a name, as in `trainer new {args.kind} my-{args.kind}`")
    try:
        if args.kind == "recipe":
            from trainer_core.cli.new_recipe import new_recipe

            new_recipe(args.name, args.model, args.data)
        else:
            _new_package(args.kind, args.name)
    except OSError as error:
        raise UserError(f"cannot write in {Path.cwd()}: {error.strerror}; go to a folder of your own") from None
    return 0


def _new_package(kind: str, name: str) -> None:
    from trainer_core.plugins.registry import Registry

    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        raise UserError(f"{name} cannot name a package; use lower-case letters, digits and hyphens, as in my-{kind}")
    if name in Registry().names(f"{kind}s"):
        raise UserError(f"a {kind} named {name} is installed already; choose another name")
    if (folder := Path(name)).exists():
        raise UserError(f"{folder} exists; choose another name, or move it")
    module = f"envtrainer_{name.replace('-', '_')}"
    words = {"kind": kind, "name": name, "module": module, "Class": re.sub(r"[_-]", "", name.title())}
    launch = f"RECIPE --env {name}" if kind == "backend" else f"{folder}/recipe.yaml"
    with whole_folder(folder.absolute()) as scratch:
        for template in (_TEMPLATES / "pyproject.toml.in", *(_TEMPLATES / kind).glob("*.in")):
            target = scratch / template.stem.replace(kind, module)
            target.write_text(Template(template.read_text()).substitute(words))
    say(
        f"Wrote {folder}/{module}.py, a working {kind} to start from. Then:\n"
        f"  pip install -e './{folder}[test]'\n  pytest {folder}\n  trainer launch {launch}"
    )
