"""Whether a model can learn to end its answers."""

from collections.abc import Iterator
from typing import Any

import torch

from trainer_core.errors import Problem
from trainer_core.model.weights.slices import WEIGHT, Box
from trainer_core.plugins.task import Task
from trainer_core.startup.blueprint import Blueprint

_ROWS_AT_ONCE = 8192


def unlearnable_stops(task: Task, blueprint: Blueprint) -> Iterator[Problem]:
    """Yields a problem for each stop token whose row in the output layer is both untrained and frozen.

    All tokens that pretraining never saw have nearly the same row, so no hidden state can single one out.
    """
    model: Any = blueprint.model
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if head is None or head.weight.requires_grad or not (stops := list(task.stop_tokens())):
        return
    name = next(name for name, weight in model.named_parameters() if weight is head.weight)
    size, width = head.weight.shape

    def rows(first: int, count: int) -> torch.Tensor:
        return blueprint.read(name, WEIGHT, Box((first, 0), (count, width))).view(count, width).float()

    own = torch.cat([rows(token, 1) for token in stops])
    total, squares, nearest = torch.zeros(width), 0.0, torch.full([len(stops)], torch.inf)
    for first in range(0, size, _ROWS_AT_ONCE):
        part = rows(first, min(_ROWS_AT_ONCE, size - first))
        total, squares = total + part.sum(0), squares + part.square().sum().item()
        itself = torch.tensor(stops)[:, None] == torch.arange(first, first + len(part))
        nearest = nearest.minimum(torch.cdist(own, part).masked_fill(itself, torch.inf).amin(1))
    mean = total / size
    spread = max(squares / size - mean.square().sum().item(), 0.0) ** 0.5
    apart = torch.stack([nearest, own.norm(dim=1), (own - mean).norm(dim=1)]).amin(0)
    for token in (token for token, distance in zip(stops, apart, strict=True) if distance < 0.1 * spread):
        shown = task.tokenizer.decode([token]) if task.tokenizer else token
        module = name.removesuffix(".weight").rpartition(".")[2]
        key = "model.lora.train_in_full" if blueprint.adapter else "model.freeze"
        fix = f"add {module} here" if blueprint.adapter else "let it train"
        cause = f"answers end with {shown}, whose row in {name} was never trained and is frozen"
        yield Problem(f"{cause}, so the model could not learn to stop; {fix}, or set model.chat_template=plain", key)
