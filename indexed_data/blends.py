"""Samples drawn from several corpora in fixed shares."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from indexed_data.blend_order import BlendOrder
from indexed_data.errors import DataError
from indexed_data.samples import SampleDataset, build_train_valid_test_datasets
from indexed_data.splits import SPLIT_NAMES, Rounding, added_in_order


class Blend(ABC):
    """Samples that each come from one of several members."""

    def __getitem__(self, item: int) -> dict[str, np.ndarray]:
        member, own_item = self._locate(item)
        return member[own_item]

    def pieces(self, item: int) -> list[np.ndarray]:
        member, own_item = self._locate(item)
        return member.pieces(own_item)

    def origin(self, item: int) -> dict[str, Any]:
        member, own_item = self._locate(item)
        return member.origin(own_item)

    @abstractmethod
    def _locate(self, item: int) -> tuple[Any, int]:
        """Return the member that supplies a sample, and the sample's number there."""


class BlendedDataset(Blend):
    """`size` samples of `members`, interleaved so that every stretch holds each in its share. Members wrap round."""

    def __init__(
        self, members: Sequence[Any], shares: Sequence[float], size: int, cache_dir: Path | None = None
    ) -> None:
        """A member is a `SampleDataset`, or has the same methods."""
        for member, share in zip(members, shares, strict=True):
            if not share > 0:  # the rule would give it a sample now and then, on a tie
                raise ValueError(f"{member.dataset.prefix} has the share {share}; leave it out of the blend.")
            if not len(member):
                raise DataError(
                    f"{member.dataset.prefix} has too few tokens for one sample. Add data, or leave it out."
                )
        self.members = members
        # Normalised once more, as the other tools do: the last bit of a share decides ties.
        self.order = BlendOrder((np.array(shares, np.float64) / np.sum(shares)).tolist(), size, cache_dir)
        self._arguments = (members, shares, size, cache_dir)

    def __len__(self) -> int:
        return len(self.order)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self._arguments

    def _locate(self, item: int) -> tuple[SampleDataset, int]:
        corpus, taken = self.order[item]
        member = self.members[corpus]
        return member, taken % len(member)


def shares_of(weights: Sequence[float], rounding: Rounding = "flagai") -> list[float]:
    # Sum as the chosen tool does, because the rounding affects the order of the blend.
    total = float(np.sum(weights)) if rounding == "megatron" else added_in_order(weights)
    if not 0 < total < math.inf or min(weights) < 0:
        raise DataError(f"The weights {list(weights)} are not valid. Give numbers of 0 or more, not all of them 0.")
    return [weight / total for weight in weights]


def member_samples(samples: int, share: float, rounding: Rounding = "flagai") -> int:
    """How many samples a corpus is laid out for, in a blend of `samples`: its share and a margin."""
    return math.ceil((math.ceil(samples * share) if rounding == "megatron" else samples * share) * 1.005)


def build_weighted_datasets(
    weighted: Sequence[Any],
    split: str,
    samples: Sequence[int],
    seq_len: int,
    seed: int,
    *,
    train_max_samples: int | None = None,
    rounding: Rounding = "flagai",
    cache_dir: Path | None = None,
) -> tuple[BlendedDataset | None, BlendedDataset | None, BlendedDataset | None]:
    """Return the train, validation and test samples of a weighted blend of indexed datasets.

    `weighted` is `[weight, prefix, weight, prefix, ...]`. Each dataset is split and sampled as in
    `build_train_valid_test_datasets`, which describes the other arguments, and the parts are interleaved by weight. A
    blend is as long as its members together, unless `train_max_samples` sets the length of the training blend. A split
    with no documents is None.
    """
    try:
        pairs = [(float(weight), prefix) for weight, prefix in zip(weighted[::2], weighted[1::2], strict=True)]
    except (ValueError, TypeError):
        raise DataError(f"{weighted!r} is not a list such as [2, 'data/web', 1, 'data/code'].") from None
    weights = [weight for weight, _ in pairs]
    used = [(share, prefix) for share, (_, prefix) in zip(shares_of(weights, rounding), pairs, strict=True) if share]
    parts = [
        build_train_valid_test_datasets(
            prefix,
            split,
            [member_samples(count, share, rounding) for count in samples],
            seq_len,
            seed,
            rounding=rounding,
            cache_dir=cache_dir,
        )
        for share, prefix in used
    ]

    def blend(part: int, size: int | None = None) -> BlendedDataset | None:
        members = [member for own in parts if (member := own[part]) is not None]
        if not members:
            return None
        for (_, prefix), own in zip(used, parts, strict=True):
            if own[part] is None:
                raise DataError(
                    f"The {SPLIT_NAMES[part]} split of {prefix} got no documents. Give it a larger share, or add data."
                )
        size = sum(map(len, members)) if size is None else size
        return BlendedDataset(members, [share for share, _ in used], size, cache_dir)

    return blend(0, train_max_samples), blend(1), blend(2)
