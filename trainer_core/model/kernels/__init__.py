"""Ways to do the same sums faster or in less memory. None changes a loss by more than rounding."""
