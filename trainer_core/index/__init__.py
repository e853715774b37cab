"""`trainer index` into a folder of shards: on one machine, in a Slurm array or on Ray, with optional curation."""
