"""FlagAI's API on this training loop, so that its scripts change only their imports. See docs/guides/flagai.md."""

from trainer_core.flagai.args import EnvArgs
from trainer_core.flagai.datasets import _build_train_valid_test_datasets, _build_train_valid_test_weighted_datasets
from trainer_core.flagai.trainer import EnvTrainer

__all__ = ["EnvArgs", "EnvTrainer", "_build_train_valid_test_datasets", "_build_train_valid_test_weighted_datasets"]
