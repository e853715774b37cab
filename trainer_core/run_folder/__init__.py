"""The folder that holds a run."""
