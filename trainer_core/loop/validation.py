"""The held-out rows of a run, with the task that reads them."""

import hashlib
import json
from functools import cache

from torch import nn

from trainer_core.loop.feed import read_row
from trainer_core.plugins.task import Datasets, Task
from trainer_core.startup.quiz import quizzes

_SAMPLED = 16


class Validation:
    def __init__(self, task: Task, datasets: Datasets, model: nn.Module) -> None:
        self.task = task
        parts = {f"valid/{name}": rows for name, rows in datasets.valid_parts.items()}
        named = {"valid": datasets.valid, **parts, "test": datasets.test}
        self.splits = {name: rows for name, rows in named.items() if rows is not None and len(rows)}
        self.quizzes = quizzes(task, model, datasets, task.recipe.eval.generate)
        self.digest = cache(self._digest)

    def _digest(self, split: str) -> str | None:
        """Of some of the rows that are evaluated. Losses can be compared where it is the same."""
        rows = self.splits[split]
        count = min(len(rows), self.task.recipe.eval.max_samples)
        digest = hashlib.sha256(str(count).encode())
        try:
            for number in range(count - 1, -1, -max(count // _SAMPLED, 1)):
                shown = self.task.show(read_row(self.task, rows.__getitem__, number))
                digest.update(json.dumps(shown, sort_keys=True, default=lambda value: type(value).__name__).encode())
        except Exception:  # a plugin's rows need not be of a kind that `trainer batch` can show
            return None
        return digest.hexdigest()[:12]
