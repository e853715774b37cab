"""Print docs/recipe.md from the schema and the built-in plugins' options."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from trainer_core.plugins.registry import Registry
from trainer_core.recipe.explain import section_of
from trainer_core.recipe.options import Options
from trainer_core.recipe.schema import Recipe

INTRODUCTION = """\
# Recipe reference

<!-- Made by `make docs` from the schema. -->

A recipe needs `task`, `model`, `data.train` and a length. An unknown key is refused, with the nearest right one.

- `KEY=VALUE` on the command line overrides a dotted key: `optimizer.lr=1e-4`, `model.freeze=[embed_tokens]`.
- A key or a flag that is given twice with different values is refused.
- `extends: other.yaml` starts from another recipe, found beside this one. Sections merge and lists are replaced. A new
  length replaces the old one, `model.path` replaces a model built from scratch, and `run_dir` is not inherited.
- Other relative paths start at the working directory. Paths may hold `~`, environment variables and `${PYTHON_STDLIB}`.
- A recipe has at most 4 MiB, 32 levels and 200,000 values, with its aliases written out. A run has at most
  10¹⁰ steps, and a model at most 65,536 hidden features, 4,096 layers and 2²⁴ tokens.
- Counts may be written as `500k` or `20B`.
- A pattern of parameter names is a glob over any run of a name's dotted parts: `embed_tokens`, `layers.0`, `*.bias`,
  `*norm*`. One that matches nothing is refused.
"""


def tables(schema: type[Options], under: str) -> Iterator[str]:
    sections, rows = {}, []
    for name, field in schema.model_fields.items():
        key = f"{under}.{name}".lstrip(".")
        if section := section_of(field.annotation):
            sections[key] = section
        if field.description:
            default = "required" if field.is_required() else f"`{_shown(field.get_default(call_default_factory=True))}`"
            if name in schema.open_keys:
                default = "[chosen](defaults.md)"
            rows.append(f"| `{name}` | {default} | {' '.join(field.description.split())} |")
    if rows:
        yield "\n".join(
            [f"## {f'`{under}`' if under else 'Top level'}\n", "| Key | Default | Meaning |\n|---|---|---|", *rows, ""]
        )
    for key, section in sections.items():
        yield from tables(section, key)


def _shown(value: Any) -> str:
    return json.dumps({} if isinstance(value, BaseModel) else value).strip('"')


def reference() -> str:
    registry, parts = Registry(), [INTRODUCTION, *tables(Recipe, "")]
    for kind in ("backends", "tasks", "callbacks", "observers"):
        for name in registry.names(kind):
            parts += tables(registry.find(kind, name, kind).Options, f"{kind}.{name}")
    return "\n".join(parts)


if __name__ == "__main__":
    print(reference(), end="")
