"""Corpora whose documents can be told apart, and readers of a folder that do not use the sharded one."""

import json
import random
from pathlib import Path

from indexed_data import IndexedDataset
from trainer_core.cli import main

END = 256


def write_rows(path, count, start=0):
    """Each text names its own file and line. Blank lines lie between some."""
    luck, lines, texts = random.Random(start), [], []
    for number in range(start, start + count):
        lines += [""] * (number % 7 == 3)
        texts.append(
            f"<{Path(path).name}:{len(lines) + 1}> " + " ".join(map(str, luck.sample(range(999), number % 23)))
        )
        lines.append(json.dumps({"text": texts[-1], "number": number}))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(lines) + "\n")
    return texts


def index(*words, status=0):
    assert main(["index", "--tokenizer=bytes", *map(str, words)]) == status


def prefixes_in(folder):
    return [Path(folder, shard["name"]) for shard in json.loads(Path(folder, "manifest.json").read_text())["shards"]]


def texts_in(folder):
    datasets = map(IndexedDataset, prefixes_in(folder))
    return [bytes(dataset[at][:-1].tolist()).decode() for dataset in datasets for at in range(len(dataset))]


def contents_of(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
