"""`by_odds` for oneDNN, one tile of the vocabulary at a time.

oneDNN allocates each result anew. Small tiles are still in the processor's cache when they are read, and fit the holes
that the previous ones have left in the heap.
"""

from functools import cache

import torch
from torch import Tensor

from trainer_core.model.kernels.chunk_scores import LARGEST_ODDS, MODEST_LOGIT, Squash
from trainer_core.model.kernels.cpu_products import contiguous, prefers_onednn

ROWS_AT_ONCE, _TOKENS_IN_A_TILE = 512, 2048
_LEAST_ROWS = 256  # fewer do not repay transposing the weight


def suits_tiles(hidden: Tensor, weight: Tensor) -> bool:
    if not hidden.is_cpu or hidden.dtype != torch.float32 or not prefers_onednn():
        return False
    is_exact = torch.are_deterministic_algorithms_enabled()  # such a run keeps its rounding
    return len(hidden) >= _LEAST_ROWS and len(weight) > _TOKENS_IN_A_TILE and not is_exact


class TiledHead:
    """An output layer with no bias and no cap."""

    def __init__(self, weight: Tensor, squash: Squash, rows: int) -> None:
        self._weight, self._squash, self._tiles = weight, squash, weight.split(_TOKENS_IN_A_TILE)
        # The transposes take the weight's memory again, so they are kept only if another chunk will need them.
        self._transposed = cache(_transposed) if rows > ROWS_AT_ONCE else _transposed

    def losses(
        self, rows: Tensor, labels: Tensor, shares: Tensor | None, for_rows: Tensor | None, for_weight: Tensor | None
    ) -> Tensor | None:
        """Returns each row's loss and adds to the gradients, or returns None if the exponentials overflow."""
        picked = self._squash.apply_((rows * self._weight[labels]).sum(1))
        is_modest = bool(picked.abs().max() <= MODEST_LOGIT)
        places = [self._labelled(labels, number) for number in range(len(self._tiles))]
        columns, wrong, kept = rows.T.contiguous(), torch.zeros_like(picked), []
        for tile, at_labels in zip(self._tiles, places, strict=True):
            logits = self._squash.apply_(tile @ columns)
            logits[at_labels] = -torch.inf
            odds = (logits if is_modest else logits.sub_(picked)).exp_()
            wrong += odds.sum(0)
            if for_rows is not None or for_weight is not None:
                kept.append(odds)
        if not wrong.max() < LARGEST_ODDS:
            return None
        right = picked.exp() if is_modest else torch.ones_like(picked)
        factors = ((1 if shares is None else shares) / (right + wrong))[:, None]
        scaled_rows, by_rows = rows * factors, torch.zeros_like(columns)
        for number, odds in enumerate(kept):
            odds[places[number]] = -wrong[places[number][1]]
            if for_rows is not None:
                by_rows.addmm_(self._transposed(self._tiles[number]), odds)
            if for_weight is not None:
                for_weight.narrow(0, number * _TOKENS_IN_A_TILE, len(odds)).addmm_(odds, scaled_rows)
        if for_rows is not None:
            for_rows += by_rows.T * factors
        return (wrong.double() / right).log1p()

    @staticmethod
    def _labelled(labels: Tensor, tile: int) -> tuple[Tensor, Tensor]:
        """Returns the tokens and the rows of the labels that fall in a tile."""
        [rows] = torch.where(labels // _TOKENS_IN_A_TILE == tile)
        return labels[rows] % _TOKENS_IN_A_TILE, rows


def _transposed(tile: Tensor) -> Tensor:
    return contiguous(tile.T)
