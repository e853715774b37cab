"""Opens a recipe's corpora as pretraining rows, and refuses those that do not fit the model."""

from fractions import Fraction
from functools import partial

from indexed_data.corpus import open_corpus
from indexed_data.dataset import IndexedDataset
from indexed_data.samples import SampleDataset
from indexed_data.splits import SPLIT_NAMES, parse_split, split_ranges
from indexed_data.tokenizer import Tokenizer
from trainer_core.api import Datasets, Problem, UserError
from trainer_core.errors import blaming
from trainer_core.recipe.schema import Recipe
from trainer_core.recipe.values import expand_path


def open_datasets(recipe: Recipe, tokenizer: Tokenizer | None, vocabulary: int) -> Datasets:
    data = recipe.data
    corpus = _open(recipe, data.train, "data.train", tokenizer, vocabulary)
    ranges = zip(SPLIT_NAMES, split_ranges(data.split, len(corpus), data.split_rounding), strict=True)
    shares = dict(zip(SPLIT_NAMES, parse_split(data.split), strict=True))
    parts = {name: (corpus, documents) for name, documents in ranges if shares[name]}
    if data.valid is not None:
        valid = _open(recipe, data.valid, "data.valid", tokenizer, vocabulary)
        parts["valid"] = (valid, range(len(valid)))
    tokens = {name: int(dataset.lengths[part.start : part.stop].sum()) for name, (dataset, part) in parts.items()}
    for name, count in tokens.items():
        if count <= data.seq_len:
            message = f"the {name} split has {count:,} tokens in {len(parts[name][1]):,} documents"
            fix = "give it a larger share, add data or lower data.seq_len"
            if len(parts[name][0]) == 1:
                fix += ". A text file is one document, unless data.text_unit is line or paragraph"
            key = "data.valid" if name == "valid" and data.valid else "data.split" if len(parts) > 1 else "data.train"
            raise UserError(Problem(f"{message}, and one sample needs {data.seq_len + 1:,}; {fix}", key))

    def rows(name: str, count: int, seed: int) -> SampleDataset:
        with blaming("data.train"):
            return SampleDataset(*parts[name], count, data.seq_len, seed, name=f"the {name} split")

    return Datasets(
        train=partial(rows, "train"),
        rows_in=lambda epochs: int((Fraction(str(epochs)) * tokens["train"] - 1) // data.seq_len),
        fingerprint=f"{corpus.fingerprint}/{parts['train'][1].stop}/{data.seq_len}",
        valid=rows("valid", 0, recipe.seed) if "valid" in parts else None,
        test=rows("test", 0, recipe.seed) if "test" in parts else None,
        summary=[", ".join(f"{count:,} {name} tokens" for name, count in tokens.items())],
    )


def _open(recipe: Recipe, path: str, key: str, tokenizer: Tokenizer | None, vocabulary: int) -> IndexedDataset:
    def needed_tokenizer() -> Tokenizer:
        if tokenizer is None:
            raise UserError(Problem(f"{path} is raw text; name a tokenizer for it, such as bytes", "model.tokenizer"))
        return tokenizer

    field = recipe.data.fields.get("text", "text")
    with blaming(key):
        corpus = open_corpus(expand_path(path), needed_tokenizer, field=field, text_unit=recipe.data.text_unit)
        largest = corpus.largest_sampled_id()
    described = corpus.description
    theirs = f"the tokenizer {described.tokenizer_name}" if described else "an unknown tokenizer"
    ours = f"the tokenizer {tokenizer.name}" if tokenizer else "no tokenizer"
    if largest >= vocabulary:
        message = f"{path} holds the id {largest}, from {theirs}, and the model has {vocabulary} ids and {ours}"
        raise UserError(Problem(f"{message}; index it with the model's tokenizer, or raise the vocab_size", key))
    if described and tokenizer and described.tokenizer_fingerprint != tokenizer.fingerprint:
        message = f"{path} was indexed with {theirs}, and the model has {ours}"
        raise UserError(Problem(f"{message}; index it again, or change model.tokenizer", key))
    return corpus
