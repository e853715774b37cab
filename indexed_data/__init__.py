"""Tokenised corpora in Megatron's `.bin`/`.idx` format, and the training samples drawn from them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from indexed_data.blends import build_weighted_datasets
    from indexed_data.dataset import IndexedDataset
    from indexed_data.errors import DataError
    from indexed_data.samples import build_train_valid_test_datasets

__all__ = ["DataError", "IndexedDataset", "build_train_valid_test_datasets", "build_weighted_datasets"]

# Loaded on first use, so that checking a recipe does not wait for numpy.
_MODULES = {
    "DataError": "errors",
    "IndexedDataset": "dataset",
    "build_train_valid_test_datasets": "samples",
    "build_weighted_datasets": "blends",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
