"""The environment of agent.yaml, and the chats of agent_warm_up.yaml."""

import random

BOXES = "ABCD"


class Locker:
    def reset(self, box: str, **row: object) -> None:
        self._digits = {name: random.randrange(10) for name in BOXES}
        self.expected = str(self._digits[box])

    def look(self, box: str) -> int:
        """Opens a box.

        Args:
            box: Its letter.
        """
        return self._digits[box]


def correct(completions: list, environments: list[Locker], **columns: object) -> list[float]:
    pairs = zip(completions, environments, strict=True)
    return [float(messages[-1]["content"].endswith(f" {locker.expected}")) for messages, locker in pairs]


def careless_chat(row: dict) -> dict:
    """Shows how to call the tool and to report its result, but opens any box."""
    from transformers.utils import get_json_schema

    chance = random.Random(row["prompt"])
    call, digit = {"name": "look", "arguments": {"box": chance.choice(BOXES)}}, str(chance.randrange(10))
    messages = [
        {"role": "user", "content": row["prompt"]},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": digit},
        {"role": "assistant", "content": f"{row['box']}: {digit}"},
    ]
    return {"messages": messages, "tools": [get_json_schema(Locker.look)]}
