"""Puts a tensor together from the slices that the ranks hold of it."""

from collections.abc import Iterable, Sequence

import torch

from trainer_core.errors import UserError, choose_from
from trainer_core.model.weights.slices import Slice, cut
from trainer_core.parallel.world import World


def gather_whole(name: str, names: Sequence[str], slices: Iterable[Slice], world: World) -> torch.Tensor:
    if name not in names:
        raise UserError(
            f"a plugin asks for the weight {name}, but no trainable weight has that name; {choose_from(name, names)}"
        )
    own = {repr(part.region): part for part in slices if part.name == name}
    everyones = world.gather({region: part.shape for region, part in own.items()})
    shape = tuple(next(shape for theirs in everyones for shape in theirs.values()))
    whole = torch.zeros(shape, device=world.device)
    for region, part in own.items():
        if not any(region in theirs for theirs in everyones[: world.rank]):  # ranks with the same region count once
            target = cut(whole, part.region)
            target.copy_(part.tensor.reshape(target.shape))
    if world.size > 1:
        torch.distributed.all_reduce(whole)
    return whole
