"""The kinds of frozen model that a task can ask the engine to hold beside the one that trains. Needs no torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from trainer_core.errors import Problem, UserError, refuse
from trainer_core.model.families import separates
from trainer_core.model.location import check_model, find_tokenizer, model_folder
from trainer_core.recipe.model import Model

if TYPE_CHECKING:
    from torch import nn

    from indexed_data.tokenizer import Tokenizer
    from trainer_core.recipe.schema import Recipe

REFERENCE, TEACHER = "reference", "teacher"
"""The names that `reference_of` and `distillation_loss` look for."""
# They only matter to a model that trains, and there they are refused.
_TRAINING_KEYS = {"layerdrop": 0.0}


class Companion:
    def check(self) -> Iterator[Problem]:
        """As `Task.check`."""
        return iter(())

    def check_rows(self, recipe: Recipe, joined_by: str | None) -> None:
        """Refuses rows that are too long for it, or whose parts, which the key `joined_by` asks for, it would mix."""


class Reference(Companion):
    """The model as it was before step 1. The model's own dropout is then off."""


@dataclass(frozen=True)
class Pretrained(Companion):
    """Any transformers model, of the class that its config names, or the adapter that a LoRA run finished with."""

    path: str
    """A folder or hub name."""
    key: str
    """The recipe key that names it, for messages. `revision` and `trust_remote_code` are taken to be beside it."""
    revision: str | None = None
    trust_remote_code: bool = False
    is_replaceable: ClassVar[bool] = True
    """Whether a continued run may be given another path, with other weights."""
    _noun: ClassVar[str] = "model"

    @property
    def section(self) -> Model:
        return Model(path=self.path, revision=self.revision, trust_remote_code=self.trust_remote_code)

    @property
    def folder(self) -> Path:
        return model_folder(self.section, self.path)

    def compare_with(self, task: Any) -> list[str]:
        """Refuses it if it does not fit the task's model. Returns notices of what could not be checked."""
        return []

    def build(self, recipe: Recipe) -> nn.Module:
        from trainer_core.model.exported import build_exported

        return build_exported(self.folder, self.trust_remote_code)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Around code that takes it for the recipe's `model`."""
        try:
            yield
        except UserError as error:
            raise UserError(*map(self._as_own, error.problems)) from None

    def _as_own(self, problem: Problem) -> Problem:
        fault, name = problem.message.rpartition("; ")[0] or problem.message, str(problem.key).removeprefix("model.")
        if name in ("revision", "trust_remote_code"):
            return Problem(problem.message, f"{self.key.rpartition('.')[0]}.{name}")
        if name == "data.seq_len":
            return Problem(f"{fault.replace('model', self._noun)}; lower it", name)
        keeps_advice = problem.key in ("model.path", None) and "model." not in problem.message.removeprefix(fault)
        return Problem(problem.message if keeps_advice else f"{fault}; choose another {self._noun}", self.key)


class Teacher(Pretrained):
    """A causal language model with the student's vocabulary, which reads the student's rows."""

    is_replaceable = False
    _noun = "teacher"

    def check(self) -> Iterator[Problem]:
        return map(self._as_own, check_model(self.section))

    def build(self, recipe: Recipe) -> nn.Module:
        from trainer_core.model.config import causal_model

        return causal_model(self._config_for(recipe))

    def _config_for(self, recipe: Recipe) -> Any:
        from trainer_core.model.config import build_config, published_config

        published = published_config(self.section)
        changes = {key: value for key, value in _TRAINING_KEYS.items() if published.get(key)}
        section = self.section.model_copy(update={"config": changes, "attention": recipe.model.attention})
        return build_config(recipe.model_copy(update={"model": section}), None)

    def check_rows(self, recipe: Recipe, joined_by: str | None) -> None:
        with self.blamed():
            config = self._config_for(recipe)
        if joined_by and not separates(config):
            message = f"the teacher, a {config.model_type}, is not known to keep the parts of a row apart"
            raise UserError(Problem(f"{message}; set this to false", joined_by))

    def compare_with(self, task: Any) -> list[str]:
        with self.blamed():
            config, own = self._config_for(task.recipe), find_tokenizer(self.section)
        size, student_size = (one.get_text_config().vocab_size for one in (config, task.config))
        student = task.tokenizer
        if own is not None and student is not None and own.fingerprint != student.fingerprint:
            fix = "name the teacher in model.tokenizer if the student's weights are fresh, or choose another teacher"
            refuse([Problem(f"its tokenizer is not the student's: {_difference(own, student)}; {fix}", self.key)])
        if (own is None or student is None) and size != student_size:
            message = f"it has {size:,} ids and the student {student_size:,}, and no tokenizer tells which are padding"
            refuse([Problem(f"{message}; put the tokenizer's files beside both models", self.key)])
        if student is not None and size < min(student.vocab_size, student_size):
            message = f"it has {size:,} ids, and the tokenizer gives {student.vocab_size:,}; choose another teacher"
            refuse([Problem(message, self.key)])
        if own is None or student is None:
            return ["the teacher or the student has no tokenizer, so their vocabularies were compared by size alone"]
        return []


def _difference(teacher: Tokenizer, student: Tokenizer) -> str:
    for number in range(min(teacher.vocab_size, student.vocab_size)):
        if (there := teacher.decode([number])) != (here := student.decode([number])):
            return f"the id {number} is {there!r} there and {here!r} here"
    if teacher.vocab_size != student.vocab_size:
        return f"it has {teacher.vocab_size:,} tokens, not {student.vocab_size:,}"
    return "it cuts text into other tokens"
