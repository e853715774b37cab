"""The top-level jobs, such as training, evaluating and scoring pairs. Each is checked, and then launched."""
