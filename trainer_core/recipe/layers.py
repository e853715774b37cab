"""Reads a recipe's layers (what it extends, the file, the overrides) and remembers where each key was set."""

import copy
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from trainer_core.errors import Problem, UserError
from trainer_core.recipe.foreign_keys import fine_tuner_of
from trainer_core.recipe.values import expand_path
from trainer_core.recipe.yaml_files import MOST_LEVELS, Loader, explaining_yaml, load_yaml
from trainer_core.stores import is_url

LENGTH_KEYS = ("steps", "epochs", "tokens")
Values = dict[str, Any]


def read_layers(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str]
) -> tuple[Values, dict[str, str]]:
    places: dict[str, str] = {}
    if isinstance(source, Mapping):
        values = _with_parent(copy.deepcopy(dict(source)), Path(), places, ())
    else:
        values = _read_file(Path(expand_path(str(source)) if is_url(source) else source), places, ())
        values.setdefault("run_dir", f"runs/{Path(source).stem}")
        places[""] = str(source)
    overridden: set[str] = set()
    for override in overrides:
        key = _override(values, override, keep=overridden)
        overridden.add(key)
        places = {known: place for known, place in places.items() if not known.startswith(f"{key}.")}
        places[key] = "command line"
    return values, places


def _read_file(path: Path, places: dict[str, str], children: tuple[Path, ...]) -> Values:
    if path.resolve() in children:
        raise UserError(f"{path} extends itself; remove one `extends`")
    if len(children) >= MOST_LEVELS:
        raise UserError(f"{children[0]} extends more than {MOST_LEVELS} recipes in a chain; merge some of them")
    own_places: dict[str, str] = {}
    with explaining_yaml(path) as content:
        values = yaml.load(content, Loader)
        _note_places(yaml.compose(content, Loader), "", path, own_places, set())
    if not isinstance(values, dict):
        raise UserError(f"{path} is not a recipe: it should hold keys such as task, model, data and train")
    if values.keys().isdisjoint(("task", "extends", "model", "train")) and (tool := fine_tuner_of(values)):
        command = f"trainer convert {shlex.quote(str(path))} > {shlex.quote(path.stem + '_recipe.yaml')}"
        raise UserError(f"{path} looks like a config for {tool}, and not a recipe; convert it first: {command}")
    merged = _with_parent(values, path.parent, places, (*children, path.resolve()))
    places.update(own_places)
    return merged


def _note_places(node: yaml.Node | None, under: str, path: Path, places: dict[str, str], above: set[int]) -> None:
    if id(node) in above:
        raise UserError(f"{path}: {under[:-1]} contains itself; remove the alias")
    if isinstance(node, yaml.MappingNode):
        entries = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        entries = [(str(index), item, item) for index, item in enumerate(node.value)]
    else:
        return
    for name, start, value in entries:
        key, place = under + name, f"{path}:{start.start_mark.line + 1}"
        if key in places:
            raise UserError(Problem(f"is also set at {places[key]}; merge the two", key, place))
        places[key] = place
        _note_places(value, f"{key}.", path, places, above | {id(node)})


def _with_parent(values: Values, folder: Path, places: dict[str, str], children: tuple[Path, ...]) -> Values:
    from trainer_core.run.migrations import migrate_recipe  # it imports the schema, which imports this module

    migrate_recipe(values)
    if (parent := values.pop("extends", None)) is None:
        return values
    inherited = _read_file(folder / str(parent), places, children)
    # Two recipes in one run folder would refuse each other.
    inherited.pop("run_dir", None)
    for section, keys in values.items():
        for key, value in keys.items() if isinstance(keys, dict) else ():
            _displace(inherited, f"{section}.{key}", value, keep=set())
    return _merged(inherited, values)


def _merged(base: Values, layer: Values) -> Values:
    merged = dict(base)
    for key, value in layer.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both else value
    return merged


def _displace(values: Values, key: str, value: Any, keep: set[str]) -> None:
    """Remove what `key` replaces in earlier layers: a length in another unit, or a model that is built from scratch."""
    name, _, leaf = key.partition(".")
    section = values.get(name)
    if value is None or not isinstance(section, dict):
        return
    displaced: Sequence[str] = ()
    if name == "train" and leaf in LENGTH_KEYS:
        displaced = LENGTH_KEYS
    elif key == "model.path" and not section.get("path"):
        displaced = ("config", "tokenizer", "init")
    for old in displaced:
        inner = section.get(old)
        prefix = f"{name}.{old}."
        kept = {later.removeprefix(prefix).partition(".")[0] for later in keep if later.startswith(prefix)}
        if kept and isinstance(inner, dict):
            section[old] = {part: inner[part] for part in inner if part in kept}
        elif f"{name}.{old}" not in keep:
            section.pop(old, None)


def _override(values: Values, override: str, keep: set[str]) -> str:
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise UserError(f"cannot read the override {override!r}; write KEY=VALUE, as in optimizer.lr=1e-4")
    if key.count(".") >= MOST_LEVELS:
        raise UserError(f"the override {key[:40]}... has more than {MOST_LEVELS} levels; shorten it")
    value = _value_of(text, key)
    _displace(values, key, value, keep)
    *sections, leaf = key.split(".")
    holder: Any = values
    try:
        for name in sections:
            if isinstance(holder, dict) and not isinstance(holder.get(name), dict | list):
                holder[name] = {}
            holder = holder[int(name) if isinstance(holder, list) else name]
        holder[int(leaf) if isinstance(holder, list) else leaf] = value
    except (ValueError, IndexError, TypeError):
        raise UserError(Problem("no such item; number a list's items from 0, or give the whole list", key)) from None
    return key


def _value_of(text: str, key: str) -> Any:
    """Parse an override's value as YAML, but keep plain text that YAML would take for a comment, anchor or fold."""
    is_marked = text.lstrip().startswith(("[", "{", '"', "'"))
    try:
        value, node = load_yaml(text, key), yaml.compose(text, Loader)
    except yaml.YAMLError:
        if is_marked:
            raise UserError(Problem(f"{text[:200]} is not valid YAML; check its brackets and quotes", key)) from None
        return text  # such as *.txt, which YAML takes for an alias
    if is_marked and node and text[node.end_mark.index :].strip():
        raise UserError(Problem(f"{text[:200]} has more text after its last bracket or quote; quote all of it", key))
    is_whole = is_marked or not text.strip() or isinstance(value, dict | list) or (node and node.value == text.strip())
    return value if is_whole else text
