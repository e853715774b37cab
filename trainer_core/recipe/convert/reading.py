"""Reads another trainer's YAML file."""

from pathlib import Path
from typing import Any

import yaml

from trainer_core.errors import UserError
from trainer_core.recipe.yaml_files import explaining_yaml


def read_config(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The keys of all its documents, and the place of each. A later one replaces a value, and extends a list."""
    values: dict[str, Any] = {}
    places: dict[str, str] = {"": str(path)}
    with explaining_yaml(path) as content:
        documents = list(zip(yaml.safe_load_all(content), yaml.compose_all(content, yaml.SafeLoader), strict=True))
    for document, node in documents:
        if document is None:
            continue
        if not isinstance(document, dict):
            raise UserError(f"{path}:{node.start_mark.line + 1}: expected lines such as `batch_size: 4`")
        for key, value in document.items():
            extends = isinstance(value, list) and isinstance(values.get(key), list)
            values[str(key)] = values[key] + value if extends else value
        for key_node, value_node in node.value:
            places[str(key_node.value)] = f"{path}:{key_node.start_mark.line + 1}"
            for inner, _ in value_node.value if isinstance(value_node, yaml.MappingNode) else ():
                places[f"{key_node.value}.{inner.value}"] = f"{path}:{inner.start_mark.line + 1}"
    return values, places
