"""The one training loop, and what a step means."""
