"""Ollama's Modelfile. Its templates are Go's, so ours is put together from what the Jinja one renders."""

import json
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateError

from trainer_core.models.prompt_format import PromptFormat
from trainer_core.storage.gguf.vocabulary import starts_with_bos

_ROLES = {"s": "system", "u": "user", "a": "assistant"}


def modelfile(weights: str, tokenizer: Any, trained: PromptFormat, notice: Callable[[str], None]) -> str:
    template: str | None = "{{ .Prompt }}"
    if not trained.is_chat:
        template = _text_template(trained.served_parts(tokenizer))
    elif jinja := trained.as_jinja(tokenizer):
        template = _chat_template(tokenizer, jinja)
    if template is None:
        notice(
            "the Modelfile has no TEMPLATE, since this chat template is more than fixed text between turns; write one"
        )
        return f"FROM ./{weights}\n"
    return f'FROM ./{weights}\nTEMPLATE """{template}"""\n'


def _quoted(text: str) -> str:
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


def _text_template(parts: list[str]) -> str:
    """Of the last message alone, since the model has seen no others."""
    system = "{{ if .System }}{{ .System }}" + _quoted("\n\n") + "{{ end }}"
    last = "{{ range $i, $_ := .Messages }}{{ if eq (len (slice $.Messages $i)) 1 }}"
    return system + last + "{{ .Content }}".join(map(_quoted, parts)) + "{{ end }}{{ end }}"


def _between_turns(tokenizer: Any, jinja: str, roles: str) -> list[str]:
    messages = [{"role": _ROLES[role], "content": "@turn@"} for role in roles]
    try:
        text = tokenizer.apply_chat_template(messages, chat_template=jinja, tokenize=False, add_generation_prompt=True)
    except TemplateError:
        return []
    # Ollama adds this token itself.
    if starts_with_bos(tokenizer, jinja):
        text = text.removeprefix(tokenizer.bos_token)
    return str(text).split("@turn@")


def _chat_template(tokenizer: Any, jinja: str) -> str | None:
    plain, led = _between_turns(tokenizer, jinja, "uau"), _between_turns(tokenizer, jinja, "su")
    if len(plain) != 4 or len(led) != 3:
        return None
    start, answer, question, end = plain
    longer = [*led[:2], answer, question, answer, question, end]
    if _between_turns(tokenizer, jinja, "u") != [start, end] or _between_turns(tokenizer, jinja, "suauau") != longer:
        return None
    start, answer, question, end, before, after = map(_quoted, (*plain, *led[:2]))
    return "".join(
        [
            *("{{ if .System }}", before, "{{ .System }}", after, "{{ else }}", start, "{{ end }}"),
            '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}',
            *('{{ else if eq .Role "assistant" }}', answer, "{{ .Content }}", question, "{{ end }}{{ end }}", end),
        ]
    )
