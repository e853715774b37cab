"""Extracts a text's final answer, and compares it with the expected one."""

import re

_FINAL_NUMBER = re.compile(r"####\s*(-?[\d.,]*\d)")
# What opens reasoning, and what the answer then follows: Qwen's and DeepSeek's, gpt-oss's, Gemma 4's and Mistral's.
_REASONING = {
    "<think>": "</think>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
    "<|channel>thought": "<channel|>",
    "[THINK]": "[/THINK]",
}
_ANSWER_OPENINGS = ("<answer>", "\\boxed{", "####")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\]]|\\q?quad|\\text\{|\}|and|or|\b[a-z]\s*=)*")


def past_reasoning(text: str, prompt: str = "") -> str | None:
    """Returns the text after the reasoning, or None if the reasoning never ends. The prompt may have opened it."""
    for opening, closing in _REASONING.items():
        _, closed, rest = text.rpartition(closing)
        if opening in rest or (not closed and _leaves_open(prompt, opening, closing)):
            return None
        if closed:
            return rest
    return text


def _leaves_open(prompt: str, opening: str, closing: str) -> bool:
    """Returns whether the prompt opens the reasoning. A tag that is mentioned within a sentence does not count."""
    before, opened, after = prompt.rpartition(opening)
    if not opened or closing in after:
        return False
    return not after.strip() or before.rstrip(" ").endswith(("\n", ">", "]", "Assistant:"))


def answer_part(text: str, prompt: str = "", stopped: bool = True) -> str | None:
    """Returns the part of a generated text that follows its reasoning, or the content of the last `<answer>` there.

    It returns None if the reasoning never ends, or if the text was truncated inside `<answer>`. Pass the `prompt`,
    which may have opened the reasoning or the answer, and whether generation `stopped` at a stop token.
    """
    part = past_reasoning(text, prompt)
    if part is None:
        return None
    if part == text:  # a prefilled turn may have begun the answer
        part = next((opening for opening in _ANSWER_OPENINGS if prompt.rstrip().endswith(opening)), "") + part
    _, opened, inside = part.rpartition("<answer>")
    inside, closed, _ = inside.partition("</answer>")
    if opened and not closed and not stopped:
        return None
    return inside


def boxed(text: str) -> str | None:
    """Returns the content of a text's last LaTeX box, None if there is none, or an empty string if it is not closed.

    Adjacent boxes are joined with commas, so that `\\boxed{5} or \\boxed{7}` equals neither 5 nor 7.
    """
    contents: list[str] = []
    end = 0
    while box := _BOX.search(text, end):
        if not _BETWEEN_BOXES.fullmatch(text, end, box.start()):
            contents = []
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                contents.append(text[box.end() : brace.start()].strip())
                end = brace.end()
                break
        else:
            return ""
    return ", ".join(dict.fromkeys(contents)) if contents else None


def is_exact_match(answer: str, expected: str, prompt: str = "", stopped: bool = True) -> bool:
    """Returns whether a generated answer matches the expected text, ignoring any reasoning.

    If the expected text marks a final answer, with `#### NUMBER` as in GSM8K or with a box, only that is compared.
    `prompt` and `stopped` are as in `answer_part`.
    """
    final = answer_part(expected, prompt)
    if final is None:  # it only mentions a tag
        return answer.strip() == expected.strip()
    given = answer_part(answer, prompt, stopped)
    if given is None:
        return False
    if wanted := _FINAL_NUMBER.search(final):
        found = _FINAL_NUMBER.search(given)
        return found is not None and found[1].replace(",", "") == wanted[1].replace(",", "")
    if box := boxed(final):
        return box.replace(" ", "") == (boxed(given) or "").replace(" ", "")
    return final.strip() in (given.strip(), boxed(given))
