"""The base of every part of a recipe."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator


class Options(BaseModel):
    """A part of a recipe. Unknown keys are refused; a field's docstring describes it."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)
    free_keys: ClassVar[tuple[str, ...]] = ()
    """Of a task: those that change no weight, and so may change when a run is continued."""
    open_keys: ClassVar[tuple[str, ...]] = ()
    """Those that `Task.defaults` may choose. If the recipe leaves one out, a continued run keeps what it had."""
    kind_key: ClassVar[str | None] = None
    """The key that the open ones are chosen for, such as a loss's name. If it changes, they are chosen anew."""

    @model_validator(mode="before")
    @classmethod
    def _blank_is_empty(cls, value: Any) -> Any:
        return {} if value is None else value


FreeKeys = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]
