"""Kernels that are faster or use less memory. None changes a loss by more than rounding."""
