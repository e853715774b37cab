"""Prompts in a text template. They record which parts are the template's, because truncation must keep those."""

from collections.abc import Callable, Sequence
from typing import Self

from trainer_core.model.prompt_format import BARE, PLACEHOLDER

ALPACA = "### Instruction:\n{prompt}\n\n### Response:\n"


class Framed(str):
    """A prompt string that records which of its parts come from a text template.

    When the prompt is too long, only the row's own text is truncated. To build one, pass a list that alternates between
    template text and row text, and that starts and ends with template text, which may be empty.
    """

    parts: list[str]
    """The template's text and the row's text, alternating. The first and the last part are the template's."""
    template: str
    """The template that the prompt was made from, with its placeholders."""

    def __new__(cls, parts: Sequence[str], template: str = BARE) -> Self:
        made = super().__new__(cls, "".join(parts))
        made.parts, made.template = list(parts), template
        return made


def parts_of(prompt: str) -> list[str]:
    return list(prompt.parts) if isinstance(prompt, Framed) else ["", prompt, ""]


def unframed(prompt: str) -> str:
    """Returns the row's own text, without the template's."""
    return "\n\n".join(filter(None, parts_of(prompt)[1::2]))


def template_of(prompt: str) -> str:
    return prompt.template if isinstance(prompt, Framed) else BARE


def filled(template: str, value_of: Callable[[str], str]) -> Framed:
    parts = PLACEHOLDER.split(template)
    parts[1::2] = map(value_of, parts[1::2])
    return Framed(parts, template)


def with_headings(instruction: str, given: str) -> Framed:
    before, after = ALPACA.split(BARE)
    middle = [instruction, "\n\n### Input:\n", given] if given else [instruction]
    return Framed([before, *middle, after], ALPACA)


def after(earlier: str, prompt: str) -> str:
    """Returns a system message or an earlier turn, then a blank line, and then the prompt."""
    if not earlier:
        return prompt
    first, second = parts_of(earlier), parts_of(prompt)
    return Framed([*first[:-1], f"{first[-1]}\n\n{second[0]}", *second[1:]], template_of(prompt))


def followed_by(prompt: str, answer: str) -> Framed:
    return Framed([*parts_of(prompt), answer, ""], template_of(prompt))
