"""From a recipe, and perhaps a checkpoint, to all that the loop needs."""
