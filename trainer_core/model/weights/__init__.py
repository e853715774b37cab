"""Weights and optimizer state as named slices, where they are read from, and how they get into an engine."""
