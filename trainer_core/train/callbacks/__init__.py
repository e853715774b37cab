"""What every run does around its steps. `train/rank.py` lists these callbacks in their order."""
