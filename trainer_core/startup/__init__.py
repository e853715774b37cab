"""From a recipe, and perhaps a checkpoint, to a loaded engine; and the same without weights, as a check or a plan."""
