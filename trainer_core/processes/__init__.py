"""Starts the ranks, lets them talk to each other, and ends them."""
