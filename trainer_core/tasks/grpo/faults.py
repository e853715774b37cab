"""Names the rows on which a user's code has failed."""

from collections.abc import Sequence
from typing import Any

from trainer_core import api


def fault_on(rows: Sequence[tuple[int, Any]], turn: api.Turn, message: str) -> api.RunError:
    """`rows` has each row's number and prompt."""
    places = "; ".join(prompt.place for _, prompt in rows[:8]) + ("; and more" if len(rows) > 8 else "")
    when = f"in step {turn.step}" if turn.split == "train" else f"of the {turn.split} split"
    which = f"row {rows[0][0]}" if len(rows) == 1 else f"{len(rows)} rows"
    return api.RunError(api.printable(api.text_without_secrets(f"on {which} {when} ({places}), {message}")))
