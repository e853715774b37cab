"""Gives each text one label, several labels or a number, with an encoder or a decoder."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from trainer_core import api
from trainer_core.tasks.classify.labels import (
    IN_TRANSFORMERS,
    MOST_LABELS,
    Labels,
    ProblemType,
    are_vectors,
    names_of,
    problem_of,
)
from trainer_core.tasks.classify.rows import Label, LabelledFormat, as_name, label_in
from trainer_core.tasks.reward_padding import settle_padding

if TYPE_CHECKING:
    from torch import Tensor, nn

_Name = Annotated[str, BeforeValidator(as_name)]
_UNUSED_KEYS = ("prompt_template", "template_args", "max_prompt_len", "max_answer_len")


class ClassifyOptions(api.Options):
    open_keys = ("problem", "labels", "data.seq_len")

    problem: ProblemType | None = None
    """Whether a text has one label (`single_label`), any number of them (`multi_label`), or a number (`regression`). By
    default, lists mean `multi_label`, and numbers with fractions mean `regression`."""
    labels: Annotated[list[_Name], Field(min_length=1, max_length=MOST_LABELS)] | None = None
    """The names of the labels, in the order of the model's logits. A row may give a label by its name or its number.
    The default is the starting classifier's labels if they fit the data, and otherwise those in the data, sorted."""

    @field_validator("labels")
    @classmethod
    def _distinct(cls, labels: list[str] | None) -> list[str] | None:
        if labels and len(set(labels)) < len(labels):
            raise ValueError("has a name twice; list each label once")
        return labels


