"""Reads LoRA adapters in peft's file format, and translates between peft's tensor names and the model's."""

import json
import math
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from indexed_data.digests import whole_digest
from trainer_core.errors import Problem, UserError, how_to_install
from trainer_core.model.location import ADAPTER_FILES, adapter_folder, model_folder
from trainer_core.model.weights.slices import Region
from trainer_core.model.weights.tensor_files import list_tensors, region_of
from trainer_core.recipe.model import Model

ADAPTER_CONFIG, ADAPTER_WEIGHTS = ADAPTER_FILES
BASE_CONFIG = "base_config.json"
"""The base model's config. If it were named `config.json`, transformers would treat the folder as a full model."""
QUANTIZED = "base_in_nf4.json"
"""The names of the base's weights that training held in four bits."""
BASE_WEIGHTS = "base_weights.json"
"""Holds the `digest` that identifies the base model's weights."""
DOWN, UP = ".lora_A.default.weight", ".lora_B.default.weight"
MAGNITUDE = ".lora_magnitude_vector.default.weight"
"""The suffix of a DoRA magnitude vector's name."""
_STORED_ENDS = {DOWN: ".lora_A.weight", UP: ".lora_B.weight", MAGNITUDE: ".lora_magnitude_vector"}
_PREFIX = "base_model.model."
_KEY = "model.lora.adapter"
# With any of these, the adapter computes more than LoRA or DoRA of one rank.
_BEYOND_PLAIN = (
    *("rank_pattern", "alpha_pattern", "lora_bias", "layer_replication", "trainable_token_indices"),
    *("alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora"),
)
_BASE_KEEPING_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_PLAIN_VALUES = {"bias": ("none",), "peft_type": ("LORA",), "init_lora_weights": _BASE_KEEPING_STARTS}


def stored_name(name: str) -> str:
    return _PREFIX + next(
        (name.removesuffix(own) + end for own, end in _STORED_ENDS.items() if name.endswith(own)), name
    )


def _own_name(stored: str) -> str:
    name = stored.removeprefix(_PREFIX)
    return next((name.removesuffix(end) + own for own, end in _STORED_ENDS.items() if name.endswith(end)), name)


def scale_of(config: Mapping[str, Any]) -> float:
    return float(config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"]))


def defaults(model: Model) -> dict[str, Any]:
    """Returns the recipe defaults that the adapter in `model.lora.adapter` implies."""
    folder = adapter_folder(model)
    if folder is None or not ((folder / QUANTIZED).is_file() or _says_nf4(folder)):
        return {}
    if find_spec("bitsandbytes") is None:
        message = f"the adapter in {folder} was trained on a 4-bit base, which needs the bitsandbytes package"
        raise UserError(Problem(f"{message}; {how_to_install('bitsandbytes')}", _KEY))
    return {"model.quantize": "nf4"} | ({"model.quantize_experts": False} if _left_experts_out(folder, model) else {})


def _left_experts_out(folder: Path, model: Model) -> bool:
    """Whether the base may have experts that were not in four bits. bitsandbytes quantises only linear layers."""
    config = model_folder(model, str(model.path)) / "config.json"
    if config.is_file() and "expert" not in config.read_text("utf-8", "replace"):
        return False
    return not ((folder / QUANTIZED).is_file() and ".experts." in (folder / QUANTIZED).read_text())


def _says_nf4(folder: Path) -> bool:
    """Whether the base was in NF4, by Axolotl's copy of its config or an older model card. peft's config omits this."""
    files = [file for file in (folder / "config.json", folder / "README.md") if file.is_file()]
    text = "".join(file.read_text("utf-8", "replace") for file in files)
    return bool(re.search(r'load_in_4bit"?: [Tt]rue', text) and re.search(r'bnb_4bit_quant_type"?: "?nf4', text))


def digest_of_base(folder: Path) -> str | None:
    """Returns the digest of the adapter's base weights, or None if it has none, as in adapters that peft saved."""
    if not (file := folder / BASE_WEIGHTS).is_file():
        return None
    try:
        return str(json.loads(file.read_bytes())["digest"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"cannot read {file} ({error!r}); copy the adapter again") from None


def base_config_file(model: Model) -> Path | None:
    """Returns the config file that the adapter in `model.lora.adapter` was trained with, if it has one."""
    folder = adapter_folder(model)
    files = () if folder is None else (folder / BASE_CONFIG, folder / "config.json")
    return next((file for file in files if file.is_file()), None)


class StoredAdapter:
    def __init__(self, model: Model) -> None:
        folder = adapter_folder(model)
        assert folder is not None
        self.folder: Path = folder
        try:
            self.config = json.loads((self.folder / ADAPTER_CONFIG).read_bytes())
            stored = list_tensors(self.folder / ADAPTER_WEIGHTS)
        except (OSError, ValueError, KeyError) as error:
            message = f"cannot read the adapter in {self.folder}: {error}; give a folder that peft saved as safetensors"
            raise UserError(Problem(message, _KEY)) from None
        beyond = [key for key in _BEYOND_PLAIN if self.config.get(key)]
        settings = {"bias": "none", "init_lora_weights": True} | self.config
        beyond += [key for key, plain in _PLAIN_VALUES.items() if settings.get(key) not in plain]
        if beyond:
            message = f"{self.folder} is not plain LoRA ({beyond[0]} is {self.config.get(beyond[0])})"
            raise UserError(Problem(f"{message}; merge it with peft, and name the result in model.path", _KEY))
        self.tensors = {_own_name(key): tensor for key, tensor in stored.items()}
        self.targets = [key.removesuffix(DOWN) for key in self.tensors if key.endswith(DOWN)]
        self.whole = [key for key in self.tensors if not key.endswith(tuple(_STORED_ENDS))]

    def read(self, name: str, region: Region) -> torch.Tensor:
        return region_of(self.tensors[name], region)

    def digest(self) -> str:
        return whole_digest(self.folder / ADAPTER_WEIGHTS)
