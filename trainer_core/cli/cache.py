"""`trainer cache`: shows what the cache holds, and clears it."""

import argparse
import json
from collections import Counter

from indexed_data import cache_limit
from indexed_data.cache import default_cache_dir
from indexed_data.streams import say
from trainer_core.files import size_in_words
from trainer_core.stores.scratch import remove_abandoned

SUMMARY = "Show the size of the cache, or clear it"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove every entry that no running job is using")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object, with sizes in bytes")


def run(args: argparse.Namespace) -> int:
    root, limit, removed = default_cache_dir().absolute(), cache_limit.size_limit(), 0
    if args.clear:
        removed = sum(entry.size for entry in cache_limit.prune(root, 0))
        remove_abandoned(root / "stores")
    entries, used, kinds = cache_limit.entries(root), cache_limit.in_use(root), Counter[str]()
    for entry in entries:
        kinds[entry.kind] += entry.size
    in_use = sum(entry.size for entry in entries if entry.folder in used)
    if args.json:
        sizes = {"bytes": kinds.total(), "limit": limit, "in_use": in_use, "removed": removed, "kinds": kinds}
        say(json.dumps({"path": str(root), **sizes}))
        return 0
    if args.clear:
        say(f"Removed {size_in_words(removed)}.")
    say(f"{root}: {size_in_words(kinds.total())} of at most {size_in_words(limit)}, {size_in_words(in_use)} in use")
    for kind, size in kinds.most_common():
        say(f"  {kind:20}{size_in_words(size):>12}")
    return 0
