"""The keys of the recipe's `data` section that are for tasks with separate examples."""

from trainer_core.recipe.options import Options


class ExampleKeys(Options):
    pack: bool = True
    """For tasks with separate examples. Pretraining rows are always full."""
