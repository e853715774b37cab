"""Prints pip constraints that pin each dependency in pyproject.toml to its lower bound, for `make test-oldest`."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())["project"]
requirements = [
    *project["dependencies"],
    *(one for extra in project["optional-dependencies"].values() for one in extra),
]
bounds = (re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement) for requirement in requirements)
print("\n".join(sorted({f"{bound[1]}=={bound[2]}" for bound in bounds if bound})))
