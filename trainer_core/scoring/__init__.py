"""`trainer eval`: what a checkpoint scores outside its run."""
