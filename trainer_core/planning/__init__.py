"""`trainer plan`: the memory that a run will need."""
