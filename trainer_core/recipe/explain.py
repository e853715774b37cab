"""Turns pydantic's validation errors into one problem for each key."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from trainer_core.errors import Problem, UserError, nearest
from trainer_core.recipe.foreign_keys import advice_for, equivalent_of

M = TypeVar("M", bound=BaseModel)
# Other trainers give these sections a single value, as in `optimizer: adamw`.
_MAIN_KEYS = {"model": "model.path", "data": "data.train", "optimizer": "optimizer.name", "schedule": "schedule.name"}


def validated(schema: type[M], values: Any, under: str = "") -> M:
    """Validate `values` against `schema`. On failure, raise a UserError whose keys start with `under`."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        findings: dict[str, list[str]] = {}
        for detail in error.errors():
            path = _key_path(detail, values)
            findings.setdefault(_join(under, *path), []).append(_message(schema, detail, path, under))
        raise UserError(*(Problem("; or ".join(found), key or None) for key, found in findings.items())) from None


def section_of(annotation: Any) -> type[BaseModel] | None:
    """The model inside an annotation such as `list[Model] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_of, get_args(annotation))), None)


def dotted_keys(schema: type[BaseModel], under: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield _join(under, name)
        if section := section_of(field.annotation):
            yield from dotted_keys(section, _join(under, name))


def _join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def _key_path(detail: ErrorDetails, values: Any) -> list[str]:
    """The error's location, without the names that pydantic gives to the members of a union."""
    path = []
    part: Any
    for part in detail["loc"]:
        if (isinstance(values, dict) and part in values) or (
            isinstance(values, list) and isinstance(part, int) and part < len(values)
        ):
            values = values[part]
        elif not (detail["type"] == "missing" and part == detail["loc"][-1]):
            continue
        path.append(str(part))
    return path


def _message(schema: type[BaseModel], detail: ErrorDetails, path: list[str], under: str) -> str:
    kind, given = detail["type"], detail["input"]
    if kind == "extra_forbidden":
        return f"unknown key; {_suggestion(schema, path, under)}{_about_inner_keys(schema, under, given)}"
    if kind == "missing":
        example = ", with one of steps, epochs or tokens" if (under, path) == ("", ["train"]) else ""
        return f"is required; add it{example}"
    if kind == "value_error":
        return str(detail["ctx"]["error"])
    if kind in ("model_type", "dict_type"):
        main_key = _MAIN_KEYS.get(_join(under, *path)) if _is_of_recipe(schema, under) else None
        advice = f"; did you mean {main_key}?" if main_key and isinstance(given, str) else ""
        return f"should hold keys and values, not {given!r:.200}{advice}"
    wanted = detail["msg"].removeprefix("Input ").split(", unable to")[0]
    return f"{wanted[0].lower()}{wanted[1:]}, not {given!r:.200}"


def _is_of_recipe(schema: type[BaseModel], under: str) -> bool:
    """Whether these are the keys of a recipe or of its task, and not those of a converted config or a tracker."""
    from trainer_core.recipe.schema import Recipe

    return issubclass(schema, Recipe) or under.startswith(("tasks.", "phases."))


def _about_inner_keys(schema: type[BaseModel], under: str, given: Any) -> str:
    """Advice on the other trainers' keys inside an unknown section, such as `training_args` or `lora`."""
    names = given if isinstance(given, dict) and _is_of_recipe(schema, under) else ()
    found = [(name, equivalent_of("", str(name))) for name in names]
    pairs = [f"{name} is {one.ours}" for name, one in found if one and one.ours]
    return f" (inside it, {', '.join(pairs)})" if pairs else ""


def _suggestion(schema: type[BaseModel], path: list[str], under: str) -> str:
    section = _join(under, *(part for part in path[:-1] if not part.isdigit()))
    keys = list(dotted_keys(schema, under))
    siblings = [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == section]
    if _is_of_recipe(schema, under):
        if advice := advice_for(re.sub(r"^phases\.(\d+\.)?", "", section), path[-1]):
            return advice
        from trainer_core.recipe.schema import Recipe  # which imports this module

        keys = list(dict.fromkeys([*keys, *dotted_keys(Recipe)]))
    if elsewhere := [key for key in keys if key.rpartition(".")[2] == path[-1]]:
        depth = min(key.count(".") for key in elsewhere)
        if section == "phases" and path[-1] in elsewhere:
            return f"a phase cannot change {path[-1]}, and its keys are: {', '.join(siblings)}"
        return f"did you mean {' or '.join(key for key in elsewhere if key.count('.') == depth)}?"
    if close := nearest(path[-1], siblings, cutoff=0.75):
        return f"did you mean {_join(section, close)}?"
    guess = nearest(path[-1], siblings)
    return (f"did you mean {_join(section, guess)}? " if guess else "") + f"the keys here are: {', '.join(siblings)}"
