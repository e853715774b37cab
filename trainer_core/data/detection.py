"""Tells fine-tuning examples from a pretraining corpus, for a task that accepts both. It does not import torch."""

from contextlib import suppress

from indexed_data.errors import DataError
from indexed_data.prefix import names_dataset
from indexed_data.readers import ReadOptions, read_rows
from indexed_data.readers.fields import loosely
from indexed_data.sources import matching_files
from trainer_core.data.examples.fields import COLUMNS
from trainer_core.data.shards.finding import find_shards
from trainer_core.recipe.examples import ExampleKeys
from trainer_core.recipe.hub_datasets import hub_name
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import expand_path


def holds_examples(recipe: Recipe) -> bool:
    """Returns whether the recipe's training data is fine-tuning examples, rather than a pretraining corpus.

    That is so if `data` sets a key that only examples use, if a source is a Hugging Face dataset, or if the first row
    of a source is not a plain document. Use it in a task that accepts both kinds of data.
    """
    data = recipe.data
    if any(getattr(data, key) != about.default for key, about in ExampleKeys.model_fields.items()):
        return True
    if set(data.named_fields().values()) - {"text"}:
        return True
    for corpus in data.corpora("data.train").values():
        if corpus.prompt_template or hub_name(corpus.path[0]):
            return True
        with suppress(DataError, StopIteration):  # the task reports the error when it reads the data
            if data.fields_of(corpus) or find_shards(corpus.path) or names_dataset(path := expand_path(corpus.path[0])):
                continue
            first = next(read_rows(next(matching_files(path)), ReadOptions(**data.reading(corpus)), columns=COLUMNS))
            names = {loosely(str(name)) for name in first.fields}
            if "text" not in names or not names.isdisjoint(("messages", "conversations", "response", "output")):
                return True
    return False
