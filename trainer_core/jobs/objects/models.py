"""Getting a user's model into a run, and the trained weights back into it."""

import copy
import hashlib
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from trainer_core.errors import UserError
from trainer_core.model.weights.slices import WEIGHT, Box
from trainer_core.run.checkpoints.manifest import Manifest
from trainer_core.run.checkpoints.reader import CheckpointReader


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise UserError(f"the model is a {type(model).__name__}; pass an nn.Module, or name one in the recipe")
    if hasattr(model, "_orig_mod") or isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise UserError("the model is compiled or wrapped for several devices; pass the plain model")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("the model has no parameter that requires a gradient; unfreeze some")
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or parameter.is_meta or not parameter.is_floating_point():
            raise UserError(f"{name} is empty, quantised or sharded; pass a model with plain weights")


def sharing_copy(model: nn.Module) -> nn.Module:
    """Copies the modules but shares their weights. Engines modify a model, and the user's must stay intact."""
    shared: dict[int, Any] = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()}
    twin = copy.deepcopy(model, shared)
    # A cache of keys and values wastes memory, and would be filled twice when activations are recomputed.
    for module in twin.modules():
        if hasattr(module, "generate") and "use_cache" in inspect.signature(module.forward).parameters:
            module.register_forward_pre_hook(_without_cache, with_kwargs=True)
    return twin


def _without_cache(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {"use_cache": False} | kwargs


def digest_of(tensors: Iterable[torch.Tensor]) -> str:
    """Returns a digest of the tensors' shapes and a sample of their values."""
    digest = hashlib.sha256()
    for tensor in tensors:
        sample = tensor.detach().flatten()[:: tensor.numel() // 4096 + 1]
        digest.update(repr(list(tensor.shape)).encode() + sample.cpu().double().numpy().tobytes())
    return digest.hexdigest()[:16]


@torch.no_grad()
def load_weights(model: nn.Module, manifest: Manifest, only_trained: bool) -> None:
    """Copies a checkpoint's weights into the model. `only_trained` skips frozen parameters, which the checkpoint may
    hold in lower precision than the model does."""
    reader, shapes, own = CheckpointReader(manifest), manifest.weight_shapes(), model.state_dict(keep_vars=True)
    for name in sorted({*shapes, *dict(model.named_parameters())}):
        if name not in own or shapes.get(name) != tuple(own[name].shape):
            raise UserError(f"{manifest.folder} holds a different model, in which {name} differs; use another folder")
    for name, shape in shapes.items():
        if name in manifest.trained or not (only_trained and isinstance(own[name], nn.Parameter)):
            own[name].copy_(reader.read(name, WEIGHT, Box.whole(shape)).reshape(shape))
