"""The recipe's `data` section."""

from collections import Counter
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, ValidationInfo, field_validator, model_validator

from indexed_data.errors import DataError
from indexed_data.read_options import ReadOptions
from indexed_data.splits import parse_split
from trainer_core.errors import Problem, UserError
from trainer_core.recipe.examples import ExampleKeys, PromptTemplate
from trainer_core.recipe.options import Options
from trainer_core.recipe.values import Count, NonNegative, Text, Texts

TextUnit = Literal["file", "line", "paragraph"]


class Corpus(Options):
    """One corpus of a blend."""

    path: Annotated[Texts, Field(min_length=1)]
    """The source's data, in any form that `data.train` takes for one source, such as an indexed dataset's prefix, a
    folder of shards or raw files."""
    weight: NonNegative | None = None
    """The source's share of the blend, relative to the other weights. A weight of 0 leaves it out. If no source has a
    weight, each is weighted by its size."""
    name: Text | None = None
    """The source's name in logs, as in `valid/NAME`. The default is the last part of its path."""
    field: Text | None = None
    """The column that holds this source's text. It is short for `fields: {text: COLUMN}`."""
    text_unit: TextUnit | None = None
    """This overrides `data.text_unit` for this source."""
    fields: dict[str, str] | None = None
    """This overrides `data.fields` for this source."""
    prompt_template: PromptTemplate | None = None
    """This overrides `data.prompt_template` for this source."""

    @model_validator(mode="after")
    def _one_way_to_name_columns(self) -> Self:
        if self.field and self.fields is not None:
            raise ValueError(f"has both `field` and `fields`; keep one, as in fields: {{text: {self.field}}}")
        return self

    @property
    def own_fields(self) -> dict[str, str] | None:
        return {"text": self.field} if self.field else self.fields

    @property
    def label(self) -> str:
        plain_parts = [part for part in PurePath(self.path[0]).parts if not set(part) & set("*?[")]
        return self.name or (plain_parts or self.path)[-1]


def _form(value: Any) -> str:
    if not isinstance(value, list):
        return "one path"
    return "a blend" if any(isinstance(item, dict | Corpus) for item in value) else "raw files"


# The form is chosen before validation, so that a mistake is reported for the form that was meant, not for all three.
Sources = Annotated[
    Annotated[Text, Tag("one path")]
    | Annotated[list[Text], Tag("raw files")]
    | Annotated[list[Corpus], Tag("a blend")],
    Discriminator(_form),
]


def _split_meant_by(text: str) -> str | None:
    """Advice on how to write a split that is a single number, such as 0.1, 10% or 90. None for 100 or other text."""
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        return None
    if number == 100:
        return None
    percent = number * 100 if number < 1 and not text.endswith("%") else number
    held_out = min(percent, 100 - percent) if 0 < percent < 100 else 10
    return (
        f'write "{100 - held_out:.10g},{held_out:.10g}" to validate on {held_out:.10g}%, or 100 to train on everything'
    )


