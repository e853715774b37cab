"""The recipe: its keys, how it is read, and how two of them differ."""
