"""What a recipe leaves open, and a run keeps once it has started. Needs no torch."""

from trainer_core.checkpoints.manifest import Manifest
from trainer_core.models.location import pinned
from trainer_core.recipe.schema import Recipe

_NEWEST_ROW_VERSION = 2


def inherited(recipe: Recipe, manifest: Manifest | None, branching: bool = False) -> Recipe:
    data, train = recipe.data, recipe.train
    own = None if branching else manifest
    if data.row_version is None:
        data = data.model_copy(
            update={"row_version": own.recipe["data"]["row_version"] if own else _NEWEST_ROW_VERSION}
        )
    if own and train.precision == "auto":
        train = train.model_copy(update={"precision": own.layout["precision"]})
    return recipe.model_copy(update={"data": data, "train": train})


def with_commits(recipe: Recipe, manifest: Manifest | None) -> Recipe:
    """This may ask the hub."""
    known = manifest.environment.get("commits", {}) if manifest else None
    return recipe.model_copy(update={"model": pinned(recipe.model, known)})
