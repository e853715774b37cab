"""`trainer inspect` for a corpus of shards: its size, how it was made, and a check of every shard."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from indexed_data.errors import DataError
from indexed_data.streams import say
from trainer_core.data.shards.finding import Found
from trainer_core.files import counted
from trainer_core.prefetch import in_threads


def show(found: Sequence[Found], as_json: bool, quick: bool) -> int:
    """Prints the report, and returns 0 if the shards are intact or 2 if they are not."""
    from trainer_core.data.shards.corpus import open_shards

    corpus, manifest = open_shards(found), found[0].manifest
    faults = list(filter(None, in_threads(partial(_fault_in, quick), corpus.shards, at_once=64 if quick else 4)))
    described = corpus.description
    report = {
        "path": str(corpus.prefix),
        "shards": len(corpus.shards),
        "documents": len(corpus),
        "tokens": sum(shard.tokens for shard in corpus.shards),
        "description": described and {key: asdict(described)[key] for key in _DESCRIBED},
        "curation": manifest and manifest.curation,
        "counts": manifest and manifest.counts,
        "without_checksums": sum(not shard.has_checksums for shard in corpus.shards),
        "whole": None if quick else not faults,
        "faults": faults,
    }
    say(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))
    return 2 if faults else 0


_DESCRIBED = ("tokenizer_name", "vocab_size", "bos_id", "eos_id")


def _fault_in(quick: bool, shard: Any) -> str | None:
    try:
        shard.check(quick)
    except DataError as error:
        return str(error)
    return None


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    sizes = (counted(report[f"{noun}s"], noun) for noun in ("token", "document", "shard"))
    yield "{}: {} in {}, in {}".format(report["path"], *sizes)
    if described := report["description"]:
        marks = (
            f", {name} token {described[key]}"
            for name, key in (("start", "bos_id"), ("end", "eos_id"))
            if described[key] is not None
        )
        yield f"Tokenizer: {described['tokenizer_name']} ({described['vocab_size']:,} ids{''.join(marks)})"
    if report["counts"]:
        yield from ["", *stage_table(report["counts"], report["curation"]), ""]
    yield from (f"Damaged: {fault}" for fault in report["faults"])
    if report["whole"]:
        lacking = (
            f", but {report['without_checksums']:,} of them have no checksums" if report["without_checksums"] else ""
        )
        yield f"Every shard is intact{lacking}."


def stage_table(counts: Mapping[str, int], curation: Mapping[str, Any]) -> Iterator[str]:
    """Yields a table of the rows that each stage removed, in the order in which the stages run."""
    stages = ["bad", "empty", *curation.get("filter", ()), *(["contaminated"] if curation.get("decontaminate") else [])]
    stages += {"exact": ["exact copies"], "near": ["exact copies", "near copies"]}.get(curation.get("dedup", ""), [])
    stages = list(dict.fromkeys([*stages, *(name for name in counts if name != "read")]))
    left = read = counts.get("read", 0)
    width = max(map(len, stages))
    yield f"{'stage':{width}}  {'removed':>13}  {'share':>7}  {'left':>13}"
    yield f"{'read':{width}}  {'':13}  {'':7}  {read:>13,}"
    for stage in stages:
        left -= (removed := counts.get(stage, 0))
        yield f"{stage:{width}}  {removed:>13,}  {removed / max(read, 1):>7.2%}  {left:>13,}"
