"""Reads another trainer's YAML file."""

from pathlib import Path
from typing import Any

import yaml

from trainer_core.errors import UserError
from trainer_core.recipe.yaml_files import check_limits, read_limited


def read_config(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The keys of all its documents, and the place of each. A later one replaces a value, and extends a list."""
    values: dict[str, Any] = {}
    places: dict[str, str] = {"": str(path)}
    try:
        content = read_limited(path)
        check_limits(content, str(path))
        documents = list(zip(yaml.safe_load_all(content), yaml.compose_all(content, yaml.SafeLoader), strict=True))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; give the path of a YAML file") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "indent with spaces" if "'\\t'" in str(error.problem) else "check the indents, brackets and quotes"
        if "\N{NO-BREAK SPACE}".encode() in content:
            fix = "the file has no-break spaces, as from a web page: make them plain ones"
        raise UserError(f"{path}:{line}: not valid YAML ({error.problem}); {fix}") from None
    except (yaml.YAMLError, ValueError):
        raise UserError(f"{path} is not YAML in UTF-8; save it as that") from None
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
