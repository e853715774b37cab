"""Finds what a user's loss is a mean over.

A step's loss is one sum over one count, so each micro-batch's mean is multiplied by its own count. A wrong count would
make the loss depend on the number of ranks, so it is tried on a few rows: alone, and together.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer_core.errors import UserError
from trainer_core.jobs.objects.batches import UserBatch, collated, forward
from trainer_core.jobs.objects.models import sharing_copy
from trainer_core.jobs.objects.parts import Parts
from trainer_core.model.labels import NO_LABEL
from trainer_core.parallel.world import from_every_rank

Weigh = Callable[[UserBatch], float]
_ROWS_SEEN = 32


def choose_weight(parts: Parts) -> tuple[Weigh, str]:
    """Returns the function that counts the terms of a batch's mean loss, and a line for the run's opening summary."""
    data = parts.train_data
    rows = [data[index] for index in range(0, len(data), -(-len(data) // _ROWS_SEEN))]
    singles = [collated(parts, [row]) for row in rows]
    counts = {"your weight": partial(_given, parts.weight)} if parts.weight else _possible_counts(singles[0])
    if parts.weight is None and parts.loss is None and _shifts_labels(parts.model) and singles[0].labels is not None:
        return partial(_labels, 1), "the loss is a mean over labels after the first"
    if parts.model is None:
        if parts.weight is None:
            raise UserError(
                "with the recipe's model and a loss of your own, pass weight=fn(batch), "
                "which returns the number of terms in the batch's mean loss"
            )
        return counts["your weight"], "the loss is a mean over your weight"
    # The rows that differ most tell the counts apart best.
    ranked = sorted(range(len(rows)), key=lambda n: [count(singles[n]) for count in counts.values()])
    tried = sorted({ranked[0], ranked[len(ranked) // 3], ranked[2 * len(ranked) // 3], ranked[-1]})
    batches = [collated(parts, [rows[n] for n in tried]), *(singles[n] for n in tried)]
    try:
        losses = _losses(parts, parts.model, batches)
    except RuntimeError as error:
        if parts.weight is None and not parts.takes_any_loss:
            error.add_note("If the model cannot run on its present device, pass weight=fn(batch) to skip this trial.")
            raise
        first = next(iter(counts))
        return counts[first], f"WARNING: the loss is assumed to be a mean over {first}; the check failed ({error})"
    gaps = {name: _gap(losses, [count(batch) for batch in batches]) for name, count in counts.items()}
    for theirs in from_every_rank(gaps) if parts.ranks_differ else ():
        gaps = {name: max(gap, theirs[name]) for name, gap in gaps.items()}
    best = min(gaps, key=gaps.__getitem__)
    tolerance = 1e-5 if all(p.dtype.itemsize >= 4 for p in parts.model.parameters()) else 1e-2
    if gaps[best] <= tolerance:
        return counts[best], f"the loss is a mean over {best}"
    fault = f"the loss of {len(tried)} rows together, {losses[0]:.6g}, is not the mean of their own losses"
    if parts.weight is None and not parts.takes_any_loss:
        raise UserError(
            f"{fault}, counted by {' or by '.join(counts)}; return a mean that leaves padding out, "
            "and pass weight=fn(batch), the number of terms in it"
        )
    # A loss that draws random numbers, or compares rows, fits no count. If one does fit, the given weight is wrong.
    for name, count in _possible_counts(singles[0]).items() if parts.weight else ():
        if _gap(losses, [count(batch) for batch in batches]) <= tolerance:
            raise UserError(f"{fault} by your weight, but it is a mean over {name}; leave weight out, or correct it")
    return counts[best], f"WARNING: {fault}, so it depends on the micro-batch and the ranks; it is weighed by {best}"


def _shifts_labels(model: Any) -> bool:
    """Whether this is transformers' own next-token loss, which needs no trial."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if model is None:
        return True
    config = getattr(model, "config", None)
    # The decoder of a model such as BART takes its labels as they come.
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "decoder_layers"):
        return False
    return type(model) is MODEL_FOR_CAUSAL_LM_MAPPING[type(config)] and model.loss_type == "ForCausalLM"


def _possible_counts(example: UserBatch) -> dict[str, Weigh]:
    counts: dict[str, Weigh] = {}
    if isinstance(example.entry("loss_mask"), torch.Tensor):
        counts["loss_mask"] = partial(_marked, "loss_mask", 0)
    if example.labels is not None and not example.labels.is_floating_point():
        counts["labels"] = partial(_labels, 0)
        if example.labels.ndim > 1:
            counts["labels after the first"] = partial(_labels, 1)
    if isinstance(example.entry("attention_mask"), torch.Tensor):
        counts["tokens"] = partial(_marked, "attention_mask", 0)
        counts["tokens after the first"] = partial(_marked, "attention_mask", 1)
    return counts | {"rows": lambda batch: batch.rows}


def _labels(first: int, batch: UserBatch) -> float:
    assert batch.labels is not None
    return float((batch.labels[..., first:] != NO_LABEL).sum())


def _marked(key: str, first: int, batch: UserBatch) -> float:
    return float(batch.entry(key)[..., first:].sum())


def _given(weight: Callable[[Any], Any], batch: UserBatch) -> float:
    if not 0 <= (count := float(weight(batch.content))) < math.inf:
        raise UserError(f"the weight function returned {count}; return the number of terms in the batch's mean loss")
    return count


def _losses(parts: Parts, original: nn.Module, batches: list[UserBatch]) -> list[float]:
    def refuse(*_: Any) -> None:
        raise UserError("the loss function calls your model itself, which would learn nothing; call its first argument")

    model, device = sharing_copy(original).eval(), next(original.parameters()).device
    with torch.no_grad(), ExitStack() as hooks:
        for module in original.modules():
            hooks.enter_context(module.register_forward_pre_hook(refuse))
        return [forward(parts, model, batch.to(device))[0].item() for batch in batches]


def _gap(losses: list[float], counts: list[float]) -> float:
    """How far the first loss is, as a share of it, from the mean of the others."""
    if not math.isfinite(losses[0]) or not losses[0]:
        return 0.0  # such a loss shows nothing about the count, and the training loop handles it
    if not counts[0] or not math.isclose(counts[0], sum(counts[1:]), rel_tol=1e-6):
        return math.inf
    mean = sum(loss * (count / counts[0]) for loss, count in zip(losses[1:], counts[1:], strict=True) if count)
    return abs(mean / losses[0] - 1) if math.isfinite(mean) else math.inf
