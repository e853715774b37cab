"""Validation losses, generated answers and benchmarks."""
