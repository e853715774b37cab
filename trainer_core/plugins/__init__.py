"""The base classes and hooks of plugins, and the registry that finds them. Importing these needs no torch."""
