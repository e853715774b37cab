"""Checkpoints that any engine can load. docs/reference/formats.md describes the format."""