class Classify(api.RowFormatTask):
    Options = ClassifyOptions
    options: ClassifyOptions
    Format = LabelledFormat
    main_scores = ("loss", "accuracy", "macro_f1", "mae", "pearson")

    def __init__(self, recipe: Any, options: ClassifyOptions) -> None:
        super().__init__(recipe, options)
        self.length_of = lambda row: sum(len(one.ids) for one in row[0].sequences)
        self._key, self._are_vectors = f"tasks.{recipe.task}", False

    @property
    def row_format(self) -> LabelledFormat:
        return LabelledFormat(self.skipped_padding() if self._is_decoder else None)

    def check(self) -> Iterator[api.Problem]:
        yield from super().check()
        data, options = self.recipe.data, self.options
        for key in (*(key for key in _UNUSED_KEYS if getattr(data, key)), *(["pack"] if data.pack is True else [])):
            yield api.Problem(f"the task {self.recipe.task} does not use it; remove it", f"data.{key}")
        for key in {"num_labels", "id2label", "label2id", "problem_type"} & self.recipe.model.config.keys():
            yield api.Problem(f"set {self._key}.labels and {self._key}.problem instead", f"model.config.{key}")
        if options.problem and options.labels and (len(options.labels) == 1) != (options.problem == "regression"):
            yield api.Problem("regression has one label, and classes need two or more", f"{self._key}.labels")

    def defaults(self, weights: Any) -> dict[str, Any]:
        # RoBERTa's config counts two positions that no token can take.
        data, positions = self.recipe.data, self.starting_config().get("max_position_embeddings", 2**30) // 8 * 8
        if "seq_len" not in data.model_fields_set and 0 < positions < data.seq_len:
            shorter = self.recipe.model_copy(update={"data": data.model_copy(update={"seq_len": positions})})
            return type(self)(shorter, self.options).defaults(weights) | {"data.seq_len": positions}
        chosen = {key: value for key, value in super().defaults(weights).items() if not key.startswith("data.")}
        try:
            found = self._labels_in_data()
        except api.UserError:  # `datasets` reports it, and `trainer plan` does without the data
            return chosen
        problem = self.options.problem or problem_of(found, self.options.labels, f"{self._key}.problem")
        start = self._starting_labels
        if (
            start
            and not (self.options.problem or self.options.labels)
            and start.problem == "regression"
            and start.fits(found)
        ):
            problem = start.problem
        if start and start.problem == problem and replace(start, are_vectors=are_vectors(found)).fits(found):
            names = self.options.labels or start.names
        else:
            names = self.options.labels or names_of(found, problem, f"{self._key}.labels")
        return chosen | {f"{self._key}.problem": problem, f"{self._key}.labels": list(names)}

    def datasets(self) -> api.Datasets:
        datasets, found = super().datasets(), self._labels_in_data()
        self._are_vectors = are_vectors(found)
        vars(self).pop("labels", None)
        for label, place in found.items():
            try:
                self.labels.target(label)
            except ValueError as error:
                fix = f"Fix the row, or start a new run with other values of {self._key}.labels or {self._key}.problem"
                raise api.UserError(api.Problem(f"{place}: {error}. {fix}", "data")) from None
        count = "" if self.labels.problem == "regression" else f", with {len(self.labels.names):,} labels"
        return replace(datasets, summary=[*datasets.summary, f"the problem is {self.labels.problem}{count}"])

    def _labels_in_data(self) -> dict[Label, str]:
        places: dict[str, str] = {}
        for example in self.examples():
            places.setdefault(example.extra, example.place)
        return {label_in(extra): place for extra, place in places.items()}

    @cached_property
    def labels(self) -> Labels:
        """Without data, as in `trainer plan` and `trainer export`, they are the starting classifier's, or any two."""
        start = self._starting_labels or Labels("single_label", ["0", "1"])
        return Labels(self.options.problem or start.problem, self.options.labels or start.names, self._are_vectors)

    @cached_property
    def _starting_labels(self) -> Labels | None:
        config = self.starting_config()
        if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
            return None
        named = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        stated = (ours for ours, theirs in IN_TRANSFORMERS.items() if theirs == config.get("problem_type"))
        problem: ProblemType = next(stated, "regression" if len(named) == 1 else "single_label")
        return Labels(problem, [str(named[number]) for number in sorted(named, key=int)])

    def notices(self) -> Iterator[str]:
        yield from super().notices()
        if (start := self._starting_labels) and list(start.names) != list(self.labels.names):
            fate = "trains on from its weights" if len(start.names) == len(self.labels.names) else "is initialised anew"
            yield f"the starting model has other labels than this run, and its output layer {fate}"

    def model(self) -> nn.Module:
        import torch
        from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification

        config = copy.deepcopy(self.config)
        if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            message = f"transformers has no classifier for {config.model_type}; choose a model such as BERT or Qwen3"
            raise api.UserError(api.Problem(message, "model"))
        config.id2label = dict(enumerate(self.labels.names))
        config.label2id = {name: number for number, name in config.id2label.items()}
        config.problem_type = IN_TRANSFORMERS[self.labels.problem]
        model: nn.Module = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
        return model

    @cached_property
    def _outline(self) -> Any:
        import torch

        with torch.device("meta"):
            return self.model()

    @cached_property
    def heads(self) -> Sequence[str]:  # type: ignore[override]
        """All that a checkpoint for masked or next-token prediction may lack. Each family has its own names."""
        body = {one for name, one in self._outline.base_model.named_modules() if "pooler" not in name}
        own = (name for name, one in self._outline.named_modules() if one not in body and list(one.parameters(False)))
        return tuple(own)

    @property
    def _is_decoder(self) -> bool:
        return hasattr(self._outline, "score")

    def collate(self, rows: Sequence[Any]) -> api.Batch:
        import torch

        examples = [example for (example,) in rows]
        ids = [[token for part in one.sequences for token in part.ids.tolist()] for one in examples]
        types = [[kind for kind, part in enumerate(one.sequences) for _ in part.ids] for one in examples]
        width, padding = self.width_for(max(map(len, ids))), getattr(self.config, "pad_token_id", None) or 0
        return {
            "input_ids": torch.tensor([row + [padding] * (width - len(row)) for row in ids]),
            "token_type_ids": torch.tensor([row + [0] * (width - len(row)) for row in types]),
            "lengths": torch.tensor(list(map(len, ids))),
            "targets": torch.tensor([self.labels.target(label_in(one.extra)) for one in examples]),
        }

    def measure(self, batch: api.Batch) -> api.BatchSize:
        return api.BatchSize(len(batch["targets"]), int(batch["lengths"].sum()), len(batch["targets"]))

    def full_row(self) -> Any:
        length, label = self.recipe.data.seq_len, [0] * len(self.labels.names) if self._are_vectors else 0
        name = label if self._are_vectors or self.labels.problem == "regression" else self.labels.names[0]
        return [api.Example((api.Tokens.after(length, [0] * length),), extra=json.dumps(name))]

    def loss(self, model: nn.Module, batch: api.Batch) -> api.Output:
        from torch.nn import functional

        logits, targets = self._logits(model, batch).float(), batch["targets"]
        if self.labels.problem == "regression":
            loss, predicted = functional.mse_loss(logits[:, 0], targets, reduction="sum"), logits[:, 0].detach()
        elif self.labels.problem == "multi_label":
            loss = functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / logits.shape[1]
            predicted = (logits > 0).float()
        else:
            loss, predicted = functional.cross_entropy(logits, targets, reduction="sum"), logits.argmax(1)
        is_right = (predicted == targets).view(len(targets), -1).all(1)
        metrics = {} if self.labels.problem == "regression" else {"accuracy": is_right.float().sum()}
        return api.Output(loss, metrics, {"predicted": predicted, "targets": targets})

    def _logits(self, model: Any, batch: api.Batch) -> Tensor:
        import torch

        ids, lengths = batch["input_ids"], batch["lengths"]
        if self._is_decoder:  # transformers would look for the last token by the pad token, which many lack
            last = api.hidden_states(model, batch)[torch.arange(len(ids), device=ids.device), lengths - 1]
            logits: Tensor = model.score(last)
            return logits
        mask = torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]
        has_types = getattr(self.config, "type_vocab_size", 0) > 1
        types = {"token_type_ids": batch["token_type_ids"]} if has_types else {}
        logits = model(input_ids=ids, attention_mask=mask.long(), **types).logits
        return logits

    def scores(self, predictions: Mapping[str, Tensor]) -> dict[str, float]:
        from trainer_core.tasks.classify.scores import scores_of

        return scores_of(self.labels, predictions["predicted"], predictions["targets"])

    def show(self, row: Any) -> Mapping[str, Any]:
        return {name: value for name, value in super().show(row).items() if name != "position_ids"}

    def prompt_format(self) -> None:
        """A classifier reads a text as it is."""

    def save_assets(self, model: nn.Module, folder: Path) -> None:
        super().save_assets(model, folder)
        if self._is_decoder:
            settle_padding(folder, self.row_format.unscored_end, {self.tokenizer.eos_id if self.tokenizer else None})
