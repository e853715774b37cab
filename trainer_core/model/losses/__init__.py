"""The losses that tasks share."""
