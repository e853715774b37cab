"""What decides a row's tokens."""

from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["single", "rated", "prompt", "pair", "encoder-decoder pair"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that decides a row's tokens, besides the tokenizer."""

    kind: Kind
    seq_len: int
    max_prompt_len: int | None
    max_answer_len: int | None
    too_long: str
    prompt_template: str | None
    fields: dict[str, str]
    among_others: bool = False
    row_version = 4
    template_args: dict[str, Any] = field(default_factory=dict)
    unscored_end: int | None = None
    """A token that a pair's sides must not end with, since whoever loads the model takes it for padding."""
    scores_last_token: bool = False
    """A pair's sides then end where the chat template ends them, as they will for whoever loads the model."""
    row_check: str | None = None
    """Of prompts: `module:function`, which is given a row's columns and returns why the task cannot use it, or None."""
    row_check_version: str = ""
    """Changes whenever that function's verdicts may."""
