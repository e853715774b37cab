"""One rank of a large job, played on torch's fake process group."""
