"""Checkpoints that belong to no engine. docs/checkpoints.md has the format."""
