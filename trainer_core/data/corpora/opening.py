"""Opens the corpora that a recipe names, and refuses those that do not fit the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from indexed_data.corpus import open_corpus
from indexed_data.dataset import IndexedDataset
from indexed_data.description import Description, read_description
from indexed_data.prefix import as_prefix, files_of, names_dataset
from indexed_data.tokenizer import Tokenizer, wants_bos
from trainer_core.data.shards.corpus import ShardedCorpus, open_shards
from trainer_core.data.shards.finding import find_shards
from trainer_core.errors import Problem, UserError, blaming
from trainer_core.model.location import FOR_MORE_TOKENS
from trainer_core.plugins.datasets import Earlier
from trainer_core.recipe.data import Corpus, Data
from trainer_core.recipe.hub_datasets import hub_name, local_corpus_paths
from trainer_core.recipe.values import expand_path

Dataset = TypeVar("Dataset")
"""An `IndexedDataset` or a `ShardedCorpus`."""


@dataclass(frozen=True)
class Opened(Generic[Dataset]):
    key: str
    name: str
    path: str
    weight: float | None
    dataset: Dataset


def open_corpora(data: Data, key: str, tokenizer: Tokenizer | None, vocabulary: int, earlier: Earlier) -> list[Opened]:
    """Opens the corpora under `key`, which is `data.train` or `data.valid`."""
    corpora = data.corpora(key)
    if not corpora:
        return []
    data.check_split()
    opened, bos = [], starts_documents(data, tokenizer)
    for own_key, corpus in corpora.items():
        with blaming(own_key):
            dataset = _open(data, corpus, tokenizer, bos)
            if isinstance(dataset, ShardedCorpus):
                dataset = dataset.as_it_was(
                    [known for path, known in earlier.sources if path == ", ".join(corpus.path)]
                )
            _check_ids(dataset, corpus.path[0], own_key, tokenizer, vocabulary)
        opened.append(Opened(own_key, corpus.label, ", ".join(corpus.path), corpus.weight, dataset))
    return opened


def starts_documents(data: Data, tokenizer: Tokenizer | None) -> bool:
    """Returns whether documents begin with a start token.

    If `data.bos` is unset, the first indexed dataset in the recipe decides, or else the tokenizer does.
    """
    if data.bos is not None:
        return data.bos
    if described := first_description(data):
        return described.bos_id is not None
    return tokenizer is not None and wants_bos(tokenizer, follows_eos=not data.separate_documents)


def first_description(data: Data) -> Description | None:
    """Returns the description of the first dataset in the recipe that `trainer index` wrote."""
    for key, corpus in (data.corpora("data.train") | data.corpora("data.valid")).items():
        with blaming(key):
            described = None
            if found := find_shards(corpus.path):
                described = open_shards(found[:1]).description
            elif not hub_name(corpus.path[0]) and names_dataset(path := expand_path(corpus.path[0])):
                described = read_description(files_of(as_prefix(path)).description)
        if described is not None:
            return described
    return None


def check_start_tokens(corpora: Sequence[Opened], data: Data, tokenizer: Tokenizer | None) -> None:
    """Refuses corpora that disagree on start tokens, which would tell the model which corpus a document is from."""
    wanted = starts_documents(data, tokenizer)
    for corpus in corpora:
        described = corpus.dataset.description
        if described is not None and (described.bos_id is not None) != wanted:
            theirs, ours, flag = ("without", "have one", "--bos") if wanted else ("with", "have none", "--no-bos")
            message = f"{corpus.dataset.prefix} was indexed {theirs} a start token, and this run's documents {ours}"
            fix = f"index it again with {flag}, or set data.check_tokenizer=false to use it anyway"
            raise UserError(Problem(f"{message} (data.bos is {str(wanted).lower()}); {fix}", corpus.key))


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
            raise UserError(Problem(f"{message}, and {expected[1]}, whose token ids differ; {fix}", corpus.key))


def documents_in_use(dataset: IndexedDataset, data: Data) -> int:
    return min(len(dataset), data.max_rows or len(dataset))


def _open(data: Data, corpus: Corpus, tokenizer: Tokenizer | None, bos: bool) -> IndexedDataset | ShardedCorpus:
    def needed_tokenizer() -> Tokenizer:
        if tokenizer is None:
            message = f"{corpus.path[0]} is raw text; name a tokenizer for it, such as bytes"
            raise UserError(Problem(message, "model.tokenizer"))
        return tokenizer

    if found := find_shards(corpus.path):
        return open_shards(found)
    paths = local_corpus_paths(corpus.path)
    return open_corpus(paths, needed_tokenizer, bos=bos, skip_bad=data.skip_bad, **data.reading(corpus))


def _check_ids(
    dataset: IndexedDataset | ShardedCorpus, path: str, key: str, tokenizer: Tokenizer | None, vocabulary: int
) -> None:
    if (largest := dataset.largest_sampled_id()) >= vocabulary:
        described = dataset.description
        theirs = f"the tokenizer {described.tokenizer_name}" if described else "an unknown tokenizer"
        ours = f"the tokenizer {tokenizer.name}" if tokenizer else "no tokenizer"
        message = f"{path} holds the id {largest}, from {theirs}, and the model has {vocabulary} ids and {ours}"
        raise UserError(Problem(f"{message}; index it with the model's tokenizer, or {FOR_MORE_TOKENS}", key))
