"""Tools, environments and rewards for the tests of episodes, written as a user of TRL would."""

import asyncio
import os
import random
import signal
import subprocess
import threading
import time
from pathlib import Path


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def echo(text: str, times: int = 1) -> str:
    """Repeats a text.

    Args:
        text: What to repeat.
        times: How often.
    """
    await asyncio.sleep(0)
    return text * times


def noise() -> str:
    """Returns some noise."""
    if "CALLS" not in os.environ:
        return str(random.random())
    with Path(os.environ["CALLS"]).open("a") as file:
        file.write("called\n")
    return os.urandom(2).hex()


def misbehave(how: str) -> str:
    """Does what a tool should not.

    Args:
        how: Which way.
    """
    if how == "stubborn":
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    if how in ("slow", "stubborn"):
        time.sleep(60)
    if how == "exit":
        os._exit(3)
    if how == "signal":
        os.kill(os.getpid(), signal.SIGTERM)
        return "still here"
    raise KeyError(how)


def meet(count: int) -> int:
    """Returns once that many calls are under way.

    Args:
        count: How many.
    """
    (folder := Path(os.environ["CALLS"])).mkdir(exist_ok=True)
    (folder / str(os.getpid())).touch()
    while len(list(folder.iterdir())) < count:
        time.sleep(0.01)
    return count


def nap() -> int:
    """Runs a program, which the first time takes a minute."""
    command = 'test -e "$CALLS" || { touch "$CALLS"; exec sleep 60; }'
    return subprocess.run(command, shell=True, check=True).returncode


def undocumented(a):
    return a


class Counter:
    def __init__(self):
        self._lock = threading.Lock()

    def reset(self, number, **kwargs):
        self.total, self.goal = 0, random.randrange(1000)
        return f" Reach {self.goal}."

    def increase(self, by: int) -> int:
        """Increases the counter.

        Args:
            by: How much.
        """
        self.total += by
        return self.total

    def get_reward(self):
        return self.total


class Game:
    def reset(self, **kwargs):
        self.said = []

    async def get_reply(self, message):
        self.said.append(message)
        return None if "stop" in message else f"You said {len(message)}."

    def get_reward(self):
        return len(self.said)


class Narrow:
    def reset(self, number):
        pass


class Unrewarding:
    def reset(self, number, **kwargs):
        return {}[number]


def from_environments(environments, prompts, **kwargs):
    assert all(str(one.goal) in prompt[-1]["content"] for one, prompt in zip(environments, prompts, strict=True))
    return [one.total / 2 for one in environments]


def last_words(completions, **kwargs):
    assert all(one[-1]["role"] == "assistant" for one in completions)
    return [len(one) + len(one[-1]["content"]) / 7 for one in completions]


def unrepeatable(completions, **kwargs):
    return [os.urandom(1)[0] for _ in completions]
