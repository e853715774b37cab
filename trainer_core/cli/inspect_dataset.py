"""`trainer inspect PREFIX`: counts, lengths, samples and a check of an indexed dataset."""

import json
from collections.abc import Iterator
from typing import Any

from indexed_data.errors import DataError
from indexed_data.streams import say
from trainer_core.files import counted

_BAR_WIDTH = 40


def show(prefix: str, as_json: bool) -> int:
    """Print the report, and return 0 if the files are intact or 2 if they are not."""
    from indexed_data.dataset import IndexedDataset
    from indexed_data.inspection import inspect

    try:
        report = inspect(IndexedDataset(prefix))
    except DataError as error:
        if not as_json:
            raise
        report = {"prefix": prefix, "faults": [str(error)]}
    report["whole"] = not report["faults"]
    say(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))
    return 0 if report["whole"] else 2


def _lines(report: dict[str, Any]) -> Iterator[str]:
    tokens, documents = counted(report["tokens"], "token"), counted(report["documents"], "document")
    yield f"{report['prefix']}: {tokens} in {documents}, stored as {report['token_type']}"
    if described := report["description"]:
        yield from _description_lines(described)
    if lengths := report["lengths"]:
        yield f"\nTokens in a document: median {lengths['median']:,.0f}, mean {lengths['mean']:,.1f}, " + (
            f"from {lengths['min']:,} to {lengths['max']:,}"
        )
        yield from _histogram_lines(lengths["histogram"])
    why_not = report["not_decoded_because"]
    yield f"\nSamples, as ids ({why_not}):" if why_not else "\nSamples:"
    for sample in report["samples"]:
        shown = sample["ids"][:16] if sample["text"] is None else sample["ids"]
        more = " ..." if len(shown) < sample["tokens"] else ""
        yield f"  document {sample['document']:,}: {shown if sample['text'] is None else sample['text']!r}{more}"
    yield ""
    yield from (f"Damaged: {fault}" for fault in report["faults"])
    if report["whole"]:
        checked = "their checksums match" if described else "there is no description with checksums to compare"
        yield f"The .bin and .idx agree, and {checked}. The largest id is {report['largest_id']}."


def _description_lines(described: dict[str, Any]) -> Iterator[str]:
    marks = [f"{name} token {described[key]}" for name, key in (("start", "bos_id"), ("end", "eos_id"))]
    facts = [f"{described['vocab_size']:,} ids", *(mark for mark in marks if not mark.endswith("None"))]
    yield f"Tokenizer: {described['tokenizer_name']} ({', '.join(facts)})"
    paths = [source["path"] for source in described["sources"]]
    share = "shard {index}/{count} of ".format(**described["shard"]) if described["shard"] else ""
    yield f"Sources: {share}{', '.join(paths[:3])}" + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")
    empty, bad = counted(described["empty_documents"], "empty document"), counted(described["bad_rows"], "bad row")
    yield f"Left out: {empty}, {bad}"


def _histogram_lines(bins: list[dict[str, int]]) -> Iterator[str]:
    most = max(row["documents"] for row in bins)
    width = len(f"{bins[-1]['to']:,}")
    for row in bins:
        bar = "#" * -(-row["documents"] * _BAR_WIDTH // most)
        yield f"  {row['from']:>{width},} - {row['to']:>{width},}  {bar:<{_BAR_WIDTH}}  {row['documents']:,}"
