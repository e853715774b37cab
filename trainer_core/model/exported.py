"""An exported model, as others load it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from trainer_core.errors import UserError
from trainer_core.model.adapters.adapter_files import ADAPTER_CONFIG, BASE_CONFIG, QUANTIZED, digest_of_base
from trainer_core.model.adapters.nf4 import as_quantized
from trainer_core.model.weights.pretrained import weights_digest
from trainer_core.recipe.model import Model
from trainer_core.recipe.values import expand_path


@contextmanager
def quiet_transformers() -> Iterator[None]:
    logs = transformers.utils.logging
    level, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()


def exported_config(folder: Path, trust_remote_code: bool = False) -> Any:
    place = folder / BASE_CONFIG if (folder / ADAPTER_CONFIG).is_file() else folder
    return transformers.AutoConfig.from_pretrained(place, trust_remote_code=trust_remote_code)


def load_exported(folder: Path, dtype: torch.dtype = torch.float32, trust_remote_code: bool = False) -> Any:
    """By transformers, and an adapter by peft. A base that trained in four bits gets those values, expanded."""
    config = exported_config(folder, trust_remote_code)
    options: dict[str, Any] = {"config": config, "dtype": dtype}
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if kind is None or (trust_remote_code and hasattr(config, "auto_map")):
        kind, options = transformers.AutoModelForCausalLM, options | {"trust_remote_code": trust_remote_code}
    if not (folder / ADAPTER_CONFIG).is_file():
        return kind.from_pretrained(folder, **options)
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
    model = PeftModel.from_pretrained(base, str(folder)).get_base_model()
    quantized = json.loads((folder / QUANTIZED).read_bytes()) if (folder / QUANTIZED).is_file() else []
    for name, weight in model.named_parameters():
        if name.replace(".base_layer.", ".") in quantized:
            weight.data = as_quantized(weight.data).to(weight.dtype)
    return model.eval()


def exported_weights(folder: Path) -> int:
    """About how many it has. None is read."""
    with torch.device("meta"):
        return int(transformers.AutoModel.from_config(exported_config(folder)).num_parameters())
