"""`trainer index` beside the bare `tokenizers` library and `datasets.map`, on the same corpus and cores.

    python benchmarks/indexing.py --megabytes 500

The bare figure counts only the time inside `encode_batch_fast`. The other two are whole commands, start-up included.
The corpus is the source of Python's standard library, cut at random into documents of about 4 kB.
"""

import argparse
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float  # of all its processes together
    tokens: int


def write_corpus(path: Path, megabytes: float) -> None:
    library = Path(sysconfig.get_path("stdlib"))
    sources = sorted(source for source in library.rglob("*.py") if "site-packages" not in source.parts)
    text = "".join(source.read_text("utf-8", "ignore") for source in sources)
    dice = random.Random(0)
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            start = dice.randrange(len(text))
            if document := text[start : start + int(dice.lognormvariate(7.8, 1))].strip():
                file.write(json.dumps({"text": document}, ensure_ascii=False).encode() + b"\n")


def bare(corpus: str, tokenizer_file: str, workers: str, scratch: str) -> dict[str, float]:
    os.environ["RAYON_NUM_THREADS"] = workers
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_file)
    totals = {"seconds": 0.0, "cpu_seconds": 0.0, "tokens": 0}
    with Path(corpus).open("rb") as file:
        while texts := [json.loads(line)["text"] for line in islice(file, 1000)]:
            started, cpu_started = time.perf_counter(), time.process_time()
            encoded = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            totals["seconds"] += time.perf_counter() - started
            totals["cpu_seconds"] += time.process_time() - cpu_started
            totals["tokens"] += sum(map(len, encoded)) + len(texts)
    return totals


def mapped(corpus: str, tokenizer_file: str, workers: str, scratch: str) -> dict[str, float]:
    os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    import datasets
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_file)

    def encode(batch: dict[str, list[str]]) -> dict[str, list]:
        ids = [[*row.ids, 0] for row in tokenizer.encode_batch_fast(batch["text"], add_special_tokens=False)]
        return {"ids": ids, "length": [len(row) for row in ids]}

    rows = datasets.Dataset.from_json(corpus, cache_dir=scratch)
    rows = rows.map(encode, batched=True, num_proc=int(workers), remove_columns=["text"])
    return {"tokens": int(rows.data["length"].to_numpy().sum())}


def measure(command: list[object], scratch: Path) -> Run:
    import psutil

    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    cpu_before, started, peak = _children_cpu(), time.perf_counter(), 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    while True:
        with suppress(subprocess.TimeoutExpired):
            printed = process.communicate(timeout=0.25)[0]
            break
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
    if process.returncode:
        sys.exit(f"{command} failed")
    outside = Run(time.perf_counter() - started, _children_cpu() - cpu_before, peak / 1e6, 0)
    if printed.startswith("{"):
        return outside._replace(**json.loads(printed))
    return outside._replace(tokens=json.loads((scratch / "out.description.json").read_text())["tokens"])


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    from indexed_data.indexing.workers import usable_cores
    from indexed_data.tokenizer import load_tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=500)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=1, help="the contenders take turns; medians are shown")
    parser.add_argument("--datasets-python", default=sys.executable, help="an interpreter that has `datasets`")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        corpus, tenth, scratch = folder / "corpus.jsonl", folder / "tenth.jsonl", folder / "scratch"
        write_corpus(corpus, args.megabytes)
        write_corpus(tenth, args.megabytes / 10)
        load_tokenizer(args.tokenizer).save(folder / "tokenizer")
        peer = [corpus, folder / "tokenizer" / "tokenizer.json", args.workers, scratch]
        ours = [sys.executable, "-m", "trainer_core", "index", "--output", scratch / "out"]
        ours += ["--tokenizer", args.tokenizer, "--workers", args.workers]
        commands = {
            "tokenizers, bare": [sys.executable, __file__, "bare", *peer],
            "trainer index": [*ours, corpus],
            "datasets.map": [args.datasets_python, __file__, "mapped", *peer],
            "trainer index, a tenth": [*ours, tenth],
        }
        rounds = [{name: measure(command, scratch) for name, command in commands.items()} for _ in range(args.rounds)]

    runs = {name: Run(*map(statistics.median, zip(*(r[name] for r in rounds), strict=True))) for name in commands}
    base = runs["tokenizers, bare"]
    if not base.tokens == runs["trainer index"].tokens == runs["datasets.map"].tokens:
        sys.exit(f"The token counts differ: {runs}")
    print(f"{args.megabytes:g} MB, {base.tokens:,.0f} tokens, {args.tokenizer}, {args.workers} workers")
    print(f"{'':24}{'seconds':>9}{'rate/bare':>11}{'CPU s':>9}{'by CPU':>8}{'peak MB':>9}")
    for name, run in runs.items():
        work = run.tokens / base.tokens
        rate, cpu_rate = work * base.seconds / run.seconds, work * base.cpu_seconds / run.cpu_seconds
        print(f"{name:24}{run.seconds:9.1f}{rate:11.2f}{run.cpu_seconds:9.1f}{cpu_rate:8.2f}{run.peak_megabytes:9.0f}")


if __name__ == "__main__":
    if sys.argv[1:2] in (["bare"], ["mapped"]):
        print(json.dumps({"bare": bare, "mapped": mapped}[sys.argv[1]](*sys.argv[2:])))
    else:
        main()
