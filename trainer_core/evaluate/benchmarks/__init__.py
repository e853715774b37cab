"""Benchmarks through lm-eval, which builds the requests and computes the scores. The training ranks run the model."""
