"""Writing datasets: from raw files (`indexer`) and from other datasets (`merge`)."""
