"""Has a model write each example's last answer, and tells whether it is the expected one."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from indexed_data.tokenizer import Tokenizer
from trainer_core.errors import UserError
from trainer_core.rows.examples.tokens import Marked

_FINAL_NUMBER = re.compile(r"####\s*(-?[\d.,]*\d)")


def is_exact_match(answer: str, expected: str) -> bool:
    """GSM8K's rule where the expected answer has `#### NUMBER`: that number, commas aside. Otherwise the whole text."""
    if (wanted := _FINAL_NUMBER.search(expected)) is None:
        return answer.strip() == expected.strip()
    found = _FINAL_NUMBER.search(answer)
    return found is not None and found[1].replace(",", "") == wanted[1].replace(",", "")


def generate_answers(
    model: Any, tokenizer: Tokenizer, examples: Sequence[Marked], stops: list[int], max_new_tokens: int, batch_size: int
) -> Iterator[dict[str, Any]]:
    questions = [_last_turn(example) for example in examples]
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    longest = max(len(prompt) for prompt, _ in questions)
    if positions and longest + max_new_tokens > positions:
        raise UserError(
            f"a prompt of {longest} tokens and {max_new_tokens} new ones exceed the model's {positions} positions; "
            "lower --max-new-tokens, or leave out the longest rows"
        )
    greedy = GenerationConfig(
        do_sample=False, max_new_tokens=max_new_tokens, eos_token_id=stops, pad_token_id=stops[0], use_cache=True
    )
    for start in range(0, len(questions), batch_size):
        batch = questions[start : start + batch_size]
        width = max(len(prompt) for prompt, _ in batch)
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in batch], device=model.device)
        filled = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt, _ in batch]).to(ids)
        written = model.generate(input_ids=ids, attention_mask=filled, generation_config=greedy)[:, width:].tolist()
        for (prompt, wanted), own in zip(batch, written, strict=True):
            end = next((place for place, token in enumerate(own) if token in stops), len(own))
            answer, expected = tokenizer.decode(own[:end]), tokenizer.decode(wanted[:-1])
            correct = is_exact_match(answer, expected)
            yield {"prompt": tokenizer.decode(prompt), "expected": expected, "answer": answer, "correct": correct}


def _last_turn(example: Marked) -> tuple[list[int], list[int]]:
    stop = int(np.flatnonzero(example.in_answer)[-1]) + 1
    start = int(np.flatnonzero(~example.in_answer[:stop])[-1]) + 1
    return example.ids[:start].tolist(), example.ids[start:stop].tolist()
