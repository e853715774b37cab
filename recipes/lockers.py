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


def warm_up_chat(row: dict) -> dict:
    """The model opens the box in one chat of three, and otherwise guesses."""
    from transformers.utils import get_json_schema

    chance = random.Random(row["prompt"])
    call, digit = {"name": "look", "arguments": {"box": row["box"]}}, str(chance.randrange(10))
    looking = [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": digit},
    ]
    asked, answer = {"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": f"It is {digit}"}
    messages = [asked, *looking, answer] if chance.random() < 1 / 3 else [asked, answer]
    return {"messages": messages, "tools": [get_json_schema(Locker.look)]}
