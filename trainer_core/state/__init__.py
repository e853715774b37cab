"""Weights and optimizer state as named slices, and the one way that they get into an engine."""
