"""Several shards as one corpus."""

import hashlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, compress, groupby
from pathlib import Path

import numpy as np

from indexed_data.description import Description, check_same_tokenizer
from indexed_data.errors import DataError
from indexed_data.recognising import remembered
from trainer_core.data.blend_counts import unique_keys
from trainer_core.data.shards.finding import Found
from trainer_core.data.shards.manifest import read_manifest
from trainer_core.data.shards.shard import KEY_LENGTH, Shard
from trainer_core.prefetch import in_threads
from trainer_core.stores import StorePath

_SAMPLED_SHARDS, _SAMPLED_TOKENS = 16, 65536


@dataclass(frozen=True)
class ShardedCorpus:
    prefix: Path
    """What messages call it."""
    shards: tuple[Shard, ...]
    description: Description | None
    """It has the tokenizer, the sources and the rows left out, as far as the shards record them."""
    appended: int = 0
    """The shards that have been added since the run began to read this corpus, and that it leaves out."""

    def __len__(self) -> int:
        return sum(shard.documents for shard in self.shards)

    @cached_property
    def by_key(self) -> dict[str, Shard]:
        keys = (key.removesuffix("#0") for key in unique_keys(shard.key for shard in self.shards))
        return dict(zip(keys, self.shards, strict=True))

    @property
    def fingerprint(self) -> str:
        return self._fingerprints[-1]

    @cached_property
    def _fingerprints(self) -> list[str]:
        """Item n is the fingerprint of the first n shards."""
        keys = (shard.key for shard in self.shards)
        return list(
            accumulate(keys, lambda last, key: hashlib.sha256((last + key).encode()).hexdigest()[:32], initial="")
        )

    def as_it_was(self, fingerprints: Collection[str]) -> "ShardedCorpus":
        """Returns the corpus without the shards that were appended after it had one of these fingerprints."""
        known = (count for count, one in enumerate(self._fingerprints) if one in fingerprints)
        count = max(known, default=len(self.shards))
        return replace(self, shards=self.shards[:count], appended=len(self.shards) - count)

    def key_of_dataset(self, fingerprint: str, documents: int) -> str | None:
        """Returns the key of the shard that was once read as a single dataset, or None if that is not among them."""
        alike = [key for key, shard in self.by_key.items() if shard.documents == documents]

        def matches() -> np.ndarray:
            return np.array(list(in_threads(lambda key: self.by_key[key].fingerprint == fingerprint, alike)), bool)

        return next(compress(alike, remembered(matches, documents * len(alike), fingerprint, alike)), None)

    def largest_sampled_id(self) -> int:
        """Returns the largest id at the start of a few shards."""
        sampled = self.shards[:: -(-len(self.shards) // _SAMPLED_SHARDS)]
        return max(in_threads(lambda shard: int(shard.read(0, min(shard.tokens, _SAMPLED_TOKENS)).max()), sampled))


def open_shards(found: Sequence[Found]) -> ShardedCorpus:
    shards, described = list[Shard](), list[tuple[object, Description]]()
    lines_in = cache(_lines_before)
    for is_listed, group in groupby(found, lambda one: one.manifest is not None):
        some = list(group)
        for folder, manifest in some:
            if manifest is not None:
                shards += (Shard.listed(folder, manifest, entry) for entry in manifest.shards)
                described.append((folder, manifest.description()))
        for shard, own in () if is_listed else in_threads(Shard.at, (one.path for one in some), at_once=64):
            shards.append(replace(shard, lines_before=lines_in(shard.prefix.parent).get(shard.key)))
            described += [(shard.prefix, own)] if own else []
    name = found[0].path if len(found) == 1 else found[0].path.parent
    if not (shards := [shard for shard in shards if shard.tokens]):
        raise DataError(f"The shards in {name} hold no tokens. Check what was indexed.")
    return ShardedCorpus(name.path, tuple(shards), _joined(described))


def _lines_before(folder: StorePath) -> dict[str, int]:
    """A shard that is named by itself still has its line numbers in the manifest beside it."""
    with suppress(DataError):
        if manifest := read_manifest(folder)[0]:
            return {entry.bin_sha256[:KEY_LENGTH]: entry.lines_before for entry in manifest.shards}
    return {}


def _joined(described: Sequence[tuple[object, Description]]) -> Description | None:
    if not described:
        return None
    check_same_tokenizer(described)
    everything = [one for _, one in described]
    sources = tuple(dict.fromkeys(source for one in everything for source in one.sources))
    return replace(everything[0], bad_rows=sum(one.bad_rows for one in everything), sources=sources)
