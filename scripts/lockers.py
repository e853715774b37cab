"""Writes the prompts of recipes/agent.yaml: python scripts/lockers.py > recipes/data/lockers.jsonl"""

import json
import random

chance = random.Random(0)
for number in chance.sample(range(1000, 10000), 1200):
    box = chance.choice("ABCD")
    print(json.dumps({"prompt": f"Locker {number}, box {box}?", "box": box}))
