"""The loss of predicting each next token, for any task that has labels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer_core.model.context_parallel import group_of, own_columns, own_part, summed
from trainer_core.model.kernels.attention import faster_attention
from trainer_core.model.kernels.chunk_scores import by_softmax_among
from trainer_core.model.kernels.masks import Spans, takes_spans
from trainer_core.model.kernels.output_layer import fused_loss, is_fused
from trainer_core.model.labels import NO_LABEL, Batch
from trainer_core.model.losses import auxiliary, shared_prompts
from trainer_core.model.losses.balance import balance_of_rows, routed_layers, routing_sums
from trainer_core.model.losses.shared_prompts import packed_once
from trainer_core.model.rotary import example_lengths, own_frequencies
from trainer_core.model.vision import image_inputs, images_in


def with_places(batch: Batch) -> dict[str, Tensor]:
    """Returns the batch with the indices that the built-in losses need. Call it at the end of `Task.collate`.

    It adds `labelled`, the flattened positions that have labels, and `offsets`, the boundaries of the examples if there
    are `position_ids`. Finding these on a GPU would make the host wait.
    """
    places = {"labelled": (batch["labels"].flatten() != NO_LABEL).nonzero().flatten()}
    if (positions := batch.get("position_ids")) is not None:
        starts = (positions.diff(prepend=positions[:, :1]) != 1).flatten().nonzero().flatten()
        places["offsets"] = functional.pad(starts, (0, 1), value=positions.numel()).int()
    return shared_prompts.without_plan(batch) | places


def next_token_loss(model: nn.Module, batch: Batch) -> Tensor:
    """Runs the model, and returns the cross-entropy summed over all labelled positions, in fp32.

    The batch must come from `with_places`. Labels are already shifted: `labels[b, t]` is the token that follows
    position `t`, or `NO_LABEL`. In training, it also applies the recipe's z-loss and balance loss.
    """
    group, asked = group_of(model), auxiliary.current() if torch.is_grad_enabled() else None
    z_weight = asked.z_weight if asked else 0.0
    loss, normalisers = _losses(model, own_part(batch, group), False, z_weight)
    if asked and z_weight:
        squares = sum((part.square().sum() for part in normalisers), loss.new_zeros(()))
        asked.log("z_loss", z_weight * summed(squares, group))
    if asked and routed_layers(model):
        weigh_experts(model, batch, asked)
    return summed(loss, group)


def row_losses(model: nn.Module, batch: Batch) -> Tensor:
    """Runs the model, and returns each row's summed cross-entropy in fp64. It takes the batches of
    `next_token_loss`."""
    group = group_of(model)
    own = _losses_by_position(model, own_part(batch, group))
    return summed(own.sum(1, dtype=torch.float64), group)


def token_losses(model: nn.Module, batch: Batch, temperature: float = 1.0, among: Tensor | None = None) -> Tensor:
    """Runs the model, and returns the cross-entropy at each position in fp32, with 0 where there is no label.

    It takes the batches of `next_token_loss`, and divides the logits by `temperature`. If `among` is a sorted tensor of
    token ids, the softmax is taken over only those ids.
    """
    group = group_of(model)
    own = _losses_by_position(model, own_part(batch, group), temperature, among)
    if group is None:
        return own
    around = group.rank() * own.shape[1], (group.size() - 1 - group.rank()) * own.shape[1]
    return summed(functional.pad(own, around), group)[:, : batch["labels"].shape[1]]


def _losses_by_position(model: nn.Module, part: Batch, temperature: float = 1.0, among: Tensor | None = None) -> Tensor:
    losses, _ = _losses(model, packed_once(model, part) or part, each=True, temperature=temperature, among=among)
    return losses.new_zeros(part["labels"].numel()).index_copy(0, part["labelled"], losses).view_as(part["labels"])


def hidden_states(model: Any, batch: Batch) -> Tensor:
    """Runs the model without its head, and returns the last hidden states. Each row must hold a single example."""
    with _inputs(model, (packed := packed_once(model, batch)) or batch, None) as inputs:
        hidden: Tensor = model.base_model(**inputs).last_hidden_state
    return hidden if packed is None else functional.embedding(packed["sources"], hidden[0])


def model_inputs(model: nn.Module, batch: Batch) -> AbstractContextManager[dict[str, Any]]:
    """Wraps a forward pass over this rank's part of the rows, and yields the model's keyword arguments."""
    return _inputs(model, batch, group_of(model))


@contextmanager
def _inputs(model: nn.Module, batch: Batch, group: Any) -> Iterator[dict[str, Any]]:
    if (prompts := batch.get("prompt_ids")) is not None:
        mask = torch.arange(prompts.shape[1], device=prompts.device) < batch["prompt_lengths"][:, None]
        yield {
            "input_ids": prompts,
            "attention_mask": mask,
            "decoder_input_ids": batch["input_ids"],
            "use_cache": False,
        }
        return
    spans = Spans(batch.get("offsets"), group=group, keys=shared_prompts.shared_keys(batch))
    inputs = {name: batch[name] for name in ("input_ids", "position_ids") if name in batch}
    if images_in(batch):  # before the spans apply, which are not the tower's
        inputs |= image_inputs(model, batch, takes_spans(model))
    with (
        faster_attention(model, batch["input_ids"], spans) as arguments,
        own_frequencies(model, partial(example_lengths, batch)),
    ):
        yield {**inputs, "use_cache": False, **arguments}


def _losses(
    model: nn.Module,
    batch: Batch,
    each: bool,
    z_weight: float = 0.0,
    temperature: float = 1.0,
    among: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    labels, labelled = batch["labels"].flatten(), batch["labelled"]
    with model_inputs(model, batch) as inputs:
        if is_fused(model):
            score = None if among is None else partial(by_softmax_among, among)
            return fused_loss(model, labels, labelled, inputs, each, z_weight, score, temperature)
        logits = model(**inputs).logits.flatten(0, 1)
    if each or z_weight:
        logits, labels = logits.index_select(0, labelled), labels.index_select(0, labelled)
    if among is not None:
        logits, labels = logits.index_select(1, among), torch.searchsorted(among, labels)
    logits = logits.float() if temperature == 1 else logits.float() / temperature
    loss = functional.cross_entropy(logits, labels, reduction="none" if each else "sum")
    if not z_weight:
        return loss, []
    z_loss = z_weight * (normalisers := logits.logsumexp(-1)).square().sum()
    return loss + (z_loss - z_loss.detach()), [normalisers.detach()]


def weigh_experts(model: nn.Module, batch: Batch, asked: auxiliary.Auxiliary) -> None:
    """Records the expert counts and the balance loss in `asked`. Each row is weighted by its number of labels."""
    labels, group = batch["labels"], group_of(model)
    is_token = torch.ones_like(labels, dtype=torch.bool)
    if "lengths" in batch:
        is_token = torch.arange(labels.shape[1], device=labels.device) < batch["lengths"][:, None]
    with torch.set_grad_enabled(bool(asked.balance_weight)):
        own = routing_sums(model, is_token if group is None else own_columns(is_token, group))
        probabilities, counts = (summed(sums, group) for sums in own)
    asked.expert_counts.append(counts.sum(1))
    if asked.balance_weight:
        each = balance_of_rows(probabilities, counts, is_token.sum(1))
        asked.added.append(asked.balance_weight * (each * (labels != NO_LABEL).sum(1)).sum())
        asked.log("balance_loss", asked.added[-1])
