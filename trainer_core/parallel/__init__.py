"""The ranks of a job, and sums over them."""
