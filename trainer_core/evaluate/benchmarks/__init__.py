"""Benchmarks through lm-eval. It makes the requests and the scores, and our ranks answer."""
