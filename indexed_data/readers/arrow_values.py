"""Converts Arrow values to what JSON would give. Arrow stores JSON as text, and a map as a list of pairs."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow

from indexed_data.readers.json_rows import fault_of
from indexed_data.readers.records import BadRow, ClassNumber, ExactObject, too_deep

Decode = Callable[[Any], Any]


def decoders_for(fields: Any) -> dict[str, Decode]:
    """Return a decoder for each field of a schema or struct that contains JSON or a map at any depth.

    A schema's columns of class labels get one too.
    """
    labelled = {name: _class_decoder(feature) for name, feature in _features(fields).items()}
    found = {field.name: labelled.get(field.name) or _decoder(field) for field in fields}
    return {name: decode for name, decode in found.items() if decode}


def decoded(decoders: dict[str, Decode], row: dict[str, Any]) -> dict[str, Any] | BadRow:
    try:
        result = _struct(decoders, row)
    except RecursionError:
        return too_deep()
    except ValueError as error:
        return BadRow(f"a JSON column does not hold valid JSON ({str(error)[:80]}). Fix or remove the row.")
    return fault_of(result) or result


def _features(fields: Any) -> dict[str, Any]:
    """Return the types that the `datasets` package has noted in a schema, by column."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        return dict(json.loads(fields.metadata[b"huggingface"])["info"]["features"])
    return {}


def _class_decoder(feature: Any) -> Decode | None:
    if isinstance(feature, list) and feature:  # as older versions write a list
        return _class_decoder(feature[0])
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
        return partial(_named, feature["names"])
    return _class_decoder(feature.get("feature"))


def _named(names: list[Any], value: Any) -> Any:
    if isinstance(value, list):
        return [_named(names, item) for item in value]
    if type(value) is not int or not 0 <= value < len(names):
        return value
    number = ClassNumber(value)
    number.name = str(names[value])
    return number


def _decoder(field: Any) -> Decode | None:
    kind = field.type
    decode: Decode
    if getattr(kind, "extension_name", None) == "arrow.json":
        decode = partial(json.loads, object_hook=ExactObject)
    elif pyarrow.types.is_map(kind):
        decode = partial(_map, _decoder(kind.item_field))
    elif pyarrow.types.is_struct(kind) and (members := decoders_for(kind)):
        decode = partial(_struct, members)
    elif hasattr(kind, "value_field") and (item := _decoder(kind.value_field)):
        decode = partial(_list, item)
    else:
        return None
    return lambda value: None if value is None else decode(value)


def _struct(decoders: dict[str, Decode], members: dict[str, Any]) -> dict[str, Any]:
    return {name: decoders[name](value) if name in decoders else value for name, value in members.items()}


def _list(decode: Decode, items: list[Any]) -> list[Any]:
    return [decode(item) for item in items]


def _map(decode: Decode | None, pairs: list[tuple[Any, Any]]) -> ExactObject:
    return ExactObject({str(key): decode(value) if decode else value for key, value in pairs})
