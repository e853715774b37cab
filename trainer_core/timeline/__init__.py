"""What is a function of the step: the rows, the learning rate and the counters."""
