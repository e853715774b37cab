"""Measures the activations that a forward pass saves for the backward pass, by running it on fake tensors."""

import logging
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from trainer_core.errors import Problem, UserError
from trainer_core.model.companions import Teacher
from trainer_core.model.experts import stacked_weights
from trainer_core.model.frozen import companions_of, is_companion, whole_models
from trainer_core.model.kernels.attention import own_attention
from trainer_core.model.kernels.chunked_loss import rows_in_chunk
from trainer_core.model.kernels.output_layer import forget_output_layer, is_fused
from trainer_core.model.labels import Batch
from trainer_core.model.losses.distillation import tile_bytes
from trainer_core.model.weights.meta import materialize
from trainer_core.plugins.backend import Spec
from trainer_core.plugins.task import Task


@dataclass(frozen=True)
class Activations:
    """Activation memory, in bytes for each row of a micro-batch. `fixed` and `chunk` are for the whole micro-batch."""

    block: float
    """The activations that one block saves."""
    block_input: float
    outside: float
    blocks: int
    fixed: float = 0
    logits: float = 0
    """The logits under the fused loss, which holds at most `chunk` bytes of them at once."""
    chunk: float = 0
    guessed_because: str | None = None
    """Why the trial forward pass failed, if these numbers were guessed from the model's sizes."""
    teacher_peak: float = 0
    """The peak of a teacher's forward pass, which ends before the student's begins."""

    def peak(self, rows: float, recompute_every: int, ways: int = 1) -> float:
        """Returns the peak bytes with `ways` tensor-parallel ranks. Context parallelism gives fractional `rows`."""
        recomputed = len(range(0, self.blocks, recompute_every)) if recompute_every else 0
        # Tensor parallelism leaves the norms' activations unsharded, and one more block's worth is in flight.
        block = self.block * (1 + 3 / ways) / 4
        kept = (self.blocks - recomputed + 0.5 + bool(recomputed)) * block + recomputed * self.block_input
        return max(rows * (kept + self.outside) + self.scratch(rows), rows * self.teacher_peak)

    def scratch(self, rows: float) -> float:
        return self.fixed + min(rows * self.logits, self.chunk)


def measure_activations(task: Task, model: Any, spec: Spec, device: str, batch: Batch) -> Activations:
    """Measures a `batch` of one row. The model must have no activation checkpointing, and is unusable afterwards."""
    size, tokens = spec.dtype.itemsize, max(tensor.numel() for tensor in batch.values())
    teachers = [companions_of(model)[name] for name, one in task.companions().items() if isinstance(one, Teacher)]
    in_chunks = [is_fused(teacher) for teacher in teachers]  # the trial pass resets this
    found = _of_one_model(task, model, spec, device, batch, tokens)
    for teacher, is_chunked in zip(teachers, in_chunks, strict=True):
        found = _with_teacher(found, model, teacher, is_chunked, tokens, size, device)
    return found


def _with_teacher(
    found: Activations, model: Any, teacher: Any, in_chunks: bool, tokens: int, size: int, device: str
) -> Activations:
    config, student_ids = teacher.config.get_text_config(), model.config.get_text_config().vocab_size
    width, inner = config.hidden_size, getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    each = config.vocab_size * (4 if size == 4 else 6)
    kept = tokens * (width * size if in_chunks else config.vocab_size * size)
    teacher_peak = max(found.teacher_peak, tokens * (6 * width + 3 * np.max(inner)) * size)
    found = replace(found, outside=found.outside + kept, teacher_peak=teacher_peak)
    if not found.chunk:  # the distillation loss then also uses the full logits
        return replace(found, outside=found.outside + tokens * (each + 12 * student_ids))
    each += student_ids * size
    rows = rows_in_chunk(device, student_ids)
    return replace(found, logits=tokens * each, chunk=rows * each, fixed=found.fixed + tile_bytes(device))


def _of_one_model(task: Task, model: Any, spec: Spec, device: str, batch: Batch, tokens: int) -> Activations:
    size = spec.dtype.itemsize
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        raise UserError(Problem("memory is estimated for transformers models only; give a number", "train.micro_batch"))
    config = model.config.get_text_config()
    width, fused = config.hidden_size, is_fused(model)
    blocks = max(sum(not is_companion(name) for name in spec.blocks), 1)
    for whole in whole_models(model):
        forget_output_layer(whole)
    failure = None
    try:
        if stacked_weights(model) and config._experts_implementation == "eager":
            model.set_experts_implementation("grouped_mm")  # saves about as much, and runs on fake tensors
        inside, outside, logits = _kept_bytes(task, model, spec, batch, config.vocab_size)
    except Exception as error:  # the model reads tensor values, which fake tensors lack
        failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"
        inside = blocks * tokens * width * 20 * size
        outside, logits = tokens * width * 12, tokens * config.vocab_size * 4
    found = Activations(inside / blocks, tokens * width * size, outside, blocks, guessed_because=failure)
    if not fused:
        return replace(found, outside=outside + 3 * logits)
    each = config.vocab_size * (4 if size == 4 else 12)
    gradient = 4 * width * config.vocab_size * model.get_output_embeddings().weight.requires_grad
    return replace(found, fixed=gradient, logits=tokens * each, chunk=rows_in_chunk(device, config.vocab_size) * each)


class _GroupedProducts(TorchDispatchMode):
    """Allows grouped matrix products of fake tensors in any precision. torch's own fake kernel takes only bf16."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten._grouped_mm.default and (args[0].ndim, args[1].ndim) == (2, 3):
            return args[0].new_empty(len(args[0]), args[1].shape[-1])
        return operator(*args, **(kwargs or {}))


def _kept_bytes(task: Task, model: nn.Module, spec: Spec, batch: Batch, vocabulary: int) -> tuple[int, int, int]:
    """Returns the bytes saved for the backward pass inside the blocks, outside them, and as logits."""
    kept: dict[int, tuple[str, torch.UntypedStorage]] = {}
    place = ["outside"]

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        is_logits = place[-1] == "outside" and tensor.shape[-1:] == (vocabulary,)
        # An attention mask is made only because the tensors are fake.
        if not (tensor.ndim == 4 and tensor.shape[1] == 1 and tensor.shape[2] == tensor.shape[3]):
            kept.setdefault(storage._cdata, ("logits" if is_logits else place[-1], storage))
        return tensor

    with FakeTensorMode(allow_non_fake_inputs=True) as mode, _GroupedProducts(), own_attention(), ExitStack() as hooks:
        # torch logs a traceback before it raises an error, which the caller reports in one line.
        log = logging.getLogger(FakeTensorMode.__module__)
        hooks.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)
        materialize(model, lambda _, p: nn.Parameter(torch.empty(p.shape, dtype=spec.dtype), p.requires_grad))
        kept.update({p.untyped_storage()._cdata: ("weights", p.untyped_storage()) for p in model.parameters()})
        for block in map(model.get_submodule, spec.blocks):
            hooks.enter_context(block.register_forward_pre_hook(lambda *_: place.append("inside")))
            hooks.enter_context(block.register_forward_hook(lambda *_: place.append("outside")))
        unpacked = {name: tensor for name, tensor in batch.items() if name not in ("position_ids", "offsets")}
        inputs = {name: mode.from_tensor(tensor) for name, tensor in unpacked.items()}
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            task.loss(model, inputs)
    sizes: Counter[str] = Counter()
    for where, storage in kept.values():
        sizes[where] += storage.nbytes()
    return sizes["inside"], sizes["outside"], sizes["logits"]
