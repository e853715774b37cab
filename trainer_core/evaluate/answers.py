"""Has the ranks answer a split's questions between them."""

from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from trainer_core.errors import RunError
from trainer_core.evaluate.loss import evaluating
from trainer_core.evaluate.questions import Quiz
from trainer_core.generate.decoding import Decoder
from trainer_core.launch import watchdog
from trainer_core.parallel.world import World
from trainer_core.plugins.backend import Engine


def answer(quiz: Quiz, engine: Engine, model: nn.Module, world: World) -> list[dict[str, Any]]:
    """Every rank gets all the answers, in the questions' order."""

    def on_any_rank(is_writing: bool) -> bool:
        watchdog.beat()
        return bool(world.max([is_writing])[0])

    decoder = Decoder(
        run=engine.evaluate,
        device=world.device,
        stops=quiz.stops,
        max_new_tokens=quiz.options.max_new_tokens,
        on_any_rank=on_any_rank,
        vocabulary=quiz.vocabulary,
    )
    own = []
    firsts = range(0, len(quiz.batches), world.data_size)
    for first in tqdm(firsts, "answering", unit=" batches", leave=False, disable=True if world.rank else None):
        place = first + world.data_rank
        numbers = quiz.batches[place] if place < len(quiz.batches) else []
        try:
            with evaluating(model):
                written = decoder.answers([quiz.questions[number].prompt for number in numbers])
        except torch.OutOfMemoryError:
            raise RunError("out of memory while writing answers; lower eval.generate.batch_size") from None
        if not world.rank % world.ranks_per_replica:
            own += [[number, quiz.graded(number, ids)] for number, ids in zip(numbers, written, strict=True)]
    found = dict(pair for pairs in world.gather(own) for pair in pairs)
    return [found[number] for number in range(len(quiz.questions))]
