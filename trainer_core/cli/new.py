"""`trainer new`: a starting point to edit."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from string import Template

from indexed_data.streams import say
from trainer_core.errors import UserError, choose_from
from trainer_core.files import whole_folder, write_whole

SUMMARY = "Write a shipped recipe, or a package with a new backend or task"
_TEMPLATES = Path(__file__).with_name("templates")
_SCHEMA_FILE = "recipe.schema.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=("recipe", "backend", "task"))
    parser.add_argument("name", metavar="NAME", help="a shipped recipe, such as llama_pretrain, or a new name")


def run(args: argparse.Namespace) -> int:
    try:
        _new_recipe(args.name) if args.kind == "recipe" else _new_package(args.kind, args.name)
    except OSError as error:
        raise UserError(f"cannot write in {Path.cwd()}: {error.strerror}; go to a folder of your own") from None
    return 0


def _shipped() -> dict[str, Path]:
    from trainer_core.recipe.values import expand_path

    folder = Path(expand_path("${SHIPPED_RECIPES}"))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _new_recipe(name: str) -> None:
    from trainer_core.cli.schema import schema_text

    name = name.removesuffix(".yaml")
    if name not in _shipped():
        raise UserError(f"no shipped recipe is called {name}; {choose_from(name, _shipped())}")
    if (target := Path(f"{name}.yaml")).exists():
        raise UserError(f"{target} exists; move it, or go to another folder")
    texts = dict(_with_parents(name))
    for path, text in texts.items():
        if path.exists() and path.read_text("utf-8") != text:
            raise UserError(f"{target} extends {path}, and another file has that name here; go to another folder")
    write_whole(Path(_SCHEMA_FILE), schema_text())
    for path, text in texts.items():
        write_whole(path, text)
    say(f"Wrote {', '.join(map(str, texts))}, and {_SCHEMA_FILE} for your editor. Then:\n  trainer launch {target}")


def _with_parents(name: str) -> Iterator[tuple[Path, str]]:
    text = re.sub(r"\brecipes/(?=\w+\.yaml)", "", _shipped()[name].read_text("utf-8"))
    yield Path(f"{name}.yaml"), f"# yaml-language-server: $schema={_SCHEMA_FILE}\n{text}"
    if parent := re.search(r"^extends: *(\w+)\.yaml", text, re.MULTILINE):
        yield from _with_parents(parent[1])


def _new_package(kind: str, name: str) -> None:
    from trainer_core.plugins.registry import Registry

    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        raise UserError(f"{name} cannot name a package; use small letters, digits and hyphens, as in my-{kind}")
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
