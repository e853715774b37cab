"""Opens the corpora that a recipe names, and refuses those that do not fit the model."""

from collections.abc import Sequence
from dataclasses import dataclass

from indexed_data.blends import shares_of
from indexed_data.corpus import open_corpus
from indexed_data.dataset import IndexedDataset
from indexed_data.splits import split_ranges
from indexed_data.tokenizer import Tokenizer
from trainer_core.errors import Problem, UserError, blaming
from trainer_core.models.location import FOR_MORE_TOKENS
from trainer_core.recipe.data import Corpus, Data
from trainer_core.recipe.values import expand_path


@dataclass(frozen=True)
class Opened:
    key: str
    name: str
    share: float
    dataset: IndexedDataset


def open_corpora(data: Data, key: str, tokenizer: Tokenizer | None, vocabulary: int) -> list[Opened]:
    """The corpora under `key`, which is `data.train` or `data.valid`."""
    corpora = data.corpora(key)
    if not corpora:
        return []
    datasets, weights = [], []
    for own_key, corpus in corpora.items():
        with blaming(own_key):
            dataset = _open(data, corpus, tokenizer)
            _check_ids(dataset, corpus.path[0], own_key, tokenizer, vocabulary)
        datasets.append(dataset)
        weights.append(corpus.weight or _size(dataset, data, key))
    with blaming(key):
        shares = shares_of(weights, data.split_rounding)
    return list(map(Opened, corpora, (corpus.label for corpus in corpora.values()), shares, datasets))


def check_tokenizers(corpora: Sequence[Opened], tokenizer: Tokenizer | None) -> None:
    """All data must come from the model's tokenizer or, where it has none, from the same one."""
    expected = (tokenizer.fingerprint, f"the model has the tokenizer {tokenizer.name}") if tokenizer else None
    for corpus in corpora:
        if (described := corpus.dataset.description) is None:
            continue
        expected = expected or (described.tokenizer_fingerprint, f"{corpus.name} with {described.tokenizer_name}")
        if described.tokenizer_fingerprint != expected[0]:
            message = f"{corpus.dataset.prefix} was indexed with the tokenizer {described.tokenizer_name}"
            fix = "index it again, or change model.tokenizer. If only tokens were added, set data.check_tokenizer=false"
            raise UserError(Problem(f"{message}, and {expected[1]}, which gives other ids; {fix}", corpus.key))


def _size(dataset: IndexedDataset, data: Data, key: str) -> int:
    """Never 0, so that an empty corpus is refused for being that, and not for its weight."""
    split = data.split if key == "data.train" else "100"
    return max(dataset.tokens_in(split_ranges(split, len(dataset), data.split_rounding)[0]), 1)


def _open(data: Data, corpus: Corpus, tokenizer: Tokenizer | None) -> IndexedDataset:
    def needed_tokenizer() -> Tokenizer:
        if tokenizer is None:
            message = f"{corpus.path[0]} is raw text; name a tokenizer for it, such as bytes"
            raise UserError(Problem(message, "model.tokenizer"))
        return tokenizer

    paths = [expand_path(path) for path in corpus.path]
    return open_corpus(paths, needed_tokenizer, skip_bad=data.skip_bad, **data.reading(corpus))


def _check_ids(dataset: IndexedDataset, path: str, key: str, tokenizer: Tokenizer | None, vocabulary: int) -> None:
    if (largest := dataset.largest_sampled_id()) >= vocabulary:
        described = dataset.description
        theirs = f"the tokenizer {described.tokenizer_name}" if described else "an unknown tokenizer"
        ours = f"the tokenizer {tokenizer.name}" if tokenizer else "no tokenizer"
        message = f"{path} holds the id {largest}, from {theirs}, and the model has {vocabulary} ids and {ours}"
        raise UserError(Problem(f"{message}; index it with the model's tokenizer, or {FOR_MORE_TOKENS}", key))
