"""What a run keeps on disk: its folder, its records and its checkpoints."""
