"""`trainer schema`: the JSON Schema of recipes, for editors."""

import argparse
import json
from typing import Any

from indexed_data.streams import say

SUMMARY = "Print the JSON Schema of recipes, with the options of the installed plugins"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    say(schema_text(), end="")
    return 0


def schema_text() -> str:
    from pydantic.json_schema import GenerateJsonSchema, models_json_schema

    from trainer_core.plugins.registry import Registry
    from trainer_core.recipe.schema import Recipe

    class AsWritten(GenerateJsonSchema):
        """Describes the values that a user may write, such as `20B`, and not only their validated types."""

        def function_before_schema(self, schema: Any) -> dict[str, Any]:
            found = super().function_before_schema(schema)
            other = {"integer": ["string"], "array": ["string"], "string": ["number", "array"]}  # 20B, one name, 90
            kind = found.get("type")
            return found | {"type": [kind, *other[kind]]} if isinstance(kind, str) and kind in other else found

        def model_schema(self, schema: Any) -> dict[str, Any]:
            # Any key may come from `extends` or the command line.
            return {key: value for key, value in super().model_schema(schema).items() if key != "required"}

    registry = Registry()
    plugins = {
        (kind, name): registry.find(kind, name, kind).Options
        for kind in ("backends", "tasks", "callbacks", "observers")
        for name in registry.names(kind)
    }
    models = dict.fromkeys([Recipe, *plugins.values()])
    places, schema = models_json_schema([(model, "validation") for model in models], schema_generator=AsWritten)
    root = schema["$defs"].pop(Recipe.__name__)
    keys = root["properties"]
    for (kind, name), options in plugins.items():
        switch = [{"type": "boolean"}] if kind in ("callbacks", "observers") else []
        keys[kind].setdefault("properties", {})[name] = {"anyOf": [places[options, "validation"], *switch]}
    keys["task"]["examples"], keys["env"]["examples"] = registry.names("tasks"), registry.names("backends")
    keys["extends"] = {"type": "string", "description": "A recipe file whose keys this one changes."}
    return json.dumps({"$schema": GenerateJsonSchema.schema_dialect, **root, **schema}, indent=2) + "\n"
