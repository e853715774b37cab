"""The validation scores of a classifier, from torchmetrics."""

import warnings

import torch
from torch import Tensor
from torchmetrics import functional

from trainer_core.tasks.classify.labels import Labels


def scores_of(labels: Labels, predicted: Tensor, targets: Tensor) -> dict[str, float]:
    """`predicted` has the classes, the zeros and ones, or the numbers."""
    with warnings.catch_warnings(action="ignore"):  # about a correlation with constant values, which is NaN
        return {name: score.item() for name, score in _scores(labels, predicted, targets).items()}


def _scores(labels: Labels, predicted: Tensor, targets: Tensor) -> dict[str, Tensor]:
    if labels.problem == "regression":
        return {
            "mae": functional.mean_absolute_error(predicted, targets),
            "pearson": functional.pearson_corrcoef(predicted, targets),
            "spearman": functional.spearman_corrcoef(predicted, targets),
        }
    count, pair = len(labels.names), (predicted.long(), targets.long())
    if labels.problem == "multi_label":
        return {
            "accuracy": functional.classification.multilabel_exact_match(*pair, count),
            "micro_f1": functional.classification.multilabel_f1_score(*pair, count, average="micro"),
            "macro_f1": functional.classification.multilabel_f1_score(*pair, count, average="macro"),
        }
    # Numbered anew, since torchmetrics builds a square table of all classes. It leaves out absent ones anyway.
    present, (predicted, targets) = torch.stack(pair).unique(return_inverse=True)
    count = max(len(present), 2)
    return {
        "accuracy": functional.classification.multiclass_accuracy(predicted, targets, count, average="micro"),
        "macro_f1": functional.classification.multiclass_f1_score(predicted, targets, count, average="macro"),
    }
