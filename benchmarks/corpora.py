"""Sharded corpora: the first batch from 2T tokens (`order`), and training from a bucket (`streaming`).

Run it as root. `streaming` needs MinIO. Every request waits for 50 ms, and the peer is the same run from a disk.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from benchmarks.indexing import write_corpus
from indexed_data.cache_limit import size_of
from indexed_data.prefix import files_of
from tests.harness.proxy import Proxy
from tests.harness.store import in_a_closed_network, running_minio
from trainer_core.conformance.reference import bits_of
from trainer_core.data.shards.manifest import FILE, read_manifest
from trainer_core.index.writer import ShardWriter
from trainer_core.run.records import read_records
from trainer_core.stores import store_path

ROOT = Path(__file__).parents[1]


def trainer(*words: object) -> tuple[float, float]:
    """Returns a command's seconds, and its peak memory in GB."""
    began = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "trainer_core", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"trainer {words[0]} has failed")
    return time.monotonic() - began, usage.ru_maxrss / 1e6


def write_recipe(**keys: Any) -> str:
    Path("recipe.yaml").write_text(yaml.safe_dump({"extends": str(ROOT / "recipes/llama_pretrain.yaml"), **keys}))
    return "recipe.yaml"


def write_huge_corpus(folder: Path, shards: int) -> None:
    """Writes one real shard of a billion tokens, and lists links to it as different shards."""
    Path("seed.txt").write_text("text")
    trainer("index", "seed.txt", f"--output={folder}/", "--tokenizer=bytes")
    manifest, luck = read_manifest(store_path(folder))[0], np.random.default_rng(0)
    assert manifest is not None
    with ShardWriter(folder / "real", manifest.description(), 10**9) as writer:
        while not writer.shards:
            lengths = luck.integers(1, 2000, 10_000, np.int32)
            writer.add(np.full(lengths.sum(), 97, np.uint16), lengths, np.zeros(len(lengths), "<u4,<u8"))
    real, manifest.shards = writer.shards[0], []
    for number in range(shards):
        for link, file in zip(files_of(folder / f"{number}"), files_of(folder / real.name), strict=True):
            if file.exists():
                link.symlink_to(file.name)
        digest = f"{real.bin_sha256[:8]}{number:08x}"  # the first eight digits seed the checksums
        manifest.shards.append(real.model_copy(update={"name": str(number), "bin_sha256": digest}))
    (folder / FILE).write_text(manifest.model_dump_json())


def order() -> None:
    write_huge_corpus(Path("huge"), 2000)
    longer = {"after": 400_000, "data": {"seq_len": 32768}, "train": {"global_batch": 128}}
    recipe = write_recipe(
        model={"config": {"max_position_embeddings": 32768}},
        data={"train": "huge", "seq_len": 4096, "split": "9999,1"},
        train={"steps": 476_000, "global_batch": 1024, "micro_batch": 1},
        phases=[longer],
    )
    for step in (1, 399_999, 400_001, 476_000):
        os.environ["ENVTRAINER_CACHE"] = f"cache-{step}"
        print("step {:>7,}: {:.1f} s, {:.2f} GB".format(step, *trainer("batch", recipe, f"--step={step}")), flush=True)


def streaming() -> None:
    with running_minio("minio") as (_, variables):
        proxy = Proxy(variables["AWS_ENDPOINT_URL"])
        os.environ.update(variables | {"OMP_NUM_THREADS": "1"})  # the other core serves the bucket
        write_corpus(Path("raw.jsonl"), 200)
        for output in ("corpus/", "s3://runs/corpus/"):
            trainer("index", "raw.jsonl", f"--output={output}", "--tokenizer=bytes", "--shard-tokens=20M")
        size, proxy.delay, seconds, bits = size_of(Path("corpus")), 0.05, dict[str, float](), []
        os.environ.update(
            AWS_ENDPOINT_URL=proxy.url, ENVTRAINER_CACHE="cache", ENVTRAINER_CACHE_SIZE=f"{size // 10240}K"
        )
        recipe = write_recipe(
            data={"seq_len": 2048},
            model={"config": {"max_position_embeddings": 2048, "num_hidden_layers": 1}},
            train={
                "steps": 60,
                "global_batch": 8,
                "micro_batch": 1,
                "compile": False,
                "exact": True,
                "precision": "fp32",
            },
            log={"every": 1},
            eval={"at_start": False, "every": 60, "max_samples": 8},
        )
        for number, source in enumerate(["corpus", "s3://runs/corpus", "s3://runs/corpus", "corpus"]):
            if source != "corpus":
                proxy.log.clear()
            trainer("launch", recipe, f"data.train={source}", f"run_dir=run-{number}")
            steps = [record for record in read_records(f"run-{number}") if record["kind"] == "train"]
            seconds[source] = seconds.get(source, 0) + sum(8 * 2048 / step["tokens_per_s"] for step in steps)
            bits.append(json.dumps(bits_of(steps)))
        tokens, rows = 60 * 8 * 2048, [request for request in proxy.log if request.path.endswith(".bin")]
        print(f"the bucket has {seconds['corpus'] / seconds['s3://runs/corpus']:.1%} of the disk's speed")
        print(f"the same bits: {len(set(bits)) == 1}; {8 * 120 / seconds['corpus']:.0f} rows a second")
        print(f"the corpus has {size / 1e6:.0f} MB, and the cache {size_of(Path('cache')) / 1e6:.1f} MB")
        for name, some in (("tokens", rows), ("all files", proxy.log)):
            received = sum(request.received for request in some)
            print(f"{name}, for a billion tokens: {len(some) / tokens * 1e9:,.0f} requests, {received / tokens:.1f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["order", "streaming"])
    trial = {"order": order, "streaming": streaming}[parser.parse_args().trial]
    in_a_closed_network()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        trial()
