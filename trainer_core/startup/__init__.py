"""Turns a recipe, and perhaps a checkpoint, into a loaded engine. The same code runs without weights as a check."""
