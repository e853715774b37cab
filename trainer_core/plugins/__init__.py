"""What a plugin implements, how it is found, and the hooks that it is called by. Importing these needs no torch."""
