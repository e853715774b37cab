"""Writes Ollama's Modelfile. Ollama uses Go templates, so one is built from what the Jinja template renders."""

import json
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateError

from trainer_core.export.gguf.vocabulary import starts_with_bos
from trainer_core.model.prompt_format import PromptFormat

_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_SYSTEM = '{{ if .System }}{{ .System }}{{ "\\n\\n" }}{{ end }}'


def modelfile(
    weights: str, tokenizer: Any, trained: PromptFormat, notice: Callable[[str], None], opening: str = ""
) -> str:
    """`opening` is text to put before every prompt."""
    template: str | None = "{{ .Prompt }}"
    if not trained.is_chat:
        template = _SYSTEM + _last_message(trained.served_parts(tokenizer))
    elif jinja := trained.as_jinja(tokenizer):
        template = _chat_template(tokenizer, jinja)
        if template is None and len(alone := _between_turns(tokenizer, jinja, "u")) > 1:
            notice("this chat template is more than fixed text between turns, so the Modelfile keeps no earlier turns")
            template = _quoted(alone[0]) + _SYSTEM + _last_message(["", *alone[1:]])
    if template is None:
        notice("the Modelfile has no TEMPLATE, since this chat template changes or refuses a user's message; write one")
        return f"FROM ./{weights}\n"
    return f'FROM ./{weights}\nTEMPLATE """{opening and _quoted(opening)}{template}"""\n'


def _quoted(text: str) -> str:
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


def _last_message(parts: list[str]) -> str:
    """Returns a Go template that puts the last message between `parts`, and leaves out earlier turns."""
    last = "{{ range $i, $_ := .Messages }}{{ if eq (len (slice $.Messages $i)) 1 }}"
    return last + "{{ .Content }}".join(map(_quoted, parts)) + "{{ end }}{{ end }}"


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
    if len(plain) != 4:
        return None
    start, answer, question, end = plain
    rest = [answer, question, answer, question, end]
    if [_between_turns(tokenizer, jinja, roles) for roles in ("u", "uauau")] != [[start, end], [start, *rest]]:
        return None
    opening = _quoted(start) + _SYSTEM  # where the template has no fixed place for a system message
    if len(led) == 3 and _between_turns(tokenizer, jinja, "suauau") == [*led[:2], *rest]:
        with_system = _quoted(led[0]) + "{{ .System }}" + _quoted(led[1])
        opening = "{{ if .System }}" + with_system + "{{ else }}" + _quoted(start) + "{{ end }}"
    answer, question, end = map(_quoted, (answer, question, end))
    return "".join(
        [
            *(opening, '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}'),
            *('{{ else if eq .Role "assistant" }}', answer, "{{ .Content }}", question, "{{ end }}{{ end }}", end),
        ]
    )
