"""The built-in backends. Each is a plugin that uses `trainer_core.api` and its own engine, and nothing else."""