class Data(ExampleKeys):
    open_keys = ("pack", "too_long", "prompt_template", "template_args", "bos")

    train: Sources
    """The training data: a file, folder or glob, a list of them, or a hub dataset as `hf:NAME:SPLIT`. Pretraining
    also takes an indexed dataset's prefix or [shards](../guides/corpora.md). A list of `{path, weight}` makes a
    [blend](../guides/data.md#blends)."""
    valid: Sources | None = None
    """The validation data, in any form that `data.train` takes. To hold out part of the training data instead, set
    `data.split`."""
    split: str = "100"
    """The shares of `data.train` for training, validation and testing, as in `"90,10"` or `"98,1,1"`. `100` holds
    nothing out. The data is split once, when the run starts."""
    max_rows: Count | None = None
    """Use only this many rows from the start of each source, or this many documents in pretraining. `data.split` then
    divides those."""
    split_rounding: Literal["flagai", "megatron"] = "flagai"
    """Whether the boundaries of the split and the sizes of a blend's corpora are rounded as in FlagAI or as in
    Megatron."""
    seq_len: Annotated[Count, Field(le=10**8)] = 1024
    """The sequence length, which is the maximum number of input tokens in one row of a batch."""
    separate_documents: bool = False
    """In pretraining, restart attention and positions at each document, so that documents in one sequence do not see
    each other. A document's first token then carries no loss."""
    bos: bool | None = None
    """In pretraining, whether each document begins with the start (BOS) token. The default follows the tokenizer, or
    the recipe's indexed datasets."""
    check_tokenizer: bool = True
    """Refuse data that was indexed with a different tokenizer from the model's."""
    text_unit: TextUnit = "file"
    """What counts as one document in a plain text file: the whole `file`, each `line` or each `paragraph`."""
    fields: dict[str, str] = {}
    """A mapping from the column names that the task expects to those in your data, as in `{text: content}`."""
    format: Literal["jsonl", "json", "csv", "tsv", "text", "parquet", "arrow"] | None = None
    """The format of raw files: `jsonl`, `json`, `csv`, `tsv`, `text`, `parquet` or `arrow`. By default it is detected
    from their names and first bytes."""
    encoding: Text | None = None
    """The text encoding of raw files that have no byte-order mark. The default is UTF-8."""
    separator: Text | None = None
    """The character between the cells of a CSV or TSV file, or `tab`. By default it is detected from the header."""
    header_line: Count | None = None
    """The number of the line that has the column names in a CSV or TSV file, counting from 1. By default it is
    detected."""
    quotes: bool = True
    """Whether quotes can enclose a cell of a CSV or TSV file. With `false`, they are ordinary characters."""
    skip_bad: bool = False
    """Skip the rows that cannot be used and list them, instead of stopping with an error."""

    def check_split(self) -> None:
        """Refuse a split that is one number other than 100. This runs after validation, so a migration can fix it
        first."""
        if spelling := _split_meant_by(self.split):
            message = f"{self.split} is one share, which would leave no validation data; {spelling}"
            raise UserError(Problem(message, "data.split"))

    def fields_of(self, corpus: Corpus) -> dict[str, str]:
        return self.fields if corpus.own_fields is None else corpus.own_fields

    def named_fields(self) -> dict[str, str]:
        """The names that `data.fields` and each corpus's `fields` map, by their dotted recipe keys."""
        corpora = self.corpora("data.train") | self.corpora("data.valid")
        mappings = {"data": self.fields} | {key: corpus.fields or {} for key, corpus in corpora.items()}
        return {f"{key}.fields.{name}": name for key, fields in mappings.items() for name in sorted(fields)}

    def reading(self, corpus: Corpus) -> dict[str, Any]:
        """The arguments of ReadOptions for this corpus."""
        own = {"field": self.fields_of(corpus).get("text", "text"), "text_unit": corpus.text_unit or self.text_unit}
        return own | self.model_dump(include={"format", "encoding", "separator", "header_line", "quotes"})

    def corpora(self, key: str) -> dict[str, Corpus]:
        """The corpora in use under `data.train` or `data.valid`, whatever its form, each by its own key."""
        sources = {"data.train": self.train, "data.valid": self.valid}[key]
        if sources is None:
            return {}
        if _form(sources) != "a blend":
            return {key: Corpus.model_validate({"path": sources, "weight": 1})}
        numbered = enumerate(sources)
        return {f"{key}.{number}": item for number, item in numbered if isinstance(item, Corpus) and item.weight != 0}

    @field_validator("train", "valid", mode="before")
    @classmethod
    def _not_a_mapping(cls, sources: Any) -> Any:
        if isinstance(sources, dict):
            raise ValueError("a blend is a list, as in [{path: data/web, weight: 2}, {path: data/code, weight: 1}]")
        return sources

    @field_validator("train", "valid")
    @classmethod
    def _usable_list(cls, sources: Any) -> Any:
        if sources == []:
            raise ValueError("the list is empty; name some data")
        if _form(sources) == "a blend":
            without = [corpus.label for corpus in sources if corpus.weight is None]
            if 0 < len(without) < len(sources):
                fix = "give one to each, or to none, which weights them by their sizes"
                raise ValueError(f"{without[0]} has no weight, and others have; {fix}")
            labels = Counter(corpus.label for corpus in sources if corpus.weight != 0)
            if not labels:
                raise ValueError("every weight is 0; raise one")
            if (commonest := labels.most_common(1)[0])[1] > 1:
                raise ValueError(f"{commonest[1]} corpora are called {commonest[0]}; give each its own `name`")
        return sources

    @field_validator("encoding", "separator")
    @classmethod
    def _known_to_the_readers(cls, value: Any, info: ValidationInfo) -> Any:
        try:
            ReadOptions(**{str(info.field_name): value})
        except DataError as error:
            raise ValueError(str(error)) from None
        return value

    @field_validator("split", mode="before")
    @classmethod
    def _readable_split(cls, value: Any) -> str:
        if value is None:
            raise ValueError('it has no value; write the shares, as in "90,10", or 100 to hold nothing out')
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        try:
            shares = parse_split(text)
        except DataError as error:
            spelling = _split_meant_by(text)
            raise ValueError(f"{text} is one share; {spelling}" if spelling else str(error)) from None
        if not shares[0]:
            raise ValueError(f'"{text}" leaves nothing to train on; write it as in "90,10"')
        return text

    @model_validator(mode="after")
    def _one_validation_set(self) -> Self:
        if self.valid is not None and parse_split(self.split)[1]:
            raise ValueError(f'data.valid and data.split "{self.split}" both give validation data; set data.split=100')
        return self
