"""The precision in which a base model was published."""

import math

from trainer_core.errors import Problem, UserError
from trainer_core.model.config import published_config
from trainer_core.model.location import model_folder
from trainer_core.model.weights.tensor_files import list_tensors
from trainer_core.recipe.model import Model

_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def settled_precision(asked: str, model: Model, key: str) -> str:
    """Resolves `base` to the dtype in the base model's config or, failing that, the dtype of its largest tensor."""
    if asked != "base":
        return asked
    fix = "choose fp32, bf16 or fp16"
    if model.path is None:
        raise UserError(Problem(f"this model trains from scratch, so it has no base model; {fix}", key))
    config = published_config(model)
    parts = (config, config.get("text_config") or {})
    found = next((part[name] for part in parts for name in ("dtype", "torch_dtype") if part.get(name)), None)
    if found is None:
        files = model_folder(model, model.path).glob("*.safetensors")
        tensors = [tensor for file in files for tensor in list_tensors(file).values()]
        found = max(tensors, key=lambda tensor: math.prod(tensor.shape)).dtype if tensors else None
    if (name := _NAMES.get(str(found).removeprefix("torch."))) is None:
        raise UserError(Problem(f"the config of {model.path} gives no precision that can be exported; {fix}", key))
    return name
