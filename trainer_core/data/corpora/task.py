"""The base class for tasks that train on pretraining corpora."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainer_core.data.shards.finding import check_corpus
from trainer_core.errors import Problem, UserError
from trainer_core.model.families import check_separates
from trainer_core.model.labels import NO_LABEL, Batch, count_labels
from trainer_core.plugins.datasets import Datasets
from trainer_core.plugins.task import BatchSize, Task, Weights

if TYPE_CHECKING:
    import numpy as np


class CorpusTask(Task):
    """The base class for tasks that train on full rows of `data.seq_len` tokens from pretraining corpora.

    A subclass adds `loss`. A batch has `input_ids` and `labels`, as `next_token_loss` expects.
    """

    prefetches = True
    text_only = True
    uses_model_loss = False

    def check(self) -> Iterator[Problem]:
        """Also reports corpus paths that cannot be used, and recipe keys that apply only to fine-tuning data."""
        yield from super().check()
        data = self.recipe.data
        for key, corpus in (data.corpora("data.train") | data.corpora("data.valid")).items():
            yield from (Problem(str(error), key) for error in check_corpus(corpus.path))
            if corpus.prompt_template:
                yield Problem("pretraining has no prompts; remove it, or use task: sft", f"{key}.prompt_template")
        for key, name in data.named_fields().items():
            if name != "text":
                yield Problem("pretraining reads one field; write {text: COLUMN}", key)
        if data.train_on_prompt:
            yield Problem("pretraining has no prompts, and trains on every token; remove it", "data.train_on_prompt")

    def defaults(self, weights: Weights) -> dict[str, Any]:
        """Also chooses `data.bos`, from the indexed datasets or the tokenizer."""
        from trainer_core.data.corpora.opening import first_description, starts_documents

        is_unsized = weights == "fresh" and self.tokenizer is None and "vocab_size" not in self.recipe.model.config
        if is_unsized and (described := first_description(self.recipe.data)):
            message = "is not set, so the model would get the default vocabulary of its config, and no tokenizer"
            fix = f"set it to {described.tokenizer_name}, which the data was indexed with"
            raise UserError(Problem(f"{message}; {fix}", "model.tokenizer"))
        return super().defaults(weights) | {"data.bos": starts_documents(self.recipe.data, self.tokenizer)}

    def datasets(self) -> Datasets:
        """Opens the corpora, indexes raw files into the cache if necessary, and splits and blends them."""
        from trainer_core.data.corpora.splits import open_datasets

        if self.recipe.data.separate_documents:
            check_separates(self.config)
        for companion in self.companions().values():
            joined_by = "data.separate_documents" if self.recipe.data.separate_documents else None
            companion.check_rows(self.recipe, joined_by)
        datasets = open_datasets(self.recipe, self.tokenizer, self._vocabulary, self.earlier)
        return replace(datasets, typical_rows=lambda: [self.full_row()])

    def collate(self, rows: Sequence[Any]) -> Batch:
        """Stacks the rows into `input_ids` and `labels`, with `position_ids` if `data.separate_documents` is set."""
        import numpy as np
        import torch

        from trainer_core.model.losses.next_token import with_places

        ids = np.stack([row["input_ids"] for row in rows])
        if ids.max() >= self._vocabulary or ids.min() < 0:
            worst = ids.min() if ids.min() < 0 else ids.max()
            message = f"holds the id {worst}, and the model's vocabulary has {self._vocabulary}"
            raise UserError(Problem(f"{message}; index it again with the model's tokenizer", "data.train"))
        batch = {"input_ids": ids[:, :-1], "labels": np.stack([_labels(row)[1:] for row in rows])}
        if self.recipe.data.separate_documents:
            batch["position_ids"] = np.stack([row["position_ids"][:-1] for row in rows])
        return with_places({name: torch.from_numpy(array.copy()) for name, array in batch.items()})

    def measure(self, batch: Batch) -> BatchSize:
        """Returns the batch's size. Its weight is the number of label tokens."""
        labelled = count_labels(batch)
        return BatchSize(labelled, batch["labels"].numel(), labelled)

    def show(self, row: Any) -> Mapping[str, Any]:
        """Returns a row's token ids and labels, for `trainer batch`."""
        return {name: array.tolist() for name, array in {**row, "labels": _labels(row)}.items()}

    def full_row(self) -> Any:
        """Returns a dummy row of full length, for `trainer plan`."""
        import numpy as np

        places = np.arange(self.recipe.data.seq_len + 1)
        return {"input_ids": np.zeros_like(places), "position_ids": places}

    @property
    def _vocabulary(self) -> int:
        return int(self.config.get_text_config().vocab_size)


def _labels(row: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns the row's tokens, with `NO_LABEL` at the start of the row and of each separate document."""
    labels = row["input_ids"].copy()
    labels[row["position_ids"] == 0 if "position_ids" in row else 0] = NO_LABEL
    return labels
