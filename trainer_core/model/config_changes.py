"""Applies `model.config` to a published config, so that it changes what it names and nothing else.

transformers' constructors do not: a dict replaces a whole dict, one spelling of a key hides another, and a value that
was derived and then saved no longer follows the keys that it came from.
"""

import copy
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PreTrainedConfig

from trainer_core.errors import Problem, UserError, nearest, refuse
from trainer_core.model.rope_changes import ROPE_KEYS, changed_rope

Values = dict[str, Any]

# Configs take these without listing them.
_UNLISTED_KEYS = (
    *("model_type", "attn_implementation", "experts_implementation", "num_labels", "tie_word_embeddings"),
    *(*ROPE_KEYS, "head_dim", "pad_token_id", "decoder_start_token_id"),
)
_LABELS = ("id2label", "label2id")
# They say how a config was saved, and nothing about the model.
_BOOKKEEPING = ("architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "quantization_config")


def construct(config_class: Any, values: Mapping[str, Any]) -> Any:
    try:
        return config_class(**{key: copy.deepcopy(value) for key, value in values.items() if key != "model_type"})
    except Exception as error:
        raise UserError(Problem(" ".join(str(error).split()), "model.config")) from None


def unknown_keys(config_class: Any, changes: Values, published: Values, under: str = "") -> Iterator[Problem]:
    # transformers keeps any key silently, so a typo would train a model of the default size.
    known = {*_declared(config_class), *published, *_UNLISTED_KEYS}
    for key in changes:
        if key not in known:
            spelled_out = re.sub(r"^n(um)?_", "num_", key).replace("num_layer", "num_hidden_layer")
            guess = nearest(spelled_out.replace("num_head", "num_attention_head"), known)
            fix = f"did you mean {guess}?" if guess else f"see transformers' {config_class.__name__}"
            yield Problem(f"a {config_class.model_type} config has no such key; {fix}", f"model.config.{under}{key}")


def by_own_names(config_class: Any, values: Mapping[str, Any]) -> Values:
    """Replaces each alias with its canonical key. If both are given, the alias wins, as in transformers."""
    aliases = config_class.attribute_map
    own = {key: value for key, value in values.items() if key not in aliases}
    return own | {aliases[key]: value for key, value in values.items() if key in aliases}


def with_changes(config_class: Any, published: Values, changes: Values, under: str = "") -> Values:
    """Returns the constructor arguments of the published config with `changes` applied."""
    if not changes:
        return published
    changes, base = by_own_names(config_class, changes), _attempt(config_class, published)
    published = _without_aliases_of(config_class, published, changes)
    changes = _routed_to_text(config_class, base, published, changes)
    refuse(unknown_keys(config_class, changes, published, under))
    rope = {} if _keeps_own_rope(config_class) else {key: changes.pop(key) for key in ROPE_KEYS if key in changes}
    values = published | changes
    for key, change in changes.items():
        inner, stored = _held(base, key), published.get(key)
        if isinstance(change, dict) and isinstance(inner, PreTrainedConfig):
            stored = stored if isinstance(stored, dict) else inner.to_dict()
            values[key] = with_changes(type(inner), stored, change, f"{under}{key}.")
        elif key not in _LABELS:
            values[key] = _merged(stored, change)
    if "num_labels" in changes:
        values = {key: value for key, value in values.items() if key not in _LABELS or key in changes}
    if base is not None:
        values |= _derived_again(config_class, base, published, values, changes)
    if rope:
        config = construct(config_class, values)
        parameters = changed_rope(config, base or config, values, rope, f"model.config.{under}")
        values = {key: value for key, value in values.items() if key not in ROPE_KEYS} | parameters
    refuse(_without_effect(construct(config_class, values), changes, under))
    return values


def as_trained(config_class: Any, published: Values, changes: Values, trained: Values) -> Values:
    """Returns the constructor arguments for a resumed run, whose checkpoint holds the config `trained`.

    Only the values that `changes` can affect are taken from `trained`. The others may include a plugin's edits, which
    the plugin makes again.
    """
    changes = by_own_names(config_class, changes)
    reached = {
        key: value
        for key, value in by_own_names(config_class, trained).items()
        if key in changes or key == "head_dim" or isinstance(value, dict | list)
    }
    values = _without_aliases_of(config_class, published, changes | reached) | changes
    if "rope_parameters" in reached and not _keeps_own_rope(config_class):
        values = {key: value for key, value in values.items() if key not in ROPE_KEYS or key in reached}
    values |= {key: value for key, value in without_head(reached).items() if key not in _BOOKKEEPING}
    if isinstance(values.get("text_config"), dict):
        places = (changes.get("text_config") or {}, changes, published.get("text_config") or published)
        if first := next((place for place in places if "pad_token_id" in place), None):
            values["text_config"] = values["text_config"] | {"pad_token_id": first["pad_token_id"]}
    return values


def without_head(values: Values) -> Values:
    """Removes the keys that a task sets for its head when it saves a model."""
    return {
        key: without_head(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in values.items()
        if key not in (*_LABELS, "pad_token_id")
    }


def differences(config: Any, changed: Any) -> Values:
    """Returns the changes that turn `config` into `changed`."""
    before, found = config.to_dict(), {}
    for key, value in changed.to_dict().items():
        inner = _held(config, key), _held(changed, key)
        if all(isinstance(one, PreTrainedConfig) for one in inner):
            if within := differences(*inner):
                found[key] = within
        elif key in before and value != before[key] and key not in _BOOKKEEPING and not key.startswith("_"):
            found[key] = value
    return found


def overlaid(config: Any, published: Values, changes: Values) -> Values:
    """Applies `changes` that came from `differences`. Each one replaces its value, and dicts are not merged."""
    values = _without_aliases_of(type(config), published, changes)
    if "rope_parameters" in changes:
        values = {key: value for key, value in values.items() if key not in ROPE_KEYS}
    for key, value in changes.items():
        if isinstance(inner := _held(config, key), PreTrainedConfig) and isinstance(value, dict):
            value = overlaid(inner, published.get(key) or inner.to_dict(), value)
        values[key] = value
    return values


def _declared(config_class: Any) -> set[str]:
    names = {name for base in config_class.__mro__ for name in inspect.signature(base.__init__).parameters}
    return names | set(config_class.attribute_map)


def _keeps_own_rope(config_class: Any) -> bool:
    """Whether the class is remote code written for transformers 4, which takes the older RoPE keys unchanged."""
    older = _declared(config_class) & {"rope_theta", "rope_scaling"}
    return bool(older) and not config_class.__module__.startswith("transformers.")


def _held(config: Any, key: str) -> Any:
    """Reads an attribute without `getattr`, which raises for a value that some layers override."""
    return None if config is None else vars(config).get(key)


def _attempt(config_class: Any, values: Values) -> Any:
    try:
        return construct(config_class, values)
    except UserError:
        return None


def _without_aliases_of(config_class: Any, published: Values, changes: Values) -> Values:
    aliases = config_class.attribute_map
    return {key: value for key, value in published.items() if aliases.get(key) not in changes}


def _routed_to_text(config_class: Any, base: Any, published: Values, changes: Values) -> Values:
    """Moves language-model keys into `text_config`, which is the only place where a multimodal model reads them."""
    if not isinstance(text := getattr(base, "text_config", None), PreTrainedConfig):
        return changes
    own = {*_declared(config_class), "model_type", "attn_implementation", "experts_implementation", "num_labels"}
    inner = {*_declared(type(text)), *text.to_dict(), *_UNLISTED_KEYS}
    routed = {key: value for key, value in changes.items() if key in inner and key not in own}
    if not routed:
        return changes
    kept = {k: v for k, v in changes.items() if k not in routed or (k in published and k not in ROPE_KEYS)}
    return kept | {"text_config": routed | (changes.get("text_config") or {})}


def _merged(stored: Any, change: Any) -> Any:
    if not (isinstance(stored, dict) and isinstance(change, dict)):
        return change
    return stored | {key: _merged(stored.get(key), value) for key, value in change.items()}


def _derived_again(config_class: Any, base: Any, published: Values, values: Values, changes: Values) -> Values:
    """Recomputes `head_dim` and the per-layer lists, if their published values were derived from other keys."""
    depth_key = config_class.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    depth = _held(base, depth_key)
    lists = [
        key
        for key, value in published.items()
        if isinstance(value, list) and len(value) == depth and "layer" in key and key not in changes
    ]
    found = {}
    # At the published depth, since a pattern may count from the last layer, and each layer must keep its kind.
    deep = values | {depth_key: depth} if lists else values
    for key in [*lists, *({"head_dim"} & (published.keys() - changes.keys()))]:
        before, after = (
            _attempt(config_class, {k: v for k, v in one.items() if k != key}) for one in (published, deep)
        )
        is_derived = _held(before, key) == published[key] and _held(after, key) is not None
        found[key] = _held(after, key) if is_derived else published[key]
    if isinstance(new_depth := changes.get(depth_key), int):
        found |= {key: found[key][:new_depth] for key in lists}
    return found


def _without_effect(config: Any, changes: Values, under: str) -> Iterator[Problem]:
    held = config.to_dict()
    for key, value in changes.items():
        if value is not None and key in held and held[key] is None:
            switch = f"use_{key}"
            fix = f"set model.config.{under}{switch} too" if switch in held else "remove it"
            message = f"transformers drops this value, given the config's other keys; {fix}"
            yield Problem(message, f"model.config.{under}{key}")
    if changes.get("use_sliding_window") and held.get("sliding_window", True) is None:
        yield Problem(
            "use_sliding_window is on, but the config has no window size; set it too",
            f"model.config.{under}sliding_window",
        )
    elif changes.get("use_sliding_window") and set(held.get("layer_types") or ()) == {"full_attention"}:
        message = "no layer would use the sliding window, which starts at this layer; lower it, to 0 for every layer"
        yield Problem(message, f"model.config.{under}max_window_layers")
    if "dtype" in changes:
        message = "it only says how the base was saved; set train.precision, or checkpoint.precision for the export"
        yield Problem(message, f"model.config.{under}dtype")
