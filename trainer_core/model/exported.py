"""Loads an exported model with transformers and peft, as any other program would."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from indexed_data.digests import whole_digest
from trainer_core.errors import UserError
from trainer_core.model.adapters.adapter_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE_CONFIG,
    QUANTIZED,
    digest_of_base,
)
from trainer_core.model.adapters.nf4 import as_quantized
from trainer_core.model.quiet import import_bitsandbytes, quiet_transformers, without_progress_bars
from trainer_core.model.weights.pretrained import weights_digest
from trainer_core.model.weights.slices import Region, cut
from trainer_core.recipe.model import Model
from trainer_core.recipe.values import expand_path


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def _class_and_options(folder: Path, trust_remote_code: bool) -> tuple[Any, dict[str, Any]]:
    """Returns the class that the folder's config names, or else `AutoModelForCausalLM`, and its loading arguments."""
    place = folder / BASE_CONFIG if is_adapter(folder) else folder
    config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=trust_remote_code)
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if kind is None or (trust_remote_code and hasattr(config, "auto_map")):
        return transformers.AutoModelForCausalLM, {"config": config, "trust_remote_code": trust_remote_code}
    return kind, {"config": config}


def build_exported(folder: Path, trust_remote_code: bool = False) -> Any:
    """Builds the model that `load_exported` returns with `merge=True`, but reads no weights."""
    try:
        kind, options = _class_and_options(folder, trust_remote_code)
        build = kind.from_config if kind is transformers.AutoModelForCausalLM else kind._from_config
        return build(**options, dtype=torch.float32)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"transformers cannot build {folder} ({cause}); name a model that it loads") from None


def load_exported(
    folder: Path, dtype: torch.dtype = torch.float32, trust_remote_code: bool = False, merge: bool = False
) -> Any:
    """Loads an exported model or LoRA adapter from `folder`, and returns a transformers model in evaluation mode.

    An adapter is loaded on its base model with peft, and `merge` merges it in. A base that was trained in four bits
    gets its dequantised 4-bit values. Raises `UserError` if the base's weights have changed since training.
    """
    kind, options = _class_and_options(folder, trust_remote_code)
    options["dtype"] = dtype
    if not is_adapter(folder):
        with without_progress_bars():
            return kind.from_pretrained(folder, **options)
    import_bitsandbytes(is_used=(folder / QUANTIZED).is_file())
    from peft import PeftModel

    adapter = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    name, expected = adapter["base_model_name_or_path"], digest_of_base(folder)
    if expected is not None and expected != weights_digest(Model(path=name, revision=adapter.get("revision"))):
        message = f"the weights in {name} are not those that the adapter in {folder} was trained on"
        raise UserError(f"{message}; put those back, or name them as base_model_name_or_path in its {ADAPTER_CONFIG}")
    # Sizes differ only where the vocabulary grew, and the adapter holds those weights.
    options |= {"revision": adapter.get("revision"), "ignore_mismatched_sizes": True}
    with quiet_transformers():  # it would report those, and a reward model's head, as newly initialised
        base = kind.from_pretrained(expand_path(name), **options)
    adapted = PeftModel.from_pretrained(base, str(folder))
    model = adapted.get_base_model()
    quantized = json.loads((folder / QUANTIZED).read_bytes()) if (folder / QUANTIZED).is_file() else []
    for name, weight in model.named_parameters():
        if name.replace(".base_layer", "") in quantized:
            weight.data = as_quantized(weight.data).to(weight.dtype)
    return (adapted.merge_and_unload() if merge else model).eval()


class MergedWeights:
    """Reads an adapter merged into its base, like `PretrainedWeights`. All weights stay in memory until `release`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, torch.Tensor] = {}

    def has(self, name: str) -> bool:
        return True

    def read(self, name: str, region: Region) -> torch.Tensor:
        if not self._tensors:
            self._tensors = load_exported(self._folder, merge=True).state_dict()
        return cut(self._tensors[name], region)

    def digest(self) -> str:
        return whole_digest(self._folder / ADAPTER_WEIGHTS)

    def release(self) -> None:
        self._tensors = {}
