"""The held-out rows of a run, with the task that reads them."""

import hashlib
import json
from functools import cache

from trainer_core.data.randomness import read_row
from trainer_core.plugins.datasets import Datasets
from trainer_core.plugins.task import Task
from trainer_core.recipe.secrets import without_secrets
from trainer_core.run.history import HeldOut

_SAMPLED_BY_OLDER_RUNS = 16


class Validation:
    def __init__(self, task: Task, datasets: Datasets, phase: int | None = None) -> None:
        """`phase` is the number of the phase that has this data, or None if no phase has it."""
        self.task, self.datasets, self.phase = task, datasets, phase
        parts = {f"valid/{name}": rows for name, rows in datasets.valid_parts.items()}
        named = {"valid": datasets.valid, **parts, "test": datasets.test}
        self.splits = {name: rows for name, rows in named.items() if rows is not None and len(rows)}
        self.digest = cache(self._digest)

    def described(self) -> HeldOut:
        data = without_secrets(self.task.recipe.data.model_dump(mode="json"))
        return HeldOut(data=data, rows=json.loads(json.dumps(self.datasets.held_out)), digest=self.digest("valid"))

    def _digest(self, split: str) -> str | None:
        """Returns a hash of the rows that are evaluated. Losses are comparable if their hashes are equal."""
        if (rows := self.splits.get(split)) is None:
            return None
        count = min(len(rows), self.task.recipe.eval.max_samples)
        stride = max(count // _SAMPLED_BY_OLDER_RUNS, 1) if self.task.earlier.is_migrated else 1
        digest = hashlib.sha256(str(count).encode())
        try:
            for number in range(count - 1, -1, -stride):
                shown = self.task.show(read_row(self.task, rows.__getitem__, number))
                # A caption may be reworded, and images may move.
                ignored = ("caption", "images") if "image_digests" in shown else ("caption",)
                shown = {name: value for name, value in shown.items() if name not in ignored}
                digest.update(json.dumps(shown, sort_keys=True, default=lambda value: type(value).__name__).encode())
        except Exception:  # a plugin's rows need not be of a kind that `trainer batch` can show
            return None
        return digest.hexdigest()[:12]
