"""The run folder: its history, records, checkpoints and migrations."""
