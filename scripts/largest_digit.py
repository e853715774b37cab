"""Writes the prompts of recipes/grpo.yaml: python scripts/largest_digit.py > recipes/data/largest_digit.jsonl"""

import json
import random
from itertools import combinations, permutations

# All orders of three digits stand together, so the last fifth of the rows has sets that the rest lacks.
sets = list(combinations(range(10), 3))
random.Random(0).shuffle(sets)
for digits in sets:
    for order in permutations(digits):
        print(json.dumps({"prompt": "The largest of {}, {} and {} is ".format(*order), "answer": str(max(digits))}))
