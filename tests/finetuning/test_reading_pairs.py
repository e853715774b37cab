"""The pairs that the T5 reward recipe ships with."""

import json
import re
import runpy

from tests.harness.runs import ROOT

ROWS = [json.loads(line) for line in (ROOT / "recipes/data/reading_pairs.jsonl").read_text().splitlines()]


def test_they_are_what_the_script_writes():
    assert list(runpy.run_path(str(ROOT / "scripts/reading_pairs.py"))["pairs"]()) == ROWS


def test_labels_follow_from_the_text_and_no_prompt_repeats():
    for row in ROWS:
        asked, facts = re.search(r"did (\w+)", row["prompt"])[1], re.findall(r"(\w+) \w+ a (\w+)\.", row["prompt"])
        grades = {thing: 1 + (name == asked) for name, thing in facts}
        chosen, rejected = (grades.get(row[side].split()[-1], 0) for side in ("chosen", "rejected"))
        assert row["p_chosen"] == {1: 0.82, 2: 0.95}[chosen - rejected]
    assert len({row["prompt"] for row in ROWS}) == len(ROWS)
