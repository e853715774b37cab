"""Measures the activations that a forward pass saves for the backward pass, by running it on fake tensors."""

import logging
import math
from collections import Counter
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from trainer_core.errors import Problem, UserError
from trainer_core.estimate.repeats import Repeats
from trainer_core.estimate.working import Following, Working, is_mask, measure_block
from trainer_core.model.companions import Teacher
from trainer_core.model.experts import stacked_weights
from trainer_core.model.frozen import companions_of, is_companion, whole_models
from trainer_core.model.kernels.attention import own_attention
from trainer_core.model.kernels.chunked_loss import rows_in_chunk
from trainer_core.model.kernels.grouped_products import autocast_grouped_products
from trainer_core.model.kernels.output_layer import forget_output_layer, is_fused, patched_forward
from trainer_core.model.labels import Batch
from trainer_core.model.losses.distillation import tile_bytes
from trainer_core.model.tiles import cut_into_tiles, has_long_rows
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
    working: Working
    """The peak of a block that is recomputed."""
    in_tiles: Working
    """The same if its tiles are recomputed too."""
    fixed: float = 0
    logits: float = 0
    """The logits under the fused loss, which holds at most `chunk` bytes of them at once."""
    chunk: float = 0
    guessed_because: str | None = None
    """Why the trial forward pass failed, if these numbers were guessed from the model's sizes."""
    earlier_peak: float = 0
    """The peak of a teacher's or a vision tower's forward pass, which ends before the language model's begins."""

    def peak(self, rows: float, recompute_every: int, ways: int, offloads: bool, block_buffers: float) -> float:
        """Returns the peak bytes with `ways` tensor-parallel ranks. Context parallelism gives fractional `rows`.

        With `offloads`, it leaves out the inputs that wait on the host. `block_buffers` are the engine's.
        """
        recomputed = len(range(0, self.blocks, recompute_every)) if recompute_every else 0
        kept = rows * (self.blocks - recomputed) * self.block * _share(ways)
        kept += rows * (1 if offloads else recomputed) * self.block_input
        # The last hidden states and their gradients, in fp32, come on top of what the layers after the blocks save.
        at_the_loss = rows * (self.outside + 4 * self.block_input) + self.scratch(rows)
        last = (self.block_input if recomputed else self.block * _share(ways)) * rows  # `kept` has this too
        in_a_block = self.in_a_block(rows, ways, offloads) - (0 if offloads else last)
        return max(kept + max(at_the_loss, in_a_block + block_buffers), rows * self.earlier_peak)

    def in_a_block(self, rows: float, ways: int, offloads: bool) -> float:
        return (self.in_tiles if offloads else self.working).peak(rows * _share(ways))

    def scratch(self, rows: float) -> float:
        return self.fixed + min(rows * self.logits, self.chunk)


def _share(ways: int) -> float:
    """Tensor parallelism leaves the norms' activations unsharded."""
    return (1 + 3 / ways) / 4


def measure_activations(task: Task, model: Any, spec: Spec, device: str, batch: Batch, autocasts: bool) -> Activations:
    """Measures a `batch` of one row. The model must recompute nothing, and is unusable afterwards."""
    size, tokens = spec.dtype.itemsize, max(tensor.numel() for tensor in batch.values())
    teachers = [companions_of(model)[name] for name, one in task.companions().items() if isinstance(one, Teacher)]
    in_chunks = [is_fused(teacher) for teacher in teachers]  # the trial pass resets this
    found = _of_one_model(task, model, spec, device, batch, tokens, autocasts)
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
    earlier_peak = max(found.earlier_peak, tokens * (6 * width + 3 * np.max(inner)) * size)
    found = replace(found, outside=found.outside + kept, earlier_peak=earlier_peak)
    if not found.chunk:  # the distillation loss then also uses the full logits
        return replace(found, outside=found.outside + tokens * (each + 12 * student_ids))
    each += student_ids * size
    rows = rows_in_chunk(device, student_ids)
    return replace(found, logits=tokens * each, chunk=rows * each, fixed=found.fixed + tile_bytes(device))


