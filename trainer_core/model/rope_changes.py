"""Changes to a config's rotary embeddings, in the spelling of transformers 4 or 5."""

import copy
import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from trainer_core.errors import Problem, UserError, choose_from

ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta", "partial_rotary_factor")
_ORIGINAL = "original_max_position_embeddings"
# These belong to one kind of scaling, and mean nothing or something else to another.
_OF_SCALING = (
    *("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("short_factor", "long_factor", "short_mscale", "long_mscale", "low_freq_factor", "high_freq_factor"),
)
_PROBES: dict[str, tuple[Any, str, float]] = {
    "rope_theta": (12345.0, "rope_theta", 12345.0),
    "partial_rotary_factor": (0.625, "partial_rotary_factor", 0.625),
    "rope_scaling": ({"rope_type": "linear", "factor": 1.625}, "factor", 1.625),
}

Values = dict[str, Any]


def changed_rope(config: Any, base: Any, values: Values, changes: Values, under: str) -> Values:
    """Returns the RoPE arguments of `config`, built from `values`, after `changes`. `base` is the published config."""
    key = under + next(iter(changes))
    if not getattr(config, "rope_parameters", None):
        raise UserError(Problem(f"a {config.model_type} config has no rotary embeddings to change; remove it", key))
    parameters = copy.deepcopy(config.rope_parameters)
    kinds = [name for name, value in parameters.items() if isinstance(value, dict)]
    asked: Values = {}
    for name, change in changes.items():
        if name in ("rope_theta", "partial_rotary_factor"):
            asked[name] = change
        elif change is None or isinstance(change, dict):
            asked |= {"rope_type": "default"} if change is None else change
        else:
            raise UserError(Problem("must be a mapping, as in {rope_type: yarn, factor: 4.0}", under + name))
    if not kinds:
        parameters = _changed(parameters, asked, base, key)
    else:
        by_kind: dict[str, Values] = {kind: {} for kind in kinds}
        for name, value in asked.items():
            for kind in () if name in kinds else _kinds_reached(type(config), values, name, kinds, under):
                by_kind[kind][name] = value
        for kind in kinds:
            parameters[kind] = _changed(parameters[kind], by_kind[kind] | (asked.get(kind) or {}), base, key)
    found = {"rope_parameters": parameters}
    if _ORIGINAL in asked and hasattr(config, _ORIGINAL):  # Phi-3 keeps it outside, and that one wins
        found[_ORIGINAL] = asked[_ORIGINAL]
    return found


def _changed(parameters: Values, asked: Values, base: Any, key: str) -> Values:
    asked = {"rope_type" if name == "type" else name: value for name, value in asked.items()}
    known = {*RopeParameters.__annotations__, *_OF_SCALING, *parameters, *(base.ignore_keys_at_rope_validation or ())}
    for name in asked:
        if name not in known:
            raise UserError(Problem(f"rotary embeddings have no {name}; {choose_from(name, sorted(known))}", key))
    kind = asked.get("rope_type", parameters["rope_type"])
    if kind == "default" and (idle := [name for name in _OF_SCALING if name in asked]):
        fix = f"give a rope_type too: {', '.join(sorted(ROPE_INIT_FUNCTIONS))}"
        raise UserError(Problem(f"{idle[0]} does nothing without a kind of scaling; {fix}", key))
    is_partial = asked.get("partial_rotary_factor", 1) != 1 and kind != "proportional"
    if is_partial and not _rotates_part_of_a_head(base):
        message = f"a {base.model_type} model rotates whole heads and ignores partial_rotary_factor; remove that key"
        raise UserError(Problem(message, key))
    if kind != parameters["rope_type"]:
        parameters = {name: value for name, value in parameters.items() if name not in (*_OF_SCALING, "type")}
        if kind in ("yarn", "llama3", "longrope"):
            # transformers would take max_position_embeddings, which the same recipe usually raises.
            parameters.setdefault(_ORIGINAL, base.max_position_embeddings)
        elif "llama_4_scaling_beta" not in parameters:  # which reads it with any kind
            parameters.pop(_ORIGINAL, None)
    return parameters | asked


def _rotates_part_of_a_head(config: Any) -> bool:
    """Whether the model's code reads `partial_rotary_factor`. The config cannot tell, as every config accepts it."""
    file = Path(inspect.getfile(type(config)))
    modeling = file.with_name(file.name.replace("configuration_", "modeling_"))
    return not modeling.is_file() or "partial_rotary_factor" in modeling.read_text("utf-8")


def _kinds_reached(config_class: Any, values: Values, name: str, kinds: list[str], under: str) -> list[str]:
    """Returns the layer types that a top-level RoPE key applies to. For example, Gemma 3 scales only global layers."""
    spelling = name if name in _PROBES else "rope_scaling"
    probe, read, expected = _PROBES[spelling]
    plain = {key: value for key, value in values.items() if key not in (*ROPE_KEYS, "model_type")}
    with suppress(Exception):  # a family that has never taken the older spelling
        parameters = config_class(**copy.deepcopy(plain | {spelling: probe})).rope_parameters
        if reached := [kind for kind in kinds if parameters[kind].get(read) == expected]:
            return reached
    fix = f"put {name} under {' or '.join(kinds)}"
    raise UserError(
        Problem(f"this model has separate rotary settings for each kind of layer; {fix}", f"{under}rope_parameters")
    )
