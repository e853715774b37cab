"""Starting ranks, joining them into one world, and ending them."""
