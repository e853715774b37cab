"""`trainer new`: a starting point to edit."""

import argparse
import re
from pathlib import Path
from string import Template

from trainer_core.errors import UserError
from trainer_core.files import whole_folder

SUMMARY = "Write a new backend package"
_PACKAGE = Path(__file__).parent.parent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=("backend",))
    parser.add_argument("name", metavar="NAME")


def run(args: argparse.Namespace) -> int:
    try:
        _new_backend(args.name)
    except OSError as error:
        raise UserError(f"cannot write in {Path.cwd()}: {error.strerror}; go to a folder of your own") from None
    return 0


def _new_backend(name: str) -> None:
    from trainer_core.plugins.registry import Registry

    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        raise UserError(f"{name} cannot name a package; use small letters, digits and hyphens, as in my-engine")
    if name in Registry().names("backends"):
        raise UserError(f"a backend named {name} is installed already; choose another name")
    if (folder := Path(name)).exists():
        raise UserError(f"{folder} exists; choose another name, or move it")
    module = f"envtrainer_{name.replace('-', '_')}"
    words = {"name": name, "module": module, "Class": re.sub(r"[_-]", "", name.title())}
    with whole_folder(folder.absolute()) as scratch:
        for template in (_PACKAGE / "templates" / "backend").glob("*.in"):
            target = scratch / template.stem.replace("backend", module)
            target.write_text(Template(template.read_text()).substitute(words))
    print(
        f"Wrote {folder}/{module}.py, a data-parallel backend to start from. Then:\n"
        f"  pip install -e './{folder}[test]'\n  pytest {folder}\n  trainer launch RECIPE --env {name}"
    )
