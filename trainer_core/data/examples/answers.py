"""Each held-out example's last answer, as a question to put to the model."""

import numpy as np

from trainer_core.data.examples.splits import in_turn
from trainer_core.data.examples.task import RowFormatTask
from trainer_core.data.examples.tokens import Tokens
from trainer_core.plugins.task import Question

_LONGEST = 2**16


def questions_of(task: RowFormatTask, split: str, most: int) -> list[Question]:
    parts = task._splits[split]
    # Whole examples: one that was cut may have lost its final answer.
    if any(count for part in parts for count in part.store.counts.values()):
        longest = max(_LONGEST, task.recipe.data.seq_len)
        whole = task.encoder.with_settings(seq_len=longest, too_long="drop", max_prompt_len=None, max_answer_len=None)
        parts = task.divided(whole).splits[split]
    rows = in_turn(parts, most)
    examples = (rows[number][0] for number in range(len(rows)))
    # An undesirable answer has no other side to prefer.
    preferred = (side for example in examples for side in example.sequences[int(example.target < 0.5) :][:1])
    # Plain text has nothing but its first token before its labels, and asks no question.
    return [_last_turn(side) for side in preferred if side.prompt_length > 1]


def _last_turn(example: Tokens) -> Question:
    stop = int(np.flatnonzero(example.in_answer)[-1]) + 1
    start = int(np.flatnonzero(~example.in_answer[:stop])[-1]) + 1
    return Question(example.ids[:start].tolist(), example.ids[start : stop - 1].tolist())
