"""FlagAI's two dataset builders, under its names for their arguments."""

from collections.abc import Sequence
from typing import Any

from indexed_data import build_train_valid_test_datasets, build_weighted_datasets
from trainer_core.errors import UserError
from trainer_core.flagai.ranks import plain_errors


@plain_errors()
def _build_train_valid_test_datasets(
    data_prefix: str,
    data_impl: str,
    splits_string: str,
    train_valid_test_num_samples: Sequence[int],
    seq_length: int,
    seed: int,
    skip_warmup: bool = True,
) -> tuple[Any, Any, Any]:
    """Build the three splits of one dataset. `skip_warmup` is ignored: in FlagAI it only controls read-ahead."""
    _check_format(data_impl)
    return build_train_valid_test_datasets(data_prefix, splits_string, train_valid_test_num_samples, seq_length, seed)


@plain_errors()
def _build_train_valid_test_weighted_datasets(
    data_prefix: Sequence[Any],
    data_impl: str,
    splits_string: str,
    train_valid_test_num_samples: Sequence[int],
    seq_length: int,
    seed: int,
    skip_warmup: bool = True,
    train_max_num_samples: int | None = None,
) -> tuple[Any, Any, Any]:
    """Build the three splits of a blend. `data_prefix` is `[weight, prefix, weight, prefix, ...]`."""
    _check_format(data_impl)
    counts, most = train_valid_test_num_samples, train_max_num_samples
    return build_weighted_datasets(data_prefix, splits_string, counts, seq_length, seed, train_max_samples=most)


def _check_format(data_impl: str) -> None:
    if data_impl not in ("mmap", "infer"):
        raise UserError(f"data_impl {data_impl} is not supported; use mmap, with files from `trainer index` if need be")
