"""Runs the decoding loop on an engine's model, whether it is sharded or not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import psutil
import torch
from torch import Tensor
from tqdm import tqdm

from trainer_core.generate.caches import cache_bytes_per_token
from trainer_core.generate.decoding import Decoding, Forward, Request, decode
from trainer_core.launch import watchdog
from trainer_core.model.families import decoder_start
from trainer_core.model.vision import image_features
from trainer_core.parallel.world import World
from trainer_core.plugins.backend import Engine
from trainer_core.plugins.rollout import Sample

_PASSES_BETWEEN_SYNCS = 64
"""How often ranks that generate independently synchronise, so that finished ranks know that the others are not hung."""
_USABLE_MEMORY = 0.8
_BYTES_FOR_A_LOGIT = 24  # the logit, its scaled copy, its exponential, and their fp64 running sum
_WIDTHS_IN_A_BLOCK = 16


@dataclass(frozen=True)
class Generator:
    engine: Engine
    world: World
    model: Any
    blocks: Sequence[str]
    """The blocks that a forward pass goes through, which leaves out those of frozen models."""
    weights: int
    """The number of parameters in the whole model, not counting frozen models."""
    dtype: torch.dtype
    cuda_graphs: bool

    def generate(
        self,
        batches: Sequence[Sequence[Request]],
        decoding: Decoding,
        *,
        gather: Literal["auto"] | bool = "auto",
        is_cancelled: Callable[[], bool] = bool,
        label: str | None = None,
    ) -> list[list[list[Sample]]]:
        """Returns the samples for each request of each batch. The model must be in evaluation mode.

        Every rank calls this with its replica's batches, which may be none. Once `is_cancelled` is true on any rank,
        the batches that have not begun are left out. With a `label`, the first rank shows a progress bar.
        """
        results: list[list[list[Sample]]] = []  # not returned through the engine, whose hooks search what it returns
        decoding = replace(decoding, decoder_start=decoder_start(self.model.config))

        def run(forward: Forward, in_step: bool) -> None:
            ranks = _Synchronizer(self.world, forward, in_step, is_cancelled, decoding)
            is_alone = not in_step and self.world.ranks_per_replica == 1
            own = replace(decoding, cuda_graphs=self.cuda_graphs and is_alone and self.world.device.type == "cuda")
            is_quiet = label is None or self.world.rank > 0
            for batch in tqdm(batches, label, unit=" batches", leave=False, disable=True if is_quiet else None):
                if ranks.cancelled:
                    break
                *_, groups = decode(ranks.forward, self.world.device, batch, own, partial(ranks.forward, encodes=True))
                results.append([[Sample(one.ids, one.stopped, one.entropy) for one in group] for group in groups])
            ranks.wait_for_the_others()

        def run_alone(model: Any) -> None:
            run(lambda fn: fn(model), in_step=False)

        if not self.engine.is_sharded:
            self.engine.evaluate(run_alone)
        elif self.engine.can_gather and (self._fits(batches, decoding) if gather == "auto" else gather):
            self.engine.evaluate_gathered(run_alone, self.blocks)
        else:
            run(self.engine.evaluate, in_step=True)
        return results

    def _fits(self, batches: Sequence[Sequence[Request]], decoding: Decoding) -> bool:
        """Returns whether every rank has the memory for the whole model and its largest batch."""
        needed = self.weights * self.dtype.itemsize
        needed += max((self._batch_bytes(batch, decoding) for batch in batches), default=0)
        return not self.world.max([needed > _USABLE_MEMORY * _free_memory(self.world)])[0]

    def _batch_bytes(self, batch: Sequence[Request], decoding: Decoding) -> int:
        asked, length = sum(len(seeds) for _, seeds in batch), max(len(ids) for ids, _ in batch)
        answers = min(asked, max(decoding.at_once or asked, *(len(seeds) for _, seeds in batch)))
        # An answer that joins a batch may find it as wide as the longest answer.
        new_tokens = decoding.max_new_tokens * (2 if answers < asked else 1)
        sizes = (-(-len(batch) * answers // asked), length), (answers * (2 if decoding.prefixes else 1), new_tokens)
        return generating_bytes(self.model.config, self.dtype.itemsize, *sizes)


def generating_bytes(config: Any, itemsize: int, prompts: tuple[int, int], answers: tuple[int, int]) -> int:
    """Estimates the memory for the key-value cache, the prompts' forward pass, and one token's logits.

    `prompts` and `answers` each give their number and their length.
    """
    text = config.get_text_config()
    cache = answers[0] * (prompts[1] + answers[1]) * cache_bytes_per_token(text, itemsize)
    prefill = prompts[0] * prompts[1] * _WIDTHS_IN_A_BLOCK * text.hidden_size * itemsize
    return int(cache + prefill + answers[0] * text.vocab_size * _BYTES_FOR_A_LOGIT)


class _Synchronizer:
    """Keeps the ranks in step. If each forward pass gathers weights, all ranks must make equally many passes."""

    def __init__(
        self, world: World, forward: Forward, in_step: bool, is_cancelled: Callable[[], bool], decoding: Decoding
    ) -> None:
        self._world, self._forward, self._in_step, self._is_cancelled = world, forward, in_step, is_cancelled
        self._decoding, self._any_encodes = decoding, False
        self._passes = 0
        self.cancelled = False
        """Whether any rank has cancelled. It changes only at a sync, so a replica's ranks stop after the same batch."""

    def forward(self, fn: Callable[[Any], Tensor], encodes: bool = False) -> Tensor:
        """`encodes` says that `fn` runs an encoder or a vision tower first."""
        self._passes += 1
        watchdog.beat()
        if self._in_step or self._passes % _PASSES_BETWEEN_SYNCS == 0:
            self._sync(True, encodes)
        return self._forward(fn if encodes or not self._in_step else partial(self._after_the_encoder, fn))

    def wait_for_the_others(self) -> None:
        while self._sync(False, False):
            watchdog.beat()
            if self._in_step:
                self._forward(partial(self._after_the_encoder, self._idle_pass))

    def _after_the_encoder(self, fn: Callable[[Any], Tensor], model: Any) -> Tensor:
        """Runs the encoder or the tower on a blank if another rank runs it in this pass, and then calls `fn`."""
        device, processor = self._world.device, self._decoding.processor
        if self._any_encodes and processor:
            image_features(model, {name: tensor.to(device) for name, tensor in processor.inputs([]).items()})
        elif self._any_encodes:
            self._decoding.batch_of([[0]], device).encode(model)
        return fn(model)

    def _idle_pass(self, model: Any) -> Tensor:
        batch = replace(self._decoding, prefixes=None).batch_of([[0]], self._world.device)
        if batch.encodes:
            batch.skip_encoder(model)
        logits: Tensor = batch.next_logits(model)
        return logits

    def _sync(self, is_busy: bool, encodes: bool) -> bool:
        """Synchronises the ranks, and returns whether any of them is still generating."""
        any_busy, any_cancelled, any_encodes = self._world.max([is_busy, self._is_cancelled(), encodes])
        self.cancelled, self._any_encodes = bool(any_cancelled), bool(any_encodes)
        return bool(any_busy)


def _free_memory(world: World) -> float:
    if world.device.type == "cpu":
        return float(psutil.virtual_memory().available / world.local_size)
    cached = torch.cuda.memory_reserved(world.device) - torch.cuda.memory_allocated(world.device)
    return torch.cuda.mem_get_info(world.device)[0] + cached