def _of_one_model(
    task: Task, model: Any, spec: Spec, device: str, batch: Batch, tokens: int, autocasts: bool
) -> Activations:
    size = spec.dtype.itemsize
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        raise UserError(Problem("memory is estimated for transformers models only; give a number", "train.micro_batch"))
    config = model.config.get_text_config()
    width, fused = config.hidden_size, is_fused(model)
    blocks = max(sum(not is_companion(name) for name in spec.blocks), 1)
    for whole in whole_models(model):
        forget_output_layer(whole)
    try:
        if stacked_weights(model) and config._experts_implementation == "eager":
            model.set_experts_implementation("grouped_mm")  # saves about as much, and runs on fake tensors
        found = _tried(task, model, spec, batch, blocks, autocasts)
    except Exception as error:  # the model reads tensor values, which fake tensors lack
        failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"
        states = tokens * width * size
        # Every stack of a layer's experts, or else one matrix, is expanded at a time.
        stacks = [one for one in model.modules() if hasattr(one, "expanded_shapes")]
        expanded = max((sum(map(math.prod, one.expanded_shapes.values())) for one in stacks), default=0)
        working = Working({size * max(expanded, 4 * width**2) * bool(spec.recipe.model.quantize): 30 * states})
        found = Activations(20 * states, states, tokens * width * 12, blocks, working, working)
        found = replace(found, logits=tokens * config.vocab_size * 4, guessed_because=failure)
    if not fused:
        return replace(found, outside=found.outside + 3 * found.logits, logits=0)
    # The product, its fp32 copy and their softmax, and the slope of any cap.
    each = config.vocab_size * (4 if size == 4 else 14 if getattr(config, "final_logit_softcapping", None) else 10)
    gradient = 4 * width * config.vocab_size * model.get_output_embeddings().weight.requires_grad
    return replace(found, fixed=gradient, logits=tokens * each, chunk=rows_in_chunk(device, config.vocab_size) * each)


def _tried(task: Task, model: Any, spec: Spec, batch: Batch, blocks: int, autocasts: bool) -> Activations:
    """Runs the loss on fake tensors, and then both passes of the block that saved most."""
    kept: dict[int, tuple[Any, torch.UntypedStorage]] = {}
    place: list[Any] = ["outside"]
    inputs: dict[nn.Module, Any] = {}
    vocabulary = model.config.get_text_config().vocab_size

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        is_logits = place[-1] == "outside" and tensor.shape[-1:] == (vocabulary,)
        if not (is_mask(tensor) or following.is_of_weights(tensor)):
            kept.setdefault(storage._cdata, ("logits" if is_logits else place[-1], storage))
        return tensor

    def enter(block: nn.Module, *given: Any) -> None:
        place.append(block)
        inputs[block] = given

    def allocate(_: str, empty: nn.Parameter) -> nn.Parameter:
        in_fp32 = autocasts and (empty.requires_grad or empty.ndim < 2)
        return nn.Parameter(
            torch.empty(empty.shape, dtype=torch.float32 if in_fp32 else spec.dtype), empty.requires_grad
        )

    with FakeTensorMode(allow_non_fake_inputs=True) as mode, ExitStack() as stack:
        # torch logs a traceback before it raises an error, which the caller reports in one line.
        log = logging.getLogger(FakeTensorMode.__module__)
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)
        materialize(model, allocate)
        following = Following(model.parameters())
        for context in (following, own_attention(), autocast_grouped_products()):
            stack.enter_context(context)
        repeats, hooks = Repeats(), stack.enter_context(ExitStack())
        for block in map(model.get_submodule, spec.blocks):
            hooks.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(lambda *_: place.append("outside")))
            hooks.enter_context(patched_forward(block, partial(repeats.call, block, block.forward)))
        unpacked = {name: tensor for name, tensor in batch.items() if name not in ("position_ids", "offsets")}
        autocast = torch.autocast("cpu", spec.dtype) if autocasts else nullcontext()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), autocast:
            task.loss(model, {name: mode.from_tensor(tensor) for name, tensor in unpacked.items()})
        hooks.close()
        sizes: Counter[Any] = Counter()
        for where, storage in kept.values():
            sizes[where] += storage.nbytes()
        outside, logits = sizes.pop("outside", 0), sizes.pop("logits", 0)
        working = in_tiles = Working({})
        if sizes:
            largest = max(reversed(sizes), key=sizes.__getitem__)
            working = in_tiles = measure_block(largest, inputs[largest], following, autocast)
            if has_long_rows(spec.recipe):
                cut_into_tiles(largest, recompute=True)
                in_tiles = measure_block(largest, inputs[largest], following, autocast)
    entering = max((tree_leaves(inputs[block])[0].nbytes for block in sizes), default=0)
    inside = sizes.total() + sum(sizes[block] for block in repeats.stood_for)
    return Activations(inside / blocks, entering, outside, blocks, working, in_tiles, logits=logits)
