"""Writes the pairs of recipes/t5_reward.yaml: python scripts/reading_pairs.py > recipes/data/reading_pairs.jsonl

A prompt says what two people have, and asks about one of them. An answer names a thing, and gets a grade by rule: 2 for
that person's, 1 for the other person's, 0 for one that the prompt lacks. `p_chosen` is sigmoid(1.5 * the grades' gap).
Names, things and wordings are drawn alike for every grade, so an answer alone tells nothing.
"""

import json
import math
import random
from collections.abc import Iterator
from typing import Any

PAIRS, SEED = 2000, 0
NAMES = "Anna Ben Clara David Emma Frank Grace Henry Julia Kevin Laura Mark Nina Oscar Paul Rose Sam Tom"
THINGS = (
    "bag ball basket bell bike boat book bottle box camera chair clock coat cup desk drum guitar hat key knife lamp "
    "map mirror pen phone piano radio ring rope shirt table ticket toy truck watch"
)
VERBS = (("bought", "buy"), ("found", "find"), ("lost", "lose"), ("sold", "sell"), ("took", "take"))
WORDINGS = ("a {}", "the {}", "just a {}", "it was a {}")
GRADES = ((2, 1), (2, 0), (1, 0))


def pairs() -> Iterator[dict[str, Any]]:
    """No two tell of the same two people with the same two things, so any split holds out its prompts."""
    names, things = NAMES.split(), THINGS.split()
    draw, told = random.Random(SEED), set()
    while len(told) < PAIRS:
        (asked, other), (past, verb), by_grade = draw.sample(names, 2), draw.choice(VERBS), draw.sample(things, 3)
        if (story := frozenset((asked, other, *by_grade[1:]))) in told:
            continue
        told.add(story)
        facts = draw.sample([f"{asked} {past} a {by_grade[2]}.", f"{other} {past} a {by_grade[1]}."], 2)
        better, worse = draw.choice(GRADES)
        yield {
            "prompt": f"question: What did {asked} {verb}? context: {' '.join(facts)}",
            "chosen": draw.choice(WORDINGS).format(by_grade[better]),
            "rejected": draw.choice(WORDINGS).format(by_grade[worse]),
            "p_chosen": round(1 / (1 + math.exp(-1.5 * (better - worse))), 2),
        }


if __name__ == "__main__":
    for pair in pairs():
        print(json.dumps(pair))
