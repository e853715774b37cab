"""The settings that determine a row's tokens."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that determines a row's tokens, apart from the row format and the tokenizer."""

    seq_len: int
    max_prompt_len: int | None
    max_answer_len: int | None
    too_long: str
    prompt_template: str | None
    fields: dict[str, str]
    among_others: bool = False
    template_args: dict[str, Any] = field(default_factory=dict)
