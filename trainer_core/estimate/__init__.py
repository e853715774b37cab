"""Memory estimates, made without loading any weights."""
