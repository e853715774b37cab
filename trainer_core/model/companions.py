"""Companions are frozen models that a task asks the engine to hold beside the model that trains. Needs no torch."""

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
"""The companion names that `reference_of` and `distillation_loss` use."""
# `build_config` rejects these keys, but they have no effect on a frozen model, so they are reset.
_TRAINING_KEYS = {"layerdrop": 0.0}


class Companion:
    """The base class of the frozen models that a task uses besides the model that it trains.

    Return a `Reference`, `Teacher` or `Pretrained` from `Task.companions`, and run it inside `api.companion`.
    """

    def check(self) -> Iterator[Problem]:
        """Yields the problems that can be found before the launch without loading a model, as `Task.check` does."""
        return iter(())

    def check_rows(self, recipe: Recipe, joined_by: str | None) -> None:
        """Raises `UserError` if this model cannot read the task's rows. The built-in tasks call it as they open data.

        A row may be too long, or the model may be unable to keep packed examples apart. `joined_by` is the recipe key
        that turned packing on, or None if rows are not packed.
        """


class Reference(Companion):
    """A frozen copy of the model as it was before step 1. A task that uses one trains with the model's dropout off."""


@dataclass(frozen=True)
class Pretrained(Companion):
    """A frozen transformers model of the class that its config names, such as a reward model.

    It may also be the adapter that a LoRA run exported, which is merged into its base model.
    """

    path: str
    """The model's folder or Hugging Face Hub name."""
    key: str
    """The recipe key that names the model, for error messages. Errors about `revision` and `trust_remote_code` name
    keys in the same recipe section."""
    revision: str | None = None
    """The Hub branch, tag or commit to load."""
    trust_remote_code: bool = False
    """Whether the code in the model's repository may run."""
    is_replaceable: ClassVar[bool] = True
    """Whether a resumed run may use another path, with different weights."""
    _noun: ClassVar[str] = "model"

    @property
    def section(self) -> Model:
        """This model's settings, in the form of a recipe's `model` section."""
        return Model(path=self.path, revision=self.revision, trust_remote_code=self.trust_remote_code)

    @property
    def folder(self) -> Path:
        """The model's local folder. For a Hub name, its JSON files are downloaded first."""
        return model_folder(self.section, self.path)

    def compare_with(self, task: Any) -> list[str]:
        """Raises `UserError` if this model is incompatible with the task's model. It is called before `build`.

        Returns a note for the user about each thing that could not be checked.
        """
        return []

    def build(self, recipe: Recipe) -> nn.Module:
        """Returns the model without loading its weights. It is called with new parameters placed on the meta device."""
        from trainer_core.model.exported import build_exported

        return build_exported(self.folder, self.trust_remote_code)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """A context manager that reports errors about the recipe's `model` section under this companion's `key`."""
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
    """A frozen causal language model for distillation. It must have the student's vocabulary, as it reads the same
    rows."""

    is_replaceable = False
    _noun = "teacher"

    def check(self) -> Iterator[Problem]:
        """Yields a problem if the teacher's folder is missing or does not hold a model."""
        return map(self._as_own, check_model(self.section))

    def build(self, recipe: Recipe) -> nn.Module:
        """Returns the teacher as a causal language model with the recipe's `model.attention`, without its weights."""
        from trainer_core.model.config import causal_model

        return causal_model(self._config_for(recipe))

    def _config_for(self, recipe: Recipe) -> Any:
        from trainer_core.model.config import build_config, published_config

        published = published_config(self.section)
        changes = {key: value for key, value in _TRAINING_KEYS.items() if published.get(key)}
        section = self.section.model_copy(update={"config": changes, "attention": recipe.model.attention})
        return build_config(recipe.model_copy(update={"model": section}), None)

    def check_rows(self, recipe: Recipe, joined_by: str | None) -> None:
        """Raises `UserError` if `data.seq_len` is too long for the teacher, or if it cannot read packed rows."""
        with self.blamed():
            config = self._config_for(recipe)
        if joined_by and not separates(config):
            message = f"the teacher, a {config.model_type}, is not known to keep packed examples or documents apart"
            raise UserError(Problem(f"{message}; set this to false", joined_by))

    def compare_with(self, task: Any) -> list[str]:
        """Raises `UserError` if the teacher's vocabulary differs from the student's.

        Returns a note if either has no tokenizer, because only their sizes can then be compared.
        """
        with self.blamed():
            config, own = self._config_for(task.recipe), find_tokenizer(self.section)
        size, student_size = (one.get_text_config().vocab_size for one in (config, task.config))
        student = task.tokenizer
        if own is not None and student is not None and own.fingerprint != student.fingerprint:
            fix = "name the teacher in model.tokenizer if the student trains from scratch, or choose another teacher"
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
            return f"the id {number} is {there!r} for the teacher and {here!r} for the student"
    if teacher.vocab_size != student.vocab_size:
        return f"it has {teacher.vocab_size:,} tokens, not {student.vocab_size:,}"
    return "it splits text into different tokens"
