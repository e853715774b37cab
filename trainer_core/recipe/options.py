"""The base of every part of a recipe."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator


class Options(BaseModel):
    """The base class of each section of a recipe, including a plugin's options. It is a frozen pydantic model.

    Declare each key as an annotated field, with a docstring on the next line. Unknown keys are refused.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)
    free_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of a task or callback that do not affect the weights, and so may change when a run is resumed."""
    open_keys: ClassVar[tuple[str, ...]] = ()
    """The keys whose defaults `Task.defaults` may choose. If the recipe leaves one out, a resumed run keeps its earlier
    value. A task may also list a key of another section, such as `data.seq_len`."""
    kind_key: ClassVar[str | None] = None
    """The key on which the defaults of `open_keys` depend, such as the name of a loss. If its value changes, those
    defaults are chosen again."""

    @model_validator(mode="before")
    @classmethod
    def _blank_is_empty(cls, value: Any) -> Any:
        return {} if value is None else value


def _switched(value: Any) -> Any:
    if isinstance(value, bool):
        return {} if value else None
    return value


SWITCH = BeforeValidator(_switched)
"""Lets an optional section be written as `true`, for its defaults, or as `false`, for none."""
FreeKeys = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]
