"""One rank's training loop."""
