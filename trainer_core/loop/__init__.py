"""One rank's life: steps, evaluation, saving, and the finished model."""
