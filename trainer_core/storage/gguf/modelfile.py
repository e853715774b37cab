"""Ollama's Modelfile. Its templates are Go's, so ours is put together from what the Jinja one renders."""

import json
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateError

from trainer_core.storage.gguf.vocabulary import starts_with_bos

_ROLES = {"s": "system", "u": "user", "a": "assistant"}


def modelfile(weights: str, tokenizer: Any, notice: Callable[[str], None]) -> str:
    template = _chat_template(tokenizer) if tokenizer.chat_template else "{{ .Prompt }}"
    if template is None:
        notice(
            "the Modelfile has no TEMPLATE, since this chat template is more than fixed text between turns; write one"
        )
        return f"FROM ./{weights}\n"
    return f'FROM ./{weights}\nTEMPLATE """{template}"""\n'


def _between_turns(tokenizer: Any, roles: str) -> list[str]:
    messages = [{"role": _ROLES[role], "content": "@turn@"} for role in roles]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except TemplateError:
        return []
    # Ollama adds this token itself.
    return str(text.removeprefix(tokenizer.bos_token) if starts_with_bos(tokenizer) else text).split("@turn@")


def _chat_template(tokenizer: Any) -> str | None:
    plain, led = _between_turns(tokenizer, "uau"), _between_turns(tokenizer, "su")
    if len(plain) != 4 or len(led) != 3:
        return None
    start, answer, question, end = plain
    longer = [*led[:2], answer, question, answer, question, end]
    if _between_turns(tokenizer, "u") != [start, end] or _between_turns(tokenizer, "suauau") != longer:
        return None
    start, answer, question, end, before, after = (
        "{{ " + json.dumps(text, ensure_ascii=False) + " }}" for text in (*plain, *led[:2])
    )
    return "".join(
        [
            *("{{ if .System }}", before, "{{ .System }}", after, "{{ else }}", start, "{{ end }}"),
            '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}',
            *('{{ else if eq .Role "assistant" }}', answer, "{{ .Content }}", question, "{{ end }}{{ end }}", end),
        ]
    )
