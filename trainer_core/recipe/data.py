"""The recipe's `data` section."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from indexed_data.errors import DataError
from indexed_data.splits import parse_split
from trainer_core.recipe.options import Options
from trainer_core.recipe.values import Count, Text


class Data(Options):
    train: Text
    """An indexed prefix, or raw files (a file, folder or glob), which are indexed on first use."""
    valid: Text | None = None
    """Validation data, in the same forms. Or cut it from `train` with `split`."""
    split: str = "100"
    """Shares of documents for training, validation and test: `"90,10"` or `"98,1,1"`."""
    split_rounding: Literal["flagai", "megatron"] = "flagai"
    """Whose rounding places the split's ends."""
    seq_len: Count = 1024
    """Tokens read in each row."""
    text_unit: Literal["file", "line", "paragraph"] = "file"
    """What makes one document in plain text."""
    fields: dict[str, str] = {}
    """Column names, as in `{text: content}`."""
    pack: bool = True
    """For tasks with separate examples. Pretraining rows are always full."""

    @field_validator("split", mode="before")
    @classmethod
    def _readable_split(cls, value: Any) -> str:
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        try:
            shares = parse_split(text)
        except DataError as error:
            raise ValueError(str(error)) from None
        if not shares[0]:
            raise ValueError(f'"{text}" leaves nothing to train on; write it as in "90,10"')
        return text

    @model_validator(mode="after")
    def _one_validation_set(self) -> Self:
        if self.valid is not None and parse_split(self.split)[1]:
            raise ValueError(f'data.valid and data.split "{self.split}" both give validation data; set data.split=100')
        return self
