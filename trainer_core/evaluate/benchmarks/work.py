"""What a benchmark asks of the model, in tokens. It travels between ranks as JSON."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict


class Writing(TypedDict):
    until: list[str]
    max_new_tokens: int


Answerer = Callable[[Sequence[Sequence[Any]], Writing | None], list[Any]]
"""Given batches, a result for each of their rows in turn. With `Writing` a row is a prompt, and its result the tokens
that follow. Without, they are those of `likelihoods`."""
