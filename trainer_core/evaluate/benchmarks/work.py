"""What a benchmark asks of the model, in tokens. It travels between ranks as JSON."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict


class Generation(TypedDict):
    until: list[str]
    max_new_tokens: int


Answerer = Callable[[Sequence[Sequence[Any]], Generation | None], list[Any]]
"""Given batches, a result for each of their rows in turn. With `Generation` a row is a prompt, and its result the
tokens that follow. Without, they are those of `likelihoods`."""
