"""Other trainers' settings as recipes. Nothing here imports torch."""
