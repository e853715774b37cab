"""The launches in which batch norm would give another model than it does on one rank."""

from collections.abc import Collection, Iterator, Sequence

from torch import nn

from trainer_core.errors import Problem
from trainer_core.recipe.phases import in_phase
from trainer_core.recipe.schema import Recipe


def batch_norms(model: nn.Module, unused: Collection[str]) -> list[str]:
    """Returns the names of the batch norms that compute batch statistics, outside the `unused` modules."""
    found = (name for name, one in model.named_modules() if _takes_statistics(one))
    return [name for name in found if not name.startswith(tuple(f"{module}." for module in unused))]


def _takes_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and (module.training or module.running_mean is None)


def batch_norm_problems(names: Sequence[str], recipe: Recipe, replicas: int) -> Iterator[Problem]:
    if not names:
        return
    if recipe.model.recompute_every:
        message = f"the batch norm {names[0]} would add each batch to its statistics twice; turn it off"
        yield Problem(message, recipe.model.recompute_key)
    for number in range(len(recipe.phases) + 1):
        train = in_phase(recipe, number).train
        if replicas > 1 and train.rows_at_once < train.global_batch:
            yield Problem(
                f"the batch norm {names[0]} normalises the rows of one pass together, so several ranks train the same "
                f"model as one only if a step is one pass; set it to {train.global_batch}, of which each rank still "
                "takes only its share, or train on one rank",
                f"phases.{number - 1}.train.micro_batch" if number else "train.micro_batch",
            )
            return
