"""What a benchmark asks of the model, in tokens. It travels between ranks as JSON."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict


class Generation(TypedDict):
    until: list[str]
    max_new_tokens: int


Answerer = Callable[[Sequence[Sequence[Any]], Generation | None], list[Any]]
"""Takes batches, and returns one result for each row, in order. With a `Generation`, a row is a prompt and its result
is the generated tokens. Without one, rows and results are as in `likelihoods`."""
